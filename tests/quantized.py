"""Writes quantized weights in other people's layouts, and checks how they are read."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from checkpoints import by_name, library_values, update_json, write_tensors
from programs import tool, tool_json

from fixtures.quantized_models import (
    block_extremes,
    pack_fields,
    quantize_affine,
    quantize_fp8,
    spread,
)

MODULE = "model.layers.0.mlp.up_proj"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3 = ml_dtypes.float8_e4m3fn


def write_quantized(directory, tensors, settings):
    write_tensors(directory, tensors)
    update_json(directory / "config.json", quantization_config=settings)
    return directory


def module_parts(parts, module=MODULE):
    return {f"{module}.{suffix}": part for suffix, part in parts.items()}


def listing(source):
    return by_name(tool_json("inspect", source)["tensors"])


def excerpt(source, name, *options):
    with tempfile.TemporaryDirectory() as scratch:
        tool("inspect", source, "--tensor", name, *options, "--out", Path(scratch) / "x.npy")
        return np.load(Path(scratch) / "x.npy")


def assert_values(source, expected, **options):
    """The source has these tensors and no others, with exactly these values."""
    actual = library_values(source, **options)
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values.astype(np.float32), name, strict=True)


def assert_rows(source, name, expected):
    """Reads that start anywhere in a word, a block or a slab give the same values."""
    last = expected.shape[-2] - 1
    rows = [last, 1, *range(9, min(last, 140))]
    stack = ["--expert", len(expected) - 1] if expected.ndim == 3 else []
    actual = excerpt(source, name, *stack, "--rows", f"{last},1,9-{rows[-1]}")
    np.testing.assert_array_equal(actual, (expected[-1] if stack else expected)[rows])


def quantize_integers(weight, bits, group, symmetric):
    """Returns unsigned codes [N, K], f16 scales and zeros [N, G], and the values."""
    weight, block, top = weight.astype(np.float32), (1, group), 2**bits - 1
    low, high = block_extremes(weight, block, np.minimum), block_extremes(weight, block)
    span = 2 * np.maximum(high, -low) if symmetric else high - low
    scales = (span / top + 1e-4).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales)
    zeros = np.clip(zeros, 1, top)
    step, zero = spread(scales, block, weight.shape), spread(zeros, block, weight.shape)
    codes = np.clip(np.rint(weight / step) + zero, 0, top)
    return codes, scales, zeros, (codes - zero) * step


def words(fields, bits):
    return pack_fields(fields, bits).view(np.int32)


def mlx(weight, bits=4, group=64, dtype=ml_dtypes.bfloat16):
    """Each of these packers returns the parts, the settings and the values."""
    codes, scales, biases, values = quantize_affine(weight, bits, group, dtype)
    parts = {"weight": pack_fields(codes, bits), "scales": scales, "biases": biases}
    return parts, {"bits": bits, "group_size": group}, values


def fp8(weight, block=(128, 128), dtype=np.float32, name="weight_scale_inv", shape=None):
    codes, scales, values = quantize_fp8(weight, block, dtype)
    settings = {"quant_method": "fp8"} | ({"weight_block_size": block} if shape is None else {})
    return (
        {"weight": codes, name: scales.reshape(scales.shape if shape is None else shape)},
        settings,
        values,
    )


def gptq(weight, bits=4, group=32, *, symmetric=False, version=1, act_order=False):
    columns = np.arange(weight.shape[1])
    order = np.random.default_rng(0).permutation(columns) if act_order else columns
    codes, scales, zeros, values = quantize_integers(weight, bits, group, symmetric)
    parts = {
        "qweight": words(codes[:, order], bits).T,
        "qzeros": words(zeros.T - (version == 1), bits),
        "scales": scales.T,
        "g_idx": (order // group).astype(np.int32),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return parts, settings, values[:, order]


def awq(weight, group=32):
    def interleave(fields):
        return words(fields.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]], 4).reshape(
            fields.shape[1], -1
        )

    codes, scales, zeros, values = quantize_integers(weight, 4, group, False)
    parts = {"qweight": interleave(codes), "qzeros": interleave(zeros), "scales": scales.T}
    return parts, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, values


def compressed_settings(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def compressed(weight, bits=4, group=32, *, symmetric=False):
    codes, scales, zeros, values = quantize_integers(weight, bits, group, symmetric)
    parts = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array(weight.shape),
    } | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T})
    scheme = {"num_bits": bits, "type": "int", "group_size": group, "symmetric": symmetric}
    return parts, compressed_settings("pack-quantized", **scheme), values


def fp4(weight, group):
    """ModelOpt's NVFP4 with a group of 16, and its MXFP4 with one of 32."""
    weight = weight.astype(np.float32)
    steps = block_extremes(np.abs(weight), (1, group)) / 6
    if group == 16:
        overall = steps.max() / np.float32(448)
        parts = {"weight_scale": (steps / overall).astype(E4M3), "weight_scale_2": overall}
        steps = parts["weight_scale"].astype(np.float32) * overall
    else:
        exponents = np.ceil(np.log2(steps))
        parts, steps = {"weight_scale": (exponents + 127).astype(np.uint8)}, np.exp2(exponents)
    step = spread(steps, (1, group), weight.shape)
    codes = np.abs((weight / step)[..., None] - E2M1).argmin(axis=-1).astype(np.uint8)
    parts["weight"] = codes[..., 0::2] | codes[..., 1::2] << 4
    return parts, {"quant_method": "modelopt"}, E2M1[codes] * step
