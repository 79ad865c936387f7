"""transformers and mlx-lm load what requant-convert writes for them, with our very values."""

import re

import ml_dtypes
import numpy as np
import pytest
from checkpoints import convert, library_values, log_softmax, read_json, transformers_logits
from decoder import load_file
from programs import tool_json

from fixtures.portable_models import write_portable, write_wide
from tests.convert.export.test_export_engines import TOKENS, assert_agrees, mlx_logits
from tests.convert.test_to_engines import COMPRESSED, FOR_MLX, MLX, WEIGHTS_ONLY, twin_directory
from tests.convert.test_to_gguf import CALIBRATE

pytestmark = pytest.mark.slow

SCHEMES = {
    "w4a16": "W4A16",
    "w4a16-asym": "W4A16_ASYM",
    "fp8-dynamic": "FP8_DYNAMIC",
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
    "mxfp4a16": "MXFP4A16",
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    home = tmp_path_factory.mktemp("sources")
    return {family: write_wide(home / family, family) for family in ("llama", "qwen3_moe")}


def loaded(path, dtype):
    """After a first pass, which is when transformers decodes the weights."""
    import torch
    from transformers import AutoModelForCausalLM

    network, problems = AutoModelForCausalLM.from_pretrained(
        path,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # It has no use for these, since it never rounds an expert's inputs.
    unused = problems.pop("unexpected_keys")
    assert all(re.search("experts.*input_global_scale", name) for name in unused), unused
    assert not any(problems.values()), problems
    with torch.no_grad():
        network(torch.tensor([TOKENS]))
    return network


def weights_of(network):
    weights = {name: value.float().numpy() for name, value in network.state_dict().items()}
    for name in [name for name in weights if name.endswith("experts.gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        halves = np.split(weights[name], 2, axis=1)
        weights[stem + "gate_proj.weight"], weights[stem + "up_proj.weight"] = halves
        weights[stem + "down_proj.weight"] = weights[stem + "down_proj"]
    return weights


@pytest.mark.parametrize("preset", [*WEIGHTS_ONLY, "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_transformers_has_our_values(sources, tmp_path, family, preset):
    choices = [*COMPRESSED, "--preset", preset, *CALIBRATE]
    out = convert(sources[family], tmp_path / "out", *choices)
    directory = twin_directory(sources[family], tmp_path / "directory", choices, CALIBRATE)
    # It decodes FP4, and all experts, to bf16 alone. That holds every value of FP4.
    dtype = np.dtype(ml_dtypes.bfloat16 if "fp4" in preset or "moe" in family else np.float32)
    theirs = weights_of(loaded(out, dtype.name))
    written = load_file(out / "model.safetensors")
    for name, values in library_values(directory).items():
        if "nvfp4" in preset and ".experts." in name:  # it drops their global scale, as we warn
            theirs[name] = (
                theirs[name] / written[name.replace("experts.", "experts.0.") + "_global_scale"]
            )
        assert np.array_equal(theirs[name], values if "fp4" in preset else values.astype(dtype)), (
            name
        )


@pytest.mark.parametrize("preset", SCHEMES)
def test_each_preset_is_compressed_tensors_scheme(sources, tmp_path, preset):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    out = convert(sources["llama"], tmp_path / "out", *COMPRESSED, "--preset", preset, *CALIBRATE)
    (group,) = read_json(out / "config.json")["quantization_config"]["config_groups"].values()
    ours, theirs = QuantizationScheme(**group), preset_name_to_scheme(SCHEMES[preset], ["Linear"])
    fields = {"weights", "input_activations"}
    unused = {field: {"observer", "zp_dtype"} for field in fields}
    assert ours.model_dump(include=fields, exclude=unused) == theirs.model_dump(
        include=fields, exclude=unused
    )


@pytest.mark.parametrize("preset", FOR_MLX)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_mlx_lm_has_our_values(sources, tmp_path, family, preset):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    choices = [*MLX, "--preset", preset]
    out = convert(sources[family], tmp_path / "out", *choices)
    ours = library_values(twin_directory(sources[family], tmp_path / "directory", choices))
    modules = {name: m for name, m in load_model(out)[0].named_modules() if "scales" in m}
    assert len(modules) >= 14
    for name, module in modules.items():
        grids = [module.scales]
        if module.mode == "affine":
            grids = [module.scales.astype(mx.float32), module.biases.astype(mx.float32)]
        scheme = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        theirs = np.array(mx.dequantize(module.weight, *grids, **scheme).astype(mx.float32))
        assert np.array_equal(theirs, ours[name.replace("switch_mlp", "experts") + ".weight"])
    if family == "llama":  # a mixture in bf16 routes some tokens elsewhere
        assert_agrees(mlx_logits(out), out, 0.05)


def text_tokens(source, count):
    from tokenizers import Tokenizer

    text = CALIBRATE[1].read_text()
    return Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids[:count]


@pytest.mark.parametrize(
    "options", [["--preset=nvfp4"], ["--preset=fp8-dynamic"], ["--preset=w8a16", "--kv-cache=fp8"]]
)
def test_verify_rounds_as_transformers_does(sources, tmp_path, options):
    import torch

    source = sources["llama"]
    out = convert(source, tmp_path / "out", *COMPRESSED, *options, *CALIBRATE)
    weights_only = twin_directory(
        source, tmp_path / "directory", [*COMPRESSED, *options, *CALIBRATE], CALIBRATE
    )
    words = ["--source", source, "--text", CALIBRATE[1], "--max-tokens", 128, "--no-ranking"]
    deployed, unrounded = (tool_json("verify", model, *words) for model in (out, weights_only))
    tokens = text_tokens(source, 128)
    with torch.no_grad():  # in f32, though FP4 must be loaded in bf16
        dtype = "bfloat16" if "fp4" in options[0] else "float32"
        network = torch.nn.Module.float(loaded(out, dtype))
        q = log_softmax(network(torch.tensor([tokens])).logits[0, :-1].numpy())
    p = log_softmax(transformers_logits(source, tokens))[:-1]
    theirs = np.sum(np.exp(p) * (p - q), axis=-1).mean()
    print(theirs, deployed["model"]["kl_mean"], unrounded["model"]["kl_mean"])
    assert deployed["model"]["kl_mean"] == pytest.approx(theirs, 0.03)
    assert deployed["model"]["kl_mean"] > 1.5 * unrounded["model"]["kl_mean"]
    assert not any("activations" in gap for gap in deployed["not_measured"])


def test_verify_rounds_the_latents_as_transformers_does(tmp_path):
    import torch

    source = write_portable(tmp_path / "source", "deepseek_v3", first_k_dense_replace=3)
    rules = ["--rule=*=keep", "--rule=*.kv_b_proj.*=fp8:channel"]
    out = convert(source, tmp_path / "out", *COMPRESSED, *rules)
    words = ["--source", source, "--text", CALIBRATE[1], "--max-tokens", 128, "--no-ranking"]
    tokens = text_tokens(source, 128)
    with torch.no_grad():
        q = log_softmax(loaded(out, "float32")(torch.tensor([tokens])).logits[0, :-1].numpy())
    p = log_softmax(transformers_logits(source, tokens))[:-1]
    theirs = np.sum(np.exp(p) * (p - q), axis=-1).mean()
    assert theirs > 1e-4
    assert tool_json("verify", out, *words)["model"]["kl_mean"] == pytest.approx(theirs, 0.03)


def test_the_scales_cover_what_transformers_sees(sources, tmp_path):
    import torch

    source = sources["llama"]
    options = ["--preset=nvfp4", "--kv-cache=fp8", "--calibrate", CALIBRATE[1]]
    out = convert(source, tmp_path / "out", *COMPRESSED, *options, "--max-tokens=128")
    network, peaks = loaded(source, "float32"), {}
    for name, module in network.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max().item()})
            )
    with torch.no_grad():
        cache = network(torch.tensor([text_tokens(source, 128)])).past_key_values
    written = load_file(out / "model.safetensors")
    for name, peak in peaks.items():
        assert 2 < 448 * 6 / written[name + ".input_global_scale"].item() / peak < 8, name
    for index, layer in enumerate(cache.layers):
        for kind, values in (("k", layer.keys), ("v", layer.values)):
            scale = float(written[f"model.layers.{index}.self_attn.{kind}_scale"].item())
            assert 1.5 < 448 * scale / values.abs().max().item() < 5
