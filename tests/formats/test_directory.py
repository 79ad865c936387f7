"""The layout of the converted directory, and what its reader refuses."""

import decoder
import pytest
import safetensors
import xxhash
from checkpoints import (
    PRESETS,
    UP,
    contents,
    convert,
    differing_files,
    split_safetensors,
    update_json,
)
from programs import tool, tool_json

from fixtures.tiny_models import write_json

WEIGHT_FILES = ["globals.safetensors", "layer00.safetensors", "layer01.safetensors"]
SIDE_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def test_manifest_describes_source_and_recipe(source, tmp_path):
    out = convert(source, tmp_path / "out", "--preset", "int4", "--method", "rtn")
    manifest = decoder.load_manifest(out)
    assert (manifest["format"], manifest["version"], manifest["requires"]) == ("requant", 1, [])
    assert manifest["source"] == {"format": "safetensors", "name": source.name}
    assert manifest["recipe"] == {"preset": "int4", "rules": [], "method": "rtn"}
    assert manifest["tensors"][UP]["file"] == "layer00.safetensors"
    assert manifest["tensors"]["model.norm.weight"]["file"] == "globals.safetensors"
    assert not any(str(tmp_path).encode() in content for content in contents(out).values())


def test_side_files_are_copied(source, tmp_path):
    extras = {"LICENSE": "Terms", "generation_config.json": "{}", "chat_template.jinja": "Hello"}
    for name, text in extras.items():
        (source / name).write_text(text)
    out = convert(source, tmp_path / "out")
    assert set(contents(out)) == {"manifest.json", *WEIGHT_FILES, *SIDE_FILES, *extras}
    for name in [*SIDE_FILES, *extras]:
        assert (out / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("preset", PRESETS)
def test_hashes_are_xxh3(source, tmp_path, preset):
    out = convert(source, tmp_path / "out", "--preset", preset)
    assert decoder.load_manifest(out)["files"] == {
        name: {"bytes": len(content), "xxh3": xxhash.xxh3_64_hexdigest(content)}
        for name, content in contents(out).items()
        if name != "manifest.json"
    }
    for name, (entry, parts) in decoder.load_parts(out).items():
        assert entry["xxh3"] == [xxhash.xxh3_64_hexdigest(part.tobytes()) for part in parts], name


@pytest.mark.parametrize("preset", PRESETS)
def test_parts_of_whole_cache_lines_are_aligned(source, tmp_path, preset):
    out = convert(source, tmp_path / "out", "--preset", preset)
    for file in WEIGHT_FILES:
        header, start = split_safetensors(out / file)
        with safetensors.safe_open(out / file, "numpy") as stock:
            assert stock.metadata() == header.pop("__metadata__")
        assert start % 64 == 0
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            assert (end - begin) % 64 or begin % 64 == 0, name


def test_bytes_do_not_depend_on_place(source, converted, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = source.rename(tmp_path / "elsewhere" / source.name)
    assert differing_files(contents(converted), contents(convert(moved, tmp_path / "again"))) == []


def test_unknown_keys_are_ignored(converted):
    manifest = decoder.load_manifest(converted)
    for holder in (manifest, manifest["tensors"][UP], manifest["files"]["config.json"]):
        holder["novelty"] = {"a": [1]}
    write_json(converted / "manifest.json", manifest)
    assert tool_json("verify", converted)["ok"]


def test_edited_config_is_refused(converted):
    update_json(converted / "config.json", rope_theta=1234.0)
    assert "config.json" in tool("run", converted, "--tokens", "1", code=3).stderr


def test_quantization_config_is_ignored(converted):
    before = tool_json("inspect", converted)
    update_json(converted / "config.json", quantization_config={"quant_method": "gptq"})
    config = (converted / "config.json").read_bytes()
    listed = {"config.json": {"bytes": len(config), "xxh3": xxhash.xxh3_64_hexdigest(config)}}
    files = decoder.load_manifest(converted)["files"]
    update_json(converted / "manifest.json", files=files | listed)
    assert tool_json("inspect", converted)["tensors"] == before["tensors"]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"version": 2}, "version"), ({"requires": ["telepathy"]}, "telepathy")],
)
def test_newer_directory_is_refused_by_name(converted, change, named):
    update_json(converted / "manifest.json", **change)
    for name in ("inspect", "verify"):
        assert named in tool(name, converted, code=3).stderr


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"encoding": "int3:g8"}, "int3:g8"),
        ({"encoding": "int8:g64"}, UP),
        ({"shape": [203, 149]}, UP),
        ({"shape": [2**40, 2**40]}, UP),
        ({"file": "layer01.safetensors"}, "manifest"),
        ({"file": "../source/model.safetensors"}, UP),
        ({"xxh3": []}, UP),
    ],
    ids=str,
)
def test_manifest_that_disagrees_with_the_files_is_refused(converted, change, named):
    manifest = decoder.load_manifest(converted)
    manifest["tensors"][UP] |= change
    write_json(converted / "manifest.json", manifest)
    assert named in tool("inspect", converted, code=3).stderr
    assert tool("verify", converted, code=None).returncode in (1, 3)


@pytest.mark.parametrize("rank", [4, 8])
def test_codes_of_a_rank_past_a_stack_are_refused(source, tmp_path, rank):
    """int4's scales have one axis more than their tensor, and no shape has more than eight."""
    model = convert(source, tmp_path / "out", "--preset", "int4", "--compress")
    manifest = decoder.load_manifest(model)
    manifest["tensors"][UP]["shape"][:0] = [1] * (rank - 2)
    write_json(model / "manifest.json", manifest)
    assert "is impossible" in tool("inspect", model, code=3).stderr


def test_tensor_dropped_from_the_manifest_is_noticed(converted):
    manifest = decoder.load_manifest(converted)
    del manifest["tensors"][UP]
    write_json(converted / "manifest.json", manifest)
    assert tool("verify", converted, code=None).returncode in (1, 3)


def test_directory_without_its_manifest_is_not_a_model(converted):
    (converted / "manifest.json").unlink()
    for path in (converted, converted / "layer00.safetensors"):
        assert "manifest.json" in tool("verify", path, code=3).stderr
