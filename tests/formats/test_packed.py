"""Quantized safetensors: their values, what conversion keeps of them, and running them."""

from functools import partial

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    UP,
    convert,
    encode,
    export,
    gaussian,
    library_values,
    logits,
    random_tokens,
    read_json,
    update_json,
    write_tensors,
)
from programs import ISAS, tool, tool_json
from quantized import (
    E2M1,
    E4M3,
    MODULE,
    assert_rows,
    assert_values,
    awq,
    compressed,
    compressed_settings,
    excerpt,
    fp4,
    fp8,
    gptq,
    listing,
    mlx,
    module_parts,
    quantize_integers,
    write_quantized,
)

from fixtures.quantized_models import spread
from fixtures.tiny_models import write_json, write_model

WEIGHT = gaussian(264, 384)


def int8(weight):
    codes, scales, zeros, values = quantize_integers(weight, 8, weight.shape[1], False)
    parts = {
        "weight": (codes - 128).astype(np.int8),
        "weight_scale": scales,
        "weight_zero_point": (zeros - 128).astype(np.int8),
    }
    return parts, compressed_settings("int-quantized", num_bits=8, symmetric=False), values


fp8_rows = partial(fp8, block=(1, 999), name="weight_scale", shape=(-1, 1))


def divided_nvfp4(weight):
    """compressed-tensors divides by its global scale, as ours does. ModelOpt multiplies."""
    parts, _, _ = fp4(weight, 16)
    overall, pairs = 1 / parts["weight_scale_2"], parts["weight"]
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(weight.shape)
    steps = parts["weight_scale"].astype(np.float32) / overall
    parts = {"weight_packed": pairs, "weight_scale": parts["weight_scale"]}
    settings = compressed_settings("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    return parts | {"weight_global_scale": overall}, settings, E2M1[codes] * steps.repeat(16, -1)


# Each one's label, its packer, and the encoding that `keep` gives it.
SOURCES = [
    *((f"mlx:{bits}:g64", partial(mlx, bits=bits), f"int{bits}:g64") for bits in (3, 4, 5, 6)),
    ("mlx:2:g32", partial(mlx, bits=2, group=32), "int3:g32"),
    ("mlx:8:g32", partial(mlx, bits=8, group=32), "int8:g32:offset"),
    ("fp8:block", fp8, "fp8"),
    ("fp8:block", partial(fp8, dtype=ml_dtypes.bfloat16), "fp8"),
    ("fp8:block", partial(fp8, block=(256, 128), name="weight_scale"), "fp8"),
    ("fp8:block", partial(fp8, block=(48, 40)), "f32"),
    ("fp8:block", partial(fp8, name="weight_scale", shape=(3, 1, 3, 1)), "fp8"),
    ("fp8:tensor", partial(fp8, block=(999, 999), shape=()), "fp8"),
    ("fp8:tensor", partial(fp8, block=(999, 999), name="weight_scale", shape=(1,)), "fp8"),
    ("fp8:channel", partial(fp8_rows, shape=(-1, 1)), "fp8:channel"),
    ("fp8:channel", partial(fp8_rows, shape=(-1,)), "fp8:channel"),
    *((f"gptq:{bits}:g32", partial(gptq, bits=bits), "int8:g32") for bits in (2, 3, 4)),
    ("gptq:8:g32", partial(gptq, bits=8, version=2), "f32"),
    ("gptq:8:g128", partial(gptq, bits=8, group=128, symmetric=True), "int8:g128"),
    ("gptq:3:g128", partial(gptq, bits=3, group=128, symmetric=True), "int3:g128"),
    ("gptq:4:g256", partial(gptq, group=256, symmetric=True, version=2), "int4:g128"),
    ("gptq:4:channel", partial(gptq, group=384), "int8:g128"),
    ("gptq:4:g32:act-order", partial(gptq, act_order=True), "f32"),
    ("awq:4:g64", partial(awq, group=64), "int8:g64"),
    ("compressed:4:g128", partial(compressed, group=128, symmetric=True), "int4:g128"),
    ("compressed:5:g32", partial(compressed, bits=5), "int8:g32"),
    ("compressed:8:channel", int8, "f32"),
    ("mxfp4", partial(fp4, group=32), "mxfp4"),
    ("nvfp4", divided_nvfp4, "nvfp4"),
    ("nvfp4", partial(fp4, group=16), "f32"),
]


def write(directory, packer, weight=WEIGHT):
    parts, settings, values = packer(weight)
    return write_quantized(directory, module_parts(parts), settings), parts, values


@pytest.mark.parametrize(("label", "packer", "kept"), SOURCES, ids=[s[0] for s in SOURCES])
def test_values_are_read_and_kept(tmp_path, label, packer, kept):
    source, parts, values = write(tmp_path / "source", packer)
    size = sum(part.nbytes for part in parts.values())
    assert listing(source) == {UP: dict(name=UP, shape=[264, 384], encoding=label, bytes=size)}
    assert_values(source, {UP: values})
    assert_rows(source, UP, values)

    result = tool("convert", source, tmp_path / "out", "--rule", "*=keep")
    assert "warning" not in result.stderr
    entry = decoder.load_manifest(tmp_path / "out")["tensors"][UP]
    assert (entry["encoding"], entry["sqnr_db"]) == (kept, None)
    np.testing.assert_array_equal(decoder.decode(tmp_path / "out")[UP], values)
    assert tool_json("verify", tmp_path / "out", "--source", source)["tensors"][0]["exact"]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("packer", "encoding"),
    [
        (mlx, "int4"),
        (partial(mlx, group=128, dtype=np.float16), "int4:g32"),
        (partial(gptq, group=128), "int8"),
        (partial(gptq, group=128, symmetric=True), "int4"),
        (partial(awq, group=128), "int8"),
    ],
)
def test_codes_carry_over(tmp_path, packer, encoding, isa):
    source, _, values = write(tmp_path / "source", packer)
    options = ["--rule", f"*={encoding}"]
    result = tool("convert", source, tmp_path / "out", *options, env={"REQUANT_ISA": isa})
    assert "rounded again" not in result.stderr
    np.testing.assert_array_equal(decoder.decode(tmp_path / "out")[UP], values)


@pytest.mark.parametrize(
    ("packer", "cure"), [(mlx, "int4:g64"), (fp8, "keep"), (partial(gptq, act_order=True), "keep")]
)
def test_rounding_again_is_announced(tmp_path, packer, cure):
    source, _, _ = write(tmp_path / "source", packer)
    warnings = tool("convert", source, tmp_path / "out", "--preset", "int8").stderr
    assert "rounded again" in warnings and UP in warnings and f"encoding {cure} " in warnings
    assert decoder.load_manifest(tmp_path / "out")["tensors"][UP]["sqnr_db"] > 35


def test_scales_that_f16_lacks_are_kept_in_f32(tmp_path):
    source, _, values = write(tmp_path / "source", partial(mlx, dtype=np.float32))
    assert "kept as f32" in tool("convert", source, tmp_path / "out", "--rule", "*=keep").stderr
    np.testing.assert_array_equal(decoder.decode(tmp_path / "out")[UP], values)


@pytest.mark.parametrize("shape", [(300, 100), (129, 37), (10, 257)])
@pytest.mark.parametrize("packer", [fp8, partial(gptq, bits=3), partial(compressed, bits=3)])
def test_ragged_shapes(tmp_path, packer, shape):
    source, _, values = write(tmp_path / "source", packer, gaussian(*shape))
    assert_values(source, {UP: values})
    assert_values(encode(source, tmp_path / "out", "keep"), {UP: values})


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.uint8, "float8_e8m0fnu"])
def test_fp8_blocks_keep_every_byte(tmp_path, dtype):
    generator = np.random.default_rng(0)
    codes = generator.choice([b for b in range(256) if b % 128 != 127], (300, 200)).astype(np.uint8)
    exponents = generator.integers(100, 130, (3, 2))
    scales = np.exp2(exponents - 127).astype(np.float32)
    stored = (exponents if dtype is np.uint8 else scales).astype(dtype)
    tensors = module_parts({"weight": codes.view(E4M3), "weight_scale_inv": stored})
    tensors["model.layers.0.mlp.down_proj.weight"] = gaussian(8, 64)
    out = convert(write_tensors(tmp_path / "source", tensors), tmp_path / "out", "--preset", "fp8")
    written = decoder.load_parts(out)
    assert [part.tobytes() for part in written[UP][1]] == [codes.tobytes(), scales.tobytes()]
    assert written["model.layers.0.mlp.down_proj.weight"][0]["encoding"] == "f32"


@pytest.mark.parametrize("kind", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_every_code_of_every_fp8_type(tmp_path, kind):
    codes = np.arange(256, dtype=np.uint8).reshape(4, 64).view(f"float8_{kind}")
    parts = {"weight": codes, "weight_scale": np.float32(3)}
    assert_values(write_tensors(tmp_path, module_parts(parts)), {UP: codes.astype(np.float32) * 3})


def test_fp8_scales_that_divide(tmp_path):
    parts, settings, _ = fp8(WEIGHT)
    expected = parts["weight"].astype(np.float32) / spread(
        parts["weight_scale_inv"], (128, 128), WEIGHT.shape
    )
    settings["weight_scale_semantics"] = "inverse"
    source = write_quantized(tmp_path, module_parts(parts), settings)
    np.testing.assert_allclose(excerpt(source, UP), expected, rtol=2e-7)


def test_other_scales_are_carried_along_and_parts_keep_their_names(tmp_path):
    parts, settings, values = fp8(WEIGHT)
    others = {
        f"{MODULE}.input_scale": np.array([[0.37]], np.float32),
        f"{MODULE}.bias": gaussian(264),
        "model.layers.0.self_attn.k_scale": np.array(0.11, np.float32),
    }
    source = write_quantized(tmp_path / "source", module_parts(parts) | others, settings)
    assert_values(convert(source, tmp_path / "out", "--rule", f"{UP}=keep"), {UP: values} | others)
    np.testing.assert_array_equal(excerpt(source, f"{UP}_scale_inv"), parts["weight_scale_inv"])


def test_modules_differ_in_bits_and_group(tmp_path):
    for name, packer in [("mlx", mlx), ("gptq", gptq), ("compressed", compressed)]:
        usual, settings, usual_values = packer(WEIGHT, 4, 64)
        other, own, other_values = packer(WEIGHT, 8, 32)
        if name == "mlx":
            settings |= {"language_model.lm_head": own, "language_model.model.norm": False}
        elif name == "gptq":
            settings["dynamic"] = {"+:.*lm_head": own}
        else:
            settings["config_groups"]["head"] = own["config_groups"]["group_0"]
        tensors = module_parts(usual) | module_parts(other, "language_model.lm_head")
        source = write_quantized(tmp_path / name, tensors, settings)
        assert_values(source, {UP: usual_values, "lm_head.weight": other_values})


def test_files_of_older_tools(tmp_path):
    parts, settings, values = gptq(WEIGHT)
    del parts["g_idx"], settings["quant_method"]
    source = write_tensors(tmp_path / "gptq", module_parts(parts))
    write_json(source / "quantize_config.json", settings)
    assert_values(source, {UP: values})

    source, _, values = write(tmp_path / "awq", awq)
    update_json(source / "config.json", quantization_config=ABSENT)
    write_json(source / "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"})
    assert_values(source, {UP: values})


@pytest.mark.parametrize("unset", [False, True])
def test_compressed_tensors_column_groups(tmp_path, unset):
    codes, scales, _, _ = quantize_integers(WEIGHT, 4, 32, True)
    parts, settings, values = compressed(WEIGHT, symmetric=True)
    groups = np.random.default_rng(0).permutation(384).astype(np.int32) // 32
    parts["weight_g_idx"] = np.full_like(groups, -1) if unset else groups
    parts["weight_zero_point"] = np.zeros(scales.shape, np.int8)
    expected = values if unset else (codes - 8) * scales.astype(np.float32)[:, groups]
    assert_values(write_quantized(tmp_path, module_parts(parts), settings), {UP: expected})


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(tmp_path):
    parts, settings, values = gptq(WEIGHT, version=2)
    old_zeros = (parts["qzeros"][:, 0] & 15).repeat(32).astype(np.float32)
    values[0] += old_zeros * parts["scales"][:, 0].repeat(32)
    parts["qzeros"][:, 0] &= ~15
    parts["qzeros"] -= 0x11111111
    settings["checkpoint_format"] = "gptq"
    assert_values(write_quantized(tmp_path, module_parts(parts), settings), {UP: values})


@pytest.mark.parametrize("packer", [gptq, awq])
def test_transposed_weights_that_span_several_slabs(tmp_path, packer):
    """Repeating the rows makes 9 MB of codes, in a pattern that no slab's width divides."""
    parts, settings, values = packer(gaussian(40, 8192))
    parts = {name: np.tile(part, (1, 56)) for name, part in parts.items() if name != "g_idx"}
    source = write_quantized(tmp_path / "source", module_parts(parts), settings)
    out = encode(source, tmp_path / "out", "keep", "--threads", 5)
    for model in (source, out):
        np.testing.assert_array_equal(
            excerpt(model, UP, "--rows", "2000-2239"), np.tile(values, (6, 1))
        )
    assert tool_json("verify", out, "--source", source, "--threads", 1)["tensors"][0]["exact"]


RUNNABLE = {
    "mlx": mlx,
    "mlx 8 bits": partial(mlx, bits=8),
    "mlx f32 scales": partial(mlx, dtype=np.float32),
    "fp8": fp8,
    "gptq": gptq,
    "gptq act-order": partial(gptq, act_order=True),
    "awq": awq,
    "compressed": partial(compressed, symmetric=True),
    "mxfp4": partial(fp4, group=32),
    "nvfp4": partial(fp4, group=16),
    "nvfp4 divided": divided_nvfp4,
    "fp8 rows": fp8_rows,
}


def write_runnable(home, packer, **sizes):
    """Makes `source`, in which every matrix is packed, and `floats`, with the same values."""
    tensors = write_model(home / "floats", "qwen3", head_dim=32, **sizes)
    stored = dict(tensors)
    for weight in [weight for weight, tensor in tensors.items() if tensor.ndim == 2]:
        parts, settings, tensors[weight] = packer(stored.pop(weight))
        stored |= module_parts(parts, weight.removesuffix(".weight"))
    source = write_quantized(home / "source", stored, settings)
    update_json(source / "config.json", **read_json(home / "floats" / "config.json"))
    return source, write_tensors(home / "floats", tensors)


@pytest.mark.parametrize("name", RUNNABLE)
def test_running_straight_from_the_source(tmp_path, name):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 520}
    source, floats = write_runnable(tmp_path, RUNNABLE[name], **sizes)
    tokens = random_tokens(20)
    expected = logits(floats, tokens, "reference")
    np.testing.assert_allclose(logits(source, tokens, "reference"), expected, rtol=0, atol=1e-4)
    for model in (source, convert(source, tmp_path / "out", "--rule", "*=keep")):
        assert np.sum((logits(model, tokens, "cpu") - expected) ** 2) < 2e-3 * np.sum(expected**2)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "nvfp4 divided", "fp8 rows", "mlx 8 bits"])
def test_a_gguf_keeps_the_values_of_the_source_and_of_what_was_kept(tmp_path, name):
    """An export rounds whatever no GGUF type holds, and Q5_0 holds MXFP4."""
    source, floats = write_runnable(tmp_path, RUNNABLE[name], hidden_size=64, intermediate_size=64)
    values = library_values(floats)
    for model in (source, convert(source, tmp_path / "kept", "--rule", "*=keep")):
        assert_values(convert(model, tmp_path / f"{model.name}.gguf", "--rule", "*=keep"), values)
        if name == "mxfp4":
            export(model, tmp_path / f"{model.name}-exported.gguf", "gguf")
            assert_values(tmp_path / f"{model.name}-exported.gguf", values)
