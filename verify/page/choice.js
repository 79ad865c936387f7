// How the models compare, and how they were measured.

// Without the folders that all the paths share.
function shortNames(paths) {
  const parts = paths.map((path) => path.replace(/(.)\/+$/s, "$1").split("/"));
  while (parts.every((each) => each.length > 1 && each[0] === parts[0][0]))
    for (const each of parts) each.shift();
  return parts.map((each) => each.join("/"));
}

function plotSection({ choice, rankings, models, paths }) {
  const names = shortNames(paths);
  const isAlone = models.length === 1;
  const views = rankings.length > 1
    ? [{ text: "each model's worst text", places: choice.places }, ...rankings]
    : rankings;
  function draw(index) {
    const { places } = views[index];
    const width = document.querySelector("header").clientWidth;
    const nameOf = (place) => names[place.model] + (place.flagged ? " (flagged)" : "");
    // Where the names would crowd the plot, it has numbers, and a key follows.
    const hasKey = places.length > 10 ||
      places.some((place) => nameOf(place).length * Math.min(places.length, 4) > width / 7);
    const points = places.map((place, i) => ({
      ...place, name: hasKey ? `${i + 1}` : nameOf(place), chosen: place.model === choice.model,
    }));
    return [
      plot(points, choice.kl_limit, isAlone && models[0].source, width),
      hasKey && html("p", { class: "key" },
        places.map((place, i) => html("span", {}, html("b", {}, `${i + 1} `), nameOf(place)))),
    ];
  }
  const [texts, chart] = chooser("Text in the plot", views.map(({ text }) => text), draw);
  addEventListener("resize", texts.onchange);
  return html("section", { id: "plot" },
    chart,
    views.length > 1 && html("p", {}, "The KL is for ", texts),
    html("p", {},
      "A model writes by giving odds to each next token, a word or a part of one. KL says how " +
      "far a converted model's odds are from those of its source, the model it was made from. " +
      "At 0 they are the same; below 0.01 they are very close, and above 0.1 clearly worse. ",
      !isAlone && "The line joins the frontier: the models that no other beats in both size and " +
        "KL. A hollow point is beaten. ",
      choice.model !== null && !isAlone && "The advised model has a ring."));
}

function rankingTable({ text, places, pairs }, index, { models, paths }) {
  const names = shortNames(paths);
  const closerThan = (place) => pairs.filter((pair) => pair.farther === place.model);
  function about(place) {
    const ties = closerThan(place).filter((pair) => !pair.told_apart);
    return [
      code(names[place.model]),
      ties.length && html("small", { class: "tie" },
        `can't be told from ${ties.map((pair) => names[pair.closer]).join(" or ")}`),
      place.flagged && html("small", { class: "failed" }, `flagged: ${place.flagged}`),
    ];
  }
  function gap(place) {
    const pair = closerThan(place).at(-1);
    const spell = digits(2);
    return pair && [`+${spell(pair.difference)}`, html("small", {},
      pair.low === null ? "no interval" : `${spell(pair.low)} to ${spell(pair.high)}`)];
  }
  const first = models[places[0].model];
  const found = first.texts?.[index] ?? first.model;
  return [
    html("h3", {}, text),
    html("p", {}, `Read in ${count(found.windows.length, "window")}: pieces of up to ` +
      `${count(found.context, "token")}.`,
      found.replies_only && " Only the assistant's turns count."),
    table([
      ["#", (place) => `${places.indexOf(place) + 1}`],
      ["Model", about],
      ["Size", (place) => size(place.bytes), true],
      ["Mean KL", (place) => figure(place.kl_mean), true],
      ["More than the one above", gap, true],
    ], places),
  ];
}

const rankingSection = (run) =>
  section("ranking", "Ranking",
    "The closest to the source is first. Under each difference is its 95% interval, the range in " +
      "which it would likely lie on much more text of this kind. Where that includes zero, the " +
      "two can't be told apart, and more text may settle it. A flagged model's KL may " +
      "mislead: it failed a check, as by having another chat template or other settings than " +
      "the source, or it was calibrated on that text.",
    run.rankings.map((ranking, index) => rankingTable(ranking, index, run)));

const modelTable = ({ models, paths }) =>
  section("verdicts", "Verdicts", "Each model, in the order given.",
    table([
      ["Model", (index) => code(shortNames(paths)[index])],
      ["Verdict", (index) =>
        html("span", { class: models[index].ok ? "" : "failed" }, models[index].verdict,
          models[index].failures.length &&
            `: ${[...new Set(models[index].failures.map(({ check }) => check))].join(", ")}`)],
    ], [...models.keys()]));

const quoted = (word) =>
  (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

const runSection = ({ command, texts, version }) =>
  section("run", "How this was measured",
    [`By requant ${version}`, texts.map((text, i) => [i ? ", " : ", on ", code(text)]),
      ". This command repeats it:"],
    html("pre", {},
      command.map((word, i) => [i && " ", html("span", {}, quoted(word))])));
