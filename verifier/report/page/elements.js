// Makes elements. Strings among the children become text nodes, so nothing from a spec is ever parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const paragraph = (...children) => html("p", {}, children);
const faint = (...children) => html("p", { class: "faint" }, children);
const code = (text) => html("code", {}, text);
const flag = (text) => html("code", { class: "flag" }, text);

function show(id, ...children) {
  byId(id).replaceChildren();
  fill(byId(id), {}, children);
}

// A narrow screen shows each cell under its own heading, and leaves out the blank ones.
function cells(headings, row) {
  return html("tr", {}, row.map((cell, index) => html("td", { "data-heading": headings[index], class: cell === "-" ? "blank" : undefined }, cell)));
}
const headingRow = (headings) => html("thead", {}, html("tr", {}, headings.map((text) => html("th", {}, text))));
const table = (headings, rows) => html("table", { class: "listing" }, headingRow(headings), html("tbody", {}, rows.map((row) => cells(headings, row))));

// The contents are made when the reader first opens it, since a list may have thousands of rows.
function folded(summary, contents, open = false) {
  const make = () => details.children.length === 1 && fill(details, {}, [contents()]);
  const details = html("details", { ontoggle: make }, html("summary", { onclick: make }, summary));
  if (open) { make(); details.open = true; }
  return details;
}

function firstRows(headings, items, row, shown = 8) {
  const rest = items.slice(shown);
  return [table(headings, items.slice(0, shown).map(row)), rest.length > 0 && folded(`${rest.length} more`, () => table(headings, rest.map(row)))];
}

const key = (entries) => html("p", { class: "key" }, entries.map(([kind, text]) => html("span", {}, html("i", { class: kind }), text)));
const count = (number, noun, plural = `${noun}s`) => `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

// NaN and infinity arrive as text.
function figure(value, digits = 3) {
  if (typeof value !== "number") return value ?? "-";
  return value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 1e4) ? String(+value.toPrecision(digits)) : value.toExponential(digits - 2);
}
