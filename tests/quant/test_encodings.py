"""What each encoding stores, how close it comes, and that nothing but the input decides it."""

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    ENCODINGS,
    UP,
    contents,
    convert,
    differing_files,
    encode,
    gaussian,
    library_values,
    sqnr_db,
    write_tensors,
)
from programs import ISAS, tool

KINDS = ["int8", "int4", "fp8", "unary"]
METHODS = ["search", "rtn"]
STACKED = "model.layers.0.mlp.experts.up_proj.weight"
SHAPES = [(1, 1), (3, 7), (5, 100), (17, 64), (2, 129), (130, 576), (257, 896), (1301, 1027)]

# Least SQNR on Gaussian weights: 6 dB a bit, less what a group's range wastes.
GAUSSIAN_DB = {"int8": 42, "int4": 19.5, "fp8": 31, "f16": 70, "bf16": 54}
GAUSSIAN_DB |= {"int3": 14, "int5": 25.5, "int6": 31.5, "int4:g128:sym": 19}
GAUSSIAN_DB |= {"unary:1": 0.3, "unary:15": 22, "unary:255": 46}


def awkward_rows():
    rows = gaussian(12, 200)
    rows[0] = 0
    rows[1] = 0.37
    rows[2] = -0.37
    rows[3] = np.abs(rows[3]) + 1
    rows[4] = -np.abs(rows[4]) - 1
    rows[5] *= 1e-8 / 0.02
    rows[6] *= 1e-38
    rows[7, 5] = 900
    rows[8, :128] = 0
    rows[9] = -0.0
    rows[10] *= 1e-3
    return rows


@pytest.fixture(scope="module")
def tensors():
    tensors = {
        f"model.layers.{i}.mlp.up_proj.weight": gaussian(*shape, seed=i)
        for i, shape in enumerate(SHAPES)
    }
    experts = gaussian(3, 131, 150)
    experts[1] = 0
    return tensors | {
        STACKED: experts,
        "awkward_proj.weight": awkward_rows(),
        "half_proj.weight": gaussian(9, 131, dtype=np.float16),
        "brain_proj.weight": gaussian(9, 131, dtype=ml_dtypes.bfloat16),
    }


@pytest.fixture(scope="module")
def source(tensors, tmp_path_factory):
    return write_tensors(tmp_path_factory.mktemp("source"), tensors)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        wanted = values.astype(np.float32).view(np.uint32)
        np.testing.assert_array_equal(actual[name].view(np.uint32), wanted, name, strict=True)


def round_trip(tmp_path, weights, encoding, *arguments):
    source = write_tensors(tmp_path / "source", {UP: weights})
    return decoder.decode(encode(source, tmp_path / "out", encoding, "--force", *arguments))[UP]


@pytest.mark.parametrize("isa", ISAS)
def test_source_values_are_read_exactly(source, tensors, isa):
    assert_same_bits(library_values(source, env={"REQUANT_ISA": isa}), tensors)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_numpy_decodes_the_same_bits(source, tensors, tmp_path, encoding):
    model = encode(source, tmp_path / "out", encoding)
    entries = decoder.load_manifest(model)["tensors"]
    assert {name: entry["encoding"] for name, entry in entries.items()} == dict.fromkeys(
        tensors, encoding
    )
    expected = decoder.decode(model)
    for isa in ISAS:
        assert_same_bits(library_values(model, env={"REQUANT_ISA": isa}), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("encoding", [e for e in ENCODINGS if e != "f32"])
def test_values_are_close_and_the_manifest_says_how_close(
    source, tensors, tmp_path, encoding, method
):
    model = encode(source, tmp_path / "out", encoding, "--method", method)
    entries = decoder.load_manifest(model)["tensors"]
    least = GAUSSIAN_DB.get(encoding) or GAUSSIAN_DB[encoding.partition(":")[0]]
    for name, values in decoder.decode(model).items():
        original, entry = tensors[name].astype(np.float64), entries[name]
        assert np.isfinite(values).all(), name
        error = np.abs(original - values).max()
        assert entry["max_abs_error"] == pytest.approx(error, rel=1e-3), name
        if error == 0:
            assert entry["sqnr_db"] is None, name
            continue
        assert entry["sqnr_db"] == pytest.approx(sqnr_db(original, values), abs=0.0051), name
        assert entry["sqnr_db"] == round(entry["sqnr_db"], 2)
        if "layers" in name and original.size >= 500:
            assert entry["sqnr_db"] > least, name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_bytes_depend_on_neither_threads_nor_instruction_set(source, tmp_path, encoding, method):
    outputs = []
    for isa, threads in [(ISAS[0], 2), (ISAS[1], 1), (ISAS[-1], 1), (ISAS[-1], 2), (ISAS[1], 5)]:
        arguments = ["--method", method, "--threads", threads]
        out = tmp_path / f"{isa}-{threads}"
        outputs.append(
            contents(encode(source, out, encoding, *arguments, env={"REQUANT_ISA": isa}))
        )
        assert differing_files(outputs[0], outputs[-1]) == [], out.name


@pytest.mark.parametrize(("distribution", "least"), [("gaussian", 21.7), ("student", 19.3)])
def test_int4_reaches_its_target(tmp_path, distribution, least):
    generator, shape = np.random.default_rng(1), (1024, 2048)
    draws = (
        generator.standard_t(4, shape)
        if distribution == "student"
        else generator.normal(size=shape)
    )
    weights = (0.02 * draws).astype(np.float32)
    assert sqnr_db(weights, round_trip(tmp_path, weights, "int4:g64")) >= least


@pytest.mark.parametrize("method", METHODS)
def test_symmetric_offsets_are_minus_eight_scales(source, tmp_path, method):
    model = encode(source, tmp_path / "out", "int4:g64:sym", "--method", method)
    for name, (_, (_, sm)) in decoder.load_parts(model).items():
        np.testing.assert_array_equal(sm[..., 1], -8 * sm[..., 0], name)


def test_rtn_is_plain_min_max(tmp_path):
    weights = gaussian(256, 1024)
    groups = weights.reshape(-1, 64)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / 15
    expected = sqnr_db(groups, np.round((groups - low) / step) * step + low)
    actual = sqnr_db(weights, round_trip(tmp_path, weights, "int4:g64", "--method", "rtn"))
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_search_is_no_worse_than_rtn(tmp_path, kind):
    weights = np.random.default_rng(2).standard_t(4, (256, 640)).astype(np.float32)
    search, rtn = (
        sqnr_db(weights, round_trip(tmp_path, weights, kind, "--method", method))
        for method in METHODS
    )
    assert search >= rtn


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_zero_and_constant_rows_survive(tmp_path, kind, method):
    weights = awkward_rows()[:3]
    values = round_trip(tmp_path, weights, kind, "--method", method)
    np.testing.assert_allclose(values, weights, rtol=2e-3, atol=0)


@pytest.mark.parametrize(("encoding", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_floats_round_to_nearest_even(tmp_path, encoding, dtype):
    ties = 1 + np.arange(200, dtype=np.float32) / 2048
    weights = np.vstack([awkward_rows(), ties])
    assert_same_bits({UP: round_trip(tmp_path, weights, encoding)}, {UP: weights.astype(dtype)})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("largest", [1, 15, 255])
def test_unary_records_each_rows_largest_magnitude(source, tmp_path, largest, method):
    model = encode(source, tmp_path / "out", f"unary:{largest}", "--method", method)
    for name, (_, (mags, _, scales, rmm)) in decoder.load_parts(model).items():
        assert mags.max() <= largest, name
        np.testing.assert_array_equal(rmm, mags.max(axis=-1), name)
        np.testing.assert_array_equal(scales, scales.astype(np.float16), name)


def test_subnormal_scale_rounds_up(tmp_path):
    smallest_scale = 2.0**-24
    weights = np.linspace(-1, 1, 128, dtype=np.float32)[None] * 127 * 1.4 * smallest_scale
    values = round_trip(tmp_path, weights, "int8", "--method", "rtn")
    assert np.abs(values - weights).max() <= smallest_scale


@pytest.mark.parametrize("preset", KINDS)
@pytest.mark.parametrize("peak", [1e5, 1e9, 3e38])
def test_values_beyond_f16_stay_finite(tmp_path, preset, peak):
    weights = gaussian(140, 100, dtype=ml_dtypes.bfloat16)
    weights[133, 50], weights[133, 51] = peak, -peak
    source = write_tensors(tmp_path / "source", {UP: weights})
    result = tool("convert", source, tmp_path / "out", "--preset", preset, "--quiet")
    values = decoder.decode(tmp_path / "out")[UP]
    assert np.isfinite(values).all()
    np.testing.assert_allclose(values[133, 50:52], [peak, -peak], rtol=0.1)
    if decoder.load_manifest(tmp_path / "out")["tensors"][UP]["encoding"] == "bf16":
        assert UP in result.stderr
        assert_same_bits({UP: values}, {UP: weights})
    else:
        assert peak == 1e5 or preset == "fp8"


def test_converted_model_is_a_source_too(source, tmp_path):
    first = encode(source, tmp_path / "first", "int4")
    widened = encode(first, tmp_path / "widened", "f32")
    assert_same_bits(decoder.decode(widened), decoder.decode(first))
    kept = convert(first, tmp_path / "kept", "--rule", "*=keep")
    assert differing_files(contents(first), contents(kept)) == ["manifest.json"]
