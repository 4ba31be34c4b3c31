import { get, query } from "../api.js";
import { callTable } from "../calls.js";
import { button, card, dialog, empty, facts, field, fill, form, h, heading, href, number, select } from "../dom.js";
import { pagedCalls } from "../paged.js";
import { bounds, periodPicker } from "../period.js";
import { mayEverywhere } from "../session.js";

const DECISIONS = { "": "Any decision", allow: "Allowed", ask: "Asked", deny: "Denied" };
const EXACT = { agent: "Agent", group: "Group", person: "Person", provider: "Provider", sandbox: "Sandbox", action: "Action", rule: "Rule", host: "Host", id: "Audit id", parent: "Part of" };
const SWITCHES = { would_refuse: "Would have been refused", agents_only: "Agents' calls only", polls: "Show polling" };
const EXPORTS = { csv: "CSV", jsonl: "JSON Lines", ocsf: "OCSF" };

export default function audit({ values, watch }) {
  const [results, exports] = [card(""), h("span.tools")];
  function filter() {
    const { period, since, until, polls, ...rest } = values;
    return { ...rest, ...bounds({ period, since, until }), no_polls: !polls && rest.action !== "inspect" };
  }
  function draw(calls, older) {
    fill(results, calls.length ? [callTable(calls), older] : empty("No calls match", h("p", "Widen the search, or wait: new calls appear here as they are decided.")));
    const link = ([format, name]) => h("a.button", { href: `/v1/audit/exports/${format}${query(filter())}`, download: true, "data-key": format }, name);
    fill(exports, Object.entries(EXPORTS).map(link));
  }
  const { restart, live } = pagedCalls({ watch, filter, draw });
  function search(typed) {
    const { period, since, until } = values;
    values = { period, since, until, ...Object.fromEntries(Object.entries(typed).map(([name, value]) => [name, value.trim()])) };
    history.replaceState(null, "", href("audit", values));
    restart();
  }
  function choosePeriod(period) {
    Object.assign(values, period);
    filters.requestSubmit();
  }

  const onchange = () => filters.requestSubmit();
  const exact = Object.entries(EXACT).map(([name, label]) => field(label, h("input", { name, value: values[name], spellcheck: "false" })));
  const toggle = ([name, label]) => h("label.check", h("input", { type: "checkbox", name, value: "true", checked: Boolean(values[name]), onchange }), label);
  const filters = form(
    "form.filters",
    search,
    h("input", { type: "search", name: "search", value: values.search ?? values.text, placeholder: "A command, path, audit id, sandbox or agent  ( / )", "aria-label": "Search" }),
    select("decision", DECISIONS, values.decision, { "aria-label": "Decision", onchange }),
    periodPicker(values, choosePeriod, "All time"),
    h("button.primary", "Search"),
    h(".tools.switches", live, Object.entries(SWITCHES).map(toggle)),
    h("details", { open: Object.keys(EXACT).some((name) => values[name]) }, h("summary", "More filters"), h(".fields", exact)),
  );
  const verifier = mayEverywhere("readAudit") && button("Verify the log", verify);
  return [heading("Audit log", "Every decision, recorded before it took effect.", exports, verifier), h(".stack", filters, results)];
}

async function verify() {
  const body = h("div", { "aria-live": "polite" }, h("p.soft", "Recomputing every chain…"));
  dialog("box", "Verification", body);
  try {
    const found = await get("/v1/audit/verification");
    const breaks = found.breaks.map(({ chain, seq, problem }) => h("p.problem", `Chain ${chain}, position ${seq}: ${problem}`));
    const counts = facts({
      Records: number(found.records),
      Checkpoints: `${number(found.checkpoints)}, of which ${number(found.outside)} from outside the database`,
      "Not yet signed": number(found.unsigned),
      "Kept from": found.kept_from,
    });
    fill(body, breaks.length ? h("h3.failed", "The log has been tampered with") : h("h3", "The log is whole"), breaks, counts);
  } catch (error) {
    fill(body, h("p.problem", error.message));
  }
}
