"""Quantizations that are not read, and parts that do not fit together."""

import ml_dtypes
import numpy as np
import pytest
from checkpoints import UP, gaussian, update_json, write_tensors
from programs import tool
from quantized import MODULE, awq, compressed, fp4, fp8, gptq, mlx, module_parts, write_quantized

WEIGHT = gaussian(160, 256)
PACKERS = {
    "mlx": mlx,
    "fp8": fp8,
    "gptq": gptq,
    "awq": awq,
    "compressed": compressed,
    "nvfp4": lambda weight: fp4(weight, 16),
    "mxfp4": lambda weight: fp4(weight, 32),
}


@pytest.mark.parametrize(
    ("packer", "changes", "word"),
    [
        (gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (gptq, {"is_marlin_format": True}, "marlin"),
        (gptq, {"rotation": "hadamard"}, "rotation"),
        (gptq, {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (gptq, {"format": "gptq_p"}, "gptq_p"),
        (gptq, {"quant_method": "auto-round"}, "auto-round"),
        (gptq, {"group_size": 64}, "scales"),
        (awq, {"version": "gemv"}, "gemv"),
        (awq, {"backend": "llm-awq"}, "llm-awq"),
        (compressed, {"format": "marlin-24"}, "marlin-24"),
        (compressed, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed, {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, "weight_packed"),
        (fp8, {"weight_block_size": [64, 64]}, "weight_scale_inv"),
        (mlx, {"mode": "ternary"}, "ternary"),
        (mlx, {"bits": 8}, "scales"),
        (mlx, {"bits": 0}, UP),
        (mlx, {"group_size": 2**53}, UP),
    ],
)
def test_settings(refuse, tmp_path, packer, changes, word):
    parts, settings, _ = packer(WEIGHT)
    refuse(write_quantized(tmp_path / "source", module_parts(parts), settings | changes), word)


def test_rotation_in_gptqmodels_own_file(refuse, tmp_path):
    parts, settings, _ = gptq(WEIGHT)
    source = write_quantized(tmp_path / "source", module_parts(parts), settings)
    update_json(source / "quantize_config.json", rotation=None)
    tool("inspect", source)
    update_json(source / "quantize_config.json", rotation="random")
    refuse(source, "rotation")


@pytest.mark.parametrize("name", ["mlx", "gptq", "awq", "compressed"])
def test_packed_integers_without_their_config(refuse, tmp_path, name):
    source = write_tensors(tmp_path / "source", module_parts(PACKERS[name](WEIGHT)[0]))
    refuse(source, MODULE, "quantiz", "config.json")


@pytest.mark.parametrize("name", PACKERS)
def test_any_part_missing_or_misshapen(tmp_path, name):
    parts, settings, _ = PACKERS[name](WEIGHT)
    for suffix, part in parts.items():
        part = np.atleast_1d(part)
        others = {key: value for key, value in parts.items() if key != suffix}
        changes = [
            np.concatenate([part] * 3, axis=0),
            np.concatenate([part] * 3, axis=-1),
            part[..., :0],
            np.stack([part] * 2),
            np.zeros(part.shape, np.int16),
        ]
        variants = [others | {suffix: change} for change in changes]
        for variant in variants + [others] * (suffix != "g_idx"):
            write_quantized(tmp_path, module_parts(variant), settings)
            assert MODULE in tool("inspect", tmp_path, code=3).stderr


@pytest.mark.parametrize("group", [8, -1, 2**31 - 1])
def test_a_column_in_no_group(refuse, tmp_path, group):
    parts, settings, _ = gptq(WEIGHT)
    parts["g_idx"][77] = group
    refuse(
        write_quantized(tmp_path / "source", module_parts(parts), settings), "g_idx", "column 77"
    )


@pytest.mark.parametrize("shape", [[160, 2**40], [160, -256], [161, 256], [160, 200]])
def test_a_false_weight_shape(refuse, tmp_path, shape):
    parts, settings, _ = compressed(WEIGHT)
    parts["weight_shape"] = np.array(shape)
    refuse(write_quantized(tmp_path / "source", module_parts(parts), settings), "does not fit")


@pytest.mark.parametrize(
    ("suffix", "part"),
    [
        ("pre_quant_scale", gaussian(256)),
        ("svdquant_lora_a", gaussian(4, 256)),
        ("B", np.ones((16, 320), np.int32)),
        ("weight.absmax", gaussian(8)),
    ],
)
def test_a_part_that_is_left_over(refuse, tmp_path, suffix, part):
    parts, settings, _ = fp4(WEIGHT, 16)
    source = write_quantized(tmp_path / "source", module_parts(parts | {suffix: part}), settings)
    refuse(source, f"{MODULE}.{suffix}", "quantiz")


def test_codes_that_were_cast_to_floats(refuse, tmp_path):
    parts, settings, _ = fp8(WEIGHT)
    parts["weight"] = parts["weight"].astype(ml_dtypes.bfloat16)
    refuse(write_quantized(tmp_path / "source", module_parts(parts), settings), "weight_scale_inv")


def test_a_scale_that_is_not_a_number(refuse, tmp_path):
    parts, settings, _ = fp4(WEIGHT, 32)
    parts["weight_scale"][3, 2] = 255
    source = write_quantized(tmp_path / "source", module_parts(parts), settings)
    refuse(source, UP, "NaN", "[3, 64]")
