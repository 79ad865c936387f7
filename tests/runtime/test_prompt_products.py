"""Whole models where a prompt turns quantized weights into 16 bits, against the reference."""

import numpy as np
import pytest
from checkpoints import convert, logits, random_tokens
from programs import HAS_BF16, ISAS, tool_json

from fixtures.tiny_models import write_model

TOKENS = random_tokens(230)


def errors_of(model, **env):
    expected = logits(model, TOKENS, "reference")
    actual = logits(model, TOKENS, "cpu", env=env)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def converted(tmp_path, family, preset):
    write_model(tmp_path / "source", family)
    return convert(tmp_path / "source", tmp_path / "out", "--preset", preset)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe_text"])
def test_fp8_mixtures_in_16_bit_integers(tmp_path, family):
    """By a quantile, since rounding sends the odd token to another expert."""
    model = converted(tmp_path, family, "fp8")
    for isa in ISAS[1:]:
        errors = errors_of(model, REQUANT_ISA=isa, REQUANT_PREFILL="integer")
        assert np.quantile(errors, 0.75) < 0.003


@pytest.mark.parametrize(
    ("family", "preset"),
    [("qwen2", "int4"), ("qwen2", "unary"), ("qwen3_moe", "int8"), ("deepseek_v3", "fp8")],
)
def test_bf16_prefill_is_within_its_rounding_or_is_refused(tmp_path, family, preset):
    model, env = converted(tmp_path, family, preset), {"REQUANT_PREFILL": "bf16"}
    if not HAS_BF16:
        assert "needs AMX" in tool_json("run", model, "--tokens", 1, env=env, code=2)["error"]
        return
    errors = errors_of(model, **env)
    assert np.quantile(errors, 0.75) < 0.03
    assert not np.array_equal(errors, errors_of(model, REQUANT_PREFILL="integer"))


def test_bytes_and_16_bit_integers_share_an_input(tmp_path):
    """The gate and the keys read bytes, and their partners read the same input in pairs."""
    write_model(tmp_path / "source", "llama")
    rules = ["*=fp8", "*gate_proj*=int8", "*k_proj*=int8"]
    options = [word for rule in rules for word in ("--rule", rule)]
    model = convert(tmp_path / "source", tmp_path / "out", *options)
    for isa in ISAS[1:]:
        assert 0.003 < errors_of(model, REQUANT_ISA=isa, REQUANT_PREFILL="integer").max() < 0.05


def test_an_unknown_prefill_is_refused(tmp_path):
    write_model(tmp_path, "llama")
    result = tool_json("run", tmp_path, "--tokens", 1, env={"REQUANT_PREFILL": "amx"}, code=2)
    assert "REQUANT_PREFILL must be integer or bf16" in result["error"]
