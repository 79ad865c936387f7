// Puts the page together.

const run = JSON.parse(document.getElementById("report").textContent);
const main = document.querySelector("main");

const about = ({ name, format, bytes }) => `${name} (${format}, ${size(bytes)})`;
const verdict = (tag, { ok, verdict }) =>
  html(tag, { class: ok ? "verdict" : "verdict failed" }, verdict);
const adviceLine = () => run.choice && html("p", { class: "advice" }, run.choice.advice);

function showOne([only]) {
  document.title = visible(`${only.checkpoint?.name ?? "requant-verify"}: ${only.verdict}`);
  main.append(html("header", {},
    html("p", {}, [only.checkpoint, only.source].filter(Boolean).map(about).join(" against ")),
    verdict("h1", only),
    adviceLine()));
  fill(main, {}, [
    run.choice && plotSection(run),
    runSection(run),
    html("div", { class: "findings" }, findings(only)),
  ]);
}

function showSeveral(models) {
  const source = models.find((each) => each.source)?.source;
  const title = `${models.length} models${source ? ` against ${about(source)}` : ""}`;
  const [choice, box] = chooser("Model", shortNames(run.paths),
    (index) =>
      html("div", { class: "findings" }, verdict("h2", models[index]), findings(models[index])),
    run.choice?.model ?? run.choice?.places[0].model ?? 0);
  document.title = visible(title);
  main.append(html("header", {}, html("h1", {}, title), adviceLine()));
  fill(main, {}, [
    run.choice && [plotSection(run), rankingSection(run)],
    modelTable(run),
    runSection(run),
    html("div", { id: "model" }, html("h2", {}, "A closer look at ", choice)),
    box,
  ]);
}

(run.models.length > 1 ? showSeveral : showOne)(run.models);
