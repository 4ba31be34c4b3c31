import { query } from "../api.js";
import { card, fill, h, heading, href } from "../dom.js";
import { bounds, periodPicker } from "../period.js";
import { may, mayEverywhere } from "../session.js";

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

export default function reports({ values }) {
  const cards = h(".thirds");
  const isWhole = mayEverywhere("readAudit") && may("readPolicies");
  const isOffered = ([name]) => ({ evidence: isWhole, people: isWhole, access: may("readPolicies") && may("readRegistry") })[name] ?? true;
  function draw(period) {
    function report([name, [title, about]]) {
      const link = (form) => {
        const address = `/v1/audit/reports/${name}.${form}${query(bounds(period))}`;
        return h("a.button", { href: address, download: `sandgate-${name}.${form}`, "aria-label": `${title} as ${form}` }, form.toUpperCase());
      };
      return card(title, h("p.soft", about), h(".tools", ["html", "csv", "json"].map(link)));
    }
    fill(cards, Object.entries(REPORTS).filter(isOffered).map(report));
  }
  function choose(period) {
    history.replaceState(null, "", href("reports", period));
    draw(period);
  }
  const first = { period: "30d", ...values };
  draw(first);
  return [heading("Reports", "Files to hand to an auditor.", periodPicker(first, choose)), cards];
}
