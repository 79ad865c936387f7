"""The exports that mlx-lm and transformers load."""

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    UP,
    convert,
    export,
    logits,
    random_tokens,
    read_json,
    transformers_logits,
    update_json,
)
from decoder import load_file
from programs import tool

from fixtures.portable_models import YARN, write_portable
from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import FAMILIES, write_json

pytestmark = pytest.mark.slow

TOKENS = random_tokens(24)
MIXTURE = [
    *("*.q_proj.*=int3:g128", "*.k_proj.weight=int5:g32", "*.v_proj.weight=int6"),
    *("*.o_proj.*=unary:7", "*.up_proj.*=int4:sym", "*.down_proj.*=int8"),
]


def converted(tmp_path, family, *rules, preset="int4", **changes):
    source = write_portable(tmp_path / "source", family, tokenizer=False, **changes)
    options = [word for rule in rules for word in ("--rule", rule)]
    return convert(source, tmp_path / "model", "--preset", preset, *options)


def assert_agrees(theirs, model, tolerance=1e-4):
    ours = logits(model, TOKENS, "reference")
    error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
    print(f"relative error of the logits: {error:.2g}")
    assert error < tolerance


def mlx_logits(path):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # which runs a C++ compiler
    return np.array(load_model(path)[0](mx.array([TOKENS]))[0].astype(mx.float32))


@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_lm_runs_every_family(tmp_path, family):
    model = converted(tmp_path, family, *MIXTURE)
    report = export(model, tmp_path / "out", "mlx", "--dtype", "f32")
    assert all(tensor["exact"] for tensor in report["tensors"].values())
    assert {"mlx:3:g64", "mlx:4:g64", "mlx:5:g32", "mlx:6:g64", "mlx:8:g64"} <= {
        tensor["encoding"] for tensor in report["tensors"].values()
    }
    assert_agrees(mlx_logits(tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_theta": 700.0} | FAMILIES["llama"]["rope_scaling"]),
        ("qwen2", {"rope_theta": 700.0, "rope_type": "default"}),
        ("qwen3_moe", {"rope_theta": 700.0}),
        ("qwen3", {"rope_theta": 700.0, "attention_factor": 1.4} | YARN),
    ],
)
def test_mlx_lm_gets_settings_under_the_keys_that_it_reads(tmp_path, family, rope):
    source = write_portable(tmp_path / "source", family, tokenizer=False)
    older = dict.fromkeys(["rope_theta", "rope_scaling", "rms_norm_eps", "mlp_only_layers"], ABSENT)
    update_json(source / "config.json", rope_parameters=rope, **older)
    export(source, tmp_path / "out", "mlx", "--dtype", "f32")
    assert_agrees(mlx_logits(tmp_path / "out"), source)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_runs_every_family(tmp_path, family):
    model = converted(tmp_path, family)
    export(model, tmp_path / "out", "hf", "--dtype", "f32", "--shard-size", "500kB")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert_agrees(transformers_logits(tmp_path / "out", TOKENS), model)


def test_mlx_has_f16_scales_by_default(tmp_path):
    """It then computes in f16 here and there."""
    model = converted(tmp_path, "llama", "*_proj.*=int4:sym")
    export(model, tmp_path / "mlx", "mlx")
    assert_agrees(mlx_logits(tmp_path / "mlx"), model, 5e-3)


def test_transformers_holds_a_bf16_models_scales_as_they_are_written(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model, out = converted(tmp_path, "llama", "*_proj.*=int4:sym"), tmp_path / "out"
    export(model, out, "compressed-tensors")
    network = AutoModelForCausalLM.from_pretrained(out)
    assert network.dtype == torch.bfloat16
    held = network.model.layers[0].mlp.up_proj.weight_scale.detach().float().numpy()
    assert np.array_equal(held, load_file(out / "model.safetensors")[UP + "_scale"])
    assert_agrees(transformers_logits(out, TOKENS), out)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text"])
def test_a_gguf_goes_back_to_transformers_and_mlx(tmp_path, family):
    source = write_portable(tmp_path / "source", family)
    path = write_from_hf(source, tmp_path / "model.gguf", "qwen2")
    export(path, tmp_path / "hf", "hf")
    assert_agrees(transformers_logits(tmp_path / "hf", TOKENS), source)
    export(path, tmp_path / "mlx", "mlx")
    assert_agrees(mlx_logits(tmp_path / "mlx"), source)


def test_a_multimodal_model_gets_its_names_back(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = write_portable(tmp_path / "text", "qwen3_5_text", tokenizer=False)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = {"text_config": read_json(text / "config.json"), "vision_config": vision}
    write_json(text / "config.json", config | {"model_type": "qwen3_5"})
    network = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(text))
    network.save_pretrained(tmp_path / "source")
    model = convert(tmp_path / "source", tmp_path / "model")
    export(model, tmp_path / "hf", "hf")
    names = read_json(tmp_path / "hf" / "model.safetensors.index.json")["weight_map"]
    assert names.keys() == network.state_dict().keys()

    left_out = export(model, tmp_path / "mlx", "mlx", "--dtype", "f32")["left_out"]
    assert left_out == sorted(name for name in names if "visual" in name)
    assert_agrees(mlx_logits(tmp_path / "mlx"), model)


@pytest.mark.parametrize(
    ("family", "rules", "formats"),
    [
        ("llama", ["*_proj.*=int8"], {"compressed:8:g32", "compressed:8:g64"}),
        ("qwen2", ["*_proj.weight=int4:g32:sym"], {"compressed:4:g32"}),
        (
            "qwen3",
            ["*.q_proj.*=int4:sym", "*.up_proj.*=keep"],
            {"compressed:8:g32", "compressed:8:g64"},
        ),
        ("qwen3_moe", ["*.experts.*=int4:sym"], {"compressed:4:g32", "compressed:8:g64"}),
        ("qwen3_5_moe_text", ["*.experts.*=int4:sym"], {"compressed:4:g32", "compressed:8:g64"}),
    ],
)
def test_transformers_runs_compressed_tensors(tmp_path, family, rules, formats):
    model = converted(tmp_path, family, *rules, preset="int8")
    tensors = export(model, tmp_path / "out", "compressed-tensors", "--dtype", "f32")["tensors"]
    assert all(tensor["exact"] for tensor in tensors.values())
    assert {tensor["encoding"] for tensor in tensors.values()} == formats | {"f32"}
    assert_agrees(transformers_logits(tmp_path / "out", TOKENS), model)


@pytest.mark.parametrize("rules", [[], ["*.o_proj.*=int4:sym"]])
def test_transformers_runs_block_fp8(tmp_path, rules):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    model, out = converted(tmp_path, "qwen3", *rules, preset="fp8", **sizes), tmp_path / "out"
    tensors = export(model, out, "compressed-tensors", "--dtype", "f32")["tensors"]
    assert all(tensor["exact"] for tensor in tensors.values())
    assert tensors[UP]["encoding"] == "fp8:block"
    group = read_json(out / "config.json")["quantization_config"]["config_groups"]["group_0"]
    ours, theirs = QuantizationScheme(**group), preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    assert (ours.weights, ours.input_activations) == (theirs.weights, theirs.input_activations)
    # That scheme rounds each product's inputs to FP8.
    assert_agrees(transformers_logits(out, TOKENS), model, 0.1)


@pytest.mark.parametrize(
    "rope",
    [{"rope_type": "yarn", "factor": 4.0}, YARN | {"mscale": 2.0}, YARN | {"type": "linear"}],
)
def test_mlx_lm_gets_yarn_as_transformers_reads_it(tmp_path, rope):
    source = write_portable(tmp_path / "source", "qwen3", tokenizer=False, rope_scaling=rope)
    export(source, tmp_path / "out", "mlx", "--dtype", "f32")
    assert_agrees(mlx_logits(tmp_path / "out"), source)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_moe", {"rope_scaling": YARN}, "rope scaling"),
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 64}, "do not add up"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_mlx_lm_would_run_wrongly_is_refused(tmp_path, family, changes, words):
    source = write_portable(tmp_path / "source", family, tokenizer=False, **changes)
    assert words in tool("export", source, tmp_path / "out", "--to", "mlx", code=3).stderr
