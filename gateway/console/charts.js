// Bar charts of calls, split by decision.

import { h, number } from "./dom.js";

const KINDS = ["allowed", "asked", "denied"];

export const total = (counts) => KINDS.reduce((sum, kind) => sum + (counts[kind] ?? 0), 0);
const inWords = (counts) => KINDS.map((kind) => `${number(counts[kind] ?? 0)} ${kind}`).join(", ");
const pieces = (counts, side, most) =>
  KINDS.map((kind) => counts[kind] > 0 && h(`i.${kind}`, { style: { [side]: `${(100 * counts[kind]) / most}%` } }));

export const legend = () => h("p.legend", KINDS.map((kind) => h("span", h(`i.${kind}`), kind)));

export function trend({ points, step_seconds }) {
  const tallest = Math.max(2, ...points.map(total));
  const unit = Math.max(2, 10 ** Math.floor(Math.log10(tallest)));
  const top = Math.ceil(tallest / unit) * unit;
  const clock = step_seconds < 86_400 && { hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
  const style = { ...clock, ...(step_seconds >= 3600 && { month: "short", day: "numeric" }) };
  // A day starts at this zone's midnight. Across a change of the clocks that is an hour out, so a day is named by its noon.
  const label = (point) => new Date(Date.parse(point.time) + (clock ? 0 : 43_200_000)).toLocaleString([], style);
  const column = (point) => h("div", { title: `${label(point)}: ${inWords(point)}` }, pieces(point, "height", top));
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => points[Math.round(share * (points.length - 1))]);
  return h(
    ".trend",
    { role: "img", "aria-label": `Calls over time, at most ${number(tallest)} in one step` },
    h(".scale", [top, top / 2, 0].map((value) => h("span", number(value)))),
    h(".columns", points.map(column)),
    h(".ticks", ticks.map((point) => h("span", label(point)))),
  );
}

/** The first few rows as links. `name` and `link` are functions of a row. */
export function ranking(rows, name, link) {
  const most = Math.max(...rows.map(total));
  const item = (row) =>
    h("li", h("a", { href: link(row), title: inWords(row), "data-key": link(row) }, h("span", name(row)), h("b", number(total(row))), h(".bar", pieces(row, "width", most))));
  return h("ol.ranking", rows.slice(0, 5).map(item));
}
