// Signs in, draws the frame, and shows the page that the address names.

import { get, list, send } from "./api.js";
import { button, card, empty, field, fill, form, h, href } from "./dom.js";
import agents from "./views/agents.js";
import approvals from "./views/approvals.js";
import audit from "./views/audit.js";
import overview from "./views/overview.js";
import playground from "./views/playground.js";
import reports from "./views/reports.js";
import sandboxes from "./views/sandboxes.js";

/** Each page's title, view, and the actions of which a person's role must permit one. */
const PAGES = {
  overview: ["Overview", overview, "readAudit"],
  audit: ["Audit log", audit, "readAudit"],
  approvals: ["Approvals", approvals, "readAudit", "decideApprovals"],
  agents: ["Agents", agents, "readRegistry"],
  sandboxes: ["Sandboxes", sandboxes, "readRegistry"],
  playground: ["Playground", playground, "readPolicies"],
  reports: ["Reports", reports, "readAudit"],
};

const main = h("main", { tabindex: -1 });
const trouble = h("p.problem.banner", { role: "alert" });
const waiting = h("span.count");
const brand = () => h(".brand", h("img", { src: "/console/icon.svg", alt: "" }), "Sandgate");
let me = null;
let visit = new AbortController();

async function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  try {
    if (token) {
      history.replaceState(null, "", "/");
      await signIn(token);
    }
    me = await get("/v1/me");
    drawFrame();
    show();
  } catch (error) {
    await drawSignIn(token || error.status !== 401 ? error.message : "");
  }
}

const signIn = (token) => send("POST", "/auth/session", undefined, { Authorization: `Bearer ${token.trim()}` });

async function drawSignIn(problem) {
  me = null;
  visit.abort();
  const { oidc } = await get("/auth/methods").catch(() => ({}));
  const token = h("input", { name: "token", type: "password", required: true, autocomplete: "off" });
  const byToken = form("form", ({ token }) => signIn(token).then(start), field("Admin token", token), h("button.primary", "Sign in"));
  const byIssuer = oidc && h("a.button", { href: "/auth/login" }, "Sign in with single sign-on");
  const hint = h("p.soft", "Trying it out? Open the link that ", h("code", "sandgate dev"), " printed.");
  fill(document.body, h("main.sign-in", card("", brand(), h("h1", "Sign in"), h("p.problem", problem), byIssuer, byToken, hint)));
  token.focus();
}

function drawFrame() {
  const link = ([name, [title]]) => h("a", { href: href(name), "data-page": name }, title, name === "approvals" && waiting);
  const signOut = () => send("DELETE", "/auth/session").then(start);
  const footer = h("footer", h("p", "Signed in as ", h("b", me.name)), button("Switch theme", switchTheme), button("Sign out", signOut));
  const aside = h("aside", brand(), h("nav", { "aria-label": "Pages" }, permitted().map(link)), footer);
  fill(document.body, button("Skip to content", () => main.focus(), "skip"), aside, h(".page", trouble, main));
}

const permitted = () => Object.entries(PAGES).filter(([, [, , ...actions]]) => actions.some((action) => me.actions.includes(action)));

function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, search] = location.hash.slice(2).split("?");
  const [name, page] = permitted().find(([name]) => name === path) ?? permitted()[0] ?? [];
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  document.querySelectorAll("nav a").forEach((link) => (link.ariaCurrent = link.dataset.page === name ? "page" : null));
  fill(trouble);
  if (!page) return fill(main, empty("You have no role here", h("p", "Ask an administrator to put you in a group that has one.")));

  const watch = (...how) => keepFresh(signal, ...how);
  const values = Object.fromEntries(new URLSearchParams(search));
  fill(main, page[1]({ values, watch, may: (action) => me.actions.includes(action) }));
  if (permitted().some(([name]) => name === "approvals")) {
    watch(3, () => list("/v1/approvals", { status: "pending" }, 99), (pending) => fill(waiting, pending.length > 0 && pending.length));
  }
}

/** Loads every so often while the page is in view, and draws what has changed. Returns a way to load at once. */
function keepFresh(signal, seconds, load, draw) {
  let [shown, timer, latest, failed] = [null, null, 0, false];
  async function refresh(asked = true) {
    const turn = ++latest;
    clearTimeout(timer);
    if (signal.aborted) return;
    // Drawing would take away the button that an open dialog gives the focus back to, or the text being selected.
    const busy = document.hidden || document.querySelector("dialog[open]") || !getSelection().isCollapsed;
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
  if (!me) return;
  show();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("signed-out", () => me && drawSignIn("Your session has ended."));
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
start();
