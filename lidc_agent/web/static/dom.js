// Making elements. A string only ever becomes a text node, so nothing that a user or a peer wrote is markup.

// Control codes, and the marks that turn the direction of the text around them.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function plain(text) {
  return String(text).replace(HIDDEN, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

function nodes(children) {
  const kept = [children].flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
  return kept.map((child) => (child instanceof Node ? child : plain(child)));
}

function filled(element, classes, props, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(props ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(key, plain(value));
  }
  element.append(...nodes(children));
  return element;
}

// `kind` is a tag with its classes, as in "div.card.wide".
export function h(kind, props, ...children) {
  const [tag, ...classes] = kind.split(".");
  return filled(document.createElement(tag), classes, props, children);
}

export function svg(kind, props, ...children) {
  const [tag, ...classes] = kind.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, props, children);
}

const shown = new WeakMap();

// Draws anew only if `facts` have changed, and not under a selection, so that text can be copied from a live page.
export function paint(element, facts, draw) {
  const key = JSON.stringify(facts);
  const selection = getSelection();
  if (shown.get(element) === key) return;
  if (shown.has(element) && !selection.isCollapsed && element.contains(selection.anchorNode)) return;
  const focusable = () => [...element.querySelectorAll("a, button")];
  const focused = focusable().indexOf(document.activeElement);
  shown.set(element, key);
  element.replaceChildren(...nodes(draw()));
  focusable()[focused]?.focus({ preventScroll: true });
}

export function card(title, aside, ...content) {
  return h("section.card", null, h("div.head", null, h("h2", null, title), aside), content);
}

export function table(headings, rows) {
  const cell = (text) => (text.startsWith?.(">") ? h("th.number", null, text.slice(1)) : h("th", null, text));
  const whole = h("table", null, h("thead", null, h("tr", null, headings.map(cell))), h("tbody", null, rows));
  return h("div.scroll", null, whole);
}

export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h("dl", null, given.map(([label, value]) => [h("dt", null, label), h("dd", null, value)]));
}

export function choices(options, chosen, choose) {
  const button = ([value, ...label]) =>
    h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, label);
  return h("div.choices", null, options.map(button));
}

export const empty = (...text) => h("p.empty", null, text);
export const badge = (kind, text) => h(`span.badge.${kind}`, null, text);
