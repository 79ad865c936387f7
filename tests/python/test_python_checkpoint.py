"""requant.open, against the safetensors and gguf libraries."""

import json
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from checkpoints import UP, gaussian, read_json, write_tensors
from decoder import decode
from package import requant
from safetensors.numpy import load_file

from fixtures.tiny_gguf import quantized, write_from_hf, write_gguf
from fixtures.tiny_models import write_model


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """A checkpoint with every rank, and what safetensors reads from it."""
    tensors = {
        "scalar": np.array(1.5, np.float32),
        "vector": gaussian(5, dtype=np.float16),
        "empty": gaussian(3, 0),
        "matrix": gaussian(600, 300),
        "long": gaussian(4100, 1030, dtype=np.float16),  # more than one read
        "stack": gaussian(3, 520, 7),
    }
    directory = write_tensors(tmp_path_factory.mktemp("shapes"), tensors)
    with requant.open(directory) as checkpoint:
        yield checkpoint, load_file(directory / "model.safetensors")


def test_tensors(shapes):
    checkpoint, expected = shapes
    assert checkpoint.format == "safetensors"
    assert checkpoint.parameters == sum(values.size for values in expected.values())
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        encoding = f"f{8 * values.itemsize}"
        assert checkpoint.tensors[name] == (values.shape, encoding, values.nbytes)
        np.testing.assert_array_equal(checkpoint.tensor(name), values.astype("f"), strict=True)


def test_experts_and_rows(shapes):
    checkpoint, expected = shapes
    stack, rows = expected["stack"], [519, 0, 0, 7]
    assert np.array_equal(checkpoint.expert("stack", 2), stack[2])
    assert np.array_equal(checkpoint.rows("stack", np.array(rows), expert=1), stack[1, rows])
    assert np.array_equal(checkpoint.rows("stack", [521]), stack[1, 1:2])
    assert checkpoint.rows("matrix", []).shape == (0, 300)


@pytest.mark.parametrize(("name", "expert"), [("matrix", None), ("stack", 2)])
def test_tiles(shapes, name, expert):
    checkpoint, expected = shapes
    matrix = expected[name] if expert is None else expected[name][expert]
    padded = np.pad(matrix, [(0, -matrix.shape[0] % 512), (0, -matrix.shape[1] % 256)])
    rebuilt = np.full_like(padded, np.nan)
    for row, col, values in checkpoint.tiles(name, expert=expert):
        rebuilt[row : row + 512, col : col + 256] = values
    assert np.array_equal(rebuilt, padded)


def test_threads_share_a_checkpoint(shapes):
    checkpoint, expected = shapes
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: checkpoint.rows("matrix", [row])[0], range(600)))
    assert np.array_equal(rows, expected["matrix"])


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda c: c.tensor("matrx"), "matrix"),
        (lambda c: c.tensor("matrix\0"), "zero byte"),
        (lambda c: c.expert("stack", 3), "no expert 3"),
        (lambda c: c.expert("stack", -1), "no expert -1"),
        (lambda c: c.expert("matrix", 0), "no expert 0"),
        (lambda c: c.rows("matrix", [-1]), "no row -1"),
        (lambda c: c.rows("matrix", [2**64]), f"no row {2**64}"),
        (lambda c: c.rows("stack", [520], expert=0), "no row 520"),
        (lambda c: c.tiles("stack"), "expert"),
    ],
)
def test_a_wrong_request(shapes, read, words):
    with pytest.raises(requant.UsageError, match=words):
        read(shapes[0])


def test_gguf_blocks(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": quantized("Q4_0", gaussian(9, 64))})
    (stored,) = gguf.GGUFReader(path).tensors
    expected = gguf.dequantize(stored.data, stored.tensor_type)
    assert np.array_equal(requant.open(path).tensor("w"), expected)


def test_a_converted_directory(converted):
    checkpoint = requant.open(converted)
    assert checkpoint.tensors[UP].encoding == "int8:g128"
    for name, values in decode(converted).items():
        assert np.array_equal(checkpoint.tensor(name), values)


def test_side_files(source, tmp_path):
    checkpoint = requant.open(source)
    assert checkpoint.read_file("config.json") == (source / "config.json").read_bytes()
    assert checkpoint.read_file("../source/config.json") is None
    made = requant.open(write_from_hf(source, tmp_path / "a.gguf")).read_file("config.json")
    assert json.loads(made)["hidden_size"] == read_json(source / "config.json")["hidden_size"]


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    tensors = write_model(tmp_path / "model", "llama", dtype=np.float32)
    monkeypatch.chdir(tmp_path)
    checkpoint = requant.open("model")
    monkeypatch.chdir("model")
    assert np.array_equal(checkpoint.tensor(UP), tensors[UP])


def test_a_closed_checkpoint(source):
    with requant.open(source) as checkpoint:
        tiles = checkpoint.tiles(UP)
    for read in (lambda: checkpoint.tensor(UP), lambda: next(tiles)):
        with pytest.raises(requant.UsageError, match="closed"):
            read()


def test_a_message_cannot_steer_a_terminal(tmp_path):
    with pytest.raises(requant.InputError) as raised:
        requant.open(tmp_path / "\x1b[2J")
    assert rf"{tmp_path}/\x1b[2J" in str(raised.value)
