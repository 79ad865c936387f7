"""Directories that version 1 wrote still open, to the same values."""

import hashlib
from pathlib import Path

import decoder
import pytest
from checkpoints import ENCODINGS, library_values, read_json
from programs import ISAS, tool_json

FIXTURES = Path(__file__).parents[2] / "fixtures" / "version1"
RECORDED = read_json(FIXTURES / "values.json")
SOURCES = {"encodings": "encodings", "compressed": "encodings", "gguf": "gguf"}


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


def test_every_encoding_is_there():
    entries = decoder.load_manifest(FIXTURES / "encodings")["tensors"].values()
    assert {entry["encoding"] for entry in entries} >= {*ENCODINGS, "int4:g128:sym"}
