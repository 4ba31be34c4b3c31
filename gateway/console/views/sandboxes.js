import { list } from "../api.js";
import { agentLink, badge, card, empty, fill, form, h, heading, href, number, sandboxLink, table, time } from "../dom.js";
import sandbox from "./sandbox.js";

const LONGEST = 2000;

export default function sandboxes(page) {
  if (page.values.id) return sandbox(page);
  const body = card("");
  const none = empty("No sandbox is running", h("p", "One that has ended keeps its timeline. Enter its id, or find it in the audit log."));
  page.watch(5, () => list("/v1/sandboxes", {}, LONGEST), (found) => fill(body, found.length ? sandboxTable(found) : none, found.more && h("p.soft", `These are the first ${number(LONGEST)}.`)));
  const input = h("input", { type: "search", name: "id", required: true, placeholder: "Sandbox id", "aria-label": "Sandbox id" });
  const open = form("form.tools", ({ id }) => (location.hash = href("sandboxes", { id: id.trim() })), input, h("button", "Open timeline"));
  return [heading("Sandboxes", "Those that are not known to have ended.", open), body];
}

export function sandboxTable(sandboxes) {
  const columns = {
    Sandbox: (sandbox) => sandboxLink(sandbox.id),
    State: (sandbox) => badge(sandbox.state),
    Agent: (sandbox) => agentLink(sandbox.owner),
    Provider: (sandbox) => sandbox.provider,
    Template: (sandbox) => sandbox.template,
    Network: ({ allowed_hosts: hosts }) => (hosts ? `${number(hosts.length)} hosts` : "every host"),
    Made: (sandbox) => time(sandbox.created),
  };
  return table(columns, sandboxes);
}
