import { PERIODS, query, since } from "../api.js";
import { card, h, heading, href, select } from "../dom.js";

const REPORTS = {
  evidence: ["Evidence pack", "Every report and a check of the log, mapped to SOC 2, ISO 27001 and HIPAA controls."],
  access: ["Access review", "Who may do what, permits that go unused, and agents with no owner."],
  people: ["People", "Who can administer the gateway, and what their roles let them do."],
  activity: ["Activity by agent", "Calls, commands and sandboxes, with a chart over time."],
  refusals: ["Refusals by rule", "Which rules stop calls, and how many agents meet each."],
  "would-refuse": ["What would have been refused", "Calls that observe mode or shadow mode let through, by rule."],
  destinations: ["Destinations", "The hosts that commands named or reached."],
  usage: ["Usage and cost", "Sandbox hours by provider, priced from the config."],
};

export default function reports({ values: { period = "30d" } }) {
  const choose = ({ target }) => (location.hash = href("reports", { period: target.value }));
  function report([name, [title, about]]) {
    const link = (form) => {
      const address = `/v1/audit/reports/${name}.${form}${query({ since: since(period) })}`;
      return h("a.button", { href: address, download: `sandgate-${name}.${form}`, "aria-label": `${title} as ${form}` }, form.toUpperCase());
    };
    return card(title, h("p.soft", about), h(".tools", ["html", "csv", "json"].map(link)));
  }
  const periods = select("period", PERIODS, period, { "aria-label": "Period", onchange: choose });
  return [heading("Reports", "Files to hand to an auditor.", periods), h(".thirds", Object.entries(REPORTS).map(report))];
}
