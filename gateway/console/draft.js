// The exception that would allow a refused call, with what it leaves refused and what else it changes.

import { get } from "./api.js";
import { badge, button, copyable, fill, h, line, number, table, time } from "./dom.js";

export function draft(call) {
  const place = h("section.draft", { "aria-live": "polite" }, button("Draft a rule that allows this", show, "primary"));
  async function show() {
    fill(place, h("p.soft", "Drafting and replaying…"));
    try {
      fill(place, explain(await get(`/v1/audit/calls/${call.id}/draft`)));
    } catch (error) {
      fill(place, h("p.problem", error.message));
    }
  }
  return place;
}

function explain({ edits, near_misses: misses, replay }) {
  const files = [...Map.groupBy(edits, (edit) => edit.file)];
  const change = { Time: (one) => time(one.time), Change: (one) => [badge(one.from), " → ", badge(one.to)], Call: (one) => h("code", line(one.summary)) };
  const miss = { Decision: (one) => badge(one.decision), "Differs by": (one) => one.change, Call: (one) => h("code", line(one.summary)) };
  return [
    h("h3", "The narrowest change that allows it"),
    files.map(([file, edits]) => [h("p.soft", "Add this to the end of ", h("code.file", file), " in your policy directory."), copyable(edits.map((edit) => edit.text).join("\n"))]),
    misses.length > 0 && [h("h3", "Near misses, with the change made"), h(".misses", table(miss, misses))],
    h("h3", "Replay"),
    h("p.soft", `It would change ${number(replay.changed)} of this agent's latest ${number(replay.calls)} calls in ${replay.days} days, and none of another agent's.`),
    replay.changed > 0 && table(change, replay.examples),
  ];
}
