"""Trellis codes with evidence, under budgets, and on the emulated GPU."""

import decoder
import numpy as np
import pytest
from checkpoints import (
    EMBEDDING,
    UP,
    by_name,
    contents,
    convert,
    differing_files,
    gaussian,
    write_tensors,
)
from programs import emulated, tool, tool_json

from fixtures.tiny_models import write_model
from tests.convert.test_calibration import calibrate, mean_kl, prose

SMALL = {"hidden_size": 40, "intermediate_size": 140, "head_dim": 10, "num_hidden_layers": 1}
TRELLIS = ["--preset", "trellis5"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(1500, 0))
    return tmp_path / "text.txt"


def write_uneven_model(directory, family, **sizes):
    """A few inputs of each projection are far larger than the rest, as in real models."""
    tensors = write_model(directory, family, tokenizer=True, **sizes)
    for name in [name for name in tensors if name.endswith("layernorm.weight")]:
        tensors[name] = tensors[name].astype(np.float32) * 0.4
        tensors[name][::19] *= 10
    return write_tensors(directory, tensors)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_calibration_lowers_the_divergence(tmp_path, text, family):
    source = write_uneven_model(tmp_path / "source", family, hidden_size=300)
    plain = convert(source, tmp_path / "plain", *TRELLIS)
    calibrated = calibrate(source, tmp_path / "calibrated", text, *TRELLIS)
    assert mean_kl(calibrated, source) < 0.5 * mean_kl(plain, source)
    assert tool_json("verify", calibrated, "--source", source, "--min-sqnr", 10)["ok"]


def test_matrices_that_read_one_input_may_differ_in_kind(tmp_path, text):
    """A trellis borrows the factor that the grids before and after it use."""
    source = write_uneven_model(tmp_path / "source", "llama", **SMALL)
    grids = ["--preset", "int4", "--rule", "*k_proj*=keep"]
    alone = decoder.decode(calibrate(source, tmp_path / "alone", text, *grids))
    rules = ["--rule", "*k_proj*=trellis4"]
    mixed = decoder.decode(calibrate(source, tmp_path / "mixed", text, *grids, *rules))
    for name in (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qv"):
        np.testing.assert_array_equal(mixed[name], alone[name])


def test_experts_that_the_text_never_reaches_are_encoded_from_their_weights(tmp_path, text):
    source = tmp_path / "source"
    write_model(source, "qwen3_moe", tokenizer=True, num_experts=6, num_experts_per_tok=1, **SMALL)
    out = convert(source, tmp_path / "out", *TRELLIS, "--calibrate", text, "--max-tokens", 2)
    name = "model.layers.0.mlp.experts.down_proj.weight"
    ours, plain = (
        decoder.decode(m)[name] for m in (out, convert(source, tmp_path / "p", *TRELLIS))
    )
    assert 4 <= sum(np.array_equal(*pair) for pair in zip(ours, plain, strict=True)) < 6


def test_singular_moments_and_dead_rows_and_columns(tmp_path, text):
    source = tmp_path / "source"
    tensors = write_model(source, "llama", tokenizer=True, **SMALL)
    tensors["model.layers.0.input_layernorm.weight"][:] = 0
    tensors[UP][::2] = 0
    tensors[UP][:, ::3] = 0
    text.write_text("a" + " a" * 300)
    out = convert(write_tensors(source, tensors), tmp_path / "out", *TRELLIS, "--calibrate", text)
    tool("verify", out, "--source", source, "--min-sqnr", 15)
    assert not decoder.decode(out)[UP][::2].any()


def test_a_budget_takes_trellises_unless_it_is_to_be_quick(tmp_path):
    source = write_tensors(
        tmp_path / "source", {UP: gaussian(64, 512), EMBEDDING: gaussian(64, 512)}
    )

    def encodings(*options):
        plan = tool_json("convert", source, tmp_path / "out", "--dry-run", *options)
        return {by_name(plan["tensors"])[name]["encoding"][:3] for name in (UP, EMBEDDING)}

    assert encodings("--target-bits", 2.6) == encodings("--target-bits", 4.5) == {"tre"}
    assert encodings("--target-bits", 4.5, "--method", "rtn") == {"int"}


def test_a_long_search_is_announced_before_it_starts(tmp_path):
    """The NaN ends the run at its first row."""
    weights = gaussian(1024, 1024, dtype=np.float16)
    weights[0, 0] = np.nan
    source = write_tensors(tmp_path / "source", {UP: weights})
    words = ["convert", source, tmp_path / "out", *TRELLIS, "--threads", 1]
    slow = {"REQUANT_ISA": "scalar"}
    note = "the search for trellis codes will take about"
    assert note in tool(*words, env=slow, code=3).stderr
    assert note in tool(*words, "--dry-run", env=slow).stderr
    quick, slow = (tool_json(*words, "--dry-run", env=e)["search_seconds"] for e in ({}, slow))
    assert 0 < quick < slow


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_gpu_finds_the_same_bytes(tmp_path, family):
    sizes = {"hidden_size": 8, "intermediate_size": 5, "head_dim": 2, "num_hidden_layers": 1}
    experts = {"moe_intermediate_size": 3, "num_experts": 2, "num_experts_per_tok": 1}
    write_model(tmp_path / "source", family, **sizes, **(experts if family != "llama" else {}))
    on_cpu = convert(tmp_path / "source", tmp_path / "cpu", *TRELLIS)
    on_gpu = convert(
        tmp_path / "source", tmp_path / "gpu", *TRELLIS, "--device", "cuda", env=emulated()
    )
    assert differing_files(contents(on_cpu), contents(on_gpu)) == []
