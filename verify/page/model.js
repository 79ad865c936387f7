// The findings about one model.

// Of the model that is being shown.
let report, model, checkpoint, isEncoder, projections;

const scope = (title, phrases) =>
  phrases.length && html("p", { class: "scope" }, html("b", {}, title), ` ${phrases.join("; ")}.`);

const scopes = () =>
  html("div", {},
    scope("Written by", [report.written_by, report.changes].filter(Boolean)),
    scope("Measured", report.measured),
    scope("Not measured", report.not_measured));

const failures = () =>
  html("ul", { id: "failures" }, report.failures.map((failure) =>
    html("li", {}, html("b", {}, failure.check), ` ${failure.message}`)));

function figures() {
  const tile = (title, key, spell, meaning, spellError = digits(2)) =>
    html("div", {},
      html("dt", {}, title),
      html("dd", {}, spell(model[key])),
      html("dd", {}, Number.isFinite(model[`${key}_se`]) && `± ${spellError(model[`${key}_se`])}`),
      html("dd", { class: "meaning" }, meaning));
  const scope = model.rounds_activations
    ? "with activations rounded as the config asks"
    : `which measures the weights ${model.int8_cache ? "and the cache" : "alone"}`;
  const cache = model.int8_cache ? " and an 8-bit cache" : "";
  const arithmetic = model.precision
    ? `in float arithmetic with ${model.precision} products${cache}, ${scope}`
    : `as the ${model.device} back end${cache} compute${cache ? "" : "s"} them`;
  const tiles = isEncoder
    ? [
      tile("Embeddings, mean", "embedding_cosine_mean", cosine,
        "How alike the two models' vectors for a whole passage are, on average."),
      tile("Embeddings, worst", "embedding_cosine_worst", cosine,
        "The same for the passage where they are least alike."),
      tile("Token states, mean", "token_cosine_mean", cosine,
        "How alike their vectors for a single token are, on average."),
      tile("Token states, worst", "token_cosine_worst", cosine,
        "The same for the token where they are least alike."),
    ]
    : [
      tile("Mean KL", "kl_mean", figure,
        "How far its predictions are from the source's, on average. 0 is the same."),
      tile("Typical KL", "kl_median", figure, "Half of its predictions are closer than this."),
      tile("KL of the worst 1%", "kl_p99", figure,
        "One prediction in a hundred is farther off than this."),
      tile("Same first choice", "top1_agreement", percent,
        "How often it finds the same next token likeliest as the source does.",
        (se) => `${digits(2)(100 * se)}%`),
      tile("Perplexity", "perplexity", digits(4),
        "How unsure it is of this text: as if it picked among so many tokens. Lower is better."),
      tile("Source's perplexity", "source_perplexity", digits(4),
        "The same figure before the conversion. The nearer the two are, the less was lost."),
    ];
  const [outputs, unit] = isEncoder
    ? ["token states", "Each figure is a cosine, where 1 is the same"]
    : [model.replies_only ? "predictions of the assistant's turns" : "predictions",
      "KL is in its usual unit, the nat"];
  return html("section", { id: "figures" },
    html("h2", {}, "Figures"),
    html("dl", {}, tiles),
    html("p", {}, `${model.tokens.toLocaleString("en")} ${outputs} in windows of ` +
      `${model.context} tokens, ${arithmetic}. ${unit}. ± is one standard error: ` +
      "roughly how much chance alone moves the figure."));
}

const textTable = () =>
  section("texts", "Texts", `The figures below are for the worst, ${model.text}.`,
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
          ["Same first choice", (text) => percent(text.top1_agreement), true],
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

// The tensors that changed, by projection and then by layer.
function changedProjections() {
  // Of several towers of layers, the language model's has the usual name.
  const inLayer = ({ name }) => /^(.+?)\.(\d{1,3})\.(.+?)(\.weight)?$/s.exec(name) ?? [];
  const stems = report.tensors.map((tensor) => inLayer(tensor)[1]).filter(Boolean);
  const layersStem = stems.includes("model.layers") ? "model.layers" : stems[0];
  const found = new Map();
  for (const tensor of report.tensors) {
    const [, stem, layer, name] = inLayer(tensor);
    if (name && stem === layersStem)
      found.set(name, (found.get(name) ?? new Map()).set(+layer, tensor));
  }
  for (const [name, layers] of found)
    if ([...layers.values()].every((tensor) => tensor.exact)) found.delete(name);
  return found;
}

function colour(heat) {
  const [low, high, mix] = heat < 0.5 ? ["cold", "warm", heat] : ["warm", "hot", heat - 0.5];
  return `background: color-mix(in oklab, var(--${low}), var(--${high}) ${200 * mix}%)`;
}

function heatMap([, key, spell, scale]) {
  const rows = [...projections];
  const depth = 1 + largest(rows.flatMap(([, layers]) => [...layers.keys()]));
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
  const layers = Array.from({ length: depth }, (_, layer) => layer);
  return [
    html("div", { class: "map", style: `--layers: ${depth}` },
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
  const [choice, map] = chooser("Measure", measures.map(([title]) => title),
    (index) => heatMap(measures[index]));
  return section("heat", "Where the error arises",
    ["Each cell is a tensor, one table of weights, and the stronger its colour the worse its ",
      choice],
    map);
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
  return half(section("histogram", "Spread of the KL",
    "How many predictions are how far from the source's.",
    barChart("KL histogram", bars, tick)));
}

function passage(at) {
  const chance = format((value) => (value < 1e-4 ? "under 0.01%" : `${digits(2)(100 * value)}%`));
  const view = (who, probability, choice) =>
    html("p", {}, `${who} gives it ${chance(probability)}, and would write `,
      html("kbd", {}, choice));
  return html("li", {},
    code("…", at.before, html("mark", {}, at.next),
      html("span", { class: "after" }, at.after, "…")),
    view("The source", at.source_probability, at.source_choice),
    view("This model", at.model_probability, at.model_choice),
    html("p", {}, `KL ${figure(at.kl)}, at token ${(at.index + 1).toLocaleString("en")}`));
}

function passages() {
  const texts = report.texts ?? [model];
  const [choice, list] = chooser("Text", texts.map(({ text }) => text),
    (index) => html("ol", {}, texts[index].worst_positions.map(passage)),
    texts.findIndex(({ text }) => text === model.text));
  return section("positions", "Where it departs most from its source",
    ["Both models read up to the marked token, and had to predict it. ",
      report.texts && ["These passages are from ", choice]],
    list);
}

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
  section("kernels", "Kernels",
    "How far the device's fast arithmetic is from the plain one, as a normalized squared error.",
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
    "Decibels compare a tensor's values with their error: lower is worse, and 20 dB is an error" +
    " of a tenth." + (model?.sampled_tokens
      ? " Outputs is that ratio for what the tensor computes, and Stream is how far it moves the" +
        ` model's inner state. Both are measured on ${model.sampled_tokens} tokens, with that` +
        " tensor alone swapped into the source."
      : ""),
    node);
}

function findings(shown) {
  report = shown;
  ({ model, checkpoint } = report);
  isEncoder = Boolean(model?.embeddings); // which has cosines in place of the KL
  projections = changedProjections();
  return [
    report.failures.length && failures(),
    scopes(),
    report.texts && textTable(),
    model && figures(),
    model?.worst_positions?.length && passages(),
    model?.advice.length && advice(),
    projections.size && whereErrorArises(),
    model?.layers.length && byLayer("drift", "Drift by layer",
      "How far the model's inner state is from the source's after each layer.", "drift"),
    model?.kl_histogram && histogram(),
    model?.layers.some((layer) => "rerouted" in layer) && byLayer("routing", "Routing by layer",
      "Tokens that reach other experts than in the source.", "rerouted"),
    report.tensors.length && sizes(),
    report.kernels && kernels(),
    report.tensors.length && tensorTable(),
  ];
}
