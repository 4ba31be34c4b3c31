import { list } from "../api.js";
import { agentLink, card, copyable, empty, fill, h, heading, number, table, time } from "../dom.js";
import { may } from "../session.js";
import { activeAgents, controls, standing, standingOf } from "./agent-controls.js";
import agent from "./agent.js";

const SHOWN = 200;

export default function agents(page) {
  if (page.values.id) return agent(page);
  const body = card("");
  const search = h("input", { type: "search", placeholder: "Filter  ( / )", "aria-label": "Filter agents", oninput: filter });
  let [all, callers] = [[], null];
  const refresh = page.watch(10, () => list("/v1/agents", { may: true }, 100_000), (found) => {
    all = found;
    draw();
  });

  async function filter() {
    draw();
    if (callers || !may("readAudit")) return;
    callers = [];
    callers = (await activeAgents().catch(() => [])).map((row) => row.agent);
    draw();
  }

  /** Those with no entry of their own: any that has called lately, and the one that is typed in full. */
  function members(typed) {
    const fleets = all.filter((entry) => entry.id.endsWith("/*")).toSorted((one, other) => other.id.length - one.id.length);
    const inFull = fleets.map((fleet) => (typed.startsWith("spiffe://") ? typed : `${fleet.id.split("/", 3).join("/")}/${typed}`));
    const ids = new Set([...(callers ?? []), ...inFull.filter((id) => !/[*/]$/.test(id))]).difference(new Set(all.map((entry) => entry.id)));
    return [...ids].flatMap((id) => {
      const fleet = fleets.find((fleet) => id.startsWith(fleet.id.slice(0, -1)));
      return fleet ? [{ ...fleet, id, purpose: `A member of ${fleet.id}`, last_seen: undefined }] : [];
    });
  }

  function draw() {
    if (!all.length) return fill(body, empty("No agent is registered", copyable("sandgate agents register spiffe://YOUR-DOMAIN/agent/NAME --owner TEAM")));
    const typed = search.value.trim();
    const has = (...words) => words.join(" ").toLowerCase().includes(typed.toLowerCase());
    const entries = all.filter((agent) => has(agent.id, agent.owner, agent.purpose, standingOf(agent), ...agent.groups));
    const found = [...entries, ...(typed ? members(typed).filter((member) => has(member.id)) : [])];
    const columns = {
      Agent: (agent) => [agentLink(agent.id), h("small", agent.purpose || agent.id)],
      Status: standing,
      Owner: (agent) => agent.owner || h("span.failed", "no owner"),
      Groups: (agent) => agent.groups.map((group) => h("span.chip", group)),
      Risk: (agent) => agent.risk,
      "Last seen": (agent) => agent.last_seen !== undefined && time(agent.last_seen),
      "": (agent) => controls(agent, refresh),
    };
    const rest = found.length > SHOWN && h("p.soft", `${number(found.length - SHOWN)} more match. Narrow the filter to see them.`);
    fill(body, found.length ? table(columns, found.slice(0, SHOWN)) : empty("No agent matches"), rest);
  }
  return [heading("Agents", "Who may call, and who answers for them.", search), body];
}
