"""Matrices that are stored [in, out] or fused, and the manifest's record of that."""

import re

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import convert, export, gaussian, read_json, sqnr_db, update_json, write_tensors
from programs import ROOT, tool, tool_json
from quantized import assert_rows, assert_values, gptq, listing, module_parts, write_quantized
from safetensors.numpy import load_file

from fixtures.hybrid_models import write_hybrid
from fixtures.quantized_models import quantize_fp8
from fixtures.tiny_models import write_json

GATE_UP = "model.layers.0.feed_forward.experts.gate_up_proj"
DOWN = "model.layers.0.feed_forward.experts.down_proj"
FC, PROJ = "h.0.mlp.c_fc", "h.0.attn.c_proj"
OLD = ROOT / "fixtures" / "version1" / "conv1d"


def experts(hidden=130, inner=150):
    return {GATE_UP: gaussian(3, hidden, 2 * inner), DOWN: gaussian(3, inner, hidden, seed=1)}


def conv1d(inputs=40, outputs=72, dtype=np.float32):
    return {
        f"{FC}.weight": gaussian(inputs, outputs, dtype=dtype),
        f"{FC}.bias": gaussian(outputs, dtype=dtype),
        f"{PROJ}.weight": gaussian(40, 40, seed=1, dtype=dtype),
        f"{PROJ}.bias": gaussian(40, dtype=dtype),
    }


def turned(tensors):
    return {name: t.swapaxes(-1, -2) if t.ndim > 1 else t for name, t in tensors.items()}


def as_floats(model, out):
    export(model, out, "hf", "--dtype", "f32")
    return load_file(out / "model.safetensors")


def assert_equal(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)


@pytest.mark.parametrize("tensors", [experts(), conv1d()], ids=["experts", "conv1d"])
def test_groups_run_along_the_inputs(tmp_path, tensors):
    name = next(iter(tensors))
    matrix = tensors[name].copy()
    matrix[..., ::16] *= 20
    source = write_tensors(tmp_path / "source", tensors | {name: matrix})
    out = convert(source, tmp_path / "out", "--preset", "int4")
    ordinary = np.arange(matrix.shape[-1]) % 16 != 0
    back = as_floats(out, tmp_path / "hf")[name]
    assert sqnr_db(matrix[..., ordinary], back[..., ordinary]) > 20
    assert decoder.load_manifest(out)["requires"] == ["transposed"]
    assert tool_json("verify", out, "--source", source, "--min-sqnr", 20)["ok"]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
def test_values_are_turned_and_turned_back(tmp_path, dtype):
    tensors = conv1d(dtype=dtype)
    source = write_tensors(tmp_path / "source", tensors)
    assert_values(source, turned(tensors))
    export(convert(source, tmp_path / "kept", "--rule", "*=keep"), tmp_path / "hf", "hf")
    assert_equal(load_file(tmp_path / "hf" / "model.safetensors"), tensors)


def test_linear_layers_of_the_same_names_stay(tmp_path):
    tensors = turned(conv1d())
    assert_values(write_tensors(tmp_path / "source", tensors), tensors)
    assert decoder.load_manifest(convert(tmp_path / "source", tmp_path / "out"))["requires"] == []


def test_conv1d_that_gptq_has_turned(tmp_path):
    tensors, expected = {}, {}
    for module, rows in [(FC, 96), (PROJ, 64)]:
        parts, settings, values = gptq(gaussian(rows, 64))
        tensors |= module_parts(parts, module) | {f"{module}.bias": gaussian(rows)}
        expected |= {f"{module}.weight": values, f"{module}.bias": gaussian(rows)}
    source = write_quantized(tmp_path / "source", tensors, settings)
    config = {"model_type": "openai-gpt", "quantization_config": settings}
    write_json(source / "config.json", config)
    assert_values(source, expected)
    assert_equal(as_floats(source, tmp_path / "hf"), turned(expected))


@pytest.mark.parametrize(
    "options",
    [["int3:g32"], ["int8"], ["fp8"], ["unary"], ["bf16"], ["int4", "--compress"]],
    ids=" ".join,
)
def test_a_matrix_of_several_slabs(tmp_path, options):
    """A slab of 8 MiB holds 480 of its columns as floats, which ends within a group."""
    source = write_tensors(tmp_path / "source", conv1d(1003, 4200))
    rule = f"{FC}.weight={options[0]}"
    out = convert(source, tmp_path / "out", "--method", "rtn", "--rule", rule, *options[1:])
    assert_equal(as_floats(out, tmp_path / "hf"), turned(decoder.decode(out)))
    assert tool_json("verify", out, "--source", source, "--min-sqnr", 10)["ok"]


def test_rows_of_a_turned_stack(tmp_path):
    tensors = experts()
    assert_rows(write_tensors(tmp_path, tensors), GATE_UP, turned(tensors)[GATE_UP])


@pytest.mark.parametrize("options", [["--rule", "*=keep"], ["--preset", "fp8"]])
def test_fp8_that_is_kept_stays_as_it_lies(tmp_path, options):
    tensors, values = {}, {}
    for name, stack in experts().items():
        tensors[name], tensors[f"{name}_scale_inv"], values[name] = quantize_fp8(stack, (128, 128))
    source = write_quantized(tmp_path / "source", tensors, {"quant_method": "fp8"})
    out = convert(source, tmp_path / "out", *options)
    assert decoder.load_manifest(out)["tensors"][GATE_UP]["encoding"] == "fp8"
    assert_values(out, turned(values))
    assert_equal(as_floats(out, tmp_path / "hf"), values)


def test_what_the_first_release_did_not_turn(tmp_path):
    as_written = decoder.decode(OLD)
    assert_values(OLD, turned(as_written))
    assert_equal(as_floats(OLD, tmp_path / "hf"), as_written)
    source = write_tensors(tmp_path / "source", conv1d())
    assert tool_json("verify", OLD, "--source", source, "--min-sqnr", 20)["ok"]
    again = convert(OLD, tmp_path / "again", "--rule", "*=keep")
    assert listing(again) == listing(OLD)


@pytest.fixture
def fused(tmp_path):
    tensors = {name.replace("feed_forward", "mlp"): t for name, t in turned(experts()).items()}
    return write_tensors(tmp_path / "source", tensors)


def test_halves_in_different_encodings_are_joined(fused, tmp_path):
    out = convert(fused, tmp_path / "out", "--rule", "*.up_proj.weight=fp8")
    down, gate, up = (values for _, values in sorted(decoder.decode(out).items()))
    name = "model.layers.0.mlp.experts."
    expected = {f"{name}down_proj": down, f"{name}gate_up_proj": np.concatenate([gate, up], 1)}
    assert_equal(as_floats(out, tmp_path / "hf"), expected)
    report = export(out, tmp_path / "rounded", "hf", "--dtype", "bf16")
    assert all(40 < entry["sqnr_db"] < 70 for entry in report["tensors"].values())


def test_stacks_that_transformers_does_not_load_become_single_experts(tmp_path):
    for layout in ("stacked", "single"):
        write_hybrid(tmp_path / layout, experts=layout)
    export(tmp_path / "stacked", tmp_path / "hf", "hf")
    assert_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("hf", "single")))


@pytest.mark.parametrize(
    ("record", "word"),
    [
        ({"share": "third"}, "stored"),
        ({"share": "experts"}, "stored"),
        ({"share": "up", "transposed": True}, "stored"),
        ({"name": "x" * 5000}, "stored"),
        ([], "stored"),
        ({}, "other half"),
    ],
)
def test_impossible_records(fused, tmp_path, record, word):
    path = convert(fused, tmp_path / "out") / "manifest.json"
    manifest = read_json(path)
    manifest["tensors"]["model.layers.0.mlp.experts.up_proj.weight"]["stored"] = record
    write_json(path, manifest)
    assert word in tool("export", path.parent, tmp_path / "hf", "--to", "hf", code=3).stderr


def as_the_first_release_wrote_it(model):
    """With the tensors kept by a preset, and not by a rule. A rerun compares the very text."""
    text = (model / "manifest.json").read_text()
    (model / "manifest.json").write_text(
        re.sub(r',"stored":{.*?}', "", text).replace('"*=keep"', "")
    )


def test_a_rerun_does_not_accept_experts_that_the_first_release_left_as_floats(tmp_path):
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    source = write_tensors(tmp_path / "source", {name: gaussian(3, 8, 64)})
    out = convert(source, tmp_path / "out", "--preset=int4", "--rule=*=keep")
    as_the_first_release_wrote_it(out)
    assert "--force" in tool("convert", source, out, "--preset=int4", code=3).stderr


@pytest.mark.parametrize("family", ["mixtral", "phimoe"])
def test_the_first_releases_stacks_go_out_under_transformers_names(tmp_path, family):
    stack = gaussian(2, 8, 64)
    old = write_tensors(tmp_path / "old", {"model.layers.0.mlp.experts.up_proj.weight": stack})
    update_json(old / "config.json", model_type=family)
    as_the_first_release_wrote_it(out := convert(old, tmp_path / "out", "--rule=*=keep"))
    singles = "model.layers.0.block_sparse_moe.experts.{}.w3.weight"
    assert "stored" not in (out / "manifest.json").read_text()
    export(out, tmp_path / "hf", "hf")
    exported = load_file(tmp_path / "hf" / "model.safetensors")
    np.testing.assert_equal(exported, {singles.format(i): matrix for i, matrix in enumerate(stack)})
