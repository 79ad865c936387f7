"""requant-verify with several models and several texts."""

import shutil
from pathlib import Path

import pytest
from checkpoints import convert, export, update_json
from programs import tool, tool_json

from fixtures.tiny_models import write_model

PROSE = Path(__file__).parents[2] / "fixtures" / "demo.txt"
CODE = Path(__file__)
BOTH = ["--text", PROSE, "--text", CODE]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A source, and then three models in three formats."""
    directory = tmp_path_factory.mktemp("several")
    source = directory / "source"
    write_model(source, "llama", tokenizer=True)
    int4 = convert(source, directory / "int4", "--preset", "int4")
    int8 = convert(source, directory / "int8", "--preset", "int8")
    export(int8, directory / "int8.gguf", "gguf")
    return source, int4, directory / "int8.gguf", source


def verify(source, *words, runner=tool_json, tokens=70, **options):
    return runner(
        "verify", *words, "--source", source, "--max-tokens", tokens, "--context", 32, **options
    )


def without(keys, document):
    return {key: value for key, value in document.items() if key not in keys.split()}


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_each_model_gets_what_it_gets_alone(made, device):
    source, *models = made
    words = [*BOTH, "--device", device]
    together = verify(source, *models, *words)
    alone = [without("warnings", verify(source, model, *words)) for model in models]
    assert together["models"] == alone
    int4, int8, copy = (report["model"]["kl_mean"] for report in alone)
    assert int4 > int8 > 0 and (copy == 0 or device == "cpu")


def test_each_text_gets_what_it_gets_alone_and_the_worst_decides(made):
    source, model, *_ = made
    alone = {str(text): verify(source, model, "--text", text) for text in (PROSE, CODE)}
    best, worst = sorted(alone, key=lambda text: alone[text]["model"]["kl_mean"])
    between = (alone[best]["model"]["kl_mean"] + alone[worst]["model"]["kl_mean"]) / 2
    for first, second in ((best, worst), (worst, best)):
        report = verify(
            source, model, "--text", first, "--text", second, "--max-kl", between, code=1
        )
        assert report["texts"] == [
            without("advice", alone[text]["model"]) | {"text": text} for text in (first, second)
        ]
        assert report["model"] == alone[worst]["model"] | {"text": worst}
        assert report["tensors"] == alone[worst]["tensors"]
        [failure] = report["failures"]
        assert failure["check"] == "max-kl" and worst in failure["message"]


def test_no_ranking_keeps_the_figures(made):
    source, model, *_ = made
    full, quick = (verify(source, model, "--text", PROSE, *x) for x in ([], ["--no-ranking"]))
    assert full["model"]["ranking"] and full["model"]["advice"]
    assert quick["model"] == full["model"] | {"ranking": [], "advice": [], "sampled_tokens": 0}


def test_a_bad_model_spoils_no_other(made, tmp_path):
    source, model, *_ = made
    damaged = shutil.copytree(model, tmp_path / "damaged")
    update_json(damaged / "config.json", rope_theta=7.0)
    write_model(tmp_path / "other", "gpt2", tokenizer=True)
    words = [source, damaged, model, tmp_path / "other", *BOTH]
    report = verify(*words, code=1)
    assert [found["verdict"] == "failed" for found in report["models"]] == [True, False, True]
    assert report["models"][1] == without("warnings", verify(source, model, *BOTH))
    assert not report["ok"] and str(damaged) in report["error"]

    header, *rows = verify(*words, runner=tool, code=1).stdout.splitlines()[-5:-1]
    assert header.split() == ["model", "size", PROSE.name, CODE.name, "verdict"]
    assert rows[0].split() == [str(damaged), "-", "-", "-", "failed"]
    assert rows[1].split()[3:5] == [f"{t['kl_mean']:.3g}" for t in report["models"][1]["texts"]]


def test_a_shorter_context_stays_with_its_model(made, tmp_path):
    source, model, *_ = made
    short = shutil.copytree(source, tmp_path / "short")
    update_json(short / "config.json", max_position_embeddings=20)
    words = ["--source", source, "--text", PROSE, "--max-tokens", 50]
    report = tool_json("verify", short, model, *words, code=1)
    assert [found["model"]["context"] for found in report["models"]] == [20, 512]
    [pair] = report["rankings"][0]["pairs"]
    assert (pair["low"], pair["high"], pair["told_apart"]) == (None, None, False)
