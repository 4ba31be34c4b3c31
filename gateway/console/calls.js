// Calls: in a table, and one in full.

import { activity } from "./activity.js";
import { agentLink, badge, copyable, dialog, facts, h, href, line, number, sandboxLink, table, time } from "./dom.js";
import { draft } from "./draft.js";
import { may } from "./session.js";

const GUARD = { enforce: "Enforcing", observe: "Observing only", unguarded: "Unguarded" };

export function result({ state, outcome }) {
  if (state !== "ended") return state !== "refused" && badge(state);
  if (!outcome) return h("span.soft", "seen by the guard");
  const failed = outcome.exit_code === null ? outcome.error || outcome.status >= 400 : outcome.exit_code !== 0;
  const code = outcome.exit_code === null ? (outcome.error ? "failed" : (outcome.status ?? "done")) : `exit ${outcome.exit_code}`;
  return h(failed ? "span.failed" : "span.soft", `${code} · ${number(outcome.duration_ms)} ms`);
}

export const opener = (call) =>
  h("button.summary", { type: "button", "data-key": call.id, onclick: () => showCall(call) }, line(call.summary) || call.action);

/** With the refusal that it would have met, if that was not enforced. */
export const decision = (call) => (call.would_be ? h("span.badge", { "data-kind": "ask", title: "Allowed, since the refusal is not enforced" }, `would ${call.would_be.decision}`) : badge(call.decision));

export function callTable(calls) {
  const columns = {
    Time: (call) => time(call.time),
    Decision: decision,
    Agent: (call) => agentLink(call.agent),
    Action: (call) => call.action,
    Call: opener,
    Sandbox: (call) => sandboxLink(call.sandbox),
    Result: (call) => result(call) || h("span.soft", call.policies.join(", ") || (call.question ? "no permit" : "refused")),
  };
  return table(columns, calls, "calls");
}

function showCall(call) {
  const { outcome, approval, question } = call;
  const links = (name, values = []) => values.map((value) => h("a.chip", { href: href("audit", { [name]: value }) }, value));
  dialog(
    "drawer",
    call.action,
    h("p.verdict", badge(call.decision), call.reason),
    call.summary && h("pre", call.summary),
    facts({
      Time: time(call.time),
      Agent: call.agent && [agentLink(call.agent), h("small", call.agent)],
      Person: call.person,
      Provider: call.provider,
      Sandbox: sandboxLink(call.sandbox),
      Guard: GUARD[call.guard],
      Rules: links("rule", call.policies),
      "If enforced": call.would_be && [badge(call.would_be.decision), " ", call.would_be.policies.join(", ") || "no rule permits it"],
      "Shadow rules": call.shadowed?.join(", "),
      Hosts: links("host", call.hosts),
      Approval: approval && [approval.id, approval.approver && `, answered by ${approval.approver}`],
      Result: result(call),
      [call.state === "ended" ? "Error" : "Note"]: outcome?.error,
      Bytes: outcome && `${number(outcome.bytes_sent)} sent, ${number(outcome.bytes_received)} received`,
      Output: outcome?.output && h("pre", outcome.output),
      "Part of": call.parent && h("a.mono", { href: href("audit", { id: call.parent }) }, call.parent),
      "Audit id": h("span.mono", call.id),
    }),
    activity(call),
    (call.state === "refused" || call.would_be) && question && may("readPolicies") && draft(call),
    h("details", h("summary", "The whole record"), copyable(JSON.stringify(call, null, 2))),
  );
}
