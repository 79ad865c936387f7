"""requant-verify --report, as a headless browser shows it."""

import html
import itertools
import json
import re
import shlex
import shutil

import pytest
from checkpoints import UP, convert, gaussian, read_json, update_json, write_tensors
from programs import execute, tool, tool_json

from fixtures.portable_models import write_portable
from fixtures.tiny_models import write_json, write_model

CHROMIUM = shutil.which("chromium")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")

MARKUP = "</script><script>document.title='ran'</script><img src=x><!--\x1b[31m\u202e"
SHOWN = MARKUP.replace("\x1b", r"\u{1b}").replace("\u202e", r"\u{202e}")

LISTENER = """<script>
const errors = [];
for (const type of ["error", "securitypolicyviolation"])
  addEventListener(type, (event) => errors.push(event.message ?? type), true);
</script>"""

# Uses the page as a reader would, and leaves what it saw in the document.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const names = () => texts("#tensors td:first-child");
const cells = () =>
  all(".map i").map((cell) => [cell.title, getComputedStyle(cell).backgroundColor]);
const box = (node) => node.getBoundingClientRect().toJSON();
const seen = {
  sections: all("section").map((node) => node.id),
  verdict: texts("h1")[0],
  alarms: all("h1.failed").length,
  scope: texts(".scope"),
  figures: texts("dt + dd"),
  failures: texts("#failures li"),
  rules: texts("#advice pre"),
  positions: texts("#positions code"),
  bars: all("#drift rect").map((bar) => bar.getBBox().height),
  cells: cells(),
  names: names(),
  text: texts("main")[0],
  title: document.title,
  elements: all("script, img").length,
  paper: getComputedStyle(document.body).backgroundColor,
  width: innerWidth,
  overflows: document.documentElement.scrollWidth > innerWidth,
  advice: texts(".advice"),
  command: texts("#run pre")[0],
  points: all("#plot .point").map((point) => ({
    title: point.textContent, kind: [...point.classList], ...box(point),
  })),
  labels: all("#plot .name").map(box),
  rows: all("#ranking tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent)),
};
const weights = all("#tensors button").find((button) => button.textContent === "Weights");
seen.sorted = [0, 1].map(() => (weights?.click(), names()));
for (const choice of all("#heat select")) {
  choice.selectedIndex = choice.length - 1;
  choice.dispatchEvent(new Event("change"));
  seen.weight_cells = cells();
}
seen.each = all("#model option").map((option) => {
  option.selected = true;
  option.parentNode.dispatchEvent(new Event("change"));
  return [texts("h2.verdict")[0], texts("dt + dd")[0] ?? "", texts("#positions mark")];
});
addEventListener("load", () => parent.postMessage(JSON.stringify({ errors, ...seen }), "*"));
</script>"""

# Chromium has no window as narrow as a phone, so the page is in a frame.
FRAME = """<iframe src="read.html" width="{}" height="800"></iframe>
<script>onmessage = (event) => (document.body.textContent = event.data);</script>"""
WIDE, NARROW = 1200, 360


def read_page(page, *flags, width=WIDE):
    content = page.read_text(encoding="utf-8").replace("<style>", f"{LISTENER}<style>", 1)
    copy = page.with_name("read.html")
    copy.write_text(content.replace("</body>", f"{READER}</body>"), encoding="utf-8")
    frame = page.with_name("frame.html")
    frame.write_text(FRAME.format(width))
    command = [
        CHROMIUM,
        "--headless",
        "--no-sandbox",  # it has none for root
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'profile'}",
        "--virtual-time-budget=1000",
        *flags,
    ]
    document = execute([*command, "--dump-dom", frame.as_uri()]).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", document, re.DOTALL)[1]))
    assert seen["errors"] == []
    assert seen["elements"] == 4, "the page's two scripts, and the two above"
    assert not re.search(r"undefined|null|NaN%|\[object", seen["text"])
    assert seen["width"] == width and not seen["overflows"]
    return seen


@pytest.fixture
def page(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("A ferry crossed the river every twenty minutes. " * 4, encoding="utf-8")
    return path


@pytest.fixture
def marked(source, text):
    """A source with markup and escapes in a tensor's name, and as a token that fills the text."""
    tensors = write_model(source, "llama", tokenizer=True)
    write_tensors(source, tensors | {f"model.layers.0.{MARKUP}.weight": gaussian(8, 64)})
    tokenizer = read_json(source / "tokenizer.json")
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"].append(last | {"id": last["id"] + 1, "content": MARKUP})
    write_json(source / "tokenizer.json", tokenizer)
    text.write_text(MARKUP * 12, encoding="utf-8")
    return source


@pytest.mark.slow
@needs_browser
def test_map_has_layers_of_another_name(tmp_path, page):
    source = tmp_path / "source"
    tensors = write_model(source, "gpt2")
    tool("verify", convert(source, tmp_path / "out"), "--source", source, "--report", page)
    shown = {title.split(",")[0] for title, _ in read_page(page)["cells"]}
    assert shown == {name for name in tensors if ".h." in name and tensors[name].ndim == 2}


@pytest.mark.slow
@needs_browser
def test_page_of_a_gguf_has_its_record_and_a_whole_command(tmp_path, text, page):
    source, model = write_portable(tmp_path / "source", "qwen2"), tmp_path / "model.gguf"
    calibration = ["--self-calibrate", "--max-tokens", "128", "--context", "64"]
    tool("convert", source, model, "--preset", "Q4_0", *calibration)
    words = ["--source", source, "--text", text, "--max-tokens", 48, "--report", page]
    report, seen = tool_json("verify", model, *words), read_page(page)
    assert report["written_by"] in seen["scope"][0]
    assert f"--recipe MODEL.gguf {' '.join(calibration)} --rule '" in seen["rules"][0]


@pytest.mark.slow
@needs_browser
def test_page_shows_the_report(tmp_path, text, page):
    source = tmp_path / "source"
    write_model(source, "qwen3_moe", tokenizer=True)
    model = convert(source, tmp_path / "int4", "--preset", "int4")
    words = ["--source", source, "--text", text, "--kernels", "--device", "cpu", "--report", page]
    report = tool_json("verify", model, *words)
    found, seen = report["model"], read_page(page)
    expected = (
        "plot run figures positions advice heat drift histogram routing sizes kernels tensors"
    )
    assert seen["sections"] == expected.split()
    assert seen["verdict"] == report["verdict"]
    assert "cpu back end" in seen["text"]
    assert float(seen["figures"][0]) == pytest.approx(found["kl_mean"], rel=5e-3)
    assert seen["rules"] == [" ".join(f"--rule '{item['rule']}'" for item in found["advice"])]
    drifts = [layer["drift"] for layer in found["layers"]]
    assert seen["bars"] == pytest.approx([seen["bars"][0] * d / drifts[0] for d in drifts], 1e-3)

    colours = {title.split(",")[0]: colour for title, colour in seen["cells"]}
    ranked = [name for name in found["ranking"] if name.startswith("model.layers.")]
    assert colours.keys() == set(ranked)
    lightness = [float(re.match(r"oklab\((\S+)", colours[name])[1]) for name in ranked]
    assert lightness == sorted(lightness)
    assert lightness[0] < lightness[-1] - 0.3
    assert all(title.endswith(" dB") for title, _ in seen["weight_cells"])

    assert seen["names"][: len(found["ranking"])] == found["ranking"]
    sqnr = {tensor["name"]: tensor["sqnr_db"] or float("inf") for tensor in report["tensors"]}
    rising, falling = ([sqnr[name] for name in names] for names in seen["sorted"])
    assert rising == falling[::-1] == sorted(sqnr.values())

    dark_mode = ["--force-dark-mode", "--blink-settings=preferredColorScheme=0"]
    dark = read_page(page, *dark_mode, width=NARROW)
    assert (seen["paper"], dark["paper"]) == ("rgb(255, 255, 255)", "rgb(20, 23, 28)")


@pytest.mark.slow
@needs_browser
def test_markup_stays_text_in_the_page(marked, text, page, tmp_path):
    model = convert(marked, tmp_path / "out")
    words = ["--source", marked, "--text", text, "--min-sqnr", 99, "--report", page]
    tool("verify", model, *words, code=1)
    seen = read_page(page)
    assert (seen["verdict"], seen["title"]) == ("failed", "source: failed")
    assert f"model.layers.0.{SHOWN}.weight" in seen["names"]
    for part in (seen["failures"], seen["positions"], [title for title, _ in seen["cells"]]):
        assert any(SHOWN in item for item in part)


def overlap(a, b):
    across = a["left"] < b["right"] and b["left"] < a["right"]
    return across and abs(a["y"] + a["height"] / 2 - b["y"] - b["height"] / 2) < 11


@pytest.mark.slow
@needs_browser
@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_page_of_several_models(tmp_path, text, page, width):
    source, other = tmp_path / "source", tmp_path / "it's <img src=x>.txt"
    write_model(source, "llama", tokenizer=True)
    other.write_text("The captain has crossed this water 1024 times. " * 8)
    models = [convert(source, tmp_path / name, "--preset", name) for name in ("int4", "int8")]
    models.append(shutil.copytree(models[0], tmp_path / f"<img src=x> {'long' * 20}"))
    models.append(shutil.copytree(source, tmp_path / "flagged"))
    (models[-1] / "chat_template.jinja").write_text("{{ messages }}")
    models.append(shutil.copytree(models[0], tmp_path / "damaged"))
    update_json(models[-1] / "config.json", rope_theta=7.0)
    words = [*models, "--source", source, "--text", text, "--text", other, "--context", 16]
    words += ["--no-ranking", "--report", page]
    report, seen = tool_json("verify", *words, code=1), read_page(page, width=width)

    assert seen["sections"][:4] == ["plot", "ranking", "verdicts", "run"]
    assert seen["advice"] == [report["choice"]["advice"]]
    assert shlex.split(seen["command"]) == ["requant-verify", *map(str, words)]
    assert f"requant {tool('verify', '--version').stdout.split()[1]}, on {text}" in seen["text"]

    places, points = report["choice"]["places"], seen["points"]
    assert len(places) == len(points) == 4
    for place, point in zip(places, points, strict=True):
        assert point["title"].startswith(place["path"])
        assert ("frontier" in point["kind"]) == place["on_frontier"]
        assert ("flagged" in point["kind"]) == bool(place["flagged"])
    for (a, at_a), (b, at_b) in itertools.permutations(zip(places, points, strict=True), 2):
        assert (a["bytes"] < b["bytes"]) == (at_a["x"] < at_b["x"])
        assert (a["kl_mean"] < b["kl_mean"]) == (at_a["y"] > at_b["y"])
    assert all(box["left"] >= 0 and box["right"] <= width for box in points + seen["labels"])
    assert max(box["bottom"] for box in points) < 800, "the plot is on the first screen"
    assert ("flagged (flagged)" in seen["text"]) and len(seen["labels"]) == 4
    assert not any(overlap(*two) for two in itertools.combinations(seen["labels"], 2))

    ranked = [place for ranking in report["rankings"] for place in ranking["places"]]
    for place, row in zip(ranked, seen["rows"], strict=True):
        assert float(row[3]) == pytest.approx(place["kl_mean"], rel=5e-3)
        assert ("can't be told from int4" in row[1]) == (place["model"] == 2)
        assert ("flagged: chat-template" in row[1]) == (place["model"] == 3)
    for found, (verdict, kl, marked) in zip(report["models"], seen["each"], strict=True):
        measured = found.get("model", {"kl_mean": 0, "worst_positions": []})
        assert (verdict, len(marked)) == (found["verdict"], len(measured["worst_positions"]))
        assert float(kl or 0) == pytest.approx(measured["kl_mean"], rel=5e-3)


def test_markup_stays_text_in_the_terminal_and_the_file(marked, text, page, tmp_path):
    model = convert(marked, tmp_path / "out")
    words = ["--source", marked, "--text", text, "--min-sqnr", 99, "--report", page]
    result = tool("verify", model, *words, code=1)
    assert "\x1b" not in result.stdout + result.stderr
    assert r"<!--\x1b[31m" in result.stdout
    content = page.read_text(encoding="utf-8")
    assert content.count("<script") == content.count("</script") == 2
    assert re.findall(r"https?://[^\"]*", content) == ["http://www.w3.org/2000/svg"]


@pytest.mark.slow
@needs_browser
@pytest.mark.parametrize("case", ["no text", "nan", "damaged", "unrelated"])
def test_page_with_less_to_show(source, converted, text, page, case):
    if case == "nan":
        tensors = write_model(source, "llama", tokenizer=True)
        write_tensors(source, tensors | {UP: tensors[UP] * float("nan")})
    if case == "unrelated":
        write_model(source, "llama", tokenizer=True, seed=1)
    if case == "damaged":
        (converted / "layer00.safetensors").unlink()
    has_text = case in ("nan", "unrelated")
    words = ["--source", source, "--report", page, *["--text", text] * has_text]
    report = tool_json("verify", converted, *words, code=int(case in ("nan", "damaged")))
    seen = read_page(page)
    assert seen["verdict"] == report["verdict"]
    assert seen["alarms"] == (case != "no text")
    assert (
        seen["scope"]
        == [
            f"Measured {'; '.join(report['measured'])}.",
            f"Not measured {'; '.join(report['not_measured'])}.",
        ][: 1 + bool(report["not_measured"])]
    )
    assert ("predictions were not measured" in seen["title"]) == (case == "no text")
    assert seen["failures"] == [f"{f['check']} {f['message']}" for f in report["failures"]]
    assert ("heat" in seen["sections"]) == (case != "damaged")
    assert bool(seen["figures"]) == has_text
    assert (seen["figures"][:4] == ["not finite"] * 4) == (case == "nan")


def test_an_error_leaves_the_earlier_page(converted, page, tmp_path):
    tool("verify", converted, "--report", page)
    earlier = page.read_text()
    tool("verify", converted, "--source", tmp_path / "nowhere", "--report", page, code=3)
    assert [path.read_text() for path in tmp_path.glob("report*")] == [earlier]


def test_unwritable_page_is_an_error(converted, tmp_path):
    for page in (tmp_path / "nowhere" / "report.html", "/dev/full"):
        assert str(page) in tool_json("verify", converted, "--report", page, code=3)["error"]


@pytest.mark.slow
@needs_browser
@pytest.mark.parametrize("predicts", [True, False])
def test_a_run_in_transformers_has_its_figures_and_drift(tmp_path, page, predicts):
    # These bring torch and the shared library, which the sanitizer pass does without.
    from foreign import TEXT, write_bert, write_foreign
    from package import requant

    source = tmp_path / "source"
    source = write_foreign(source, "t5", "$A </s>") if predicts else write_bert(source)
    model = convert(source, tmp_path / "model", "--preset", "int4")
    options = {"text": [TEXT, TEXT], "max_tokens": 64, "report": page, "threads": 1}
    result = requant.verify(model, source=source, **options)
    seen, found = read_page(page), result["model"]
    first = found["kl_mean" if predicts else "embedding_cosine_mean"]
    assert float(seen["figures"][0]) == pytest.approx(first, rel=1e-2 if predicts else 1e-6)
    assert len(seen["bars"]) == len(found["layers"]) > 0
    assert bool(seen["positions"]) == predicts
