// A list of cards with buttons in them. Nothing in it moves by itself, so a click cannot land on what the person has not read.

import { button, h } from "./dom.js";

/** A new card's buttons wait this long, in case the pointer was already there. */
const ARMING_MS = 800;

/**
 * `draw` makes an item's card, and `ending` says in words what became of one that has left the list.
 * New cards go to the bottom. One that has left keeps its place and size until the person clears it.
 */
export function steadyList({ draw, ending, version = () => "", none }) {
  const [cards, list] = [new Map(), h(".stack")];
  const clear = button("Clear those that are done", sweep);
  const element = h(".stack", none, list, h(".tools", clear));
  none.hidden = clear.hidden = true;

  function update(items) {
    const current = new Map(items.map((item) => [item.id, item]));
    for (const [id, card] of cards) {
      const item = current.get(id);
      if (!item) close(card);
      else if (card.isDone || card.version !== version(item)) show(card, item);
    }
    for (const item of items.filter((item) => !cards.has(item.id))) {
      cards.set(item.id, show({ place: list.appendChild(h(".place")) }, item));
    }
    none.hidden = cards.size > 0;
    clear.hidden = ![...cards.values()].some((card) => card.isDone);
  }

  function show(card, item) {
    card.place.style.height = card.item ? `${card.place.offsetHeight}px` : "";
    const controls = h("fieldset", { disabled: true }, draw(item));
    card.place.replaceChildren(controls);
    setTimeout(() => (controls.disabled = card.isDone), ARMING_MS);
    return Object.assign(card, { item, version: version(item), isDone: false });
  }

  function close(card) {
    const words = ending(card.item);
    if (!card.isDone) {
      card.isDone = card.place.firstChild.disabled = true;
      card.place.append(h("p.done", { role: "status" }));
    }
    card.place.lastChild.textContent = words;
  }

  function sweep() {
    for (const [id, card] of cards) {
      if (card.isDone && cards.delete(id)) card.place.remove();
      else show(card, card.item);
    }
    [none.hidden, clear.hidden] = [cards.size > 0, true];
  }
  return { element, update };
}
