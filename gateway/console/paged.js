// Calls, newest first: live at first, and then older ones by cursor.

import { get } from "./api.js";
import { button, h } from "./dom.js";

/** `filter` gives the search, and `draw` gets the calls so far and the button for older ones. */
export function pagedCalls({ watch, filter, draw, size = 100 }) {
  const live = h("input", { type: "checkbox", checked: true, onchange: () => live.checked && restart() });
  let [shown, wantsOlder, search] = [null, false, 0];

  async function load() {
    if (shown && !live.checked && !wantsOlder) return shown;
    const [before, turn] = [wantsOlder ? shown : null, search];
    const asked = before?.asked ?? filter();
    const { items, next } = await get("/v1/audit/calls", { ...asked, after: before?.next, limit: size });
    // The time bounds stay with the pages, but they are no change to draw.
    const loaded = Object.defineProperty({ items: [...(before?.items ?? []), ...items], next }, "asked", { value: asked });
    return turn === search || !shown ? loaded : shown;
  }
  const refresh = watch(2, load, (calls) => {
    [shown, wantsOlder] = [calls, false];
    draw(calls.items, calls.next && button("Show older calls", older));
  });

  // New calls would push the older ones along, so the list holds still from here on.
  function older() {
    [live.checked, wantsOlder] = [false, true];
    search++;
    refresh();
  }
  function restart() {
    [shown, wantsOlder] = [null, false];
    search++;
    refresh();
  }
  return { restart, live: h("label.check", live, "Live") };
}
