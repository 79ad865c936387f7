"""The GGUF container and its shards: what reads the same, what is refused, and what is read."""

import os
import re
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import contents, convert, differing_files, gaussian, read_json
from programs import execute, tool, tool_json, tool_path
from safetensors import safe_open

from fixtures.tiny_gguf import Q2_0, Blocks, blocks_of, hole, quantized, write_gguf, write_shards

TENSORS = {"a": gaussian(3, 7), "b": quantized("Q8_0", gaussian(5, 64)), "c": gaussian(9)}
METADATA = {"list": [1, 2, 3], "words": ["one", "two"], "long": "x" * 999, ".block_count": 1}


@pytest.fixture
def whole(tmp_path):
    return write_gguf(tmp_path / "model.gguf", TENSORS, METADATA)


@pytest.fixture
def shards(tmp_path):
    """The first has no tensors."""
    (tmp_path / "split").mkdir()
    pieces = [{}, {"a": TENSORS["a"]}, {name: TENSORS[name] for name in "bc"}]
    return write_shards(tmp_path / "split" / "model", pieces, METADATA)


@pytest.fixture
def same(whole, tmp_path):
    expected = contents(convert(whole, tmp_path / "expected"))

    def same(source):
        assert (
            differing_files(expected, contents(convert(source, tmp_path / "out", "--force"))) == []
        )

    return same


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    return path


def after(path, text):
    """The offset that follows a name."""
    encoded = struct.pack("<Q", len(text)) + text.encode()
    return path.read_bytes().index(encoded) + len(encoded)


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_alignment(same, tmp_path, alignment):
    (tmp_path / "other").mkdir()
    path = tmp_path / "other" / "model.gguf"
    write_gguf(path, TENSORS, METADATA, alignment=alignment)
    same(path)


def test_version_2(same, whole):
    same(patch(whole, 4, b"\2"))


def test_any_shard_or_their_directory(same, shards):
    write_gguf(shards[0].parent / "mmproj-model-f16.gguf", {"v.x": gaussian(2)}, {}, "clip")
    (shards[0].parent / "._model-00001-of-00003.gguf").write_bytes(b"\0\5\26\7")
    for source in [*shards, shards[0].parent]:
        same(source)


def test_links_to_blobs_in_an_odd_directory(same, shards, tmp_path):
    snapshot = tmp_path / "é [*] x"
    snapshot.mkdir()
    for number, shard in enumerate(shards):
        (snapshot / shard.name).symlink_to(shard.rename(tmp_path / f"blob{number}"))
    same(f"{snapshot}/")
    same(snapshot / shards[1].name)


def test_known_by_its_first_bytes(whole):
    assert tool_json("inspect", whole.rename(whole.with_name("sha256-12ab")))["format"] == "gguf"


def test_safetensors_beside_it_come_first(source, whole):
    shutil.copy(whole, source)
    assert tool_json("inspect", source)["format"] == "safetensors"
    assert tool_json("inspect", source / whole.name)["format"] == "gguf"


def test_missing_shard(refuse, shards):
    shards[1].unlink()
    refuse(shards[0], shards[1].name, "missing")
    refuse(shards[0].parent, shards[1].name, "missing")


def test_renamed_shard(refuse, shards, tmp_path):
    refuse(shutil.copy(shards[1], tmp_path / "part.gguf"), "shard 2 of 3")
    shutil.copy(shards[1], shards[2])
    refuse(shards[0], shards[2].name, "shard 2 of 3")


def test_tensor_in_two_shards(refuse, tmp_path):
    paths = write_shards(tmp_path / "m", [{"twin": gaussian(2)}, {"twin": gaussian(2)}])
    refuse(paths[0], "twin", paths[0].name, paths[1].name)


def test_shards_of_two_splits(refuse, shards, tmp_path):
    shutil.copy(write_shards(tmp_path / "model", [{}, {}, {"a": gaussian(2)}])[1], shards[1])
    refuse(shards[0], "different splits")
    write_shards(shards[0].parent / "model", [{}, TENSORS])
    refuse(shards[0].parent, "00001-of-00002", "00001-of-00003")


def test_unrelated_files(refuse, whole, tmp_path):
    shutil.copy(whole, tmp_path / "other.gguf")
    refuse(tmp_path, "model.gguf", "other.gguf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "not downloaded"),
        (b"<!DOCTYPE html><html>", "not downloaded"),
        (b"", "truncated"),
        (b"tjgg\3\0\0\0", "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\4\0\0\0" + bytes(16), "version 4"),
        (b"GGUF\3\0\0\0" + bytes(16), "no tensors"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "limit"),
    ],
)
def test_other_contents(refuse, whole, content, cause):
    whole.write_bytes(content)
    refuse(whole, whole.name, cause)


def test_big_endian(refuse, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.write_header_to_file()
    writer.close()
    refuse(tmp_path / "a.gguf", "big-endian")


def test_truncated(refuse, whole):
    content = whole.read_bytes()
    whole.write_bytes(content[:-1])
    refuse(whole, whole.name, len(content) - 1, len(content))
    for size in range(3, len(content), 37):
        whole.write_bytes(content[:size])
        assert "truncated" in tool("inspect", whole, code=3).stderr


@pytest.mark.parametrize(
    ("name", "offset", "data", "cause"),
    [
        ("list", 0, struct.pack("<I", 13), "unknown type 13"),
        ("list", 4, struct.pack("<I", 9), "arrays of arrays"),
        ("list", 8, struct.pack("<Q", 1 << 62), "limit"),
        ("words", 8, struct.pack("<Q", 1 << 62), "words"),
        ("long", 4, struct.pack("<q", -8), "limit"),
        ("long", -4, b"list", "listed twice"),
        ("b", -1, b"\xff", "UTF-8"),
        ("b", -1, b"a", "stored twice"),
        ("b", 0, struct.pack("<I", 5), "rank"),
        ("b", 4, struct.pack("<Q", 48), "whole Q8_0 blocks"),
        ("b", 4, struct.pack("<Q", 1 << 21), "limit"),
        ("b", 12, struct.pack("<Q", 1 << 60), "impossible"),
        ("b", 20, struct.pack("<I", 4), "type 4 is retired"),
        ("b", 20, struct.pack("<I", 142), "type 142 is unknown"),
        ("b", 24, struct.pack("<Q", 32), "overlaps"),
        ("c", 16, struct.pack("<q", -32), "gap"),
    ],
)
def test_damaged_header(refuse, whole, name, offset, data, cause):
    refuse(patch(whole, after(whole, name) + offset, data), whole.name, cause)


def test_random_damage_never_crashes(tmp_path):
    metadata = {".block_count": 1, ".attention.head_count": 2, ".rope.scaling.factor": 2.0}
    tensors = {
        "blk.0.attn_q.weight": quantized("Q4_0", gaussian(8, 32)),
        "blk.0.attn_k.bias": gaussian(8),
    }
    path = write_gguf(tmp_path / "a.gguf", tensors, metadata, "llama")
    content, generator = path.read_bytes(), np.random.default_rng(0)
    for offset in range(0, after(path, "blk.0.attn_k.bias") + 24, 3):
        path.write_bytes(content)
        patch(path, offset, generator.choice([b"\1", b"\2", b"\x20", b"\xff"]))
        assert tool("verify", path, code=None).returncode in (0, 1, 3), offset


@pytest.mark.parametrize("later", [{}, {"z": gaussian(4)}])
def test_older_type_42(refuse, tmp_path, later):
    older = Blocks(Q2_0, (64, 128), 64 * 34, np.zeros(64 * 34, np.uint8))
    refuse(write_gguf(tmp_path / "a.gguf", {"w": older} | later), "type 42", "older layout")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.type": "adapter"}, "LoRA"),
        ({"general.alignment": 0}, "alignment"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
    ],
)
def test_refused_by_its_metadata(refuse, tmp_path, metadata, cause):
    refuse(write_gguf(tmp_path / "a.gguf", TENSORS, metadata), cause)


def test_infinite_scale_stops_the_conversion(refuse, tmp_path):
    data = quantized("Q8_0", gaussian(4, 64)).data
    data[2, 34:36] = [0, 0x7C]
    refuse(write_gguf(tmp_path / "a.gguf", {"w": blocks_of("Q8_0", data)}), "w holds", "[2, 32]")


def test_unknown_architecture_keeps_its_names(tmp_path):
    expected = {
        "token_embd.weight": ((40, 64), "int8:g128"),
        "per_layer_token_embd.weight": ((40, 64), "int8:g128"),
        "output.weight": ((40, 64), "int8:g128"),
        "blk.0.attn_q.weight": ((8, 64), "int4:g64"),
        "blk.0.attn_norm.weight": ((64,), "f32"),
        "blk.0.ffn_gate_inp.weight": ((4, 64), "f32"),
        "blk.0.ffn_up_exps.weight": ((4, 8, 64), "int4:g64"),
        "blk.0.ffn_up_exps.bias": ((4, 8), "f32"),
        "blk.1.ssm_conv1d.weight": ((64, 4), "f32"),
        "blk.1.ssm_a": ((64, 16), "f32"),
    }
    tensors = {name: gaussian(*shape) for name, (shape, _) in expected.items()}
    path = write_gguf(tmp_path / "a.gguf", tensors, {".block_count": 2})
    out = convert(path, tmp_path / "out", "--preset", "int4")
    listing = tool_json("inspect", out)
    assert listing["architecture"] == "unheard-of"
    assert {t["name"]: (tuple(t["shape"]), t["encoding"]) for t in listing["tensors"]} == expected
    assert tool_json("verify", out, "--source", path, "--min-sqnr", 19)["ok"]
    assert "'unheard-of'" in tool("run", path, "--tokens", 1, code=3).stderr


def bytes_read(tmp_path, *arguments):
    """From GGUF files, by requant-inspect."""
    traces = Path(tempfile.mkdtemp(dir=tmp_path))
    # One file for each thread, since calls that overlap would be split over two lines.
    strace = ["strace", "-ffyo", traces / "thread", "-e", "trace=read,pread64,mmap"]
    execute([*strace, tool_path("inspect"), *arguments], env={"ASAN_OPTIONS": "detect_leaks=0"})
    lines = [line for trace in traces.iterdir() for line in trace.read_text().splitlines()]
    calls = [line for line in lines if ".gguf>" in line]
    return sum(int(re.search(r"= (\d+)$", line)[1]) for line in calls)


@pytest.fixture
def huge(tmp_path):
    experts = {"blk.0.ffn_up_exps.weight": hole("Q4_K", 512, 512, 2048)}
    table = {"table.weight": hole("IQ4_NL", 320_000_000, 160)}
    paths = write_shards(tmp_path / "huge", [experts, table], {".block_count": 1}, "qwen3moe")
    yield paths
    for path in paths:
        path.unlink()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_reads_only_what_is_asked_for(huge, tmp_path):
    headers = bytes_read(tmp_path, huge[0])
    assert 0 < headers < 100_000
    rows = ["--tensor", "table.weight", "--rows", "319999984-319999999"]
    assert bytes_read(tmp_path, huge[0], *rows) - headers == 16 * 90
    expert = ["--tensor", "model.layers.0.mlp.experts.up_proj.weight", "--expert", 300]
    assert bytes_read(tmp_path, huge[0], *expert) - headers == 512 * 8 * 144


def peak_bytes(name, *arguments):
    # A child's peak starts from its parent's, so a small process stands between.
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    result = execute([sys.executable, "-c", peak, tool_path(name), *arguments])
    return 1024 * int(result.stdout.split()[-1])


def test_last_rows_of_a_huge_table(huge, tmp_path):
    data = np.random.default_rng(0).integers(0x70, size=(16, 90), dtype=np.uint8)
    patch(huge[1], huge[1].stat().st_size - data.size, data.tobytes())
    rows = ["--tensor", "table.weight", "--rows", "319999984-319999999"]
    assert peak_bytes("inspect", huge[1], *rows, "--out", tmp_path / "x.npy") < 50e6
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.IQ4_NL)
    assert np.array_equal(np.load(tmp_path / "x.npy"), expected)


@pytest.mark.slow
def test_a_table_larger_than_memory_is_kept(tmp_path):
    rows = 32_000_000 if os.environ.get("REQUANT_LARGE_MODELS") else 3_200_000
    tensors = [TENSORS, {"table.weight": hole("IQ4_NL", rows, 160)}]
    paths, out = write_shards(tmp_path / "large", tensors), tmp_path / "out"
    data = np.random.default_rng(0).integers(0x70, size=(16, 90), dtype=np.uint8)
    patch(paths[1], paths[1].stat().st_size - data.size, data.tobytes())
    peaks = [
        peak_bytes("convert", paths[0], out, "--rule", "table.*=keep", "--threads", 2),
        peak_bytes("verify", out, "--source", paths[0], "--threads", 2),
    ]
    print(f"peaks: {peaks}")
    assert max(peaks) < 256e6 < rows * 90
    entry = read_json(out / "manifest.json")["tensors"]["table.weight"]
    assert (entry["encoding"], entry["sqnr_db"]) == ("gguf:IQ4_NL", None)
    with safe_open(out / entry["file"], "numpy") as file:
        assert np.array_equal(file.get_slice("table.weight.blocks")[rows - 16 :], data)
