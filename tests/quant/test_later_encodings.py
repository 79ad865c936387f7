"""The encodings that came after 0.1.0, in a directory, against a reader in NumPy."""

import decoder
import numpy as np
import pytest
from checkpoints import (
    LATER_ENCODINGS,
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
from programs import ISAS

STACKED = "model.layers.0.mlp.experts.up_proj.weight"
TENSORS = {UP: gaussian(1301, 352), STACKED: gaussian(3, 35, 96)}
TENSORS[STACKED][1] = 0

# Least SQNR on Gaussian weights.
GAUSSIAN_DB = {"nvfp4": 21.5, "mxfp4": 18.5, "fp8": 31, "int2": 9.5, "int3": 15, "int4": 19.5}
GAUSSIAN_DB |= {"int5": 27, "int6": 33, "int8": 44}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tensors(tmp_path_factory.mktemp("source"), TENSORS)


@pytest.mark.parametrize("encoding", LATER_ENCODINGS)
def test_numpy_decodes_the_same_bits(source, tmp_path, encoding):
    model = encode(source, tmp_path / "out", encoding)
    manifest, expected = decoder.load_manifest(model), decoder.decode(model)
    assert manifest["requires"] == ["encodings-2"]
    assert [entry["encoding"] for entry in manifest["tensors"].values()] == [encoding] * 2
    for isa in ISAS:
        actual = library_values(model, env={"REQUANT_ISA": isa})
        assert all(actual[name].tobytes() == expected[name].tobytes() for name in TENSORS), isa
    assert sqnr_db(TENSORS[UP], expected[UP]) > GAUSSIAN_DB[encoding.partition(":")[0]]
    assert not expected[STACKED][1].any()


@pytest.mark.parametrize("encoding", LATER_ENCODINGS[:4])
def test_bytes_depend_on_neither_threads_nor_instruction_set(source, tmp_path, encoding):
    first, *others = (
        contents(encode(source, tmp_path / isa, encoding, "--threads", n, env={"REQUANT_ISA": isa}))
        for n, isa in enumerate(ISAS, 1)
    )
    assert not any(differing_files(first, other) for other in others)


@pytest.mark.parametrize("encoding", LATER_ENCODINGS[:3])
def test_keeping_and_compressing_change_no_byte_of_a_part(source, tmp_path, encoding):
    model = encode(source, tmp_path / "out", encoding)
    kept = convert(model, tmp_path / "kept", "--rule", "*=keep", "--compress")
    before, after = (
        {name: [p.tobytes() for p in parts] for name, (_, parts) in decoder.load_parts(m).items()}
        for m in (model, kept)
    )
    assert before == after


def test_fp4_rounds_to_the_nearest_as_ml_dtypes_does(tmp_path):
    """With a peak of 6 in every block the scale is 1, and the other values include every tie."""
    weights = np.arange(-48, 49, dtype=np.float32) / 8
    weights = np.stack([weights, np.full(97, 6, np.float32)] * 16, axis=-1)
    source = write_tensors(tmp_path / "source", {UP: weights})
    values = decoder.decode(encode(source, tmp_path / "out", "mxfp4", "--method", "rtn"))[UP]
    np.testing.assert_array_equal(values, weights.astype("float4_e2m1fn").astype(np.float32))
