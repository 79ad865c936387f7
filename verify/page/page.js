// Draws the report. Its strings come from checkpoints, so they reach the page only as text nodes.
"use strict";

const report = JSON.parse(document.getElementById("report").textContent);
const { model, checkpoint, source } = report;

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

function size(bytes) {
  const unit = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return unit ? `${(bytes / 1000 ** unit).toFixed(1)} ${" kMGT"[unit]}B` : `${bytes} B`;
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

const scope = (title, phrases) =>
  phrases.length && html("p", { class: "scope" }, html("b", {}, title), ` ${phrases.join("; ")}.`);

function header() {
  const about = (c) => `${c.name} (${c.format}, ${size(c.bytes)})`;
  const subject = [checkpoint, source].filter(Boolean).map(about).join(" against ");
  document.title = visible(`${checkpoint?.name ?? "requant-verify"}: ${report.verdict}`);
  return html("header", {},
    html("p", {}, subject),
    html("h1", { class: report.ok ? "" : "failed" }, report.verdict),
    scope("Written by", [report.written_by, report.changes].filter(Boolean)),
    scope("Measured", report.measured),
    scope("Not measured", report.not_measured));
}

const failures = () =>
  html("ul", { id: "failures" }, report.failures.map((failure) =>
    html("li", {}, html("b", {}, failure.check), ` ${failure.message}`)));

// An encoder has cosines in place of the KL.
const isEncoder = Boolean(model?.embeddings);

function figures() {
  const tile = (title, key, spell, spellError = digits(2)) =>
    html("div", {},
      html("dt", {}, title),
      html("dd", {}, spell(model[key])),
      html("dd", {}, Number.isFinite(model[`${key}_se`]) && `± ${spellError(model[`${key}_se`])}`));
  const scope = model.rounds_activations
    ? "with activations rounded as the config asks"
    : "which measures the weights alone";
  const arithmetic = model.precision
    ? `in float arithmetic with ${model.precision} products, ${scope}`
    : `as the ${model.device} back end computes them`;
  const tiles = isEncoder
    ? [
      tile("Embeddings, mean", "embedding_cosine_mean", cosine),
      tile("Embeddings, worst", "embedding_cosine_worst", cosine),
      tile("Token states, mean", "token_cosine_mean", cosine),
      tile("Token states, worst", "token_cosine_worst", cosine),
    ]
    : [
      tile("Mean KL", "kl_mean", figure),
      tile("Median KL", "kl_median", figure),
      tile("99th percentile", "kl_p99", figure),
      tile("Same top token", "top1_agreement", percent, (se) => `${digits(2)(100 * se)}%`),
      tile("Perplexity", "perplexity", digits(4)),
      tile("Of the source", "source_perplexity", digits(4)),
    ];
  const [outputs, unit] = isEncoder
    ? ["token states", "Each figure is a cosine with the source's output"]
    : ["predictions", "KL is in nats"];
  return html("section", { id: "figures" },
    html("dl", {}, tiles),
    html("p", {}, `${model.tokens.toLocaleString("en")} ${outputs} in windows of ` +
      `${model.context} tokens, ${arithmetic}. ${unit}; ± is one standard error.`));
}

const textTable = () =>
  section("texts", "Texts", `The rest of this page is of the worst, ${model.text}.`,
    table([
      ["Text", (text) => code(text.text)],
      [isEncoder ? "Tokens" : "Predictions", (text) => text.tokens.toLocaleString("en"), true],
      ...(isEncoder
        ? [
          ["Cosine of embeddings", (text) => cosine(text.embedding_cosine_mean), true],
          ["Of token states", (text) => cosine(text.token_cosine_mean), true],
        ]
        : [
          ["Mean KL", (text) => figure(text.kl_mean), true],
          ["Same top token", (text) => percent(text.top1_agreement), true],
        ]),
    ], report.texts));

function advice() {
  const bytes = sum(model.advice.map((rule) => rule.added_bytes));
  const saved = sum(model.advice.map((rule) => rule.kl_saved));
  const isGguf = checkpoint.format === "gguf";
  const rounding = report.record?.current && report.record.rounding;
  return section("advice", "What to change",
    `${isGguf ? "With the same calibration" : "Added to the conversion"}, these rules take ${size(bytes)} ` +
      `(${digits(2)((100 * bytes) / checkpoint.bytes)}%) more, and remove an estimated ` +
      `${Math.round((100 * saved) / model.kl_mean)}% of the KL. The best buy is first.`,
    table([
      ["Rule", (rule) => code(rule.rule)],
      ["Adds", (rule) => size(rule.added_bytes), true],
      ["KL removed", (rule) => percent(rule.kl_saved / model.kl_mean), true],
    ], model.advice),
    html("pre", {}, isGguf && "requant-convert SOURCE better.gguf --recipe MODEL.gguf ",
      rounding && `${rounding} `,
      model.advice.map(({ rule }, i) => [i && " ", html("span", {}, `--rule '${rule}'`)])));
}

// Each measure has a title, a key, a format, and a scale on which higher is worse.
const MEASURES = [
  ["estimated share of the KL", "kl_share", percent, Math.log],
  ["signal-to-noise ratio of the outputs", "output_sqnr_db", decibels, (value) => -value],
  ["signal-to-noise ratio of the weights", "sqnr_db", decibels, (value) => -value],
];

// A model may have several towers of layers. The language model's has the usual name, or is alone.
const inLayer = ({ name }) => /^(.+?)\.(\d{1,3})\.(.+?)(\.weight)?$/s.exec(name) ?? [];
const stems = report.tensors.map((tensor) => inLayer(tensor)[1]).filter(Boolean);
const layersStem = stems.includes("model.layers") ? "model.layers" : stems[0];

// The tensors that changed, by projection and then by layer.
const projections = new Map();
for (const tensor of report.tensors) {
  const [, stem, layer, name] = inLayer(tensor);
  if (name && stem === layersStem)
    projections.set(name, (projections.get(name) ?? new Map()).set(+layer, tensor));
}
for (const [name, layers] of projections)
  if ([...layers.values()].every((tensor) => tensor.exact)) projections.delete(name);

function colour(heat) {
  const [low, high, mix] = heat < 0.5 ? ["cold", "warm", heat] : ["warm", "hot", heat - 0.5];
  return `background: color-mix(in oklab, var(--${low}), var(--${high}) ${200 * mix}%)`;
}

function heatMap([, key, spell, scale]) {
  const rows = [...projections];
  const count = 1 + largest(rows.flatMap(([, layers]) => [...layers.keys()]));
  const values = rows
    .flatMap(([, layers]) => [...layers.values()].map((tensor) => tensor[key]))
    .filter(Number.isFinite)
    .sort((a, b) => scale(a) - scale(b));
  // The few best would otherwise take up most of the range.
  const [best, worst] = [values[Math.floor(values.length / 20)], values.at(-1)];
  const heat = (value) =>
    Math.max(0, (scale(value) - scale(best)) / (scale(worst) - scale(best)) || 0);
  function cell(tensor) {
    if (!tensor) return html("span", {});
    const value = tensor.exact ? undefined : tensor[key];
    const title = visible(`${tensor.name}, ${tensor.encoding}: ${spell(value) || "no error"}`);
    if (Number.isFinite(value)) return html("i", { title, style: colour(heat(value)) });
    return html("i", { title, class: value === null ? "broken" : "exact" });
  }
  const layers = Array.from({ length: count }, (_, layer) => layer);
  return [
    html("div", { class: "map", style: `--layers: ${count}` },
      rows.map(([name, tensors]) => [
        html("span", { class: "projection" }, name),
        layers.map((layer) => cell(tensors.get(layer))),
      ]),
      html("span", { class: "projection" }, "layer"),
      layers.map((layer) => html("span", {}, layer % 5 === 0 && `${layer}`))),
    html("p", { class: "legend" }, spell(best), html("i", {}), spell(worst)),
  ];
}

function whereErrorArises() {
  const measures = MEASURES.slice(model?.sampled_tokens ? 0 : -1);
  const choice = html("select", { "aria-label": "Measure" },
    measures.map(([title]) => html("option", {}, title)));
  const map = html("div", {}, heatMap(measures[0]));
  choice.onchange = () => map.replaceChildren(...heatMap(measures[choice.selectedIndex]));
  return section("heat", "Where the error arises", ["Each layer's tensors by ", choice], map);
}

function byLayer(id, title, note, key) {
  const bars = model.layers.map((layer, i) => ({
    value: key in layer ? layer[key] : 0,
    tip: `layer ${i}: ${percent(layer[key])}`,
    label: i % (model.layers.length > 10 ? 5 : 1) === 0 && `${i}`,
  }));
  const chart = barChart(title, bars, (value) => `${tick(100 * value)}%`);
  return half(section(id, title, note, chart));
}

function histogram() {
  const all = model.kl_histogram.map((bin, i) => ({
    value: bin.count,
    tip: `from ${figure(bin.from)}: ${bin.count} positions`,
    label: i % 4 === 0 && digits(1)(bin.from),
    atEdge: true,
  }));
  const first = all.findIndex((bar) => bar.value);
  const bars = all.slice(first - (first % 4), all.findLastIndex((bar) => bar.value) + 2);
  return half(section("histogram", "KL by position", "How many positions have each KL.",
    barChart("KL histogram", bars, tick)));
}

const worstPositions = () =>
  section("positions", "Worst positions",
    "The text so far, with the token that really follows it marked, and each model's first choice.",
    table([
      ["KL", (at) => figure(at.kl), true],
      ["Text", (at) => code(at.before, html("mark", {}, at.next))],
      ["Source", (at) => code(at.source_choice)],
      ["Model", (at) => code(at.model_choice)],
    ], model.worst_positions));

function sizes() {
  const groups = new Map();
  for (const { encoding, bytes } of report.tensors) {
    const group = groups.get(encoding) ?? { encoding, count: 0, bytes: 0 };
    groups.set(encoding, { encoding, count: group.count + 1, bytes: group.bytes + bytes });
  }
  const bits = (8 * checkpoint.bytes) / checkpoint.parameters;
  return section("sizes", "Size by encoding", `${figure(bits)} bits a weight in all.`,
    table([
      ["Encoding", (group) => code(group.encoding)],
      ["Share", (group) => html("meter", { value: group.bytes / checkpoint.bytes })],
      ["Tensors", (group) => `${group.count}`, true],
      ["Size", (group) => size(group.bytes), true],
    ], [...groups.values()].sort((a, b) => b.bytes - a.bytes)));
}

const kernels = () =>
  section("kernels", "Kernels", "The worst normalized squared error against the reference.",
    table([
      ["Kernel", (kernel) => code(kernel.name)],
      ["Error", (kernel) => digits(2)(kernel.error), true],
      ["Limit", (kernel) => tick(kernel.tolerance), true],
    ], report.kernels));

function tensorTable() {
  // A title, a key, a format, and the direction in which the worst come first.
  const columns = [
    ["Tensor", "name", code, 0],
    ["Encoding", "encoding", code, 0],
    ["Size", "bytes", size, -1],
    ["Weights", "sqnr_db", decibels, 1],
    ["Worst expert", "worst_expert_sqnr_db", decibels, 1],
    ["Largest error", "max_abs_error", digits(2), -1],
    ["Outputs", "output_sqnr_db", decibels, 1],
    ["Stream", "stream_error", percent, -1],
    ["KL share", "kl_share", percent, -1],
  ].filter(([, key]) => report.tensors.some((tensor) => key in tensor));
  const isExact = (tensor, key) => tensor.exact && key === "sqnr_db";
  const cells = columns.map(([title, key, spell, worst]) => [
    html("button", {}, title),
    (tensor) => (isExact(tensor, key) ? "exact" : spell(tensor[key])),
    worst,
  ]);
  const node = table(cells, []);
  const rows = report.tensors.map((tensor) => [tensor, tableRow(cells, tensor)]);
  const titles = [...node.tHead.rows[0].cells];
  const collator = new Intl.Collator("en", { numeric: true });

  function sort(index) {
    const [, key, , worst] = columns[index];
    const direction = { ascending: -1, descending: 1 }[titles[index].ariaSort] ?? (worst || 1);
    const badness = (tensor) =>
      isExact(tensor, key) || !(key in tensor) ? -Infinity
        : tensor[key] === null ? Infinity : -worst * tensor[key];
    const order = (a, b) =>
      worst ? worst * (badness(b) - badness(a)) || 0 : collator.compare(a[key], b[key]);
    for (const [, row] of rows.sort(([a], [b]) => direction * order(a, b)))
      node.tBodies[0].append(row);
    for (const title of titles) title.ariaSort = null;
    titles[index].ariaSort = direction > 0 ? "ascending" : "descending";
  }
  titles.forEach((title, index) => (title.onclick = () => sort(index)));
  sort(columns.findLastIndex(([, key]) => key === "kl_share" || key === "sqnr_db"));
  return section("tensors", "Tensors",
    "Decibels are signal-to-noise ratios, so lower is worse." + (model?.sampled_tokens
      ? ` Outputs, and the change in the residual stream, are measured on ${model.sampled_tokens}` +
        " tokens with that tensor alone swapped into the source."
      : ""),
    node);
}

fill(document.querySelector("main"), {}, [
  header(),
  report.failures.length && failures(),
  report.texts && textTable(),
  model && figures(),
  model?.advice.length && advice(),
  projections.size && whereErrorArises(),
  model?.layers.length && byLayer("drift", "Drift by layer",
    "How far the residual stream is from the source's.", "drift"),
  model?.kl_histogram && histogram(),
  model?.layers.some((layer) => "rerouted" in layer) && byLayer("routing", "Routing by layer",
    "Tokens that reach other experts than in the source.", "rerouted"),
  model?.worst_positions?.length && worstPositions(),
  report.tensors.length && sizes(),
  report.kernels && kernels(),
  report.tensors.length && tensorTable(),
]);
