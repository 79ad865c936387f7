"""GPT-2, Gemma and sliding windows, against transformers' eager attention."""

import shutil

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    convert,
    logits,
    random_tokens,
    read_json,
    run,
    transformers_logits,
    update_json,
)
from programs import tool
from safetensors.numpy import load_file

from fixtures.tiny_models import UNLIKE_LLAMA, write_json, write_model, write_weights

# Several times any window.
TOKENS = random_tokens(90)

ROPES_BY_TYPE = {
    "rope_scaling": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "linear", "factor": 1.5, "rope_theta": 70.0},
    },
}
QWEN_WINDOW = {"sliding_window": 16, "use_sliding_window": True}
MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": None}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
    "gemma2": ("gemma2", {}),
    "gemma2 no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma2 listed": ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
    "gemma2 untied": ("gemma2", {"tie_word_embeddings": False, "attention_bias": True}),
    "gemma3": ("gemma3", {}),
    "gemma3 ropes by type": ("gemma3", ROPES_BY_TYPE),
    "gemma3 capped": ("gemma3", {"final_logit_softcapping": 5.0, "num_key_value_heads": 1}),
    "mistral window": ("mistral", {"sliding_window": 16}),
    "qwen2 later windows": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3 all windows": ("qwen3", QWEN_WINDOW | {"max_window_layers": 0}),
    "qwen3_moe window": ("qwen3_moe", QWEN_WINDOW),
}


def assert_agrees_with_transformers(model, tokens=TOKENS):
    expected = transformers_logits(model, tokens)
    assert expected.std() > 1
    actual = logits(model, tokens, "reference")
    print(f"largest difference {np.abs(actual - expected).max():.2g}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3, strict=True)


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    family, changes = MODELS[request.param]
    write_model(tmp_path / "model", family, **changes)
    return tmp_path / "model"


@pytest.mark.slow
def test_reference_matches_transformers(model):
    assert_agrees_with_transformers(model)


def test_cpu_matches_reference(model):
    expected = logits(model, TOKENS, "reference")
    errors = np.sum((logits(model, TOKENS, "cpu") - expected) ** 2, 1) / np.sum(expected**2, 1)
    # The f16 cache can turn a router's near tie, for that token alone.
    ties = "num_experts" in read_json(model / "config.json")
    assert np.sum(errors > 1e-5) <= ties
