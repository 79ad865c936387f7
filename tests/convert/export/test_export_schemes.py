"""--to compressed-tensors: what vLLM and SGLang ask of the schemes, and what is left out."""

import re

import numpy as np
import pytest
from checkpoints import (
    UP,
    by_name,
    convert,
    export,
    gaussian,
    library_values,
    read_json,
    update_json,
)
from decoder import load_file
from programs import tool, tool_json

from fixtures.portable_models import write_portable
from fixtures.tiny_models import write_weights

LAYER = "model.layers.0."
BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def compressed(tmp_path, family, *options, **sizes):
    source = write_portable(tmp_path / "source", family, tokenizer=False, **sizes)
    model = convert(source, tmp_path / "model", *options)
    return export(model, tmp_path / "out", "compressed-tensors", "--dtype=f32")["tensors"]


def scheme_for(directory, module):
    """As the engines look a module up. SGLang fails on one that the config does not name."""
    settings = read_json(directory / "config.json")["quantization_config"]

    def is_among(targets):
        return any(re.match(t[3:], module) if t[:3] == "re:" else t == module for t in targets)

    if is_among(settings["ignore"]):
        return None
    groups = settings["config_groups"].values()
    (group,) = (g for g in groups if is_among(g["targets"]) or g["targets"] == ["Linear"])
    return (
        group["weights"]["type"],
        group["weights"]["num_bits"],
        group["weights"].get("group_size"),
    )


@pytest.mark.parametrize(
    ("family", "fused", "rule", "expected"),
    [
        ("llama", "self_attn.[qkv]_proj", "*.v_proj.weight=int8:g128", ("int", 8, 64)),
        ("llama", "self_attn.[qkv]_proj", "*.k_proj.weight=int4:g32:sym", ("int", 4, 32)),
        ("llama", "self_attn.[qkv]_proj", "*.q_proj.weight=keep", None),
        ("llama", "mlp.(gate|up)_proj", "*.up_proj.weight=fp8", ("int", 8, 32)),
        ("qwen3_5_text", "linear_attn.in_proj_(qkv|z)", "*_z.weight=int8:g32", ("int", 8, 32)),
        ("qwen3_moe", "mlp.experts.*", "*.1.*.experts.down_proj.*=int8", ("int", 8, 32)),
    ],
)
def test_what_engines_fuse_has_one_scheme(tmp_path, family, fused, rule, expected):
    options = ["--preset=int8", "--rule=model.layers.*_proj*.weight=int4:g64:sym", f"--rule={rule}"]
    report = compressed(tmp_path, family, *options, **BLOCKS)
    members = [name for name in report if re.fullmatch(f"{LAYER}{fused}.weight", name)]
    assert len(members) > 1 and len({report[name]["encoding"] for name in members}) == 1
    assert all(report[name]["exact"] for name in members) == ("fp8" not in rule)
    modules = [name.removesuffix(".weight").replace(".experts.", ".experts.0.") for name in members]
    assert {scheme_for(tmp_path / "out", module) for module in modules} == {expected}
    assert scheme_for(tmp_path / "out", "model.layers.1.self_attn.o_proj") == ("int", 4, 64)


def test_fp8_blocks_do_not_span_fused_matrices(tmp_path):
    report = compressed(tmp_path, "llama", "--preset=fp8", **BLOCKS | {"head_dim": 32})
    modules = ["self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj"]
    encodings = [report[f"{LAYER}{module}.weight"]["encoding"] for module in modules]
    assert encodings == [*["compressed:8:g32"] * 3, "fp8:block"]


def test_fp8_experts_have_fp8_inputs(tmp_path):
    compressed(tmp_path, "qwen3_moe", "--preset=fp8", **BLOCKS, moe_intermediate_size=128)
    assert scheme_for(tmp_path / "out", LAYER + "mlp.experts.0.up_proj") == ("float", 8, None)
    assert scheme_for(tmp_path / "out", LAYER + "mlp.gate") is None
    groups = read_json(tmp_path / "out" / "config.json")["quantization_config"]["config_groups"]
    assert all(group["input_activations"]["group_size"] == 128 for group in groups.values())


def test_experts_without_codes_are_refused_with_the_rule(tmp_path):
    source = write_portable(tmp_path / "source", "qwen3_moe", tokenizer=False)
    options = ["--preset=int8", "--rule=*.1.*.experts.*=keep"]
    model, out = convert(source, tmp_path / "model", *options), tmp_path / "out"
    message = tool("export", model, out, "--to=compressed-tensors", code=3).stderr
    rule = re.search(r"--rule '(.*?)'", message)[1]
    export(convert(source, model, *options, "--rule", rule, "--force"), out, "compressed-tensors")


def test_a_bf16_model_stays_one_and_its_scales_rounding_is_measured(tmp_path):
    source = write_portable(tmp_path / "source", "llama", tokenizer=False)
    model, out = convert(source, tmp_path / "model", "--rule=*_proj.*=int4:sym"), tmp_path / "out"
    reported = export(model, out, "compressed-tensors")["tensors"][UP]
    assert read_json(out / "config.json")["dtype"] == "bfloat16"
    assert load_file(out / "model.safetensors")[UP + "_scale"].dtype.name == "bfloat16"
    measured = by_name(tool_json("verify", out, "--source", model)["tensors"])[UP]
    assert reported["sqnr_db"] == measured["sqnr_db"] > 50
    # The codes stay, so no value moves further than its scale does.
    np.testing.assert_allclose(library_values(out)[UP], library_values(model)[UP], 2**-8)


def with_tensors(tmp_path, extra):
    source = write_portable(tmp_path / "source", "qwen2", tokenizer=False)
    write_weights(source, load_file(source / "model.safetensors") | extra)
    return source


@pytest.mark.parametrize("target", ["compressed-tensors", "hf", "tiles"])
def test_scales_of_activations_are_left_out(tmp_path, target):
    scales = [f"{LAYER}{name}" for name in ("mlp.up_proj.input_scale", "self_attn.k_scale")]
    source = with_tensors(tmp_path, dict.fromkeys(scales, np.float32([0.5])))
    assert export(source, tmp_path / "learned", target)["left_out"] == []
    update_json(source / "config.json", quantization_config={"quant_method": "fp8"})
    model = convert(source, tmp_path / "model", "--preset=int8")
    assert export(model, tmp_path / "out", target)["left_out"] == scales
    if target != "tiles":
        assert not load_file(tmp_path / "out" / "model.safetensors").keys() & scales
        tool("verify", tmp_path / "out", "--source", model)


@pytest.mark.parametrize("target", ["gguf", "mlx"])
def test_a_classifier_does_not_become_a_language_model(tmp_path, target):
    source = with_tensors(tmp_path, {"score.weight": gaussian(2, 192)})
    assert "score.weight" in tool("export", source, tmp_path / "out", "--to", target, code=3).stderr
