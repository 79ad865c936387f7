"""What cannot be converted is refused before anything is written, with its cause."""

import json
import pickle
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    UP,
    contents,
    convert,
    differing_files,
    gaussian,
    read_json,
    split_safetensors,
    update_json,
    write_tensors,
)
from safetensors.numpy import save_file

from fixtures.tiny_models import write_model

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]


@pytest.fixture
def sharded(tmp_path):
    write_model(tmp_path / "sharded", "llama", shards=3)
    return tmp_path / "sharded"


def test_nothing_there(refuse, tmp_path):
    refuse(tmp_path / "nowhere", "nowhere", "no such file")
    (tmp_path / "empty").mkdir()
    refuse(tmp_path / "empty", "empty", "no safetensors")


@pytest.mark.parametrize(
    "content",
    [
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n",
        "<!DOCTYPE html>\n<html><body>401 Unauthorized</body></html>",
        "\n<html>\n<head><title>404 Not Found</title></head></html>",
    ],
    ids=["lfs", "doctype", "html"],
)
def test_weights_that_were_not_downloaded(refuse, source, content):
    (source / WEIGHTS).write_text(content)
    refuse(source, WEIGHTS, "not downloaded")


def test_truncated_file(refuse, source, converted):
    content = (source / WEIGHTS).read_bytes()
    _, start = split_safetensors(source / WEIGHTS)
    for size in (len(content) - 1, len(content) // 2, start, start - 1, 100, 8, 3, 0):
        (source / WEIGHTS).write_bytes(content[:size])
        expected = [len(content)] if size >= start else []
        refuse(source, WEIGHTS, "truncated", f" {size} bytes", *expected)
        refuse(source, "truncated", to=[converted, "--force"])


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [0, 2**40]},
        {"data_offsets": [8, 0]},
        {"data_offsets": [-8, 0]},
        {"data_offsets": [0, 2**64 + 8]},
        {"data_offsets": [0, 203 * 150 * 2]},
        {"data_offsets": [0]},
        {"data_offsets": None},
        {"shape": [203, 151]},
        {"shape": [-203, -150]},
        {"shape": [203.5, 150]},
        {"shape": [2**32, 2**32]},
        {"shape": [203, 150, *[1] * 40]},
        {"shape": "203x150"},
        {"dtype": "F32"},
        {"dtype": "Q7"},
        {"dtype": 16},
    ],
    ids=lambda change: str(change)[:40],
)
def test_header_that_lies(refuse, source, change):
    header, start = split_safetensors(source / WEIGHTS)
    header[UP] |= change
    text = json.dumps(header).encode()
    data = (source / WEIGHTS).read_bytes()[start:]
    (source / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + data)
    refuse(source, WEIGHTS)


@pytest.mark.parametrize("length", [0, 1, 2**31, 2**63, 2**64 - 1])
def test_header_length_that_lies(refuse, source, length):
    with (source / WEIGHTS).open("r+b") as file:
        file.write(length.to_bytes(8, "little"))
    refuse(source, WEIGHTS)


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize("text", ["", '{"a": ', "[1]", "[" * 5000], ids=lambda text: text[:6])
def test_broken_json(refuse, sharded, file, text):
    (sharded / file).write_text(text)
    refuse(sharded, file)


def test_missing_shard(refuse, sharded):
    (sharded / SHARDS[1]).unlink()
    refuse(sharded, SHARDS[1], "missing")
    refuse(sharded / SHARDS[0], SHARDS[1], "missing")


def test_stale_index(refuse, sharded, source):
    shutil.copy(sharded / INDEX, source)
    (source / WEIGHTS).rename(source / "model-00001-of-00001.safetensors")
    refuse(source, SHARDS[0], "stale")


def test_shards_without_their_index(refuse, sharded):
    (sharded / INDEX).unlink()
    (sharded / SHARDS[2]).unlink()
    refuse(sharded, "shard")


def test_index_that_names_a_tensor_no_shard_holds(refuse, sharded):
    weight_map = read_json(sharded / INDEX)["weight_map"]
    update_json(sharded / INDEX, weight_map=weight_map | {"model.extra.weight": SHARDS[0]})
    refuse(sharded, "model.extra.weight")


def test_index_that_points_outside(refuse, sharded, source):
    update_json(sharded / INDEX, weight_map={UP: f"../{source.name}/{WEIGHTS}"})
    refuse(sharded, INDEX, UP)


def test_tensor_in_two_shards(refuse, sharded):
    save_file({UP: gaussian(203, 150), "extra": gaussian(2)}, sharded / "extra.safetensors")
    weight_map = read_json(sharded / INDEX)["weight_map"]
    update_json(sharded / INDEX, weight_map=weight_map | {"extra": "extra.safetensors"})
    refuse(sharded, UP, "extra.safetensors")


def test_several_unrelated_files(refuse, source):
    shutil.copy(source / WEIGHTS, source / "first.safetensors")
    (source / WEIGHTS).rename(source / "second.safetensors")
    refuse(source, "first.safetensors", "second.safetensors")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.00.pth"])
def test_pickle_weights(refuse, source, name):
    (source / WEIGHTS).unlink()
    with zipfile.ZipFile(source / name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}, protocol=2))
    refuse(source, name, "pickle", "safetensors")
    refuse(source / name, name, "pickle", "safetensors")


def test_adapter_without_its_config(refuse, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    save_file({name: gaussian(4, 150)}, adapter / "adapter_model.safetensors")
    refuse(adapter, "adapter_config.json")


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq", "aqlm", "quark", "bitnet"])
def test_quantization_named_in_the_config(refuse, source, method):
    update_json(source / "config.json", quantization_config={"quant_method": method})
    refuse(source, method)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (UP, np.uint8),
        (UP, np.int8),
        (UP, np.uint32),
        (UP, ml_dtypes.float8_e4m3fn),
        ("model.layers.0.mlp.up_proj.qweight", np.int32),
    ],
)
def test_packed_bytes_are_not_taken_for_weights(refuse, tmp_path, name, dtype):
    refuse(write_tensors(tmp_path / "packed", {name: np.ones((8, 64), dtype)}), name, "quantiz")


def test_destination_that_is_not_empty(refuse, source, converted):
    refuse(source, "/converted", "--force", to=[converted, "--preset", "int4"])


def test_force_replaces_only_what_we_wrote(refuse, source, converted, tmp_path):
    (converted / "notes.txt").write_text("mine")
    refuse(source, "/converted", "notes.txt", to=[converted, "--force"])
    other = shutil.copytree(source, tmp_path / "other")
    refuse(source, "/other", to=[other, "--force"])
    update_json(other / "manifest.json", name="another program's")
    refuse(source, "/other", to=[other, "--force"])
    refuse(source, "config.json", to=[other / "config.json", "--force"])


def test_destination_that_is_or_holds_the_source(refuse, converted, tmp_path):
    (tmp_path / "link").symlink_to(converted)
    for destination in (converted, f"{converted}/", tmp_path / "link", tmp_path):
        refuse(converted, "is the source, or holds it", to=[destination, "--force"])


def test_destination_that_the_source_links_into(refuse, converted, tmp_path):
    (tmp_path / "links").mkdir()
    for file in converted.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    refuse(tmp_path / "links", "/converted", to=[converted, "--force"])


def test_empty_directory_is_a_destination(source, converted, tmp_path):
    (tmp_path / "out").mkdir()
    assert differing_files(contents(converted), contents(convert(source, tmp_path / "out"))) == []
