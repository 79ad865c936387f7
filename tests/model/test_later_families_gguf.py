"""The families that release 0.1.0 only converted, to and from GGUF."""

import gguf
import numpy as np
import pytest
from checkpoints import convert, export, logits, random_tokens, transformers_logits, update_json
from llama_tools import llama_cpp_logits, needs_llama_cpp
from programs import tool, tool_json

from fixtures.portable_models import YARN, write_portable
from fixtures.tiny_models import LATER_FAMILIES

TOKENS = random_tokens(70)
TEXT = "In 1887, 12345 naïve 猫 didn't\n\n  ask: what is the capital of France, and of Peru?"

PLAIN_ROPE = {"rope_type": "default", "rope_theta": 900.0}
MODELS = {family: (family, {}) for family in LATER_FAMILIES} | {
    "deepseek_v3 one query projection": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_scaling": None, "topk_group": 4, "norm_topk_prob": False},
    ),
    "gemma4 listed": (
        "gemma4_moe",
        {"attention_k_eq_v": False, "final_logit_softcapping": None, "tie_word_embeddings": False}
        | {"layer_types": ["full_attention", *["sliding_attention"] * 2, "full_attention"]}
        | {"rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], PLAIN_ROPE)}
        | {"per_layer_config": {i: {"head_dim": 64, "num_key_value_heads": 3} for i in "03"}},
    ),
    "glm4 wholly turned": ("glm4", {"partial_rotary_factor": 1.0, "attention_bias": False}),
    "glm4_moe no dense layer": ("glm4_moe", {"first_k_dense_replace": 0, "use_qk_norm": False}),
    "granite biased": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite4 without rope": ("granite4", {"position_embedding_type": "nope"}),
    "olmo3 own theta": (
        "olmo3",
        {"rope_scaling": None}
        | {"rope_parameters": {"full_attention": PLAIN_ROPE | YARN, "sliding_attention": PLAIN_ROPE}},
    ),
}


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_logits(model, source, *options):
    ours = [logits(path, TOKENS, "reference", *options) for path in (model, source)]
    assert np.abs(ours[0] - ours[1]).max() < 1e-3


def exported(folder, family, **changes):
    source = write_portable(folder / "source", family, **changes)
    export(source, folder / "a.gguf", "gguf", "--dtype", "f32")
    return source, folder / "a.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_an_export_reads_back_as_its_source(tmp_path, name):
    source, path = exported(tmp_path, MODELS[name][0], **MODELS[name][1])
    assert_same_logits(path, source)
    assert tool_json("verify", path, "--source", source)["ok"]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_with_transformers(tmp_path, name):
    source, path = exported(tmp_path, MODELS[name][0], **MODELS[name][1])
    tokens, theirs = llama_cpp_logits(path, TEXT)
    assert len(tokens) > 30  # past the window
    expected = transformers_logits(source, tokens)
    print(f"{name}: {distance(theirs, expected[-1]):.2g}")
    # llama.cpp takes GELU from a table of f16.
    assert distance(theirs, expected[-1]) < (3e-3 if "gemma" in name else 1e-4)
    export(path, tmp_path / "back", "hf")
    assert np.abs(transformers_logits(tmp_path / "back", tokens) - expected).max() < 1e-3
