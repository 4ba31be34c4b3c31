import { get, list, rowsOf } from "../api.js";
import { callTable } from "../calls.js";
import { legend, ranking, total, trend } from "../charts.js";
import { agentLink, card, copyable, dialog, empty, fill, h, heading, href, number, shortAgent, table } from "../dom.js";
import { bounds, periodPicker } from "../period.js";

export default function overview({ values, watch }) {
  const body = h(".stack");
  let chosen = { period: "24h", ...values };
  async function load() {
    const report = await get("/v1/audit/reports/overview", { ...bounds(chosen), utc_offset: -new Date().getTimezoneOffset() });
    // Every figure and link is for the very calls that the report counted.
    const counted = { since: report.since, until: report.until, agents_only: true };
    const others = [list("/v1/audit/calls", { ...counted, decision: "deny" }, 5), get("/v1/audit/reports/would-refuse", counted)];
    return [report, counted, ...(await Promise.all(others))];
  }
  const refresh = watch(30, load, (loaded) => fill(body, draw(...loaded)));
  function choose(period) {
    history.replaceState(null, "", href("overview", (chosen = period)));
    refresh();
  }
  return [heading("Overview", "What agents did in their sandboxes, and what policy stopped.", periodPicker(chosen, choose)), body];
}

function draw(report, counted, refused, unenforced) {
  const [agents, rules, hosts] = ["activity", "refusals", "destinations"].map((name) => rowsOf(report, name));
  const sum = (column) => agents.reduce((sum, agent) => sum + agent[column], 0);
  const search = (filter) => href("audit", { ...filter, ...counted, polls: true });
  const calls = agents.reduce((sum, agent) => sum + total(agent), 0);
  const figure = (name, value, note, opens) => h("a.card.figure", { ...opens, "data-key": name }, h("span", name), h("b", number(value)), h("small", note));
  function listAgents(event) {
    event.preventDefault();
    dialog("box", "Agents at work", table({ Agent: (row) => agentLink(row.agent), Calls: (row) => h("a", { href: search({ agent: row.agent }) }, number(total(row))) }, agents));
  }
  const figures = h(
    ".figures",
    figure("Calls", calls, `${number(sum("commands"))} commands run`, { href: search() }),
    figure("Denied", sum("denied"), `${((100 * sum("denied")) / (calls || 1)).toFixed(1)}% of calls`, { href: search({ decision: "deny" }) }),
    figure("Asked for approval", sum("asked"), "calls that were left waiting", { href: search({ decision: "ask" }) }),
    figure("Agents at work", agents.length, `${number(sum("sandboxes"))} sandboxes made`, { href: href("agents"), onclick: listAgents }),
  );
  if (!calls) return [figures, card("", firstSteps())];

  const top = (title, rows, none, name, filter) => card(title, rows.length ? ranking(rows, name, (row) => search(filter(row))) : h("p.soft", none));
  const wouldRefuse = rowsOf(unenforced, "would-refuse");
  return [
    figures,
    card(["Calls over time", legend()], trend(report.trend)),
    h(
      ".thirds",
      top("Busiest agents", agents, "", (row) => shortAgent(row.agent), ({ agent }) => ({ agent })),
      top("Refusals by rule", rules, "Nothing was refused.", (row) => row.rule, ({ rule }) => ({ rule })),
      top("Destinations", hosts, "No host was named or reached.", (row) => row.host, ({ host }) => ({ host })),
      wouldRefuse.length > 0 && top("Would have been refused", wouldRefuse, "", (row) => row.rule, ({ rule }) => ({ rule, would_refuse: true })),
    ),
    refused.length > 0 && card("Latest denials", callTable(refused)),
  ];
}

function firstSteps() {
  return empty(
    "No calls in this period",
    h("p", "An agent keeps its provider's SDK. Register it, and start it with the gateway's variables:"),
    copyable("sandgate agents register spiffe://YOUR-DOMAIN/agent/NAME --owner TEAM\nsandgate run --agent spiffe://YOUR-DOMAIN/agent/NAME -- python agent.py"),
    h("p", "Under ", h("code", "sandgate dev"), " it is enough to ", h("code", "source .sandgate/env"), ". Meanwhile, ", h("a", { href: href("playground") }, "try a command against your policies"), "."),
  );
}
