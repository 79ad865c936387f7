"""Routed experts become stacks, however they are stored, and MLX's conventions are undone."""

import ml_dtypes
import numpy as np
import pytest
from checkpoints import convert, gaussian, update_json, write_tensors
from programs import tool_json
from quantized import (
    assert_rows,
    assert_values,
    excerpt,
    fp4,
    gptq,
    listing,
    module_parts,
    write_quantized,
)
from safetensors.numpy import load_file

from fixtures.hybrid_models import write_hybrid
from fixtures.quantized_models import quantize_fp8, to_block_fp8, to_mlx

EXPERTS = "model.layers.1.mlp.experts."
STACKS = [f"{EXPERTS}{kind}_proj.weight" for kind in ("gate", "up", "down")]
LAYOUTS = ["single", "stacked", "fused"]


def check(source, values, out):
    """Reads it whole and by expert, and converts it without a change."""
    assert_values(source, values)
    for name in STACKS:
        np.testing.assert_array_equal(excerpt(source, name, "--expert", 2), values[name][2])
        assert_rows(source, name, values[name])
    convert(source, out, "--rule", "*=keep")
    assert_values(out, values)
    assert all(entry["exact"] for entry in tool_json("verify", out, "--source", source)["tensors"])
    return {name: entry["encoding"] for name, entry in listing(out).items()}


@pytest.mark.parametrize("experts", LAYOUTS)
def test_bf16(tmp_path, experts):
    values = write_hybrid(tmp_path / "source", experts=experts, shards=2)
    assert set(check(tmp_path / "source", values, tmp_path / "out").values()) == {"bf16"}
    assert tool_json("inspect", tmp_path / "source")["bytes"] == sum(
        v.nbytes for v in values.values()
    )

    mixed = listing(convert(tmp_path / "source", tmp_path / "mixed"))
    assert [mixed[name]["encoding"] for name in STACKS] == ["int4:g64"] * 3
    tool_json("verify", tmp_path / "mixed", "--source", tmp_path / "source", "--min-sqnr", 20)


@pytest.mark.parametrize(("experts", "inner"), [*((e, 128) for e in LAYOUTS), ("fused", 160)])
def test_fp8(tmp_path, experts, inner):
    write_hybrid(tmp_path / "floats", moe_intermediate_size=inner)
    options = {"experts": experts, "shards": 2, "scale_dtype": ml_dtypes.bfloat16}
    values = to_block_fp8(tmp_path / "floats", tmp_path / "source", **options)
    encodings = check(tmp_path / "source", values, tmp_path / "out")
    # Where the up rows start in the middle of a block, no stack of their own has those blocks.
    assert [encodings[name] for name in STACKS] == ["fp8", "f32" if inner % 128 else "fp8", "fp8"]


def test_fp8_with_a_scale_for_each_expert(tmp_path):
    codes, scales, values = quantize_fp8(gaussian(3, 200, 150), (999, 999))
    source = write_tensors(tmp_path, {STACKS[0]: codes, f"{STACKS[0]}_scale": scales.ravel()})
    assert_values(source, {STACKS[0]: values})


@pytest.mark.parametrize("bits", [[4, 4, 4], [4, 8, 4]])
def test_single_gptq_experts(tmp_path, bits):
    tensors, values = {}, {}
    for index, name in enumerate(STACKS):
        packed = [gptq(gaussian(64, 96, seed=3 * index + e), bits[e]) for e in range(3)]
        values[name] = np.stack([matrix for _, _, matrix in packed])
        for e, (parts, _, _) in enumerate(packed):
            tensors |= module_parts(parts, name.replace(EXPERTS, f"{EXPERTS}{e}.")[:-7])
    source = write_quantized(tmp_path / "source", tensors, packed[0][1])
    assert check(source, values, tmp_path / "out")[STACKS[0]] == (
        "f32" if 8 in bits else "int8:g32"
    )


def test_experts_that_make_no_stack_keep_their_names(tmp_path):
    tensors = {
        f"{EXPERTS}0.up_proj.weight": gaussian(8, 16),
        f"{EXPERTS}1.up_proj.weight": gaussian(4, 16),
        "model.layers.2.mlp.experts.gate_up_proj": gaussian(2, 12, 16),
        "model.layers.2.mlp.experts.down_proj": gaussian(2, 16, 12),
    }
    assert_values(write_tensors(tmp_path, tensors), tensors)


def test_gpt_oss(tmp_path):
    tensors, values = {}, {}
    for name, rows in [(f"{EXPERTS}gate_up_proj", 128), (f"{EXPERTS}down_proj", 64)]:
        parts, _, values[f"{name}.weight"] = fp4(gaussian(3, rows, 64), 32)
        tensors[f"{name}_blocks"] = parts["weight"].reshape(3, rows, 2, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"]
        tensors[f"{name}_bias"] = values[f"{name}_bias"] = gaussian(3, rows)
    source = write_quantized(tmp_path / "source", tensors, {"quant_method": "mxfp4"})
    assert_values(source, values)
    assert_values(convert(source, tmp_path / "out", "--rule", "*_proj.weight=int8:g32"), values)


def test_mlx(tmp_path):
    write_hybrid(tmp_path / "floats")
    source = tmp_path / "source"
    values = to_mlx(tmp_path / "floats", source)
    encodings = check(source, values, tmp_path / "out")
    assert [encodings[name] for name in STACKS] == ["int4:g64"] * 3
    assert tool_json("inspect", source)["format"] == "mlx"
    assert listing(source)["model.layers.0.mlp.gate.weight"]["encoding"] == "mlx:8:g64"
    tool_json("verify", source, "--source", tmp_path / "floats", "--min-sqnr", 19)

    stored = excerpt(source, "language_model.model.norm.weight")
    np.testing.assert_array_equal(stored, values["model.norm.weight"] + 1)


def test_mlx_norms_stay_unless_the_convolutions_moved(tmp_path):
    write_hybrid(tmp_path / "floats")
    values = to_mlx(tmp_path / "floats", tmp_path / "source")
    stored = load_file(tmp_path / "source" / "model.safetensors")
    stored |= {name: t.swapaxes(1, 2) for name, t in stored.items() if "conv1d" in name}
    norm = "model.norm.weight"
    write_tensors(tmp_path / "source", stored)
    np.testing.assert_array_equal(excerpt(tmp_path / "source", norm), values[norm] + 1)

    to_mlx(tmp_path / "floats", tmp_path / "other")
    update_json(tmp_path / "other" / "config.json", text_config={"model_type": "mamba"})
    np.testing.assert_array_equal(excerpt(tmp_path / "other", norm), values[norm] + 1)
