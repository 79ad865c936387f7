"""SmolLM3, which needs nothing but its description."""

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    convert,
    export,
    logits,
    random_tokens,
    transformers_logits,
    update_json,
)
from llama_tools import llama_cpp_logits, needs_llama_cpp
from programs import ROOT, emulated, tool, tool_json

from fixtures.portable_models import YARN, write_portable

TOKENS = random_tokens(70)


def write(directory, **changes):
    """It has Llama's tensors."""
    settings = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"]}
    settings |= {"num_hidden_layers": 5, "rope_scaling": None, "pad_token_id": None}
    return write_portable(directory, "llama", **settings | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"no_rope_layer_interval": 2, "rope_scaling": YARN},
        {"no_rope_layers": [0, 1, 1, 1, 0], "attention_bias": True, "mlp_bias": True},
        {"use_sliding_window": True, "sliding_window": 9},
        {"tie_word_embeddings": True},
    ],
)
def test_reference_matches_transformers(tmp_path, changes):
    write(tmp_path, **changes)
    if changes.get("tie_word_embeddings"):
        update_json(tmp_path / "config.json", tie_word_embeddings=ABSENT, rope_theta=ABSENT)
    ours = logits(tmp_path, TOKENS, "reference")
    assert np.abs(ours - transformers_logits(tmp_path, TOKENS)).max() < 1e-3
    update_json(tmp_path / "config.json", no_rope_layers=[1] * 5)
    assert np.abs(ours - logits(tmp_path, TOKENS, "reference")).max() > 0.1


@pytest.mark.parametrize(("device", "limit"), [("cpu", 1e-5), ("cuda", 2e-3)])
def test_other_back_ends_match_the_reference(tmp_path, device, limit):
    expected = logits(write(tmp_path), TOKENS[:20], "reference")
    actual = logits(tmp_path, TOKENS[:20], device, env=emulated())
    assert np.max(np.sum((actual - expected) ** 2, 1) / np.sum(expected**2, 1)) < limit


@pytest.mark.slow
def test_it_calibrates_and_verifies(tmp_path):
    source, text = write(tmp_path / "source"), ROOT / "fixtures" / "demo.txt"

    def kl(name, *options):
        out = convert(source, tmp_path / name, "--preset", "int4", *options)
        return tool_json("verify", out, "--source", source, "--text", text)["model"]["kl_mean"]

    assert kl("calibrated", "--calibrate", text) < 0.8 * kl("plain")


@needs_llama_cpp
def test_llama_cpp_agrees(tmp_path):
    source, path = write(tmp_path / "source"), tmp_path / "a.gguf"
    export(source, path, "gguf", "--dtype", "f32")
    tokens, theirs = llama_cpp_logits(path, "What is the capital of France, and of Peru?")
    for model in (source, path):
        assert np.abs(logits(model, tokens, "reference")[-1] - theirs).max() < 1e-3
    assert tool_json("verify", path, "--source", source)["ok"]


@pytest.mark.parametrize("changes", [{"no_rope_layer_interval": 3}, {"mlp_bias": True}])
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, changes):
    source = write(tmp_path / "source", **changes)
    assert "a SmolLM3" in tool("export", source, tmp_path / "a.gguf", code=3).stderr
