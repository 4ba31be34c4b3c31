// One agent, fleet or member of a fleet: its entry, sandboxes, rights and exceptions.

import { get, list } from "../api.js";
import { agentLink, card, facts, fill, h, heading, href, number, shortAgent, table, time } from "../dom.js";
import { may } from "../session.js";
import { activeAgents, controls, standing } from "./agent-controls.js";
import { sandboxTable } from "./sandboxes.js";

const chips = (words) => words.map((word) => h("span.chip", word));

export default function agent({ values: { id }, watch }) {
  const [about, tools, sandboxes, members] = [h(".halves"), h("span.tools"), card(""), h("div")];
  const refresh = watch(5, () => get(`/v1/agents/${encodeURIComponent(id)}/rights`), ({ entry, may: actions, rights }) => {
    fill(about, card("Registration", registration(id, entry)), rights && card("Rights under today's policies", rightsOf(rights)));
    fill(tools, may("readAudit") && !id.endsWith("*") && h("a.button", { href: href("audit", { agent: id }) }, "Its calls"), controls({ ...entry, id, may: actions }, refresh));
  });
  watch(5, () => list("/v1/sandboxes", { agent: id }, 200), (found) => fill(sandboxes, h("h2", "Sandboxes"), found.length ? sandboxTable(found) : h("p.soft", "It has none.")));
  if (id.endsWith("*") && may("readAudit")) {
    watch(60, activeAgents, (rows) => {
      const own = rows.filter((row) => row.agent.startsWith(id.slice(0, -1)));
      const columns = { Member: (row) => agentLink(row.agent), Allowed: (row) => number(row.allowed), Denied: (row) => number(row.denied), "Last call": (row) => time(row.last) };
      fill(members, own.length > 0 && card("Busiest members in 30 days", table(columns, own.slice(0, 100))));
    });
  }
  return [heading(shortAgent(id), h("span.mono", id), tools), h(".stack", about, sandboxes, members)];
}

function registration(id, entry) {
  return facts({
    Status: standing(entry),
    "Member of": entry.id !== id && agentLink(entry.id),
    Owner: entry.owner || h("span.failed", "no owner"),
    Purpose: entry.purpose,
    Groups: chips(entry.groups),
    Risk: entry.risk,
    Templates: chips(entry.templates),
    Expires: entry.expires && time(entry.expires),
    "Last seen": entry.id === id && time(entry.last_seen),
  });
}

function rightsOf({ actions, with_approval: withApproval, hosts, permits, exceptions, observed }) {
  const exception = ({ id, rule, expires, owner, reason }) => h("div", h("b", id), ` lifts ${rule} until `, time(expires), h("small", `${owner}: ${reason}`));
  return facts({
    Mode: observed && "Observed: refusals are recorded, and not enforced",
    Actions: chips(actions),
    "With approval": chips(withApproval),
    Hosts: hosts ? (hosts.length ? chips(hosts) : "none") : "every host",
    Permits: chips(permits),
    Exceptions: exceptions.length ? exceptions.map(exception) : "none",
  });
}
