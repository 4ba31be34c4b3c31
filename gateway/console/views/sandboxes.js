import { activity } from "../activity.js";
import { list } from "../api.js";
import { opener, result } from "../calls.js";
import { agentLink, badge, card, empty, facts, fill, form, h, heading, href, number, sandboxLink, table, time } from "../dom.js";

const LONGEST = 2000;
const PARTS_SHOWN = 20;

export default function sandboxes({ values: { id }, watch }) {
  return id ? timeline(id, watch) : running(watch);
}

function running(watch) {
  const body = card("");
  const columns = {
    Sandbox: (sandbox) => sandboxLink(sandbox.id),
    Agent: (sandbox) => agentLink(sandbox.owner),
    Provider: (sandbox) => sandbox.provider,
    Template: (sandbox) => sandbox.template,
    Network: ({ allowed_hosts: hosts }) => (hosts ? `${number(hosts.length)} hosts` : "every host"),
    Made: (sandbox) => time(sandbox.created),
  };
  const none = empty("No sandbox is running", h("p", "One that has ended keeps its timeline. Enter its id, or find it in the ", h("a", { href: href("audit", { action: "createSandbox" }) }, "audit log"), "."));
  watch(5, () => list("/v1/sandboxes", {}, LONGEST), (found) => fill(body, found.length ? table(columns, found) : none, found.more && h("p.soft", `These are the first ${number(LONGEST)}.`)));
  const input = h("input", { type: "search", name: "id", required: true, placeholder: "Sandbox id", "aria-label": "Sandbox id" });
  const open = form("form.tools", ({ id }) => (location.hash = href("sandboxes", { id: id.trim() })), input, h("button", "Open timeline"));
  return [heading("Sandboxes", "Those that are running now.", open), body];
}

function timeline(id, watch) {
  const body = h(".stack");
  // Kept between drawings, so that what the reader has unfolded stays so.
  const folds = new Map();
  const fold = (call) => folds.get(call.id) ?? folds.set(call.id, activity(call)).get(call.id);
  watch(3, () => list("/v1/audit/calls", { sandbox: id }, LONGEST), (found) => {
    if (!found.length) return fill(body, card("", empty("No call names this sandbox")));
    const calls = found.toReversed();
    const ids = new Set(calls.map((call) => call.id));
    const parts = Map.groupBy(calls, (call) => (ids.has(call.parent) ? call.parent : null));
    function step(call) {
      const own = parts.get(call.id) ?? [];
      const warning = ["observe", "unguarded"].includes(call.guard) && !ids.has(call.parent) && badge(call.guard);
      const line = h(".step", time(call.time), badge(call.decision), h("span.soft", call.action), opener(call), h("span", warning, " ", result(call)));
      const rest = own.length > PARTS_SHOWN && h("a.rest", { href: href("audit", { parent: call.id }) }, `${number(own.length - PARTS_SHOWN)} more decisions`);
      return h("li", { "data-kind": call.decision }, line, own.length > 0 && h("ol", own.slice(0, PARTS_SHOWN).map(step)), rest, fold(call));
    }
    const about = facts({
      Agent: agentLink(calls[0].agent),
      Provider: calls[0].provider,
      Calls: `${found.more ? "the latest " : ""}${number(calls.length)}, of which ${number(calls.filter((call) => call.state === "refused").length)} refused`,
    });
    fill(body, card("", about), card("", h("ol.timeline", parts.get(null).map(step))));
  });
  const report = h("a.button", { href: `/v1/audit/reports/timeline.html?sandbox=${encodeURIComponent(id)}`, download: true }, "Download");
  return [heading("Sandbox timeline", h("span.mono", id), report), body];
}
