"""How requant-verify ranks several models, and which it advises."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoints import convert
from programs import tool, tool_json

from bench.intervals import intervals
from fixtures.portable_models import write_portable
from fixtures.tiny_models import write_model

PROSE = Path(__file__).parents[2] / "fixtures" / "demo.txt"
TEXTS = ["--text", PROSE, "--text", __file__]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`twin` is `int4` again, `bloated` is larger and no closer, `flagged` has another template."""
    directory = tmp_path_factory.mktemp("ranking")
    source = directory / "source"
    write_model(source, "llama", tokenizer=True)
    for preset in "int4", "int8":
        convert(source, directory / preset, "--preset", preset)
    shutil.copytree(directory / "int4", directory / "twin")
    tool("export", directory / "int4", directory / "bloated", "--to", "hf", "--dtype", "f32")
    shutil.copytree(source, directory / "flagged")
    (directory / "flagged" / "chat_template.jinja").write_text("{{ messages }}")
    return directory


def verify(made, names, *words, runner=tool_json, code=0):
    cut = ["--max-tokens", 200, "--context", 24, "--no-ranking"]
    words = [*names.split(), "--source", "source", *TEXTS, *cut, *words]
    return runner("verify", *words, code=code, cwd=made)


def test_each_text_has_its_order_and_every_pair_its_interval(made):
    report = verify(made, "int4 twin flagged int8", code=1)
    assert [ranking["text"] for ranking in report["rankings"]] == [str(PROSE), __file__]
    for text, ranking in enumerate(report["rankings"]):
        places = [(place["path"], place["flagged"]) for place in ranking["places"]]
        assert places == [
            ("flagged", "chat-template"),
            ("int8", None),
            ("int4", None),
            ("twin", None),
        ]
        assert len(ranking["pairs"]) == 6
        for pair in ranking["pairs"]:
            a, b = (report["models"][pair[key]]["texts"][text] for key in ("closer", "farther"))
            assert [window["tokens"] for window in a["windows"]] == [23] * 8 + [7]
            both = zip(a["windows"], b["windows"], strict=True)
            windows = np.array([[(x["tokens"], x["kl_mean"], y["kl_mean"]) for x, y in both]])
            found = [pair[key] for key in ("difference", "low", "high")]
            assert found == pytest.approx(intervals(windows)[0], rel=1e-4)
            assert pair["told_apart"] == ({pair["closer"], pair["farther"]} != {0, 1})


def test_the_terminal_and_python_say_the_same(made):
    from package import requant  # noqa: F401  (it finds the library)
    from requant._summary import summary

    names = "int4 twin flagged int8"
    report = verify(made, names, code=1)
    gap = report["rankings"][0]["pairs"][3]
    printed = verify(made, names, runner=tool, code=1).stdout.splitlines()
    for lines in printed, list(summary(report, names.split())):
        rows = [line for line in lines if line.startswith("  ") and line[2].isdigit()][:4]
        assert [row.split()[1] for row in rows] == ["flagged", "int8", "int4", "twin"]
        assert rows[0].endswith("FLAGGED: chat-template")
        assert rows[2].endswith("+{difference:.2g} ({low:.2g} to {high:.2g})".format(**gap))
        assert rows[3].endswith("can't be told from #3")
        assert lines[-1] == f"advice: {report['choice']['advice']}"


def test_the_advice_is_the_smallest_that_will_do(made):
    choice = verify(made, "int8 bloated int4")["choice"]
    places = {place["path"]: place for place in choice["places"]}
    assert not places["bloated"]["on_frontier"]
    assert places["int8"]["on_frontier"] and places["int4"]["on_frontier"]
    fine, coarse = places["int8"]["kl_mean"], places["int4"]["kl_mean"]
    for names, limit, code, chosen, words in [
        ("int8 bloated int4", 2 * coarse, 0, 2, "Use int4 ("),
        ("int8 bloated int4", 2 * fine, 1, 0, "Use int8 ("),
        ("int4 int8", fine / 2, 1, None, "none of these stays within a KL of"),
        ("int8 flagged", fine / 2, 1, None, "but it failed a check (chat-template)"),
    ]:
        choice = verify(made, names, "--max-kl", limit, code=code)["choice"]
        assert choice["model"] == chosen and words in choice["advice"]


def test_a_model_is_flagged_on_the_text_that_calibrated_it(tmp_path):
    source = write_portable(tmp_path / "source", "qwen2")
    cut = ["--max-tokens", 4096, "--context", 64]
    tool("convert", source, tmp_path / "plain.gguf", "--preset", "Q4_0")
    tool("convert", source, tmp_path / "seen.gguf", "--preset", "Q4_0", "--calibrate", PROSE, *cut)
    flags = [
        {place["path"]: place["flagged"] for place in ranking["places"] if place["flagged"]}
        for ranking in verify(tmp_path, "plain.gguf seen.gguf")["rankings"]
    ]
    assert flags == [{"seen.gguf": "calibrated on this text"}, {}]


@pytest.mark.parametrize("chat", [False, True])
def test_spread_takes_the_middle_window_of_each_part(made, tmp_path, chat):
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At 7. " * 25}]
    text = tmp_path / "text.txt"
    text.write_text((json.dumps({"messages": turns}) + "\n") * 9 if chat else PROSE.read_text())
    words = ["int4", "--source", "source", "--text", text, "--context", 120, "--no-ranking"]
    whole = tool_json("verify", *words, cwd=made)["model"]
    count = whole["text_tokens"] // 120
    assert len(whole["windows"]) >= count >= 6
    drawn = tool_json("verify", *words, "--max-tokens", 360, "--spread", cwd=made)["model"]
    middles = [whole["windows"][count * part // 6] for part in (1, 3, 5)]
    assert drawn["windows"] == [pytest.approx(window, rel=1e-3) for window in middles]
    nearly = ["--max-tokens", whole["text_tokens"] - 1, "--spread"]
    found = tool_json("verify", *words, *nearly, cwd=made)["model"]
    assert found["windows"][:6] == [pytest.approx(w, rel=1e-3) for w in whole["windows"][:6]]


def test_one_window_tells_nothing_apart(made):
    words = ["int4", "int8", "--source", "source", "--text", PROSE, "--max-tokens", 100]
    printed = tool("verify", *words, cwd=made).stdout
    assert "(no interval)  can't be told from #1" in printed and "4096 tokens or more" in printed
