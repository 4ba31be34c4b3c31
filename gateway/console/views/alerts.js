import { list, post } from "../api.js";
import { agentLink, badge, card, empty, facts, field, fill, form, h, heading, href, line, number, sandboxLink, table, time } from "../dom.js";
import { steadyList } from "../steady.js";

export default function alerts({ watch }) {
  const [acknowledged, tallies, past] = [new Map(), new Map(), h("div")];
  const tally = (alert) => fill(tallies.get(alert.id) ?? tallies.set(alert.id, h("span")).get(alert.id), `${number(alert.count)}, the last at `, time(alert.last_seen));
  const open = steadyList({
    draw: (alert) => alertCard(alert, tally(alert), ({ comment }) => post(`/v1/alerts/${alert.id}/acknowledge`, { comment: comment || null }).then(() => refresh())),
    ending: ({ id }) => `Acknowledged by ${acknowledged.get(id)?.by ?? "a colleague"}`,
    none: card("", nothingOpen()),
  });
  const load = () => Promise.all([list("/v1/alerts", { status: "open", may: true }, 200), list("/v1/alerts", { status: "acknowledged" }, 50)]);
  const refresh = watch(3, load, ([current, done]) => {
    for (const alert of done) acknowledged.set(alert.id, alert.acknowledged);
    current.forEach(tally);
    open.update(current.toReversed());
    fill(past, done.length > 0 && card("Acknowledged", history(done)));
  }, { steady: true });
  return [heading("Alerts", "What rules and the gateway have raised. A loop makes one."), h(".stack", open.element, past)];
}

const record = (id, label) => h("a", { href: href("audit", { id, polls: true }) }, label);

function alertCard(alert, tally, acknowledge) {
  const about = facts({
    Times: tally,
    Call: [badge(alert.decision), " ", record(alert.record, `the first ${alert.action}`)],
    Agent: agentLink(alert.agent),
    Sandbox: sandboxLink(alert.sandbox),
  });
  const answer = form("form.answer", acknowledge, field("Comment", h("input", { name: "comment", maxlength: 250 })), h("button.primary", "Acknowledge"));
  return h("article.card.request", h("h2", h("span", badge(alert.severity), " ", alert.rule), time(alert.time)), h("pre", alert.summary), about, alert.may.includes("acknowledgeAlerts") && answer);
}

function history(alerts) {
  const columns = {
    Raised: (alert) => time(alert.time),
    Severity: (alert) => badge(alert.severity),
    Rule: (alert) => record(alert.record, alert.rule),
    Agent: (alert) => agentLink(alert.agent),
    Call: (alert) => h("code.clip", line(alert.summary)),
    By: ({ acknowledged }) => [acknowledged.by, acknowledged.comment && h("small", acknowledged.comment)],
  };
  return table(columns, alerts);
}

const nothingOpen = () => empty("No alert is open", h("p", "A rule raises one when it carries ", h("code", '@alert("high")'), "."));
