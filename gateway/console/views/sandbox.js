// One sandbox: its state, what can be done to it in an incident, and its timeline.

import { activity } from "../activity.js";
import { get, post, query } from "../api.js";
import { decision, opener, result } from "../calls.js";
import { agentLink, badge, card, confirm, empty, facts, field, fill, h, heading, href, number, time } from "../dom.js";
import { pagedCalls } from "../paged.js";
import { may } from "../session.js";

const PARTS_SHOWN = 20;
/** Each with the action that it needs, and what it does. */
const COMMANDS = {
  Quarantine: ["suspendAgents", "Its network is closed and its processes are stopped. Its files are kept, and no time-out ends it."],
  Release: ["manageAgents", "Its agent can use it again."],
  Snapshot: ["suspendAgents", "The provider saves its files as they are now."],
  Kill: ["suspendAgents", "It is deleted with its files, which cannot be undone."],
};

export default function sandbox({ values: { id }, watch }) {
  const [about, tools] = [h("div"), h("span.tools")];
  const path = `/v1/sandboxes/${encodeURIComponent(id)}`;
  const unlessUnknown = (error) => (error.status === 404 ? null : Promise.reject(error));
  if (may("readRegistry")) {
    const refresh = watch(3, () => get(path, { may: true }).catch(unlessUnknown), (found) => {
      fill(about, found && card("", describe(found)));
      fill(tools, found && !found.ended && controls(found, path, refresh));
    });
  }
  const report = may("readAudit") && h("a.button", { href: `/v1/audit/reports/timeline.html${query({ sandbox: id })}`, download: true }, "Download");
  return [heading("Sandbox timeline", h("span.mono", id), tools, report), h(".stack", about, may("readAudit") && timeline(id, watch))];
}

function describe({ state, owner, provider, template, created, marks = [], quarantine, snapshots = [] }) {
  const part = (name) => h("div", `${name}: `, h(quarantine[name].state === "done" ? "span" : "span.failed", quarantine[name].state), quarantine[name].detail && h("small", quarantine[name].detail));
  return facts({
    State: badge(state),
    Quarantine: quarantine && [h("div", `by ${quarantine.by}, `, time(quarantine.time), quarantine.reason && h("small", quarantine.reason)), ["network", "processes", "files"].map(part)],
    Agent: agentLink(owner),
    Provider: provider,
    Template: template,
    Made: time(created),
    Marks: marks.map((mark) => h("span.chip", mark)),
    Snapshots: snapshots.map((snapshot) => h("div", h("span.mono", snapshot.id), " ", time(snapshot.time))),
  });
}

function controls({ id, provider, quarantine, may: actions }, path, done) {
  function control([verb, [, effect]]) {
    const submit = ({ reason }) => post(`${path}/${verb.toLowerCase()}${query({ provider })}`, { reason: reason || null });
    const isGrave = ["Quarantine", "Kill"].includes(verb);
    const onclick = () => confirm({ verb, what: "this sandbox", id, submit, done, isGrave }, h("p.soft", effect), field("Reason, for the record", h("input", { name: "reason", autofocus: true })));
    return h(isGrave ? "button.warning" : "button", { type: "button", "data-key": verb, onclick }, verb);
  }
  return Object.entries(COMMANDS).filter(([verb, [action]]) => actions.includes(action) && verb !== (quarantine ? "Quarantine" : "Release")).map(control);
}

function timeline(id, watch) {
  const steps = h("div");
  const polls = h("input", { type: "checkbox", onchange: () => restart() });
  // Kept between drawings, so that what the reader has unfolded stays so.
  const folds = new Map();
  const fold = (call) => folds.get(call.id) ?? folds.set(call.id, activity(call)).get(call.id);
  function draw(found, older) {
    if (!found.length) return fill(steps, empty("No call names this sandbox"));
    const ids = new Set(found.map((call) => call.id));
    const parts = Map.groupBy(found.toReversed(), (call) => (ids.has(call.parent) ? call.parent : null));
    function step(call) {
      const own = parts.get(call.id) ?? [];
      const warning = ["observe", "unguarded"].includes(call.guard) && !ids.has(call.parent) && badge(call.guard);
      const line = h(".step", time(call.time), decision(call), h("span.soft", call.action), opener(call), h("span", warning, " ", result(call)));
      const rest = own.length > PARTS_SHOWN && h("a.rest", { href: href("audit", { parent: call.id }) }, `${number(own.length - PARTS_SHOWN)} more decisions`);
      return h("li", { "data-kind": call.decision }, line, own.length > 0 && h("ol", own.slice(0, PARTS_SHOWN).map(step)), rest, fold(call));
    }
    fill(steps, older, h("ol.timeline", parts.get(null).map(step)));
  }
  const { restart, live } = pagedCalls({ watch, filter: () => ({ sandbox: id, no_polls: !polls.checked }), draw, size: 200 });
  return card(["Calls", h("span.tools.switches", live, h("label.check", polls, "Show polling"))], steps);
}
