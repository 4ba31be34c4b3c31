// The parts that pages are made of. Strings only ever become text nodes, so an agent's words cannot become markup.

import { query } from "./api.js";
import { may } from "./session.js";

/** `h("a.big", { href }, …children)`. Attributes are optional, and those that start with `on` are listeners. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replaces the children, and keeps the focus on whatever has the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...shown.map((child) => (child instanceof Node ? child : visible(String(child)))));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  return element;
}

/** Spells out the characters that would hide text or change its order. */
function visible(text) {
  return text.replace(/[^\P{Cc}\n\t]|\p{Cf}/gu, (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`);
}

export const href = (page, values) => `#/${page}${query(values)}`;
export const number = (value) => value.toLocaleString();
export const badge = (word) => h("span.badge", { "data-kind": word }, word);
export const shortAgent = (id) => id.replace(/^spiffe:\/\/[^/]+\//, "");
export const agentLink = (id) => id && h("a", { href: may("readRegistry") ? href("agents", { id }) : href("audit", { agent: id }), title: id }, shortAgent(id));
export const sandboxLink = (id) => id && h("a.mono", { href: href("sandboxes", { id }), title: id }, id);
/** For one line of a table, where a break would look like a space. */
export const line = (text) => text.replaceAll("\n", " ⏎ ");
export const empty = (title, ...more) => h(".empty", h("h3", title), ...more);
export const field = (label, control) => h("label.field", h("span", label), control);
export const card = (title, ...body) => h("section.card", title && h("h2", title), ...body);
export const button = (label, onclick, kind = "plain") => h(`button.${kind}`, { type: "button", onclick }, label);

export function time(text) {
  if (!text) return h("span.soft", "never");
  const when = new Date(text);
  const year = when.getFullYear() === new Date().getFullYear() ? {} : { year: "numeric" };
  const day = when.toDateString() === new Date().toDateString() ? {} : { ...year, month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short" };
  return h("time", { datetime: text, title: text }, when.toLocaleString([], { ...day, ...clock }));
}

export function select(name, options, chosen, attributes = {}) {
  const option = ([value, label]) => Object.assign(h("option", { selected: value === chosen }, label), { value });
  return h("select", { name, ...attributes }, Object.entries(options).map(option));
}

/** `columns` maps each heading to a function from an item to its cell. */
export function table(columns, items, kind = "plain") {
  const row = (item) => h("tr", Object.values(columns).map((cell) => h("td", cell(item))));
  const head = h("tr", Object.keys(columns).map((heading) => h("th", { scope: "col" }, heading)));
  return h(".scroll", h(`table.${kind}`, h("thead", head), h("tbody", items.map(row))));
}

/** Names and values, without those that have no value. */
export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => (Array.isArray(value) ? value.length : value || value === 0));
  return h("dl", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function heading(title, subtitle, ...tools) {
  document.title = `${title} · Sandgate`;
  return h("header.heading", h("div", h("h1", title), h("p", subtitle)), h(".tools", tools));
}

/** A form whose errors show inside it. `submit` gets its values and the button that was used, and runs once at a time. */
export function form(selector, submit, ...children) {
  const problem = h("p.problem", { role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    if (event.target.ariaBusy) return;
    event.target.ariaBusy = "true";
    fill(problem);
    try {
      await submit(Object.fromEntries(new FormData(event.target)), event.submitter);
    } catch (error) {
      fill(problem, error.message);
    }
    event.target.ariaBusy = null;
  }
  return h(selector, { onsubmit }, children, problem);
}

export function dialog(kind, title, ...body) {
  const close = () => element.close();
  const top = h("header", h("h2", title), button("Close", close));
  const element = h(`dialog.${kind}`, { "aria-label": title, onclose: () => element.remove() }, top, body);
  document.body.append(element);
  element.showModal();
  return element;
}

/** Asks before a change to the thing with this `id`. `done` redraws the page. */
export function confirm({ verb, what, id, submit, done, isGrave }, ...body) {
  async function go(values) {
    await submit(values);
    await done();
    box.close();
    document.querySelector(`[data-key="${CSS.escape(id)}"]`)?.focus();
  }
  const buttons = h(".tools", h(isGrave ? "button.danger" : "button.primary", verb), button("Cancel", () => box.close()));
  const box = dialog("box", `${verb} ${what}?`, form("form.stack", go, h("p.mono", id), body, buttons));
}

export function copyable(text) {
  async function copy({ target }) {
    // The clipboard is closed to pages that are not served securely.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    if (!copied) getSelection().selectAllChildren(code);
    fill(target, copied ? "Copied" : "Selected");
  }
  const code = h("pre", text);
  return h(".copyable", code, button("Copy", copy));
}
