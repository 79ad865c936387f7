"""--compress changes no value, and is read back by Python's zlib and by every tool."""

import math
import zlib

import decoder
import numpy as np
import pytest
from checkpoints import (
    PRESETS,
    UP,
    contents,
    convert,
    gaussian,
    library_values,
    logits,
    split_safetensors,
    write_tensors,
)
from programs import tool, tool_json
from quantized import assert_values, excerpt

from fixtures.tiny_models import write_model

LAYER = "layer00.safetensors"
CHUNK = 2**20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A matrix whose codes take three chunks and a bit, and tensors of awkward shapes."""
    directory = tmp_path_factory.mktemp("wide")
    tensors = {
        UP: gaussian(3200, 1000),
        "long": np.arange(CHUNK + 5, dtype=np.uint8),
        "exact": np.zeros(CHUNK // 4, np.float32),
        "empty": gaussian(0, 4),
        "scalar": np.array(1.5, np.float32),
        "cube": gaussian(3, 2, 5, 7),
    }
    source = write_tensors(directory / "source", tensors)
    convert(source, directory / "plain", "--preset", "int8")
    convert(source, directory / "compressed", "--preset", "int8", "--compress", "--threads", 3)
    return directory


def assert_same_model(compressed, plain):
    assert decoder.load_manifest(compressed)["requires"] == ["zlib"]
    assert decoder.load_manifest(compressed)["tensors"] == decoder.load_manifest(plain)["tensors"]
    expected = decoder.decode(plain)
    np.testing.assert_equal(decoder.decode(compressed), expected)
    assert_values(compressed, expected)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_values_are_those_of_the_plain_model(tmp_path, preset):
    write_model(tmp_path / "source", "qwen3_5_moe_text")
    plain = convert(tmp_path / "source", tmp_path / "plain", "--preset", preset)
    compressed = convert(tmp_path / "source", tmp_path / "small", "--preset", preset, "--compress")
    assert_same_model(compressed, plain)
    np.testing.assert_array_equal(logits(compressed, [1, 2], "cpu"), logits(plain, [1, 2], "cpu"))
    report = tool_json("verify", compressed, "--source", plain, "--kernels", "--device", "cpu")
    assert all(tensor["exact"] for tensor in report["tensors"])


def test_parts_of_several_chunks(wide, tmp_path):
    assert_same_model(wide / "compressed", wide / "plain")
    assert len(decoder.load_file(wide / "compressed" / LAYER)[f"{UP}.q8.ends"]) == 4
    alone = convert(
        wide / "source", tmp_path / "a", "--preset", "int8", "--compress", "--threads", 1
    )
    assert contents(alone) == contents(wide / "compressed")
    again = convert(wide / "compressed", tmp_path / "b", "--rule", "*=keep", "--threads", 3)
    assert (again / LAYER).read_bytes() == (wide / "plain" / LAYER).read_bytes()


def rewrite_chunk(wide, tmp_path, change):
    """A copy in which the second chunk of the codes is replaced by as many other bytes."""
    model = tmp_path / "model"
    model.mkdir()
    for name, content in contents(wide / "compressed").items():
        (model / name).write_bytes(content)
    header, start = split_safetensors(model / LAYER)
    start += header[f"{UP}.q8"]["data_offsets"][0]
    begin, end = (start + int(n) for n in decoder.load_file(model / LAYER)[f"{UP}.q8.ends"][:2])
    content = bytearray((model / LAYER).read_bytes())
    content[begin:end] = change(content[begin:end]).ljust(end - begin, b"\0")
    (model / LAYER).write_bytes(content)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda stream: stream[:999] + bytes([stream[999] ^ 1]) + stream[1000:],
        lambda stream: zlib.compress(bytes(CHUNK - 1)),
        lambda stream: zlib.compress(bytes(CHUNK)),
        lambda stream: zlib.compress(bytes(20 * CHUNK)),
    ],
    ids=["flipped", "short", "padded", "bomb"],
)
def test_rows_need_only_their_chunks(wide, tmp_path, change):
    model = rewrite_chunk(wide, tmp_path, change)
    last_before, first_after = CHUNK // 1000 - 1, 2 * CHUNK // 1000 + 1
    rows = ["--rows", f"0,{last_before},{first_after},3199"]
    np.testing.assert_array_equal(excerpt(model, UP, *rows), excerpt(wide / "plain", UP, *rows))
    refusal = tool("inspect", model, "--tensor", UP, "--rows", last_before + 1, code=3).stderr
    assert all(word in refusal for word in (LAYER, UP, "chunk 1"))
    failures = tool_json("verify", model, code=1)["failures"]
    assert [(failure["file"], failure["tensor"]) for failure in failures] == [(LAYER, UP)]


def test_name_that_clashes_with_the_ends(refuse, tmp_path):
    source = write_tensors(tmp_path / "source", {"a": gaussian(3), "a.ends": gaussian(3)})
    refuse(source, "cannot hold this name", to=[tmp_path / "out", "--compress"])
    assert len(library_values(convert(source, tmp_path / "out"))) == 2


@pytest.mark.slow
def test_unary_on_the_real_model(real_model, tmp_path):
    model = convert(real_model, tmp_path / "out", "--preset", "unary", "--compress")
    manifest = decoder.load_manifest(model)
    packed = [entry for entry in manifest["tensors"].values() if entry["encoding"] == "unary:15"]
    # Headers and norms count against it too.
    size = sum(manifest["files"][file]["bytes"] for file in {entry["file"] for entry in packed})
    bits = 8 * size / sum(math.prod(entry["shape"]) for entry in packed)
    print(f"{bits:.3f} bits a packed weight")
    assert len(packed) == 210
    assert bits <= 5


@pytest.mark.parametrize("threads", [1, 2])
def test_one_file_is_not_checked_against_the_chunks_of_another(tmp_path, threads):
    """Files of one layout put their tensors' states at the same addresses in turn."""
    norms = {f"model.layers.{i}.input_layernorm.weight": np.full(8, i, "f4") for i in range(60)}
    source = write_tensors(tmp_path / "source", norms)
    model = convert(source, tmp_path / "model", "--compress")
    assert tool_json("verify", model, "--threads", threads)["failures"] == []
