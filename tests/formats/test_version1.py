"""Directories that version 1 wrote still open, to the same values."""

import hashlib
import shutil
from pathlib import Path

import decoder
import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    ENCODINGS,
    LATER_ENCODINGS,
    TRELLISES,
    convert,
    export,
    library_values,
    logits,
    read_json,
    split_safetensors,
    transformers_logits,
    update_json,
    write_tensors,
)
from programs import ISAS, tool, tool_json
from quantized import excerpt, listing

FIXTURES = Path(__file__).parents[2] / "fixtures" / "version1"
RECORDED = read_json(FIXTURES / "values.json")
SOURCES = {"encodings": "encodings", "compressed": "encodings", "gguf": "gguf"}
SOURCES |= {"encodings-2": "encodings-2", "trellis": "trellis"}


def digests(tensors):
    return {
        name: f"{list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
        for name, values in tensors.items()
    }


@pytest.mark.parametrize("name", SOURCES)
def test_values_are_the_recorded_ones(name):
    assert tool_json("verify", FIXTURES / name)["ok"]
    for isa in ISAS:
        values = library_values(FIXTURES / name, env={"REQUANT_ISA": isa})
        assert digests(values) == RECORDED[SOURCES[name]], isa


@pytest.mark.parametrize(
    ("name", "encodings"),
    [("encodings", ENCODINGS), ("encodings-2", LATER_ENCODINGS), ("trellis", TRELLISES)],
)
def test_every_encoding_is_there(name, encodings):
    entries = decoder.load_manifest(FIXTURES / name)["tensors"].values()
    assert {entry["encoding"] for entry in entries} >= {*encodings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gpt2", "gemma2", "gemma3", "mixtral", "gpt_oss", "gpt_oss-mxfp4"]
)
def test_families_that_came_later_run(tmp_path, family):
    """Some matrices lie [in, out] there, and no shape says so of the square ones."""
    model, tokens = FIXTURES / family, [7 * i % 48 for i in range(30)]
    tensors = decoder.decode(model)
    for name in [name for name in tensors if name.endswith(".weight") and tensors[name].ndim == 3]:
        tensors[name.removesuffix(".weight")] = tensors.pop(name).swapaxes(1, 2)
    decoded = write_tensors(tmp_path / "decoded", tensors)
    shutil.copy(model / "config.json", decoded)
    update_json(decoded / "config.json", quantization_config=ABSENT)
    export(model, tmp_path / "exported", "hf", "--dtype", "f32")
    for oracle in (decoded, tmp_path / "exported"):
        expected = transformers_logits(oracle, tokens)
        assert np.abs(logits(model, tokens, "reference") - expected).max() < 1e-3


SINGLE = "model.layers.0.block_sparse_moe.experts.2.w2.weight"
STACK = "model.layers.0.mlp.experts.down_proj.weight"


def test_mixtrals_single_experts_are_stacked_and_keep_their_codes(tmp_path):
    model = FIXTURES / "mixtral"
    expected = decoder.decode(model)[SINGLE]
    np.testing.assert_array_equal(excerpt(model, SINGLE), expected)
    for each in model, convert(model, tmp_path / "kept", "--rule=*=keep"):
        assert listing(each)[STACK]["encoding"] == "int4:g64"
        np.testing.assert_array_equal(excerpt(each, STACK, "--expert", 2), expected)


@pytest.mark.parametrize(
    ("family", "name"), [("mixtral", SINGLE), ("gpt_oss", STACK.removesuffix(".weight"))]
)
def test_experts_that_are_stacked_or_turned_still_have_their_hashes_checked(tmp_path, family, name):
    model = shutil.copytree(FIXTURES / family, tmp_path / "model")
    path = model / "layer00.safetensors"
    header, start = split_safetensors(path)
    content = bytearray(path.read_bytes())
    content[start + header[f"{name}.q4"]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(content)
    for device in ["reference"], ["cpu"], ["cpu", "--ram", "1kB"]:
        result = tool("run", model, "--tokens", 1, "--device", *device, code=3)
        assert f"{name} is damaged" in result.stderr
    tool("run", model, "--tokens", 1, "-n", 1, "--no-verify")
    assert "damaged" in tool("convert", model, tmp_path / "out", code=3).stderr
    assert "damaged" in tool("export", model, tmp_path / "out", "--to=hf", code=3).stderr


def test_a_directory_that_kept_a_ggufs_names_opens_whole(tmp_path):
    """Its model_type is now a family's, whose names those are not."""
    model = FIXTURES / "granite-gguf"
    expected = digests(decoder.decode(model))
    assert tool_json("verify", model)["ok"]
    for each in model, convert(model, tmp_path / "kept", "--rule=*=keep"):
        assert digests(library_values(each)) == expected
    assert "GGUF's names" in tool("run", model, "--tokens", 1, code=3).stderr
