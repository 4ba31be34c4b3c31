import { list, post } from "../api.js";
import { agentLink, badge, card, empty, facts, field, fill, form, h, heading, line, sandboxLink, select, table, time } from "../dom.js";
import { steadyList } from "../steady.js";

const TIMES = { 900: "15 minutes", 3600: "1 hour", 28800: "8 hours" };

export default function approvals({ watch }) {
  const [known, past] = [new Map(), h("div")];
  const ending = ({ id }) => outcome(known.get(id));
  const inbox = steadyList({ draw: (request) => requestCard(request, answer), ending, version: (request) => request.answered_by.join(), none: card("", nothingWaiting()) });
  const inForce = steadyList({ draw: (request) => grantCard(request, answer), ending, none: card("", h("p.soft", "No approval is in force.")) });
  const page = (status, most) => list("/v1/approvals", { status, may: true }, most);
  // The latest are read last, so that they say what became of any request that has left the other two.
  const load = async () => [...(await Promise.all([page("pending", 200), page("approved", 200)])), await page("", 50)];
  const refresh = watch(2, load, ([pending, approved, latest]) => {
    for (const request of [...pending, ...approved, ...latest]) known.set(request.id, request);
    inbox.update(pending.toReversed());
    inForce.update(approved.toReversed());
    const ended = latest.filter((request) => !["pending", "approved"].includes(request.status));
    fill(past, ended.length > 0 && card("Recent", history(ended)));
  }, { steady: true });
  const answer = (request, verb, reply) => post(`/v1/approvals/${request.id}/${verb}`, reply).then(() => refresh());
  // Side by side, so that neither list moves the other.
  const columns = h(".split", h("section.inbox", h("h2", "Waiting"), inbox.element), h("section.in-force", h("h2", "In force"), inForce.element));
  return [heading("Approvals", "Calls that policy lets through only on a person's word."), h(".stack", columns, past)];
}

function outcome({ status, history = [] }) {
  const last = history.at(-1);
  if (status === "pending") return "No longer waiting";
  if (!last || status === "expired") return "Expired";
  return `${last.answer[0].toUpperCase()}${last.answer.slice(1)} by ${last.person}${status === "used" ? ", and used" : ""}`;
}

function requestCard(request, answer) {
  const times = (scope, words) => Object.entries(TIMES).map(([seconds, time]) => [`${scope} ${seconds}`, `${words}, for ${time}`]);
  const wider = request.similar.length ? times("similar", `Any call ${request.similar.join(" or ")}`) : [];
  const reach = Object.fromEntries([["once", "This call, once"], ...times("same", "This call"), ...wider]);
  function submit({ reach = "", comment }, button) {
    const [scope, seconds] = reach.split(" ");
    const reply = button.value === "approve" ? { widen: scope === "similar", seconds: seconds && Number(seconds) } : {};
    return answer(request, button.value, { ...reply, comment });
  }
  const mayApprove = request.may.includes("approve");
  const controls = [
    mayApprove && field("Approval covers", select("reach", reach)),
    field("Comment", h("input", { name: "comment", maxlength: 250 })),
    // Enter in the comment must not approve, so the form's default button is a disabled one.
    h("button", { disabled: true, hidden: true }),
    mayApprove && h("button.primary", { value: "approve" }, "Approve"),
    h("button.warning", { value: "reject" }, "Reject"),
  ];
  return h(
    "article.card.request",
    h("h2", h("span", agentLink(request.agent), ` asks to ${request.action}`), time(request.created)),
    h("pre", request.summary),
    facts({
      Why: request.reason,
      Agent: request.agent,
      "Acting for": request.person,
      Sandbox: sandboxLink(request.sandbox),
      With: request.context.map((fact) => h(".mono", line(fact))),
      Needs: request.approvers.map((group) => h("span.chip", group, request.approved_for.includes(group) && " ✓")),
      Expires: time(request.expires),
    }),
    request.may.includes("reject") && form("form.answer", submit, controls),
  );
}

function grantCard(request, answer) {
  const withdraw = form("form.answer", () => answer(request, "reject", {}), h("button.warning", "Withdraw"));
  const covers = request.widened ? `Any call ${request.similar.join(" or ")}` : request.lasting ? "This call" : "This call, once";
  const about = facts({ Agent: agentLink(request.agent), Covers: covers, Until: time(request.expires), Answers: steps(request) });
  return h("article.card", h("code.clip", line(request.summary)), about, request.may.includes("reject") && withdraw);
}

function steps({ history, answered_by: people, comment }) {
  if (!history) return [people.join(", "), comment && h("small", comment)];
  return history.map((step) => h("div", `${step.answer} by ${step.person}, `, time(step.time), step.comment && h("small", step.comment)));
}

function history(requests) {
  const columns = {
    Asked: (request) => time(request.created),
    Status: (request) => badge(request.history?.at(-1).answer === "withdrawn" ? "withdrawn" : request.status),
    Agent: (request) => agentLink(request.agent),
    Call: (request) => [h("code.clip", line(request.summary)), request.widened && h("small", `and any call ${request.similar.join(" or ")}`)],
    Answers: steps,
  };
  return table(columns, requests);
}

function nothingWaiting() {
  const example = '@id("review-pushes")\n@approval("security")\nforbid (principal, action == Action::"exec", resource)\nwhen { context.program == "git" && context.subcommand == "push" };';
  return empty("Nothing is waiting", h("p", "A call comes here when a rule like this one stops it:"), h("pre", example));
}
