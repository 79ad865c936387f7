"""The verdict says what was measured, and never puts an "ok" before bad news."""

import re

import pytest
from checkpoints import convert
from programs import ROOT, tool, tool_json

from fixtures.tiny_models import write_model

TEXT = ["--text", ROOT / "fixtures" / "demo.txt", "--max-tokens", 40]
UNMEASURED = "; predictions were not measured"


def verify(*arguments):
    """Gives the JSON, after checking that the terminal says the same."""
    report, printed = tool_json("verify", *arguments), tool("verify", *arguments).stdout
    assert printed.endswith(f"\nverdict: {report['verdict']}\n")
    assert re.findall("^not measured: (.*)", printed, re.MULTILINE) == report["not_measured"]
    assert not re.search(r"\bok\b|passed", printed)
    return report


@pytest.fixture
def unrelated(tmp_path):
    write_model(tmp_path / "unrelated", "llama", tokenizer=True, seed=1)
    return tmp_path / "unrelated"


def test_a_model_alone(source, converted):
    assert verify(converted)["verdict"] == "files are intact" + UNMEASURED
    report = verify(source, "--kernels", "--device", "cpu")
    assert report["verdict"] == "weights are readable and finite" + UNMEASURED
    assert report["measured"] == ["that each weight is finite", "kernels on cpu"]
    assert [gap.split(",")[0] for gap in report["not_measured"]] == [
        "weights and settings",
        "predictions",
    ]


def test_weights_without_a_text(source, tmp_path):
    assert verify(source, "--source", source)["verdict"] == (
        "weights are exactly its source's" + UNMEASURED
    )
    report = verify(convert(source, tmp_path / "int4", "--preset", "int4"), "--source", source)
    worst = min(tensor["sqnr_db"] for tensor in report["tensors"] if not tensor["exact"])
    expected = f"weights are near its source's, the worst at {worst:.1f} dB" + UNMEASURED
    assert (report["ok"], report["verdict"]) == (True, expected)


def test_an_unrelated_model_is_not_ok(source, unrelated):
    report = verify(unrelated, "--source", source)
    assert not report["ok"]
    assert report["verdict"].startswith("weights are far from its source's")
    report = verify(unrelated, "--source", source, *TEXT)
    assert (report["ok"], report["verdict"]) == (False, "far from its source")


def test_a_large_loss_is_not_ok_unless_a_gate_allows_it(source, tmp_path):
    words = [convert(source, tmp_path / "int3", "--rule", "*=int3"), "--source", source, *TEXT]
    report = verify(*words, "--min-sqnr", 1)
    assert 0.1 < report["model"]["kl_mean"] < 1
    assert (report["ok"], report["verdict"]) == (False, "clearly worse than its source")
    assert verify(*words, "--max-kl", 1)["ok"]


def test_the_arithmetic_is_part_of_the_verdict(source, converted):
    report = verify(converted, "--source", source, *TEXT)
    assert report["ok"]
    assert report["measured"][-1] == "predictions at 39 positions, in float arithmetic"
    assert report["not_measured"] == ["a back end's own rounding, which --device adds"]
    report = verify(converted, "--source", source, *TEXT, "--device", "cpu")
    assert report["measured"][-1] == "predictions at 39 positions, on the back end cpu"
    assert report["not_measured"] == []


def test_one_position_has_no_standard_error(source, converted):
    words = [converted, "--source", source, *TEXT[:-1], 2]
    assert not re.search("nan|±", tool("verify", *words).stdout)
    found = verify(*words)["model"]
    assert found["tokens"] == 1
    assert {value for key, value in found.items() if key.endswith("_se")} == {None}


def test_quiet_prints_the_verdict_and_failures_alone(source, converted):
    words = ["verify", converted, "--source", source, "--quiet"]
    assert len(tool(*words).stdout.splitlines()) == 1
    *failed, verdict = tool(*words, "--min-sqnr", 99, code=1).stdout.splitlines()
    assert verdict == "verdict: failed"
    assert failed and all(line.startswith("FAILED min-sqnr") for line in failed)
