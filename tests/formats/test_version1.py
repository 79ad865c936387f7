"""Directories that version 1 wrote still open, to the same values."""

import hashlib
import shutil
from pathlib import Path

import decoder
import numpy as np
import pytest
from checkpoints import (
    ENCODINGS,
    LATER_ENCODINGS,
    export,
    library_values,
    logits,
    read_json,
    transformers_logits,
    write_tensors,
)
from programs import ISAS, tool_json

FIXTURES = Path(__file__).parents[2] / "fixtures" / "version1"
RECORDED = read_json(FIXTURES / "values.json")
SOURCES = {"encodings": "encodings", "compressed": "encodings", "gguf": "gguf"}
SOURCES |= {"encodings-2": "encodings-2"}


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
    ("name", "encodings"), [("encodings", ENCODINGS), ("encodings-2", LATER_ENCODINGS)]
)
def test_every_encoding_is_there(name, encodings):
    entries = decoder.load_manifest(FIXTURES / name)["tensors"].values()
    assert {entry["encoding"] for entry in entries} >= {*encodings}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3"])
def test_families_that_came_later_run(tmp_path, family):
    """GPT-2's matrices lie [in, out] there, and no shape says so of the square ones."""
    model, tokens = FIXTURES / family, [7 * i % 48 for i in range(30)]
    decoded = write_tensors(tmp_path / "decoded", decoder.decode(model))
    shutil.copy(model / "config.json", decoded)
    export(model, tmp_path / "exported", "hf", "--dtype", "f32")
    for oracle in (decoded, tmp_path / "exported"):
        expected = transformers_logits(oracle, tokens)
        assert np.abs(logits(model, tokens, "reference") - expected).max() < 1e-3
