// What the list of agents and one agent's page share: its standing, and the buttons that change it.

import { get, post, rowsOf, send } from "../api.js";
import { badge, confirm, field, h } from "../dom.js";

/** An entry keeps its status when its registration runs out, or its fleet is suspended. */
export const standingOf = ({ status, expired, suspended_with: fleet }) => (status !== "active" ? status : fleet ? "suspended" : expired ? "expired" : status);
export const standing = (agent) => badge(standingOf(agent));

/** Every agent that has called in 30 days. A fleet's members have no entries, so this is how they are found. */
export const activeAgents = async () => rowsOf(await get("/v1/audit/reports/activity"), "activity");

export function controls(agent, done) {
  const [verb, action, open] = { active: ["Suspend", "suspendAgents", suspend], suspended: ["Resume", "manageAgents", resume], pending: ["Admit", "manageAgents", admit] }[agent.status] ?? [];
  const attributes = { type: "button", "data-key": agent.id, "aria-label": `${verb} ${agent.id}`, onclick: () => open(`/v1/agents/${encodeURIComponent(agent.id)}`, agent.id, done) };
  return agent.may.includes(action) && h(verb === "Suspend" ? "button.warning" : "button", attributes, verb);
}

const reason = () => field("Reason, for the record", h("input", { name: "reason", autofocus: true }));
const choice = (value, label) => h("label.check", h("input", { type: "radio", name: "sandboxes", value, checked: value === "leave" }), label);

function suspend(path, id, done) {
  const submit = ({ reason, sandboxes }) => post(`${path}/suspend`, { reason: reason || null, quarantine: sandboxes === "quarantine", kill_sandboxes: sandboxes === "kill" });
  const choices = [choice("leave", "Leave its sandboxes as they are"), choice("quarantine", "Quarantine them, which keeps their files"), choice("kill", "End them, which cannot be undone")];
  confirm({ verb: "Suspend", what: "this agent", id, submit, done, isGrave: true }, h("p.soft", "Every replica refuses its calls and cuts its open streams."), reason(), choices);
}

function resume(path, id, done) {
  const submit = ({ reason }) => post(`${path}/resume`, { reason: reason || null });
  confirm({ verb: "Resume", what: "this agent", id, submit, done }, h("p.soft", "Its calls are decided by policy again."), reason());
}

function admit(path, id, done) {
  const submit = ({ owner, purpose, groups }) => send("PUT", path, { owner: owner.trim(), purpose, groups: groups.split(",") });
  const inputs = [field("Owner", h("input", { name: "owner", required: true, autofocus: true })), field("Purpose", h("input", { name: "purpose" })), field("Groups, with commas between", h("input", { name: "groups" }))];
  confirm({ verb: "Admit", what: "this agent", id, submit, done }, h("p.soft", "It has called with a valid identity, and nobody has registered it."), inputs);
}
