"""Huge sources convert, and input past a limit is refused, in 512 MB and 64 open files."""

import json
import math
import resource
import struct

import decoder
import numpy as np
import pytest
from checkpoints import UP, convert, gaussian, split_safetensors, write_tensors
from programs import BUILD, STRESS, tool, tool_json
from quantized import excerpt

from fixtures.tiny_models import write_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SANITIZED = "REQUANT_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()


def set_limits(size=512 * 2**20):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    if not SANITIZED:  # AddressSanitizer reserves terabytes
        resource.setrlimit(resource.RLIMIT_AS, (size, size))


# The cap is on addresses, of which OpenBLAS takes 128 MiB for each thread as it loads.
CAPPED = {"preexec_fn": set_limits, "env": {"OMP_NUM_THREADS": "1"}}


def write_header(path, text, data_bytes=0):
    """The data is a hole in the file."""
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + data_bytes)


def write_sparse(path, shapes):
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    write_header(path, json.dumps(entries).encode(), end)


@pytest.mark.slow
def test_many_tensors_in_many_shards(tmp_path):
    count, shards = 100_000 if STRESS else 3_200, 160
    names = [f"model.layers.{i * 80 // count}.blocks.{i}.up_proj.weight" for i in range(count)]
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        write_sparse(tmp_path / file, dict.fromkeys(names[shard::shards], (16, 128)))
        weight_map |= dict.fromkeys(names[shard::shards], file)
    write_json(tmp_path / INDEX, {"weight_map": weight_map})
    model = convert(tmp_path, tmp_path / "out", "--threads", 2, **CAPPED)
    assert decoder.load_manifest(model)["tensors"].keys() == set(names)
    assert tool_json("verify", model, **CAPPED)["ok"]


@pytest.mark.skipif(not STRESS, reason="writes 2.4 GB; make stress runs it")
def test_tensor_of_more_than_32_bits_of_values(tmp_path):
    rows, cols = 2**16 + 3, 2**16
    write_sparse(tmp_path / WEIGHTS, {UP: (rows, cols)})
    last = gaussian(cols, dtype=np.float16)
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.seek(-last.nbytes, 2)
        file.write(last.tobytes())
    model = convert(tmp_path, tmp_path / "out", "--preset", "int4", "--method", "rtn", **CAPPED)
    small = write_tensors(tmp_path / "small", {UP: last[None]})
    expected = decoder.decode(convert(small, small / "out", "--preset", "int4", "--method", "rtn"))
    # Row 2 is where an index of 32 bits would have put it.
    values = excerpt(model, UP, "--rows", f"2,{rows - 2},{rows - 1}")
    assert not values[:2].any()
    np.testing.assert_array_equal(values[2:], expected[UP])
    assert tool_json("verify", model, **CAPPED)["ok"]


def hole(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def gguf(directory, tensors, values, rest=b"", size=2**30):
    (directory / WEIGHTS).unlink()
    hole(directory / "model.gguf", size, b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + rest)


def keys(count, value):
    return b"{" + b",".join(b'"%d":%s' % (i, value) for i in range(count)) + b"}"


def inflated(directory):
    """A manifest and a header that agree on 2 GiB, of which the file holds nothing."""
    model = convert(directory, directory / "model", "--compress")
    manifest = decoder.load_manifest(model)
    manifest["tensors"]["a"]["shape"] = [2**30]
    write_json(model / "manifest.json", manifest)
    header, _ = split_safetensors(model / "globals.safetensors")
    header["__metadata__"]["a"] = f"f16 [{2**30}]"
    header["a.ends"] |= {"shape": [2048], "data_offsets": [0, 16384]}
    header["a"] |= {"shape": [99], "data_offsets": [16384, 16483]}
    write_header(model / "globals.safetensors", json.dumps(header).encode(), 16483)
    return model


MILLION = 2**20
PAST_A_LIMIT = {
    "header": lambda d: hole(d / WEIGHTS, 2**27, struct.pack("<Q", 10**8 + 1) + b"{"),
    "tensors in a header": lambda d: write_header(d / WEIGHTS, keys(MILLION + 1, b"{}")),
    "tensors in an index": lambda d: (d / INDEX).write_bytes(
        b'{"weight_map":%s}' % keys(MILLION + 1, b'"model.safetensors"')
    ),
    "rank": lambda d: write_sparse(d / WEIGHTS, {"a": [1] * 9}),
    "name": lambda d: write_sparse(d / WEIGHTS, {"a" * 1025: [1]}),
    "JSON size": lambda d: hole(d / "config.json", 2**28 + 1),
    "JSON nesting": lambda d: (d / "config.json").write_text('{"a":' * 129 + "0" + "}" * 129),
    "JSON values": lambda d: (d / "config.json").write_bytes(
        b'{"a":[%s0]}' % (b"[%s0]," % (b"0," * 2**12) * 2**12)
    ),
    "GGUF tensors": lambda d: gguf(d, 2**18 + 1, 0),
    "GGUF keys": lambda d: gguf(d, 0, 2**16 + 1),
    "GGUF name": lambda d: gguf(d, 1, 0, struct.pack("<Q", 2**20)),
    "GGUF rank": lambda d: gguf(d, 1, 0, struct.pack("<QcI", 1, b"a", 5)),
    "GGUF string": lambda d: gguf(d, 0, 1, struct.pack("<QcIQ", 1, b"a", 8, 2**29)),
    "GGUF array": lambda d: gguf(d, 0, 1, struct.pack("<QcIIQ", 1, b"a", 9, 8, 2**26)),
    "inflated size": inflated,
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_input_past_a_limit(tmp_path, limit):
    source = tmp_path / "source"
    source.mkdir()
    write_sparse(source / WEIGHTS, {"a": [1]})
    made = PAST_A_LIMIT[limit](source)
    source = made if limit == "inflated size" else source
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    message = tool("convert", source, tmp_path / "out", code=3, **CAPPED).stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{limit}: {sum(after[:2]) - sum(before[:2]):.2f} s of CPU")
    assert ("1 to 256 bytes" if limit == "GGUF name" else "past the limit") in message
    assert str(source) in message
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


@pytest.mark.slow
def test_input_at_the_limits(tmp_path):
    write_sparse(tmp_path / WEIGHTS, {"a" * 1024: [1] * 8})
    deep, wide = '{"a":' * 126 + "[]" + "}" * 126, ",".join("0" * MILLION)
    (tmp_path / "config.json").write_text(f'{{"a":{deep},"b":[{wide}],"c":"\\"{"[" * 999}"}}')
    assert tool_json("verify", convert(tmp_path, tmp_path / "out", **CAPPED), **CAPPED)["ok"]
