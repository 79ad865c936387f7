// Elements, figures and charts. Strings come from checkpoints and from users' texts, so they reach
// the page only as text nodes.
"use strict";

// Control characters, and those that reorder text, are spelt out.
const visible = (text) =>
  text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) =>
    character === "\n" ? "↵" : `\\u{${character.codePointAt(0).toString(16)}}`,
  );

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children.flat(Infinity))
    if (child) node.append(typeof child === "string" ? visible(child) : child);
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const code = (...children) => html("code", {}, children);

// In the report, null is a figure that is not finite, and undefined is one that does not apply.
const format = (spell) => (value) =>
  value === undefined ? "" : value === null ? "not finite" : spell(value);
const digits = (count, least = count) =>
  format((value) =>
    value && Math.abs(value) < 1e-4
      ? value.toExponential(count - 1)
      : value.toLocaleString("en", {
          minimumSignificantDigits: least,
          maximumSignificantDigits: count,
        }),
  );
const figure = digits(3);
const tick = digits(3, 1);
const percent = format((value) => `${figure(100 * value)}%`);
const cosine = format((value) => value.toFixed(6));
const decibels = format((value) => `${value.toFixed(1)} dB`);

function size(bytes, spell = (value) => value.toFixed(1)) {
  const unit = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return unit ? `${spell(bytes / 1000 ** unit)} ${" kMGT"[unit]}B` : `${bytes} B`;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const section = (id, title, note, ...children) =>
  html("section", { id }, html("h2", {}, title), html("p", {}, note), children);

function half(node) {
  node.className = "half";
  return node;
}

// A column is a title, a function from a row to its cell, and whether that is a number.
const cellClass = (numeric) => ({ class: numeric ? "number" : "" });
const tableRow = (columns, row) =>
  html("tr", {}, columns.map(([, cell, numeric]) => html("td", cellClass(numeric), cell(row))));

function table(columns, rows) {
  const titles = columns.map(([title, , numeric]) => html("th", cellClass(numeric), title));
  return html("table", {},
    html("thead", {}, html("tr", {}, titles)),
    html("tbody", {}, rows.map((row) => tableRow(columns, row))));
}

// A bar is a value, a tooltip and, for some, a label on the axis. A null is off the scale.
function barChart(name, bars, spell) {
  const [width, height, left, top, bottom] = [500, 170, 44, 8, 20];
  const peak = largest(bars.map((bar) => bar.value ?? 0)) || 1;
  const decade = 10 ** Math.floor(Math.log10(peak));
  const step = [0.2, 0.5, 1, 2].map((n) => n * decade).find((n) => peak / n <= 5);
  const steps = Math.ceil(peak / step);
  const pitch = (width - left - 8) / bars.length;
  const y = (value) =>
    value === null ? top : top + (height - top - bottom) * (1 - value / (steps * step));
  const grid = Array.from({ length: steps + 1 }, (_, i) => [
    svg("line", { x1: left, x2: width, y1: y(i * step), y2: y(i * step) }),
    svg("text", { x: left - 6, y: y(i * step) + 4, "text-anchor": "end" }, spell(i * step)),
  ]);
  const drawn = bars.map(({ value, tip, label, atEdge }, i) => [
    svg("rect",
      { x: left + (i + 0.1) * pitch, y: y(value), width: 0.8 * pitch, height: y(0) - y(value),
        class: value === null ? "broken" : "" },
      svg("title", {}, tip)),
    label && svg("text",
      { x: left + (i + (atEdge ? 0 : 0.5)) * pitch, y: height - 4, "text-anchor": "middle" },
      label),
  ]);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name },
    grid, drawn);
}

// A choice among titles, and a box that shows what `draw` makes of the chosen one's index.
function chooser(name, titles, draw, first = 0) {
  const choice = html("select", { "aria-label": name },
    titles.map((title) => html("option", {}, title)));
  const box = html("div", {});
  choice.selectedIndex = first;
  choice.onchange = () => {
    box.replaceChildren();
    fill(box, {}, [draw(choice.selectedIndex)]);
  };
  choice.onchange();
  return [choice, box];
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
