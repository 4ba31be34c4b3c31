import { PERIODS, get, list, query, since } from "../api.js";
import { callTable } from "../calls.js";
import { button, card, dialog, empty, facts, field, fill, form, h, heading, href, number, select } from "../dom.js";

const DECISIONS = { "": "Any decision", allow: "Allowed", ask: "Asked", deny: "Denied" };
const EXACT = { agent: "Agent", group: "Group", person: "Person", provider: "Provider", sandbox: "Sandbox", action: "Action", rule: "Rule", host: "Host", id: "Audit id", parent: "Part of" };
const PAGE = 100;

export default function audit({ values, watch }) {
  const [results, exports] = [card(""), h("span.tools")];
  let wanted = PAGE;
  const filter = () => {
    const { period, ...rest } = values;
    return { ...rest, since: since(period) };
  };
  const live = h("input", { type: "checkbox", checked: true });
  let shown = null;
  const load = async () => (shown && !live.checked ? shown : list("/v1/audit/calls", filter(), wanted));
  const refresh = watch(2, load, (calls) => {
    shown = calls;
    const more = calls.more && button("Show older calls", () => reload(wanted + PAGE));
    fill(results, calls.length ? [callTable(calls), more] : empty("No calls match", h("p", "Widen the search, or wait: new calls appear here as they are decided.")));
    const link = (format, name) => h("a.button", { href: `/v1/audit/exports/${format}${query(filter())}`, download: true, "data-key": format }, name);
    fill(exports, link("csv", "CSV"), link("jsonl", "JSON Lines"), link("ocsf", "OCSF"));
  });
  function reload(count) {
    [wanted, shown] = [count, null];
    refresh();
  }
  function search(typed) {
    values = Object.fromEntries(Object.entries(typed).map(([name, value]) => [name, value.trim()]));
    history.replaceState(null, "", href("audit", values));
    reload(PAGE);
  }

  const onchange = ({ target }) => target.form.requestSubmit();
  const exact = Object.entries(EXACT).map(([name, label]) => field(label, h("input", { name, value: values[name], spellcheck: "false" })));
  const filters = form(
    "form.filters",
    search,
    h("input", { type: "search", name: "text", value: values.text, placeholder: "Search commands, paths and reasons  ( / )", "aria-label": "Search" }),
    select("decision", DECISIONS, values.decision, { "aria-label": "Decision", onchange }),
    select("period", { "": "All time", ...PERIODS }, values.period, { "aria-label": "Period", onchange }),
    h("button.primary", "Search"),
    h("label.check", live, "Live"),
    h("details", { open: Object.keys(EXACT).some((name) => values[name]) }, h("summary", "More filters"), h(".fields", exact)),
  );
  return [heading("Audit log", "Every decision, recorded before it took effect.", exports, button("Verify the log", verify)), h(".stack", filters, results)];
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
    fill(body, h("h3", breaks.length ? "The log has been tampered with" : "The log is whole"), breaks, counts);
  } catch (error) {
    fill(body, h("p.problem", error.message));
  }
}
