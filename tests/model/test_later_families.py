"""The families that release 0.1.0 only converted, against transformers' eager attention."""

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    convert,
    logits,
    random_tokens,
    read_json,
    transformers_logits,
    update_json,
)
from programs import tool, tool_json

from fixtures.tiny_models import LATER_FAMILIES, YARN, write_json, write_model, write_weights

# Several times any window.
TOKENS = random_tokens(90)

OLMO3_ROPES = {
    "full_attention": YARN | {"rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
MODELS = {family: (family, {}) for family in LATER_FAMILIES} | {
    "deepseek_v3 one query projection": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None},
    ),
    "deepseek_v3 one group": (
        "deepseek_v3",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "attention_bias": True},
    ),
    "gemma4 with everything": (
        "gemma4",
        GEMMA4_EXPERTS
        | {"moe_intermediate_size": 33, "attention_bias": True, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 3, "tie_word_embeddings": False},
    ),
    "glm4 wholly turned": ("glm4", {"partial_rotary_factor": 1.0, "attention_bias": False}),
    "glm4_moe no dense layer": (
        "glm4_moe",
        {"first_k_dense_replace": 0, "use_qk_norm": False, "partial_rotary_factor": 0.25},
    ),
    "gpt_oss listed": (
        "gpt_oss",
        {"layer_types": ["full_attention", "sliding_attention"], "swiglu_alpha": 0.8}
        | {"attention_bias": False},
    ),
    "granite biased": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite4 without rope": ("granite4", {"position_embedding_type": "nope"}),
    "mixtral window": ("mixtral", {"sliding_window": 16}),
    "olmo2 biased": ("olmo2", {"attention_bias": True, "tie_word_embeddings": True}),
    "olmo3 ropes by type": ("olmo3", {"rope_scaling": None, "rope_parameters": OLMO3_ROPES}),
    "phi3 window": ("phi3", {"sliding_window": 16, "rope_scaling": None}),
    "qwen3_next dense layer": ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    family, changes = MODELS[request.param]
    write_model(tmp_path / "model", family, **changes)
    return tmp_path / "model"


def assert_close(actual, expected):
    assert expected.std() > 1
    print(f"largest difference {np.abs(actual - expected).max():.2g}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3, strict=True)


@pytest.mark.slow
def test_reference_matches_transformers(model):
    assert_close(logits(model, TOKENS, "reference"), transformers_logits(model, TOKENS))


def worst_error(model, tokens):
    expected = logits(model, tokens, "reference")
    errors = np.sum((logits(model, tokens, "cpu") - expected) ** 2, 1) / np.sum(expected**2, 1)
    return errors.max()


def test_cpu_matches_reference(model):
    # The f16 cache can turn a router's near tie, which the later tokens of that text then see.
    routed = any("expert" in key and n for key, n in read_json(model / "config.json").items())
    texts = [random_tokens(90, seed) for seed in range(3 if routed else 1)]
    assert any(worst_error(model, tokens) < 1e-5 for tokens in texts)


@pytest.mark.slow
def test_longrope_follows_the_context(tmp_path):
    """transformers turns a whole text by the long factors once it outgrows the original context."""
    write_model(tmp_path, "phi3", original_max_position_embeddings=64)
    assert_close(
        logits(tmp_path, TOKENS[:60], "reference"), transformers_logits(tmp_path, TOKENS[:60])
    )
    long = logits(tmp_path, TOKENS, "reference", "--context", 128)
    assert_close(long, transformers_logits(tmp_path, TOKENS))
    assert np.abs(long[:60] - logits(tmp_path, TOKENS[:60], "reference")).max() > 0.1


# Each is another value for a key, or a constant for the tensors whose names end so.
FEATURES = {
    "deepseek_v3": [
        *({"rope_interleave": False}, {"topk_group": 4}, {"norm_topk_prob": False}),
        *({"routed_scaling_factor": 1.0}, {"rope_scaling": YARN}),
        *(("correction_bias", 0), ("q_a_layernorm.weight", 1), ("kv_a_layernorm.weight", 1)),
        ("shared_experts.down_proj.weight", 0),
    ],
    "gemma4": [
        *({"sliding_window": 22}, {"final_logit_softcapping": None}),
        *(("layer_scalar", 1), ("embed_tokens_per_layer.weight", 0), ("k_norm.weight", 1)),
        *(("per_layer_model_projection.weight", 0), ("post_per_layer_input_norm.weight", 1)),
    ],
    "gemma4_moe": [
        *(("router.scale", 1), ("per_expert_scale", 1), ("layernorm_1.weight", 1)),
        *(("pre_feedforward_layernorm_2.weight", 1), ("post_feedforward_layernorm_2.weight", 1)),
    ],
    "glm4": [
        *({"partial_rotary_factor": 1.0}, ("k_proj.bias", 0)),
        *(("post_self_attn_layernorm.weight", 1), ("post_mlp_layernorm.weight", 1)),
    ],
    "glm4_moe": [{"partial_rotary_factor": 1.0}, ("q_norm.weight", 1), ("correction_bias", 0)],
    "gpt_oss": [
        *({"swiglu_limit": 7.0}, {"swiglu_alpha": 1.0}, {"sliding_window": 22}),
        *({"rope_scaling": YARN}, ("sinks", -1e4), ("router.bias", 0)),
        *(("gate_up_proj_bias", 0), ("down_proj_bias", 0), ("o_proj.bias", 0)),
    ],
    "granite": [
        *({"embedding_multiplier": 1.0}, {"attention_multiplier": 24**-0.5}),
        *({"residual_multiplier": 1.0}, {"logits_scaling": 1.0}, {"rms_norm_eps": 3e-3 * 0.4**2}),
    ],
    "granitemoe": [{"num_experts_per_tok": 2}, {"residual_multiplier": 1.0}],
    "mixtral": [{"num_experts_per_tok": 2}, {"sliding_window": 16}],
    "olmo3": [{"sliding_window": 22}, {"rope_scaling": None}, ("q_norm.weight", 1)],
    "phi3": [{"rope_scaling": None}, {"max_position_embeddings": 256}],
    "qwen3_next": [
        {"norm_topk_prob": False},
        ("in_proj_ba.weight", 0),
        ("shared_expert_gate.weight", 0),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FEATURES)
def test_a_model_without_any_one_feature_would_fail(tmp_path, family):
    tensors = write_model(tmp_path, family)
    config, ours = read_json(tmp_path / "config.json"), logits(tmp_path, TOKENS, "reference")
    for feature in FEATURES[family]:
        changes, (ending, value) = (
            (feature, ("?", 0)) if isinstance(feature, dict) else ({}, feature)
        )
        constants = {n: np.full_like(t, value) for n, t in tensors.items() if n.endswith(ending)}
        write_json(tmp_path / "config.json", config | changes)
        write_weights(tmp_path, tensors | constants)
        miss = np.abs(transformers_logits(tmp_path, TOKENS) - ours).max()
        print(f"{family} without {feature}: {miss:.2g}")
        assert miss > 1e-3, feature


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "mixtral", "olmo3", "qwen3_next"])
def test_as_transformers_saves_it_today(tmp_path, family):
    from transformers import AutoModelForCausalLM

    write_model(tmp_path / "old", family)
    AutoModelForCausalLM.from_pretrained(tmp_path / "old").save_pretrained(tmp_path / "new")
    assert np.array_equal(
        *(logits(tmp_path / name, TOKENS, "reference") for name in ("old", "new"))
    )


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    write_model(tmp_path, "deepseek_v3")
    expected = logits(tmp_path, TOKENS, "reference")
    update_json(tmp_path / "config.json", model_type="kimi_k2", scoring_func="sigmoid")
    assert np.array_equal(logits(tmp_path, TOKENS, "reference"), expected)


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix"),
    [
        ("gemma4", "gemma4", "model.language_model."),
        ("deepseek_v3", "kimi_k25", "language_model.model."),
    ],
)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, family, wrapper, prefix):
    source = tmp_path / "source"
    tensors = write_model(source, family)
    expected, text = logits(source, TOKENS, "reference"), read_json(source / "config.json")
    tower = {"vision_tower.patch.weight": np.ones((4, 4, 2, 2), np.float32)}
    write_weights(source, {n.replace("model.", prefix, 1): t for n, t in tensors.items()} | tower)
    write_json(source / "config.json", {"model_type": wrapper, "text_config": text})
    kept = convert(source, tmp_path / "kept", "--rule", "*=keep")
    assert np.array_equal(logits(kept, TOKENS, "reference"), expected)
    assert tower.keys() <= {tensor["name"] for tensor in tool_json("inspect", kept)["tensors"]}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 40}}}, "the same heads"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"rope_parameters": ABSENT}, "rope_parameters"),
        ("gpt_oss", {"rope_scaling": ABSENT}, "rope_scaling"),
        ("granite4", {"layer_types": ["attention", "mamba"]}, "Mamba"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor"),
    ],
)
def test_what_does_not_run_is_named_and_still_converts(tmp_path, family, changes, words):
    write_model(tmp_path / "source", family)
    update_json(tmp_path / "source" / "config.json", **changes)
    out = convert(tmp_path / "source", tmp_path / "out")
    assert words in tool("run", out, "--tokens", "1", code=3).stderr
