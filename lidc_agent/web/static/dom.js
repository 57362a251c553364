// Describes elements, which Vue then creates or updates in place. A string only ever becomes text or the value of an
// attribute, so nothing that a user or a peer wrote is markup.

// Control codes, and the marks that turn the direction of the text around them.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function plain(text) {
  return text.replace(HIDDEN, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

// A child that is left out keeps its place as null, so that those after it keep their elements.
function child(given) {
  if (Array.isArray(given)) return given.map(child);
  return typeof given === "string" ? plain(given) || null : given === false ? null : given;
}

// `kind` is an HTML or SVG tag with its classes, as in "div.card.wide". Give each row of a changing list a `key`.
export function h(kind, props, ...children) {
  const [tag, ...classes] = kind.split(".");
  const title = props?.title ? plain(props.title) : null;
  return Vue.h(tag, { ...props, title, class: classes.join(" ") || null }, children.map(child));
}

export function card(title, aside, ...content) {
  return h("section.card", null, h("div.head", null, h("h2", null, title), aside), content);
}

// A column is { title, cell, kind }. `cell` takes a row, and `kind` has the classes of the column's cells.
export function table(kind, columns, rows, propsOf) {
  const classes = (column) => (column.kind ? `.${column.kind}` : "");
  const cell = (column, row) => h(`td${classes(column)}`, { "data-label": column.title }, column.cell(row));
  const line = (row) => h("tr", propsOf(row), ...columns.map((column) => cell(column, row)));
  const head = h("tr", null, ...columns.map((column) => h(`th${classes(column)}`, { scope: "col" }, column.title)));
  return h("div.scroll", null, h(`table.${kind}`, null, h("thead", null, head), h("tbody", null, ...rows.map(line))));
}

export function facts(pairs) {
  const fact = ([label, value]) => h("div", { key: label }, h("dt", null, label), h("dd", null, value));
  return h("dl", null, ...pairs.filter(([, value]) => value || value === 0).map(fact));
}

export function choices(options, chosen, choose) {
  const button = ([value, ...label]) =>
    h("button", { key: value, "aria-pressed": String(value === chosen), onClick: () => choose(value) }, label);
  return h("div.choices", null, ...options.map(button));
}

export function searchBox(label, value, search) {
  const onInput = ({ target }) => search(target.value);
  return h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 200, value, onInput });
}

// `back` and `forth` are each a label and an action. A button with no action stays in reach of the keyboard.
export function pager(text, back, forth) {
  const turn = ([label, action]) => h("button", { "aria-disabled": String(!action), onClick: () => action && action() }, label);
  return h("div.foot.line", null, h("span", null, text), (back[1] || forth[1]) && h("span.chips", null, turn(back), turn(forth)));
}

export const empty = (...text) => h("p.empty", null, text);
export const badge = (kind, text) => h(`span.badge.${kind}`, null, text);

// Makes a box whose content is drawn for its width in pixels, so that a picture's text keeps its size on a phone.
export function measured(redraw) {
  let width = 0;
  const observer = new ResizeObserver(([{ contentRect }]) => {
    if (Math.floor(contentRect.width) === width) return;
    width = Math.floor(contentRect.width);
    requestAnimationFrame(redraw);
  });
  const hooks = { onVnodeMounted: ({ el }) => observer.observe(el), onVnodeBeforeUnmount: ({ el }) => observer.unobserve(el) };
  return (draw) => h("div", hooks, width > 0 && draw(width));
}
