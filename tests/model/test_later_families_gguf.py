"""The families that release 0.1.0 only converted, to and from GGUF."""

import gguf
import numpy as np
import pytest
from checkpoints import convert, export, logits, random_tokens, transformers_logits, update_json
from llama_tools import fields, llama_cpp_logits, needs_llama_cpp
from programs import execute, tool, tool_json
from quantized import fp4
from safetensors.numpy import load_file

from fixtures.portable_models import YARN, write_portable
from fixtures.tiny_gguf import write_gguf
from fixtures.tiny_models import LATER_FAMILIES, write_weights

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
        | {"per_layer_config": {i: {"head_dim": 96, "num_key_value_heads": 2} for i in "03"}},
    ),
    "glm4 wholly turned": ("glm4", {"partial_rotary_factor": 1.0, "attention_bias": False}),
    "glm4_moe no dense layer": ("glm4_moe", {"first_k_dense_replace": 0, "use_qk_norm": False}),
    "granite biased": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite4 without rope": ("granite4", {"position_embedding_type": "nope"}),
    "olmo3 own theta": (
        "olmo3",
        {"rope_scaling": None}
        | {
            "rope_parameters": {
                "full_attention": PLAIN_ROPE | YARN,
                "sliding_attention": PLAIN_ROPE,
            }
        },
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


def stored(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types(path):
    return {name: tensor.tensor_type.name for name, tensor in stored(path).items()}


def blocks(path):
    return {name: tensor.data.tobytes() for name, tensor in stored(path).items()}


@pytest.mark.slow
@needs_llama_cpp
def test_longrope_follows_the_context_in_llama_cpp_too(tmp_path):
    source, path = exported(tmp_path, "phi3", original_max_position_embeddings=16)
    tokens, theirs = llama_cpp_logits(path, TEXT)
    assert distance(theirs, transformers_logits(source, tokens)[-1]) < 1e-4
    assert_same_logits(path, source, "--context", 128)


@pytest.mark.slow
@needs_llama_cpp
def test_the_betas_of_kimi_k2_are_kept_and_llama_cpp_is_told_of_them(tmp_path):
    rope = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    source = write_portable(tmp_path / "source", "deepseek_v3", rope_scaling=rope)
    path = tmp_path / "a.gguf"
    options = ["--yarn-beta-fast", "1", "--yarn-beta-slow", "1"]
    assert " ".join(options) in tool("export", source, path, "--dtype", "f32").stderr
    tokens, theirs = llama_cpp_logits(path, TEXT, *options)
    assert distance(theirs, transformers_logits(source, tokens)[-1]) < 1e-4
    assert_same_logits(path, source)


def test_gpt_oss_keeps_its_untruncated_yarn(tmp_path):
    source = write_portable(tmp_path / "source", "gpt_oss", rope_scaling=YARN | {"truncate": False})
    assert "truncate" in tool("export", source, tmp_path / "a.gguf").stderr
    assert_same_logits(tmp_path / "a.gguf", source)


def write_mxfp4_experts(folder):
    tensors = load_file(write_portable(folder, "gpt_oss") / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        parts, _, _ = fp4(tensors.pop(name).astype(np.float32).swapaxes(1, 2), 32)
        tensors[f"{name}_blocks"] = parts["weight"].reshape(*parts["weight"].shape[:2], -1, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"]
    write_weights(folder, tensors)
    update_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


@needs_llama_cpp
def test_mxfp4_experts_carry_over_and_stay_packed(tmp_path):
    source, path = write_mxfp4_experts(tmp_path / "source"), tmp_path / "a.gguf"
    assert all(tensor["exact"] for tensor in export(source, path, "gguf")["tensors"].values())
    experts = {name: data for name, data in blocks(path).items() if name.endswith("exps.weight")}
    assert [types(path)[name] for name in experts] == ["MXFP4"] * 6
    assert experts.items() <= blocks(convert(source, tmp_path / "preset.gguf")).items()
    assert_same_logits(path, source)
    assert tool_json("verify", path, "--source", source)["ok"]
    # Only the same panels give the same bits.
    assert np.array_equal(logits(path, TOKENS, "cpu"), logits(source, TOKENS, "cpu"))
    tokens, theirs = llama_cpp_logits(path, TEXT)
    assert distance(theirs, logits(source, tokens, "reference")[-1]) < 0.05


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "gpt_oss", "qwen3_next"])
def test_a_preset_has_llama_quantizes_types_and_takes_its_importance_matrix(tmp_path, family):
    source, floats = exported(tmp_path, family)
    text, matrix, theirs = tmp_path / "text", tmp_path / "imatrix.gguf", tmp_path / "theirs.gguf"
    text.write_text(TEXT * 8)
    execute(
        ["llama-imatrix", "-m", floats, "-f", text, "-o", matrix, "-c", 64, "-t", 1, "--no-ppl"]
    )
    execute(["llama-quantize", floats, theirs, "Q5_0", 1], errors="replace")
    for origin in source, floats:
        ours = tmp_path / "ours.gguf"
        convert(origin, ours, "--preset", "Q5_0", "--imatrix", matrix, "--force")
        quantized = {name: kind for name, kind in types(theirs).items() if kind != "F32"}
        assert quantized == {name: kind for name, kind in types(ours).items() if "F" not in kind}
        assert tool_json("verify", ours, "--source", source, "--min-sqnr", 20)["ok"]
    convert(source, tmp_path / "directory", "--imatrix", matrix)


@needs_llama_cpp
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granite4", "qwen3_next"])
def test_parts_keep_types_of_their_own(tmp_path, family):
    source = write_portable(tmp_path / "source", family)
    # Gates, and the keys of latent attention.
    path = convert(source, tmp_path / "a.gguf", "--preset=Q8_0", "--rule=blk.*[nk]_[gb]*=Q5_1")
    assert {"Q8_0", "Q5_1"} <= set(types(path).values())
    assert blocks(convert(path, tmp_path / "b.gguf", "--rule", "*=keep")) == blocks(path)
    assert_same_logits(convert(path, tmp_path / "kept", "--rule", "*=keep"), path)
    tokens, theirs = llama_cpp_logits(path, TEXT)
    ours = logits(path, tokens, "reference")[-1]
    assert distance(logits(path, tokens, "cpu")[-1], ours) < 0.1
    assert distance(theirs, ours) < 0.1


def test_a_rule_for_the_sources_tensor_reaches_both_its_parts(tmp_path):
    source = write_portable(tmp_path / "source", "granitemoe")
    options = ["--preset", "Q8_0", "--rule", "*.0.*input_linear.weight=Q4_0"]
    chosen = types(convert(source, tmp_path / "a.gguf", *options))
    assert {name for name, kind in chosen.items() if kind == "Q4_0"} == {
        f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up")
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_calibration_improves_a_gguf_and_fills_a_budget(tmp_path, family):
    source, floats = exported(tmp_path, family)
    text = tmp_path / "text"
    text.write_text(" ".join(f"{n * n} {TEXT[n % 50 :][:9]}" for n in range(400)))
    calibrated = ["--calibrate", text, "--context", 128, "--max-tokens", 1024]
    plain = convert(source, tmp_path / "plain.gguf", "--preset", "Q4_0")
    better = convert(source, tmp_path / "better.gguf", "--preset", "Q4_0", *calibrated)
    again = convert(floats, tmp_path / "again.gguf", "--preset", "Q4_0", *calibrated)
    assert types(plain) == types(better)
    tokens = tool_json("run", source, "--raw", "-p", text.read_text()[-150:], "-n", 1)
    expected, *others = (
        logits(model, tokens["prompt_tokens"], "reference")
        for model in (source, plain, better, again)
    )
    errors = [distance(other, expected) for other in others]
    assert max(errors[1:]) < errors[0]
    size = plain.stat().st_size * 5 // 4
    fitted = convert(source, tmp_path / "fitted.gguf", "--target-size", size, *calibrated)
    assert 0.97 * size < fitted.stat().st_size <= size


def rewritten(path, keys, change=lambda tensors: tensors):
    """A key whose value is None is left out."""
    old = fields(path)
    name = old["general.architecture"]
    own = {key.removeprefix(name): value for key, value in old.items() if key.startswith(name)}
    metadata = {key: value for key, value in (own | keys).items() if value is not None}
    tensors = {tensor: np.array(each.data) for tensor, each in stored(path).items()}
    return write_gguf(path.with_name("rewritten.gguf"), change(tensors), metadata, name)


def test_a_deepseek_from_before_the_small_cache_is_read(tmp_path):
    def join(tensors):
        for name in [name for name in tensors if "attn_k_b" in name]:
            parts = tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("k_b", "v_b"))
            tensors[name.replace("k_b", "kv_b")] = np.concatenate(parts, 1).reshape(-1, 96)
        return tensors

    source, path = exported(tmp_path, "deepseek_v3")
    keys = {".attention.key_length_mla": None, ".attention.value_length_mla": None}
    keys |= {".attention.key_length": 48, ".attention.value_length": 64}
    old = rewritten(path, keys | {".attention.head_count_kv": 6}, join)
    assert_same_logits(old, source)
    assert blocks(convert(old, tmp_path / "b.gguf", "--rule", "*=keep")) == blocks(old)


def test_glms_predictor_has_transformers_names(tmp_path):
    def add_predictor(tensors):
        names = ["attn_norm", "nextn.enorm", "nextn.shared_head_norm"]
        return tensors | {f"blk.3.{name}.weight": np.ones(192, np.float32) for name in names}

    source, path = exported(tmp_path, "glm4_moe")
    longer = rewritten(path, {".block_count": 4, ".nextn_predict_layers": 1}, add_predictor)
    assert_same_logits(longer, source)
    assert {
        f"model.layers.3.{name}.weight" for name in ("input_layernorm", "enorm", "shared_head.norm")
    } <= {tensor["name"] for tensor in tool_json("inspect", longer)["tensors"]}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deepseek_v3", {".expert_gating_func": None}),
        ("deepseek_v3", {".attention.temperature_scale": 0.1}),
        ("glm4", {".rope.dimension_sections": [2, 3, 3, 0]}),
        ("granitemoe", {".expert_shared_feed_forward_length": 64}),
    ],
)
def test_another_model_of_the_same_architecture_keeps_its_names(tmp_path, family, keys):
    other = rewritten(exported(tmp_path, family)[1], keys)
    listed = tool_json("inspect", convert(other, tmp_path / "out"))["tensors"]
    assert {tensor["name"] for tensor in listed} == stored(other).keys()
    tool("run", other, "--tokens", 1, code=3)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_scaling": YARN}, "mscale_all_dim"),
        ("deepseek_v3", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"first_k_dense_replace": 3}, "first_k_dense_replace"),
        ("deepseek_v3", {"num_hidden_layers": 26, "n_routed_experts": 8}, "q_lora_rank"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"sliding_window": None}, "without sliding"),
        ("glm", {"head_dim": 16}, "hidden_size"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, "pattern"),
        ("granite", {"rope_scaling": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("granite", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ("olmo2", {"tie_word_embeddings": True}, "a tied head"),
        ("olmo3", {"sliding_window": None}, "no sliding_window"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "dense layers"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, changes, words):
    source = write_portable(tmp_path / "source", family, tokenizer=False, **changes)
    assert words in tool("export", source, tmp_path / "out.gguf", code=3).stderr


LONGER = {"type": "longrope", "short_factor": [1 + i / 8 for i in range(12)]}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("deepseek_v3", {"topk_group": 3}, "topk_group"),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}, "routed_scaling_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("gemma4", {"final_logit_softcapping": 3.0}, "softcapping"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("granite", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("granite", {"logits_scaling": 2.0}, "logits_scaling"),
        ("granite4", {"position_embedding_type": "nope"}, "rope turns"),
        ("phi3", {"rope_scaling": LONGER | {"long_factor": [9.0] * 12}}, "long_factor"),
        ("phi3", {"original_max_position_embeddings": 128}, "original_max_position_embeddings"),
    ],
)
def test_verify_names_a_setting_that_differs(tmp_path, family, changes, words):
    source, path = exported(tmp_path, family)
    update_json(source / "config.json", **changes)
    assert words in tool("verify", path, "--source", source, "--json", code=1).stdout
