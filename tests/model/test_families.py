"""GPT-2, Gemma and sliding windows, against transformers' eager attention."""

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    convert,
    export,
    logits,
    random_tokens,
    read_json,
    transformers_logits,
    update_json,
)
from programs import tool, tool_json
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from fixtures.tiny_models import write_json, write_model, write_weights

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
    "gemma3 both spellings": (
        "gemma3",
        ROPES_BY_TYPE | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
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


def replace_modules(ending, make):
    def change(network):
        for name, module in list(network.named_modules()):
            if name.endswith(ending):
                network.set_submodule(name, make(module))

    return change


def zero(ending):
    def change(network):
        for name, tensor in network.named_parameters():
            if name.endswith(ending):
                tensor.data.zero_()

    return change


def changes_to_the_network():
    from torch import nn

    def without_mean(norm):
        rms = nn.RMSNorm(norm.normalized_shape, norm.eps)
        rms.weight = norm.weight
        rms.register_forward_hook(lambda _module, _inputs, output: output + norm.bias)
        return rms

    def unscaled(table):
        return nn.Embedding.from_pretrained(table.weight)

    def take_one(network):
        for name, tensor in network.named_parameters():
            tensor.data -= float(name.endswith("norm.weight"))

    def turn(network):
        for block in network.transformer.h:
            block.attn.c_proj.weight.data = block.attn.c_proj.weight.data.T.contiguous()

    def nothing(_module):
        return nn.Identity()

    return {
        "LayerNorm's mean": replace_modules(("ln_1", "ln_2", "ln_f"), without_mean),
        "LayerNorm's bias": zero(("ln_1.bias", "ln_2.bias", "ln_f.bias")),
        "learned positions": zero("wpe.weight"),
        "the fused bias": zero("c_attn.bias"),
        "the turn of a square matrix": turn,
        "the embedding's scale": replace_modules("embed_tokens", unscaled),
        "the 1 in each norm": take_one,
        "the norm after attention": replace_modules("post_attention_layernorm", nothing),
        "the norm after the block": replace_modules("post_feedforward_layernorm", nothing),
        "the heads' norms": replace_modules(("q_norm", "k_norm"), nothing),
    }


BOTH_GEMMAS = [
    *("the embedding's scale", "the 1 in each norm"),
    *("the norm after attention", "the norm after the block"),
    {"hidden_activation": "silu"},
    {"query_pre_attn_scalar": 24},
    {"sliding_window": 1000},
    {"sliding_window": 22},
]
FEATURES = {
    "gpt2": [
        *("LayerNorm's mean", "LayerNorm's bias", "learned positions", "the fused bias"),
        "the turn of a square matrix",
        {"activation_function": "silu"},
        {"activation_function": "gelu"},
        {"layer_norm_epsilon": 1e-5},
    ],
    "gemma2": [*BOTH_GEMMAS, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}],
    "gemma3": [
        *BOTH_GEMMAS,
        "the heads' norms",
        {"sliding_window_pattern": 6},
        {"rope_local_base_freq": 3000.0},
        {"rope_scaling": None},
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FEATURES)
def test_a_model_without_any_one_feature_would_fail(tmp_path, family):
    import torch
    from transformers import AutoModelForCausalLM

    write_model(tmp_path, family)
    config, ours = read_json(tmp_path / "config.json"), logits(tmp_path, TOKENS, "reference")
    for feature in FEATURES[family]:
        write_json(
            tmp_path / "config.json", config | (feature if isinstance(feature, dict) else {})
        )
        network = AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=torch.float32, attn_implementation="eager"
        )
        if isinstance(feature, str):
            changes_to_the_network()[feature](network)
        with torch.no_grad():
            miss = np.abs(network(torch.tensor([TOKENS])).logits[0].numpy() - ours).max()
        print(f"{family} without {feature}: {miss:.2g}")
        assert miss > 1e-3, feature


def test_gpt2_as_it_was_published(tmp_path):
    """That has no prefix, a causal mask in each layer, and no n_inner."""
    tensors = write_model(tmp_path, "gpt2", n_inner=None)
    expected = logits(tmp_path, TOKENS, "reference")
    bare = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    mask = np.tri(100, dtype=np.float32)[None, None]
    write_weights(tmp_path, bare | {f"h.{i}.attn.bias": mask for i in range(2)})
    update_json(tmp_path / "config.json", n_inner=ABSENT)
    assert np.array_equal(logits(tmp_path, TOKENS, "reference"), expected)


@pytest.mark.parametrize(
    "stored", [["transformer.wte.weight", "lm_head.weight"], ["lm_head.weight"]]
)
def test_either_name_holds_a_tied_table(tmp_path, stored):
    tensors = write_model(tmp_path / "source", "gpt2")
    first = convert(tmp_path / "source", tmp_path / "first")
    table = tensors.pop("transformer.wte.weight")
    write_weights(tmp_path / "source", tensors | dict.fromkeys(stored, table))
    second = convert(tmp_path / "source", tmp_path / "second")
    assert np.array_equal(logits(first, TOKENS, "reference"), logits(second, TOKENS, "reference"))
    assert tool_json("verify", second, "--source", tmp_path / "source")["ok"]
    assert len(tool_json("inspect", second)["tensors"]) == len(tensors) + 1


@pytest.mark.slow
def test_gemma3_inside_its_multimodal_checkpoint(tmp_path):
    import torch
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    source = tmp_path / "source"
    tensors = write_model(tmp_path / "text", "gemma3", dtype=np.float32, head_dim=256)
    text = read_json(tmp_path / "text" / "config.json")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    config._attn_implementation = "eager"
    network = Gemma3ForConditionalGeneration(config).eval()
    network.model.language_model.load_state_dict(
        {name.removeprefix("model."): torch.tensor(values) for name, values in tensors.items()}
    )
    network.save_pretrained(source)
    assert any("vision" in name for name in load_file(source / "model.safetensors"))
    with torch.no_grad():
        expected = network(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.abs(logits(source, TOKENS, "reference") - expected).max() < 1e-3

    # The published configs leave out whatever is a default, the tie too.
    del text["head_dim"], text["architectures"]
    update_json(source / "config.json", text_config=text, tie_word_embeddings=ABSENT)
    kept = convert(source, tmp_path / "kept", "--rule", "*=keep")
    assert np.abs(logits(kept, TOKENS, "reference") - expected).max() < 1e-3
    export(kept, tmp_path / "back", "hf")
    assert tool_json("verify", tmp_path / "back", "--source", source)["ok"]


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "relu"}, "'relu'"),
        ("gpt2", {"n_head": 7}, "n_head must divide"),
        ("gemma2", {"hidden_activation": "gelu"}, "'gelu'"),
        ("gemma2", {"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "'chunked_attention'"),
    ],
)
def test_what_does_not_run_is_named_and_still_converts(tmp_path, family, changes, words):
    write_model(tmp_path / "source", family, **changes)
    out = convert(tmp_path / "source", tmp_path / "out")
    assert words in tool("run", out, "--tokens", "1", code=3).stderr


def test_learned_positions_bound_the_context(tmp_path):
    write_model(tmp_path, "gpt2", n_positions=len(TOKENS) - 1)
    assert "89" in tool("run", tmp_path, "--tokens", ",".join(map(str, TOKENS)), code=2).stderr


@pytest.mark.parametrize(("missing", "code"), [(1, 0), (2, 3)])
def test_gemma3_may_lack_a_row_for_its_image_token(tmp_path, missing, code):
    source = tmp_path / "source"
    write_model(source, "gemma3", tokenizer=True)
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab_size()
    write_model(source, "gemma3", tokenizer=True, vocab_size=tokens - missing)
    tool("convert", source, tmp_path / "out", code=code)


def test_paligemma_is_not_taken_for_a_causal_model(tmp_path):
    write_model(tmp_path, "gemma2")
    text = read_json(tmp_path / "config.json")
    write_json(tmp_path / "config.json", {"model_type": "paligemma", "text_config": text})
    assert "use_bidirectional_attention" in tool("run", tmp_path, "--tokens", "1", code=3).stderr


def test_gemma3_runs_as_exported_for_mlx(tmp_path):
    ropes = ROPES_BY_TYPE["rope_parameters"] | {"sliding_attention": {"rope_theta": 70.0}}
    source = tmp_path / "source"
    write_model(source, "gemma3", rope_scaling=None, rope_parameters=ropes)
    export(source, tmp_path / "mlx", "mlx")
    assert tool_json("verify", tmp_path / "mlx", "--source", source)["ok"]
    assert np.array_equal(*(logits(m, TOKENS, "reference") for m in (source, tmp_path / "mlx")))


@pytest.mark.parametrize("key", ["boi_token_index", "problem_type", "summary_type"])
def test_verify_compares_what_other_heads_and_towers_read(tmp_path, key):
    write_model(tmp_path / "source", "gpt2", **{key: 1})
    out = convert(tmp_path / "source", tmp_path / "out")
    update_json(tmp_path / "source" / "config.json", **{key: 2})
    assert key in tool("verify", out, "--source", tmp_path / "source", code=1).stderr
