"""The later families, stored as people publish them, against transformers on the same values."""

import re

import numpy as np
import pytest
from checkpoints import (
    convert,
    export,
    gaussian,
    logits,
    random_tokens,
    read_json,
    transformers_logits,
    update_json,
    write_tensors,
)
from programs import ROOT, emulated, tool, tool_json
from quantized import compressed, fp4, fp8, listing, module_parts, write_quantized

from fixtures.tiny_models import write_json, write_model

TOKENS = random_tokens(40)
NARROW = {"hidden_size": 64, "intermediate_size": 64}

# The heads are as wide as the published ones, so that their rows are whole blocks of FP8.
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "kv_lora_rank": 160, "q_lora_rank": 96}
LATENT |= {"hidden_size": 160, "moe_intermediate_size": 64}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def mxfp4_blocks(name, weight):
    parts, _, values = fp4(weight.swapaxes(1, 2), 32)
    blocks = parts["weight"].reshape(*values.shape[:2], -1, 16)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": parts["weight_scale"]}
    return stored, {"quant_method": "mxfp4"}, values.swapaxes(1, 2)


def by_module(pack, **options):
    def pack_module(name, weight):
        parts, settings, values = pack(weight, **options)
        return module_parts(parts, name.removesuffix(".weight")), settings, values

    return pack_module


# A family, its sizes, the tensors that are quantized, and how.
FORMS = {
    "gpt-oss": ("gpt_oss", NARROW, r"experts\.\w+_proj$", mxfp4_blocks),
    "DeepSeek-V3": ("deepseek_v3", LATENT, r"_proj(_with_mqa)?\.weight", by_module(fp8)),
    "Qwen3-Next": ("qwen3_next", DELTA, r"_proj(_qkvz)?\.weight", by_module(fp8)),
    "Kimi": ("deepseek_v3", LATENT, r"\.experts\.", by_module(compressed, symmetric=True)),
}


def publish(directory, form):
    """Gives the quantized checkpoint, and one with its values as floats."""
    family, sizes, pattern, pack = FORMS[form]
    floats, stored = directory / "floats", {}
    tensors = write_model(floats, family, **sizes)
    for name, tensor in tensors.items():
        if re.search(pattern, name):
            parts, settings, tensors[name] = pack(name, tensor)
            stored |= parts
        else:
            stored[name] = tensor
    write_tensors(floats, {name: tensor.astype(np.float32) for name, tensor in tensors.items()})
    source = write_quantized(directory / "source", stored, settings)
    update_json(source / "config.json", **read_json(floats / "config.json"))
    return source, floats


def resident_experts(model, ram):
    options = ["--tokens", 1, "-n", 1, "--device", "cpu", "--context", 8, "--ram", ram]
    warnings = tool("run", model, *options).stderr
    assert "no kernel" not in warnings
    return re.search(r"holds (\d+) of each layer's", warnings)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_it_runs_as_transformers_runs_its_values(tmp_path, form):
    source, floats = publish(tmp_path, form)
    expected = transformers_logits(floats, TOKENS)
    for model in source, convert(source, tmp_path / "kept", "--rule=*=keep"):
        np.testing.assert_allclose(logits(model, TOKENS, "reference"), expected, rtol=0, atol=1e-3)
        # The CPU back end rounds inputs to int8, which can turn a router's choice for some tokens.
        errors = np.sum((logits(model, TOKENS, "cpu") - expected) ** 2, 1) / np.sum(expected**2, 1)
        assert np.median(errors) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gpt-oss", "DeepSeek-V3"])
def test_emulated_cuda_keeps_it_packed_as_planned(tmp_path, form):
    source, _ = publish(tmp_path, form)
    for tokens, limit in (TOKENS[:2], 1e-5), (TOKENS[:8], 2e-3):
        expected = logits(source, tokens, "reference")
        actual = logits(source, tokens, "cuda", env=emulated())
        errors = np.sum((actual - expected) ** 2, 1) / np.sum(expected**2, 1)
        assert np.quantile(errors, 0.75) < limit
    planned = tool_json("inspect", source, "--vram", "1GB")["placement"]["device_bytes"]
    result = tool("run", source, "--tokens", 1, "-n", 1, "--device", "cuda", env=emulated(peak=1))
    assert f"a peak of {planned} bytes" in result.stderr
    assert "no kernel" not in result.stderr


@pytest.mark.parametrize(
    ("form", "fused"),
    [("gpt-oss", "gate_up_proj"), ("Qwen3-Next", "in_proj_qkvz"), ("DeepSeek-V3", "kv_b_proj")],
)
def test_rows_that_are_picked_from_a_fused_tensor_stay_packed(tmp_path, form, fused):
    """The budget counts each tensor as the back end holds it. DeepSeek's keys' half is turned, and
    so is held as f32."""
    source, _ = publish(tmp_path, form)
    kept = convert(source, tmp_path / "kept", "--rule=*=keep")
    floats = convert(source, tmp_path / "f32", "--rule=*=keep", f"--rule=*.{fused}.weight=f32")
    sizes = [tool_json("inspect", model)["bytes"] for model in (kept, floats)]
    ram = sizes[0] + (sizes[1] - sizes[0]) * 3 // 4
    assert not resident_experts(source, ram) and not resident_experts(kept, ram)
    assert resident_experts(floats, ram)


@pytest.mark.parametrize("options", [[], ["--preset=int4"], ["--rule=*=keep"]])
def test_a_conversion_keeps_mxfp4_experts(tmp_path, options):
    source, _ = publish(tmp_path, "gpt-oss")
    report = tool_json("verify", convert(source, tmp_path / "out", *options), "--source", source)
    experts = [t for t in report["tensors"] if re.search(r"experts\.\w+\.weight", t["name"])]
    assert [(t["encoding"], t["exact"]) for t in experts] == [("mxfp4", True)] * 4


@pytest.mark.parametrize("family", ["gemma4_moe", "granitemoe", "gpt_oss", "mixtral", "gpt-oss"])
def test_experts_past_the_memory_are_read_on_demand(tmp_path, family):
    if family in FORMS:
        source, _ = publish(tmp_path, family)
    else:
        write_model(source := tmp_path / "source", family)
    for model in source, convert(source, tmp_path / "out"):
        assert resident_experts(model, "1kB")[1] == "1"
        paged = logits(model, TOKENS, "cpu", "--ram", "1kB")
        np.testing.assert_array_equal(paged, logits(model, TOKENS, "cpu"))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_layer_that_predicts_further_is_carried_and_not_run(tmp_path, family):
    source = tmp_path / "source"
    tensors = write_model(source, family, num_nextn_predict_layers=1)
    expected, embedding = logits(source, TOKENS, "reference"), tensors["model.embed_tokens.weight"]
    hidden = embedding.shape[1]
    extra = {n.split(".", 3)[3]: t for n, t in tensors.items() if n.startswith("model.layers.2.")}
    extra |= {"embed_tokens.weight": embedding, "shared_head.head.weight": embedding}
    extra |= {f"{name}.weight": gaussian(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra |= {"eh_proj.weight": gaussian(hidden, 2 * hidden)}
    write_tensors(source, tensors | {f"model.layers.3.{name}": t for name, t in extra.items()})

    kept = convert(source, tmp_path / "kept", "--rule=*=keep")
    np.testing.assert_array_equal(logits(kept, TOKENS, "reference"), expected)
    export(convert(source, tmp_path / "mixed"), tmp_path / "hf", "hf")
    assert listing(tmp_path / "hf").keys() == listing(source).keys()


def test_gemma4_may_keep_the_projections_of_layers_that_borrow(tmp_path):
    source = tmp_path / "source"
    tensors = write_model(source, "gemma4")
    expected = logits(source, TOKENS, "reference")
    lent = [name for name in tensors if re.search(r"layers\.1\.self_attn\.[kv]_", name)]
    write_tensors(source, tensors | {name.replace(".1.", ".3."): -tensors[name] for name in lent})
    kept = convert(source, tmp_path / "kept", "--rule=*=keep")
    np.testing.assert_array_equal(logits(kept, TOKENS, "reference"), expected)


@pytest.mark.parametrize("family", ["gemma4_moe", "gpt_oss", "granitemoe"])
def test_experts_that_a_quantizer_took_apart_convert_and_are_left_to_transformers(tmp_path, family):
    source = tmp_path / "source"
    tensors = write_model(source, family, tokenizer=True)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        block, kind = name.removesuffix(".weight").removesuffix("_linear").rsplit(".", 1)
        block = block.removesuffix(".experts")
        for number, matrix in enumerate(tensors.pop(name)):
            tensors[f"{block}.experts.{number}.{kind}.weight"] = matrix
    out = convert(write_tensors(source, tensors), tmp_path / "out")
    result = tool("verify", out, "--source", source, "--text", ROOT / "fixtures/demo.txt", code=3)
    assert "python -m requant verify" in result.stderr


def test_a_shape_that_is_not_the_configs_is_refused_unless_the_model_has_its_own_code(tmp_path):
    source = tmp_path / "source"
    write_model(source, "deepseek_v3")
    config = read_json(source / "config.json") | {"v_head_dim": 30}
    write_json(source / "config.json", config)
    assert "kv_b_proj" in tool("convert", source, tmp_path / "out", code=3).stderr
    write_json(source / "config.json", config | {"auto_map": {"AutoModel": "own.Model"}})
    convert(source, tmp_path / "out")


@pytest.mark.parametrize("target", ["compressed-tensors", "mlx"])
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "mixtral"])
def test_our_own_exports_verify_on_a_text(tmp_path, family, target):
    source, sizes = tmp_path / "source", LATENT if family == "deepseek_v3" else NARROW
    write_model(source, family, tokenizer=True, **sizes)
    out = convert(source, tmp_path / "out", "--to", target, "--rule=*_proj*=int8:g32")
    text = ["--text", ROOT / "fixtures/demo.txt", "--max-tokens", 32]
    assert tool_json("verify", out, "--source", source, *text)["model"]["kl_mean"] > 0
    export(out, tmp_path / "hf", "hf", "--dtype=f32")
    np.testing.assert_allclose(
        logits(out, TOKENS, "reference"), logits(tmp_path / "hf", TOKENS, "reference"), atol=1e-3
    )


def test_a_rule_may_name_mixtrals_tensors_as_they_are_stored(tmp_path):
    write_model(tmp_path / "source", "mixtral")
    rules = ["--rule=*.experts.*.w2.weight=int8", "--rule=*.block_sparse_moe.gate.weight=f16"]
    tensors = listing(convert(tmp_path / "source", tmp_path / "out", *rules))
    names = ["gate", "experts.up_proj", "experts.down_proj"]
    encodings = [tensors[f"model.layers.1.mlp.{name}.weight"]["encoding"] for name in names]
    assert encodings == ["f16", "int4:g64", "int8:g128"]
