"""The reference back end against transformers, and the cpu back end against the reference."""

import decoder
import numpy as np
import pytest
from checkpoints import (
    ENCODINGS,
    PRESETS,
    convert,
    encode,
    logits,
    random_tokens,
    run,
    transformers_logits,
    write_tensors,
)
from programs import ISAS

from fixtures.tiny_models import write_model

# Longer than a batch, and than the context that each rope scaling starts from.
TOKENS = random_tokens(331)

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"beta_fast": 12, "beta_slow": 2, "attention_factor": 1.4, "truncate": False}
MODELS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama plain rope": ("llama", {"rope_scaling": None}),
    "llama linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama dynamic rope": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "llama one key head": ("llama", {"num_key_value_heads": 1, "head_dim": 10}),
    "llama ungrouped": ("llama", {"num_key_value_heads": 6, "head_dim": 128}),
    "mistral": ("mistral", {}),
    "mistral up to its window": ("mistral", {"sliding_window": len(TOKENS)}),
    "qwen2": ("qwen2", {}),
    "qwen2 untied": ("qwen2", {"tie_word_embeddings": False}),
    "qwen2 unused window": ("qwen2", {"sliding_window": 16, "use_sliding_window": False}),
    "qwen2 yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen2 yarn mscale": ("qwen2", {"rope_scaling": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}}),
    "qwen2 yarn from the top": (
        "qwen2",
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
    ),
    "qwen3": ("qwen3", {}),
    "qwen3 tied biases": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3 tuned yarn": ("qwen3", {"rope_scaling": TUNED_YARN, "head_dim": 64}),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    family, overrides = MODELS[request.param]
    write_model(tmp_path / "model", family, **overrides)
    return tmp_path / "model"


def assert_close(actual, expected, encoding="bf16"):
    """By the worst position. Only weights that are held as integers meet inputs of 8 bits."""
    in_integers = encoding.startswith("int") or encoding in ("unary:1", "unary:15")
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < (0.05 if in_integers else 0.003)
    # Rounding is noise, which leaves the logits' scale alone.
    assert np.sum(actual * expected) / np.sum(expected**2) == pytest.approx(1, abs=0.005)


@pytest.mark.slow
def test_reference_matches_transformers(model):
    expected = transformers_logits(model, TOKENS)
    assert expected.std() > 1
    actual = logits(model, TOKENS, "reference")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3, strict=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_reference_runs_the_values_that_numpy_decodes(source, tmp_path, preset):
    out = convert(source, tmp_path / "out", "--preset", preset)
    expected = logits(write_tensors(source, decoder.decode(out)), TOKENS[:40], "reference")
    np.testing.assert_allclose(logits(out, TOKENS[:40], "reference"), expected, rtol=0, atol=1e-4)


def test_cpu_matches_reference_on_every_model(model):
    assert_close(logits(model, TOKENS, "cpu"), logits(model, TOKENS, "reference"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_cpu_matches_reference_in_every_encoding(source, tmp_path, encoding):
    tables = [f"--rule=*{name}.weight={encoding}" for name in ("embed_tokens", "lm_head")]
    out = encode(source, tmp_path / "out", encoding, *tables)
    expected = logits(out, TOKENS, "reference")
    for isa in ISAS:
        for length in (1, 3, len(TOKENS)):
            env = {"REQUANT_ISA": isa, "REQUANT_PREFILL": "integer"}
            actual = logits(out, TOKENS[:length], "cpu", env=env)
            assert_close(actual, expected[:length], encoding)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_threads_do_not_change_logits(converted, device, threads):
    actual = logits(converted, TOKENS[:70], device, "--threads", threads)
    expected = logits(converted, TOKENS[:70], device, "--threads", 2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma4", "olmo3"])
@pytest.mark.parametrize(("device", "slack"), [("reference", 1e-3), ("cpu", 0.3)])
@pytest.mark.parametrize("prompt_length", [1, 250])
def test_decoding_agrees_with_prefill(tmp_path, family, device, slack, prompt_length):
    """Each token decoded through the cache is the best, or within rounding of it, in a prefill."""
    write_model(tmp_path / "source", family)
    out = convert(tmp_path / "source", tmp_path / "out", "--preset", "int4")
    prompt = TOKENS[:prompt_length]
    decoded = run(out, prompt, "--device", device, "--temperature", 0, "-n", 80)["tokens"]
    assert len(decoded) == 80
    scores = logits(out, prompt + decoded[:-1], "reference")[prompt_length - 1 :]
    assert (scores.max(axis=1) - scores[np.arange(80), decoded]).max() < slack
