"""Trellis codes in a directory, against a reader in NumPy that follows docs/format.md."""

import decoder
import numpy as np
import pytest
from checkpoints import (
    TRELLISES,
    UP,
    by_name,
    contents,
    convert,
    differing_files,
    encode,
    export,
    gaussian,
    library_values,
    sqnr_db,
    write_tensors,
)
from programs import ISAS, tool_json

from fixtures.tiny_models import write_model

STACKED = "model.layers.0.mlp.experts.up_proj.weight"
WIDTHS = [1, 2, 3, 127, 128, 129, 255, 576, 1023, 2048]
TENSORS = {f"model.layers.1.part{k}_proj.weight": gaussian(3, k, seed=k) for k in WIDTHS}
TENSORS[STACKED] = gaussian(3, 5, 150)
TENSORS[STACKED][1] = 0

GAUSSIAN_DB = dict(zip(TRELLISES, [11.3, 17.1, 22.9, 28.5, 33], strict=True))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tensors(tmp_path_factory.mktemp("source"), TENSORS)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in actual if actual[name].tobytes() != expected[name].tobytes()] == []


@pytest.mark.parametrize("encoding", TRELLISES)
def test_numpy_decodes_the_same_bits_at_any_width(source, tmp_path, encoding):
    model = encode(source, tmp_path / "out", encoding)
    expected = decoder.decode(model)
    assert decoder.load_manifest(model)["requires"] == ["trellis"]
    for isa in ISAS:
        assert_same_bits(library_values(model, env={"REQUANT_ISA": isa}), expected)
    assert not expected[STACKED][1].any()
    for name, weights in TENSORS.items():
        slack = 1 if weights.shape[-1] > 100 else 6
        assert sqnr_db(weights, expected[name]) > GAUSSIAN_DB[encoding] - slack, name


@pytest.mark.slow
@pytest.mark.parametrize("encoding", TRELLISES)
def test_distortion_on_a_gaussian(tmp_path, encoding):
    weights = gaussian(64, 2048) * 50
    model = encode(write_tensors(tmp_path / "source", {UP: weights}), tmp_path / "out", encoding)
    (_, (streams, *_)), values = decoder.load_parts(model)[UP], decoder.decode(model)[UP]
    assert 8 * streams.nbytes == int(encoding[-1]) * weights.size
    assert sqnr_db(weights, values) > GAUSSIAN_DB[encoding]


@pytest.mark.parametrize("width", [512, 576, 1000])
def test_outliers_cost_no_more_than_their_energy(tmp_path, width):
    """One weight has most of each row's. The second span of 1,000 barely meets the first."""
    weights = gaussian(16, width)
    weights[np.arange(16), np.linspace(0, width - 1, 16, dtype=int)] = 5
    model = encode(write_tensors(tmp_path / "source", {UP: weights}), tmp_path / "out", "trellis4")
    values = decoder.decode(model)[UP]
    assert min(sqnr_db(*pair) for pair in zip(weights, values, strict=True)) > 18.5


def test_bytes_depend_on_neither_threads_nor_instruction_set(source, tmp_path):
    first, *others = (
        contents(
            encode(source, tmp_path / isa, "trellis5", "--threads", n, env={"REQUANT_ISA": isa})
        )
        for n, isa in enumerate(ISAS, 1)
    )
    assert not any(differing_files(first, other) for other in others)


@pytest.mark.slow
def test_column_scales_are_stored_once_for_all_bands(tmp_path):
    source = write_tensors(tmp_path / "source", {STACKED: gaussian(2, 70, 4200)})
    model = encode(source, tmp_path / "out", "trellis6")
    kept = convert(model, tmp_path / "kept", "--rule", "*=keep", "--compress")
    expected = decoder.decode(model)
    for directory in (model, kept):
        assert tool_json("verify", directory, "--source", source, "--min-sqnr", 32)["ok"]
        assert_same_bits(library_values(directory), expected)


@pytest.mark.parametrize("family", ["gpt2", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_exports_have_the_unrotated_weights(tmp_path, family):
    """GPT-2's are turned back to [in, out], and the experts come apart."""
    source = tmp_path / "source"
    tensors = write_model(source, family, **({"n_inner": 300} if family == "gpt2" else {}))
    model = convert(source, tmp_path / "model", "--preset", "trellis5")
    export(model, tmp_path / "hf", "hf", "--dtype", "f32")
    exported = {}
    for path in (tmp_path / "hf").glob("*.safetensors"):
        exported |= decoder.load_file(path)
    assert exported.keys() == tensors.keys()
    for name, values in exported.items():
        assert np.array_equal(values, tensors[name]) or sqnr_db(tensors[name], values) > 27, name

    measured = by_name(tool_json("verify", model, "--source", source)["tensors"])
    listed = decoder.load_manifest(model)["tensors"]
    assert all(measured[name]["sqnr_db"] == entry["sqnr_db"] for name, entry in listed.items())


@pytest.mark.slow
def test_a_gguf_has_the_unrotated_weights(pristine, tmp_path):
    """llama.cpp has another order for the rows of queries and keys."""
    model = convert(pristine / "source", tmp_path / "model", "--preset", "trellis5")
    export(model, tmp_path / "out.gguf", "gguf")
    assert tool_json("verify", tmp_path / "out.gguf", "--source", model, "--min-sqnr", 40)["ok"]
