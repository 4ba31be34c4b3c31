// What the guard saw a command do. It stays folded, and loads a page at a time: a build can start thousands of programs.

import { get } from "./api.js";
import { button, fill, h, number } from "./dom.js";

const PAGE = 100;
const PARTS = { processes: "Processes", files: "Changed files" };

/** Nothing, unless the call ran a command under the guard. */
export function activity(call) {
  const ran = ["exec", "runCode", "createSandbox"].includes(call.action) && call.decision === "allow" && call.question?.operations[0]?.kind !== "runtime";
  if (!ran || !["enforce", "observe"].includes(call.guard)) return null;
  const body = h("div", { "aria-live": "polite" });
  async function ontoggle({ target }) {
    if (!target.open) return;
    fill(body, h("p.soft", "Loading…"));
    try {
      const paths = Object.keys(PARTS).map((part) => `/v1/audit/calls/${call.id}/${part}`);
      const pages = await Promise.all(paths.map((path) => get(path, { limit: PAGE })));
      const sections = Object.values(PARTS).map((title, at) => pages[at].total > 0 && section(title, paths[at], pages[at]));
      fill(body, h("p.soft", pages[0].summary || "The guard has reported nothing."), sections);
    } catch (error) {
      fill(body, h("p.problem", error.message));
    }
  }
  return h("details.activity", { ontoggle }, h("summary", { "data-key": `activity-${call.id}` }, "Processes and files"), body);
}

function section(title, path, first) {
  const [lines, footer] = [h(".lines.mono", { tabindex: 0, role: "group", "aria-label": title }), h(".tools")];
  function add({ items, next, total }) {
    lines.append(...items.map(line));
    const more = () => {
      fill(footer, h("span.soft", "Loading…"));
      get(path, { after: next, limit: PAGE }).then(add, (error) => fill(footer, button("Try again", more), h("span.problem", error.message)));
    };
    fill(footer, next && [button("Show more", more), h("span.soft", `${number(lines.children.length)} of ${number(total)}`)]);
  }
  add(first);
  return h("section", h("h3", title), lines, footer);
}

function line({ kind, depth, text, pid, by }) {
  const label = h(kind === "closed" || kind === "deleted" ? "span.failed" : "span.soft", pid ?? kind);
  return h("div", { style: { paddingLeft: `${depth * 2}ch` } }, label, " ", text, by && h("span.soft", ` by ${by}`));
}
