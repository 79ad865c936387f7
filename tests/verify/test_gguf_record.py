"""A GGUF's record: any damage is caught, and what other programs do is told from it."""

import shlex
import shutil
import struct
import sys

import gguf
import numpy as np
import pytest
import xxhash
from checkpoints import UP, by_name
from llama_tools import fields, needs_llama_cpp
from programs import ROOT, STRESS, execute, tool, tool_json

from fixtures.portable_models import write_portable

STORED_UP = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Its widths leave padding after some tensors."""
    home = tmp_path_factory.mktemp("made")
    source = write_portable(home / "source", "qwen2", vocab_size=513)
    tool("convert", source, home / "model.gguf", "--preset", "Q8_0", "--rule", f"{UP}=gguf:Q4_0")
    tool("export", source, home / "floats.gguf", "--dtype", "f16")
    return home


@pytest.fixture
def model(made, tmp_path):
    return shutil.copy(made / "model.gguf", tmp_path / "model.gguf")


def shards_of(source, directory, preset="Q8_0"):
    directory.mkdir()
    tool("convert", source, directory / "model.gguf", "--preset", preset, "--shard-size", "250KB")
    shards = sorted(directory.glob("*.gguf"))
    assert len(shards) > 2
    return shards


def flip(path, offset, mask=1):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ mask]))


def stored(path, name):
    return next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)


def last_byte(field):
    return field.offset + sum(part.nbytes for part in field.parts) - 1


def failures(path):
    return tool_json("verify", path, code=1)["failures"]


def use(path, code=0):
    out = path.parent / "converted"
    return tool("convert", path, out, "--preset", "int8", "--force", code=code).stderr


def edit(script, *arguments):
    execute([sys.executable, "-m", f"gguf.scripts.gguf_{script}", "--force", *arguments])


def test_the_keys_are_as_the_format_says(made):
    path = made / "model.gguf"
    reader, data = gguf.GGUFReader(path), path.read_bytes()
    field = reader.fields["requant.hashes"]
    end = last_byte(field) + 1
    start = end - 8 * len(field.data)
    mark, seal, shards, keys, tensors, header = struct.unpack_from("<8s5Q", data, start)
    assert (mark, shards, tensors) == (b"requant1", 1, len(reader.tensors))
    assert keys == reader.fields["GGUF.kv_count"].contents() - 1
    assert seal == xxhash.xxh3_64_intdigest(data[start + 16 : end])
    assert header == xxhash.xxh3_64_intdigest(data[:start] + data[end : reader.data_offset])
    digests = list(struct.iter_unpack("<IIQ", data[start + 48 : end]))
    for tensor, (name, form, content) in zip(reader.tensors, digests[keys:], strict=True):
        assert name == xxhash.xxh3_64_intdigest(tensor.name.encode()) % 2**32
        assert form % 256 == tensor.tensor_type
        assert content == xxhash.xxh3_64_intdigest(tensor.data.tobytes())

    record = [field for key, field in reader.fields.items() if key.startswith("requant.")]
    assert sum(last_byte(field) + 1 - field.offset for field in record) < 24 * tensors + 1536
    assert str(made).encode() not in data


def test_the_recorded_errors_and_recipe_are_shown(made):
    path = made / "model.gguf"
    listing = tool_json("inspect", path)
    report = tool_json("verify", path, "--source", made / "source")
    assert listing["record"] == report["record"] and report["record"]["current"]
    recipe = report["record"]["recipe"]
    assert (recipe["preset"], recipe["rules"]) == ("Q8_0", [f"{UP}=gguf:Q4_0"])
    recorded = by_name(listing["tensors"])
    for measured in report["tensors"]:
        for key, tolerance in (("sqnr_db", 0.011), ("max_abs_error", 1e-9)):
            assert recorded[measured["name"]][key] == pytest.approx(measured[key], abs=tolerance)
    summary = tool("verify", path).stdout
    assert f"the worst is {recorded[UP]['sqnr_db']:.2f} dB, in {UP}" in summary
    assert "preset Q8_0, 1 rule" in summary and "files are intact" in summary
    assert f"{recorded[UP]['sqnr_db']:.2f} dB" in tool("inspect", path).stdout


def test_a_flipped_byte_in_the_header_is_caught(model):
    reader = gguf.GGUFReader(model)
    offsets = {*range(24), reader.data_offset - 1}
    for field in reader.fields.values():
        if not field.name.startswith("GGUF."):
            kind = field.offset + 8 + len(field.name)
            offsets |= {field.offset + 8, kind - 1, kind, last_byte(field)}
    hashes = reader.fields["requant.hashes"]
    offsets |= set(range(hashes.offset, hashes.offset + 100, 2))
    for tensor in (reader.tensors[0], reader.tensors[-1]):
        offsets |= set(range(tensor.field.offset, last_byte(tensor.field), 2))
    for offset in range(reader.data_offset) if STRESS else sorted(offsets):
        flip(model, offset)
        assert tool("verify", model, code=None).returncode == 1, offset
        flip(model, offset)


def test_a_flipped_byte_in_a_tensor_or_its_padding_names_it(model):
    padded = [tensor for tensor in gguf.GGUFReader(model).tensors if tensor.n_bytes % 32]
    up = stored(model, STORED_UP)
    for tensor, at in ((up, 0), (up, up.n_bytes - 1), (padded[0], padded[0].n_bytes)):
        flip(model, tensor.data_offset + at)
        assert [failure["tensor"] for failure in failures(model)] == [tensor.name]
        assert tensor.name in use(model, code=3)
        flip(model, tensor.data_offset + at)


def test_a_damaged_file_does_not_run(model):
    words = ["run", model, "--tokens", "1,2", "-n", 1]
    tool(*words)
    flip(model, stored(model, STORED_UP).data_offset + 5)
    assert STORED_UP in tool(*words, code=3).stderr
    tool(*words, "--no-verify")


def test_damage_to_the_header_does_not_pass_as_an_edit(model):
    reader = gguf.GGUFReader(model)
    keys, up = reader.fields, stored(model, STORED_UP).field
    for offset, mask, words in [
        (last_byte(keys["tokenizer.ggml.tokens"]), 1, "tokenizer.ggml.tokens is damaged"),
        (keys["qwen2.rope.freq_base"].offset + 20, 1, "had another name"),
        (last_byte(keys["requant.recipe.preset"]), 1, "requant.recipe.preset is damaged"),
        (keys["requant.hashes"].offset + 8, 1, "requant.hashes is damaged"),
        (up.offset + 8, 1, "its name is not the record's"),
        (last_byte(up) - 11, 2 ^ 20, "its type is not the record's"),  # IQ4_NL is as large
    ]:
        flip(model, offset, mask)
        assert words in failures(model)[0]["message"]
        use(model, code=3)
        flip(model, offset, mask)


@pytest.mark.parametrize("change", [-40000, -1, 1, 32])
def test_another_length_is_caught(model, change):
    with model.open("r+b") as file:
        file.truncate(model.stat().st_size + change)
    assert {failure["check"] for failure in failures(model)} <= {"size", "unreadable"}
    use(model, code=3)


def test_a_missing_swapped_or_damaged_shard_is_caught(made, tmp_path):
    shards = shards_of(made / "source", tmp_path / "ours")
    assert tool_json("verify", shards[1])["hashed_files"] == len(shards)
    original = shards[1].read_bytes()
    tensor = gguf.GGUFReader(shards[1]).tensors[0]
    for offset in (4, 33, tensor.field.offset + 9, tensor.data_offset):
        flip(shards[1], offset)
        assert shards[1].name in failures(shards[0])[0]["message"]
        use(shards[0], code=3)
        flip(shards[1], offset)

    other = write_portable(tmp_path / "source", "qwen2", vocab_size=513, seed=1)
    for replacement in (shards_of(other, tmp_path / "other")[1], shards[2], None):
        shards[1].unlink()
        if replacement:
            shutil.copy(replacement, shards[1])
        assert shards[1].name in failures(shards[0])[0]["message"]
    shards[1].write_bytes(original)
    tool("verify", shards[0])


def test_a_value_that_was_set_in_place_fails_and_converts_with_a_warning(model):
    edit("set_metadata", model, "qwen2.context_length", 77)
    report = tool_json("verify", model, code=1)
    assert [failure["check"] for failure in report["failures"]] == ["metadata"]
    assert report["changes"].startswith("1 key changed (qwen2.context_length), all ")
    assert "qwen2.context_length has another value" in use(model)


def check_derived(path, *words):
    """It is told apart from ours and is usable, and damage to it is still caught."""
    report = tool_json("verify", path)
    assert report["verdict"].startswith("changed since requant wrote it")
    assert (report["hashed_files"], report["record"]["current"]) == (0, False)
    assert all(word in report["changes"] for word in words), report["changes"]
    assert "sqnr_db" not in tool_json("inspect", path)["tensors"][0]
    assert "damage" not in use(path)

    norm = next(tensor for tensor in gguf.GGUFReader(path).tensors if "norm" in tensor.name)
    flip(path, norm.data_offset)
    assert [failure["tensor"] for failure in failures(path)] == [norm.name]
    assert norm.name in use(path, code=3)
    flip(path, norm.data_offset)


def test_new_metadata_is_an_edit(model, tmp_path):
    edited = tmp_path / "edited.gguf"
    template = fields(model)["tokenizer.chat_template"].replace("tiny", "huge")
    options = ["--general-description", "Mine", "--remove-metadata", "general.size_label"]
    edit("new_metadata", model, edited, "--chat-template", template, *options)
    words = ["changed (tokenizer.chat_template)", "added (general.description)", "1 key removed"]
    check_derived(edited, *words, ", all ")

    # Weights that were changed on purpose cannot be told from damage, so there is a way out.
    flip(edited, stored(edited, STORED_UP).data_offset + 2)
    advice = use(edited, code=3).split("gguf-new-metadata")[1].split()
    edit("new_metadata", edited, tmp_path / "bare.gguf", *advice)
    assert "hashes: this file has none" in tool("verify", tmp_path / "bare.gguf").stdout
    use(tmp_path / "bare.gguf")


@needs_llama_cpp
def test_llama_cpps_tools_make_usable_files(made, tmp_path):
    execute(
        ["llama-quantize", made / "floats.gguf", tmp_path / "q.gguf", "Q8_0", 1], errors="replace"
    )
    check_derived(tmp_path / "q.gguf", "tensors encoded anew", "general.file_type")
    execute(
        ["llama-quantize", made / "floats.gguf", tmp_path / "c.gguf", "COPY", 1], errors="replace"
    )
    check_derived(tmp_path / "c.gguf", ", all ")

    execute(["llama-gguf-split", "--split-max-tensors", 20, made / "model.gguf", tmp_path / "s"])
    check_derived(min(tmp_path.glob("s-*.gguf")), "files made of 1", ", all ")
    shards = shards_of(made / "source", tmp_path / "ours")
    execute(["llama-gguf-split", "--merge", shards[0], tmp_path / "merged.gguf"])
    check_derived(tmp_path / "merged.gguf", f"1 file made of {len(shards)}", ", all ")


def test_a_file_made_from_ours_has_a_record_of_its_own(made, tmp_path):
    tool("convert", made / "model.gguf", tmp_path / "again.gguf", "--preset", "Q5_0")
    report = tool_json("verify", tmp_path / "again.gguf")
    assert report["hashed_files"] == 1
    assert (report["record"]["recipe"]["preset"], report["record"]["recipe"]["rules"]) == (
        "Q5_0",
        [],
    )
    assert all(np.isfinite(fields(tmp_path / "again.gguf")["requant.errors.relative"]))


@pytest.mark.parametrize("name", ["store/model.gguf", "store/sha256-blob"])
def test_the_advised_command_keeps_the_calibration(made, tmp_path, name):
    options = ["--preset", "Q4_0", "--self-calibrate", "--max-tokens", 128, "--context", 64]
    tool("convert", made / "source", tmp_path / "model.gguf", *options)
    (tmp_path / "store").mkdir()
    path = (tmp_path / "model.gguf").rename(tmp_path / name)
    operand = path.parent if path.suffix else path
    measure = ["--source", made / "source", "--text", ROOT / "fixtures/demo.txt"]
    summary = tool("verify", operand, *measure, "--max-tokens", 48).stdout.replace("\\\n", "")
    [command] = [shlex.split(line) for line in summary.splitlines() if "--recipe" in line]
    tool("convert", *command[1:], cwd=tmp_path)

    before, after = (tool_json("inspect", file)["record"] for file in (path, tmp_path / command[2]))
    assert before["recipe"]["calibration"] == after["recipe"]["calibration"]
    assert before["rounding"] == "--self-calibrate --max-tokens 128 --context 64"
    assert list(path.parent.iterdir()) == [path]
