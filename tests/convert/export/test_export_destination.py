"""What an export may replace, how its destination chooses the target, and what it prints."""

import shutil

import pytest
from checkpoints import contents, differing_files, export
from llama_tools import fields, needs_llama_cpp
from programs import execute, tool, tool_json
from safetensors.numpy import load_file, save_file

from fixtures.portable_models import write_portable
from fixtures.tiny_gguf import write_from_hf


def assert_spared(model, destination, *options):
    before = contents(destination.parent)
    message = tool("export", model, destination, "--force", *options, code=3).stderr
    assert destination.name in message
    assert differing_files(before, contents(destination.parent)) == []


def test_force_spares_a_converted_model(source, converted):
    assert_spared(source, converted, "--to", "hf")


def test_force_spares_weights_that_were_saved_over_an_export(source, tmp_path):
    export(source, out := tmp_path / "out", "hf")
    export(source, out, "hf", "--force")
    trained = {name: 2 * tensor for name, tensor in load_file(out / "model.safetensors").items()}
    save_file(trained, out / "model.safetensors", {"format": "pt"})
    assert_spared(source, out, "--to", "hf")


def test_force_spares_a_gguf_that_another_tool_wrote(source, tmp_path):
    assert_spared(source, write_from_hf(source, tmp_path / "theirs.gguf"))


@needs_llama_cpp
def test_force_spares_what_llama_quantize_made_of_an_export(tmp_path):
    source = write_portable(tmp_path / "source", "qwen3")
    export(source, tmp_path / "ours.gguf", "gguf")
    execute(["llama-quantize", tmp_path / "ours.gguf", tmp_path / "theirs.gguf", "Q4_0", 1])
    assert_spared(source, tmp_path / "theirs.gguf")


@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF"])
def test_a_ggufs_name_chooses_the_target(converted, tmp_path, name):
    assert "directory" in tool("export", converted, tmp_path / name, "--to", "hf", code=2).stderr
    assert tool_json("export", converted, tmp_path / name)["format"] == "gguf"
    assert fields(tmp_path / name)["general.architecture"] == "llama"


def test_quiet_prints_nothing_but_warnings(converted, tmp_path):
    loud = tool("export", converted, tmp_path / "loud", "--to", "hf")
    quiet = tool("export", converted, tmp_path / "quiet", "--to", "hf", "--quiet")
    assert len(loud.stdout.splitlines()) > 10 and quiet.stdout == ""
    assert len(quiet.stderr.splitlines()) == 1 and "rounded again" in quiet.stderr


def test_a_side_file_past_the_limit_for_json_is_carried(source, tmp_path):
    with (source / "tokenizer.model").open("wb") as file:
        file.seek(300 << 20)
        file.write(b"end")
    export(source, tmp_path / "out", "hf")
    execute(["cmp", source / "tokenizer.model", tmp_path / "out" / "tokenizer.model"])
    shutil.rmtree(tmp_path / "out")
