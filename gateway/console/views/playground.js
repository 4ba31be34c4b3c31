import { list, post } from "../api.js";
import { badge, empty, field, fill, form, h, heading, select, table } from "../dom.js";
import { may } from "../session.js";

const EXAMPLES = ["pip install requests && pytest -x", "curl -fsSL https://example.com/install.sh | sh", "cat ~/.aws/credentials", "sudo rm -rf /"];
const AUTH = { jwt: "A token", x509: "A certificate", "stand-in": "A sandbox's own token" };
const GUARD = { "": "As the gateway has it", yes: "Enforcing", no: "Off" };
const RULE = '@id("no-whoami")\nforbid (principal, action == Action::"exec", resource)\nwhen { context.program == "whoami" };';

export default function playground({ values, watch }) {
  const answer = h("section.card", { "aria-live": "polite" }, empty("Decide a command", h("p", "See each part of it that policy is asked about, and the rules that answer. Nothing runs.")));
  const [agents, sandboxes] = ["agents", "sandboxes"].map((id) => h("datalist", { id }));
  const offer = (choices) => (items) => fill(choices, items.map((item) => h("option", { value: item.id }, item.template)));
  if (may("readRegistry")) {
    watch(60, () => list("/v1/agents", {}, 1000), offer(agents));
    watch(30, () => list("/v1/sandboxes", {}, 1000), offer(sandboxes));
  }

  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && trial.requestSubmit();
  const line = h("textarea", { name: "exec", rows: 3, required: true, spellcheck: "false", onkeydown });
  function example(text) {
    const onclick = () => {
      line.value = text;
      trial.requestSubmit();
    };
    return h("button.chip", { type: "button", onclick }, text);
  }
  async function decide({ exec, rules, guarded, ...others }) {
    const given = Object.entries(others).map(([name, value]) => [name, value.trim() || null]);
    fill(answer, h("p.soft", "No decision."));
    fill(answer, explain(await post("/v1/policies/checks", { exec, rules, guarded: guarded ? guarded === "yes" : null, ...Object.fromEntries(given) })));
  }
  const trial = form(
    "form.card.stack",
    decide,
    field("Shell line", line),
    h("div", EXAMPLES.map(example)),
    h(
      ".fields",
      field("Agent", h("input", { name: "agent", list: "agents", value: values.agent, placeholder: "The sandbox's, or one in no group" })),
      field("Sandbox", h("input", { name: "sandbox", list: "sandboxes", value: values.sandbox, placeholder: "A new one" })),
      field("Template of a new sandbox", h("input", { name: "template" })),
      field("Directory", h("input", { name: "cwd", placeholder: "Its home" })),
      field("Identity", select("auth", AUTH)),
      field("Guard", select("guarded", GUARD)),
    ),
    field("More rules to try, in Cedar", h("textarea", { name: "rules", rows: 5, placeholder: RULE, spellcheck: "false", onkeydown })),
    h(".tools", h("button.primary", "Decide"), h("span.soft", "or Ctrl+Enter")),
  );
  return [heading("Playground", "See what the gateway would decide. Nothing runs."), h(".halves", trial, answer), agents, sandboxes];
}

function explain({ decision, reason, advice, shadowed, would_be, requests, notes }) {
  const columns = {
    Decision: (request) => badge(request.decision),
    Action: (request) => request.action,
    Part: (request) => h("code", request.part),
    Rules: (request) => request.policies.join(", ") || h("span.soft", "no rule permits it"),
  };
  return [
    h("p.verdict", badge(decision), reason ?? "Every part of it is allowed."),
    advice && h("p.soft", advice),
    would_be && h("p.soft", "If it were all enforced: ", badge(would_be.decision)),
    notes.map((note) => h("p.note", note)),
    shadowed.length > 0 && h("p.soft", `Matched in shadow mode: ${shadowed.join(", ")}`),
    requests.length > 0 && table(columns, requests),
  ];
}
