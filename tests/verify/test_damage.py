"""Damage to a converted model is found, and named."""

import re

import decoder
import pytest
import xxhash
from checkpoints import UP, convert, gaussian, split_safetensors, write_tensors
from programs import tool, tool_json

from fixtures.tiny_models import write_json

LAYER = "layer00.safetensors"


def flip(path, offset, bit=0):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.write_bytes(content)


def failures(model):
    """The file and tensor of each failure."""
    report = tool_json("verify", model, code=1)
    assert report["ok"] is False
    return {(failure["file"], failure["tensor"]) for failure in report["failures"]}


def failures_with_flipped_bit(model, file, offset):
    flip(model / file, offset, offset % 8)
    found = failures(model)
    flip(model / file, offset, offset % 8)
    return found


def test_flipped_bit_in_any_file(converted):
    files = decoder.load_manifest(converted)["files"]
    assert len(files) == 6
    for file, entry in files.items():
        for offset in (0, entry["bytes"] // 2, entry["bytes"] - 1):
            found = failures_with_flipped_bit(converted, file, offset)
            assert {named for named, _ in found} == {file}, offset
    assert tool_json("verify", converted)["ok"]


def test_flipped_bit_in_a_header(converted):
    _, start = split_safetensors(converted / LAYER)
    for offset in [*range(10), *range(10, start, start // 15), start - 1]:
        assert failures_with_flipped_bit(converted, LAYER, offset) == {(LAYER, None)}, offset


def test_flipped_bit_in_each_part(source, tmp_path):
    encodings = {"q": "int8", "k": "int4", "v": "fp8", "o": "unary", "up": "f16"}
    rules = [word for k, e in encodings.items() for word in ("--rule", f"*.{k}_proj.weight={e}")]
    model = convert(source, tmp_path / "out", *rules)
    header, start = split_safetensors(model / LAYER)
    del header["__metadata__"]
    for part, entry in header.items():
        tensor = part[: part.index(".weight")] + ".weight"
        begin, end = entry["data_offsets"]
        for offset in (start + begin, start + end - 1):
            found = failures_with_flipped_bit(model, LAYER, offset)
            assert found - {(LAYER, None)} == {(LAYER, tensor)}, part


def test_every_damaged_file_is_named_in_plain_output(converted):
    header, start = split_safetensors(converted / LAYER)
    flip(converted / LAYER, start + header[f"{UP}.q8"]["data_offsets"][0])
    flip(converted / "tokenizer.json", 100)
    result = tool("verify", converted, code=1)
    for name in (LAYER, UP, "tokenizer.json"):
        assert name in result.stdout + result.stderr


@pytest.mark.parametrize("file", [LAYER, "config.json"])
@pytest.mark.parametrize("damage", ["missing", "empty", "halved", "one short", "one long"])
def test_file_of_the_wrong_size(converted, file, damage):
    content = (converted / file).read_bytes()
    (converted / file).unlink()
    if damage != "missing":
        change = {"empty": -len(content), "halved": -len(content) // 2, "one short": -1}
        (converted / file).write_bytes((content + b" ")[: len(content) + change.get(damage, 1)])
    assert {named for named, _ in failures(converted)} == {file}
    if file == LAYER:
        assert file in tool("run", converted, "--tokens", "1", code=3).stderr


def test_swapped_files(converted):
    first, second = converted / LAYER, converted / "layer01.safetensors"
    saved = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(saved)
    assert {file for file, _ in failures(converted)} == {first.name, second.name}


def test_part_hash_is_checked_when_the_files_hash_holds(converted):
    manifest = decoder.load_manifest(converted)
    manifest["tensors"][UP]["xxh3"][1] = xxhash.xxh3_64_hexdigest(b"other")
    write_json(converted / "manifest.json", manifest)
    assert failures(converted) == {(LAYER, UP)}


def test_damaged_manifest_is_bad_input(converted):
    manifest = converted / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:500])
    assert "manifest.json" in tool_json("verify", converted, code=3)["error"]


@pytest.mark.parametrize("options", [[], ["--compress"]], ids=str)
@pytest.mark.slow
def test_changed_manifest_never_gives_other_values(tmp_path, options):
    """Each change keeps the size of every part, so only the files' own descriptions show it."""
    encodings = {"a": "int4:g32", "b": "int4:g64", "c": "unary:15", "d": "f16", "e": "bf16"}
    tensors = {f"{name}_proj.weight": gaussian(4, 8, seed=ord(name)) for name in encodings}
    rules = [word for n, e in encodings.items() for word in ("--rule", f"{n}_proj.weight={e}")]
    model = convert(write_tensors(tmp_path / "in", tensors), tmp_path / "out", *rules, *options)
    original = (model / "manifest.json").read_text()
    changes = [
        ("int4:g32", "int4:g64"),
        ("unary:15", "unary:7"),
        ('"f16"', '"bf16"'),
        ("[4,8]", "[4,7]"),
        ("[4,8]", "[8,4]"),
        ("[4,8]", "[1,4,8]"),
        ("a_proj", "x_proj"),
        ("a_proj", "b_proj"),
        ('["zlib"]', "[]") if options else ("[]", '["zlib"]'),
    ]
    for old, new in changes:
        for found in re.finditer(re.escape(old), original):
            changed = original[: found.start()] + new + original[found.end() :]
            (model / "manifest.json").write_text(changed)
            in_a_rule = original.index('"recipe"') < found.start() < original.index('"files"')
            tool("inspect", model, code=0 if in_a_rule else 3)
        assert old in original


def test_manifest_names_no_file_outside(converted):
    original = decoder.load_manifest(converted)
    for name in ("../source/config.json", str(converted / "config.json"), "..", ""):
        files = original["files"] | {name: original["files"]["config.json"]}
        write_json(converted / "manifest.json", original | {"files": files})
        for program in ("inspect", "verify"):
            assert "not inside the directory" in tool(program, converted, code=3).stderr


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_run_checks_hashes_unless_told_not_to(converted, device):
    header, start = split_safetensors(converted / LAYER)
    flip(converted / LAYER, start + header[f"{UP}.q8"]["data_offsets"][0])
    arguments = ["run", converted, "--tokens", "1", "-n", 1, "--device", device]
    assert UP in tool(*arguments, code=3).stderr
    assert len(tool_json(*arguments, "--no-verify")["tokens"]) == 1
