// Calls: in a table, and one in full with the rule that would allow it.

import { activity } from "./activity.js";
import { get } from "./api.js";
import { agentLink, badge, button, copyable, dialog, facts, fill, h, href, number, sandboxLink, table, time } from "./dom.js";

const GUARD = { enforce: "Enforcing", observe: "Observing only", unguarded: "Unguarded" };

export function result({ state, outcome }) {
  if (state !== "ended") return state !== "refused" && badge(state);
  if (!outcome) return h("span.soft", "seen by the guard");
  const failed = outcome.error || outcome.exit_code || outcome.status >= 400;
  const code = outcome.exit_code === null ? (outcome.error ? "failed" : (outcome.status ?? "done")) : `exit ${outcome.exit_code}`;
  return h(failed ? "span.failed" : "span.soft", `${code} · ${number(outcome.duration_ms)} ms`);
}

export const opener = (call) =>
  h("button.summary", { type: "button", "data-key": call.id, onclick: () => showCall(call) }, call.summary || call.action);

export function callTable(calls) {
  const columns = {
    Time: (call) => time(call.time),
    Decision: (call) => badge(call.decision),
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
  const draft = h("section.draft", { "aria-live": "polite" });
  if (call.state === "refused" && question) fill(draft, button("Draft a rule that allows this", () => showDraft(call, draft), "primary"));
  dialog(
    "drawer",
    call.action,
    h("p.verdict", badge(call.decision), call.reason),
    call.summary && h("pre", call.summary),
    facts({
      Time: time(call.time),
      Agent: call.agent,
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
      Error: outcome?.error,
      Bytes: outcome && `${number(outcome.bytes_sent)} sent, ${number(outcome.bytes_received)} received`,
      Output: outcome?.output && h("pre", outcome.output),
      "Part of": call.parent && h("a.mono", { href: href("audit", { id: call.parent }) }, call.parent),
      "Audit id": h("span.mono", call.id),
    }),
    activity(call),
    draft,
    h("details", h("summary", "The whole record"), copyable(JSON.stringify(call, null, 2))),
  );
}

async function showDraft(call, place) {
  fill(place, h("p.soft", "Drafting and replaying…"));
  try {
    const { edits, replay } = await get(`/v1/audit/calls/${call.id}/draft`);
    const change = { Time: (one) => time(one.time), Change: (one) => [badge(one.from), " → ", badge(one.to)], Call: (one) => h("code", one.summary) };
    fill(
      place,
      h("h3", "The narrowest change that allows it"),
      edits.map((edit) => [h("p.soft", instruction(edit)), copyable(edit.text)]),
      h("h3", "Replay"),
      h("p.soft", `It would change ${number(replay.changed)} of this agent's latest ${number(replay.calls)} calls in ${replay.days} days, and none of another agent's.`),
      replay.changed > 0 && table(change, replay.examples),
    );
  } catch (error) {
    fill(place, h("p.problem", error.message));
  }
}

function instruction({ file, rule, replaces }) {
  if (!replaces) return `Add this to ${file} in your policy repository.`;
  const pack = file.match(/^builtin:(.*)\.cedar$/)?.[1];
  const first = pack ? `Copy the pack ${pack} into your policy repository and leave it out of packs.toml. In the copy` : `In ${file}`;
  return `${first}, replace the rule ${rule} with this.`;
}
