// The period that a page is about. A date range goes into the address as two instants, so a link means the same in every zone.

import { field, h, select } from "./dom.js";

const ROLLING = { "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", "365d": "Last year" };
/** Each with its length in months. */
const CALENDAR = { month: ["Last month", 1], quarter: ["Last quarter", 3] };

/** `since` and `until` for the API, from an address's `period` or its own two. */
export function bounds({ period, since, until }) {
  if (since || until || !Object.hasOwn(ROLLING, period)) return { since, until };
  const hours = parseInt(period) * (period.endsWith("d") ? 24 : 1);
  return { since: new Date(Date.now() - hours * 3_600_000).toISOString() };
}

/** `choose` gets the new `period`, `since` and `until`. `unbounded` names the choice of no period, if there is one. */
export function periodPicker(values, choose, unbounded) {
  const isRange = Boolean(values.since || values.until);
  const calendar = Object.fromEntries(Object.entries(CALENDAR).map(([name, [label]]) => [name, label]));
  const options = { ...(unbounded && { "": unbounded }), ...ROLLING, ...calendar, range: "Between dates" };
  const [from, to] = [dateInput(values.since, 0), dateInput(values.until, -1)];
  const dates = h("span.tools.dates", { hidden: !isRange, onchange: chooseDates }, field("From", from), field("To", to));
  const presets = select("", options, isRange ? "range" : (values.period ?? ""), { "aria-label": "Period", onchange: choosePreset });

  function choosePreset() {
    if (Object.hasOwn(CALENDAR, presets.value)) {
      const [months, now] = [CALENDAR[presets.value][1], new Date()];
      const end = now.getMonth() - (now.getMonth() % months);
      [from.value, to.value] = [new Date(now.getFullYear(), end - months), new Date(now.getFullYear(), end, 0)].map(day);
      presets.value = "range";
    }
    dates.hidden = presets.value !== "range";
    if (dates.hidden) choose({ period: presets.value, since: "", until: "" });
    else chooseDates();
  }
  function chooseDates() {
    // A year that is still being typed is a valid date too.
    if ((from.value || to.value) && from.validity.valid && to.validity.valid) choose({ period: "", since: midnight(from.value, 0), until: midnight(to.value, 1) });
  }
  return h("span.tools.period", presets, dates);
}

const day = (time) => [time.getFullYear(), time.getMonth() + 1, time.getDate()].map((part) => String(part).padStart(2, "0")).join("-");

/** `until` is exclusive, so its last day is a moment earlier. */
function dateInput(instant, milliseconds) {
  const time = Date.parse(instant) + milliseconds;
  return h("input", { type: "date", min: "2000-01-01", max: "9999-01-01", value: time ? day(new Date(time)) : "" });
}

function midnight(date, daysLater) {
  const [year, month, day] = date.split("-").map(Number);
  return date && new Date(year, month - 1, day + daysLater).toISOString();
}
