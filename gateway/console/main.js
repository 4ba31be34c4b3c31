// Signs in, draws the frame, and shows the page that the address names.

import { get, list, query, send } from "./api.js";
import { button, card, empty, field, fill, form, h, href } from "./dom.js";
import { forget, identify, may, person } from "./session.js";
import agents from "./views/agents.js";
import alerts from "./views/alerts.js";
import approvals from "./views/approvals.js";
import audit from "./views/audit.js";
import overview from "./views/overview.js";
import playground from "./views/playground.js";
import policies from "./views/policies.js";
import reports from "./views/reports.js";
import sandboxes from "./views/sandboxes.js";
import terminal from "./views/terminal.js";

/** Each page's title, view, and the actions of which a person's role must permit one. */
const PAGES = {
  overview: ["Overview", overview, "readAudit"],
  audit: ["Audit log", audit, "readAudit"],
  alerts: ["Alerts", alerts, "readAudit"],
  approvals: ["Approvals", approvals, "readAudit", "decideApprovals"],
  agents: ["Agents", agents, "readRegistry"],
  sandboxes: ["Sandboxes", sandboxes, "readRegistry"],
  policies: ["Policies", policies, "readPolicies"],
  playground: ["Playground", playground, "readPolicies"],
  reports: ["Reports", reports, "readAudit"],
};

const main = h("main", { tabindex: -1 });
const trouble = h("p.problem.banner", { role: "alert" });
const stalePolicies = h("p.problem.banner", { role: "alert" });
/** For a page's link: the list that it counts. */
const COUNTS = { approvals: ["/v1/approvals", { status: "pending" }], alerts: ["/v1/alerts", { status: "open" }] };
const brand = () => h(".brand", h("img", { src: "/console/icon.svg", alt: "" }), "Sandgate");
const AIMING_MS = 3000;
let visit = new AbortController();
/** When the pointer last moved over a row. */
let aimed = -Infinity;

async function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  try {
    if (token) {
      history.replaceState(null, "", "/");
      await signIn(token);
    }
    await identify();
    drawFrame();
    show();
  } catch (error) {
    await drawSignIn(token || error.status !== 401 ? error.message : "");
  }
}

const signIn = (token) => send("POST", "/auth/session", undefined, { Authorization: `Bearer ${token.trim()}` });

async function drawSignIn(problem) {
  forget();
  visit.abort();
  const { oidc, failure } = await get("/auth/methods").catch(() => ({}));
  const token = h("input", { name: "token", type: "password", required: true, autocomplete: "off" });
  const byToken = form("form", ({ token }) => signIn(token).then(start), field("Admin token", token), h("button.primary", "Sign in"));
  const byIssuer = oidc && h("a.button", { href: `/auth/login${query({ next: location.hash })}` }, "Sign in with single sign-on");
  const hint = h("p.soft", "Trying it out? Open the link that ", h("code", "sandgate dev"), " printed.");
  fill(document.body, h("main.sign-in", card("", brand(), h("h1", "Sign in"), h("p.problem", failure ?? problem), byIssuer, byToken, hint)));
  token.focus();
}

function drawFrame() {
  const link = ([name, [title]]) => h("a", { href: href(name), "data-page": name }, title, name in COUNTS && h("span.count"));
  const signOut = () => send("DELETE", "/auth/session").then(start);
  const footer = h("footer", h("p", "Signed in as ", h("b", person().name)), button("Switch theme", switchTheme), button("Sign out", signOut));
  const aside = h("aside", brand(), h("nav", { "aria-label": "Pages" }, permitted().map(link)), footer);
  fill(document.body, button("Skip to content", () => main.focus(), "skip"), aside, h(".page", main), h(".banners", stalePolicies, trouble));
}

const permitted = () => Object.entries(PAGES).filter(([, [, , ...actions]]) => actions.some(may));

function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, search] = location.hash.slice(2).split("?");
  const [name, page] = [...permitted(), ["terminal", ["", terminal]]].find(([name]) => name === path) ?? permitted()[0] ?? [];
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  document.querySelectorAll("nav a").forEach((link) => (link.ariaCurrent = link.dataset.page === name ? "page" : null));
  fill(trouble);
  if (!page) return fill(main, empty("You have no role here", h("p", "Ask an administrator to put you in a group that has one.")));

  const watch = (...how) => keepFresh(signal, ...how);
  const values = Object.fromEntries(new URLSearchParams(search));
  fill(main, page[1]({ values, watch }));
  const watchFrame = (...how) => watch(...how, { steady: true });
  for (const [name] of permitted().filter(([name]) => name in COUNTS)) {
    watchFrame(3, () => list(...COUNTS[name], 99), ({ length }) => fill(document.querySelector(`[data-page=${name}] .count`), length > 0 && length));
  }
  if (may("readPolicies")) watchFrame(5, () => get("/v1/policies/status").then(failedReloads), (words) => fill(stalePolicies, words));
  // A role can change during a session.
  const role = JSON.stringify(person());
  watchFrame(5, () => get("/v1/me"), (now) => JSON.stringify(now) !== role && start());
}

function failedReloads({ replicas }) {
  const failed = replicas.filter((replica) => replica.problem);
  return failed.length > 0 && `${failed.length} of ${replicas.length} replicas could not reload the policies, and decide by the last good ones: ${failed[0].problem.split("\n")[0]}`;
}

/** Drawing would take away the button that an open dialog gives the focus back to, the text being selected, or the row being aimed at. */
const isInUse = () => document.querySelector("dialog[open]") || !getSelection().isCollapsed || performance.now() - aimed < AIMING_MS;

/**
 * Loads every so often while the page is in view, and draws what has changed. Returns a way to load at once.
 * A `steady` drawing leaves in place what the person is using, so it need not wait for them.
 */
function keepFresh(signal, seconds, load, draw, { steady = false } = {}) {
  let [shown, timer, latest, failed] = [null, null, 0, false];
  async function refresh(asked = true) {
    const turn = ++latest;
    clearTimeout(timer);
    if (signal.aborted) return;
    const busy = document.hidden || (!steady && isInUse());
    if (asked || !busy) {
      const outcome = await load().then((data) => ({ data }), (error) => ({ error }));
      if (signal.aborted || turn !== latest) return;
      if (failed || outcome.error) fill(trouble, outcome.error?.message);
      failed = Boolean(outcome.error);
      const text = JSON.stringify(outcome.data);
      if (!failed && (asked || text !== shown)) draw(outcome.data);
      shown = text;
    }
    timer = setTimeout(refresh, seconds * 1000, false);
  }
  refresh();
  return refresh;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = dataset.theme = isDark ? "light" : "dark";
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#token=")) return start();
  if (!person()) return start();
  show();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("signed-out", () => person() && drawSignIn("Your session has ended."));
addEventListener("pointermove", ({ target }) => target.closest("tbody, .timeline") && (aimed = performance.now()));
// The second click of a double-click may land on whatever the first has brought up.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation()), { capture: true });
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
start();
