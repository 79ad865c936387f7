"""Whole models on the bf16 back end, against the reference one."""

import numpy as np
import pytest
from checkpoints import convert, logits, random_tokens
from programs import driver

from fixtures.tiny_models import write_model

TOKENS = random_tokens(230)


def bf16_logits(model, threads):
    path = model.parent / "logits.f32"
    name = driver("bf16_logits", model, path, *TOKENS, env={"OMP_NUM_THREADS": str(threads)}).stdout
    return name.strip(), np.fromfile(path, np.float32).reshape(len(TOKENS), -1)


@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("qwen2", None),
        ("gpt2", None),
        ("qwen3_moe", "fp8"),
        ("qwen3_5_moe_text", None),
        ("deepseek_v3", None),
        ("gpt_oss", None),
    ],
)
def test_bf16_is_within_its_rounding_of_the_reference(tmp_path, family, preset):
    model = tmp_path / "model"
    write_model(model, family)
    if preset:
        model = convert(model, tmp_path / "out", "--preset", preset)
    expected = logits(model, TOKENS, "reference")
    name, actual = bf16_logits(model, threads=1)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    # Where two experts all but tie, rounding picks the other, so a few positions may stray.
    assert np.quantile(errors, 0.75) < 0.03
    assert np.mean(errors**2) < 0.05
    if name == "cpu-bf16":
        assert np.median(errors) > 0.002
        np.testing.assert_array_equal(bf16_logits(model, threads=3)[1], actual)
