"""Pins hold results that must not move unnoticed. Each test file has its values in a JSON file.

After a change that is meant to move them, `make pins` records them anew. Read the diff, and say in
the commit why each moved.
"""

import json
import os

import pytest

RECORDING = bool(os.environ.get("REQUANT_RECORD_PINS"))


@pytest.fixture(scope="module")
def recorded(request):
    path = request.path.with_name(request.path.stem.removeprefix("test_pinned_") + ".json")
    values = json.loads(path.read_text()) if path.exists() else {}
    yield values
    if RECORDING:
        path.write_text(json.dumps(values, indent=1, sort_keys=True) + "\n")


@pytest.fixture
def pin(recorded, request):
    """Holds a test's named results to their record: exactly, or to a tolerance."""

    def pin(results, within=None):
        test = request.node.name.removeprefix("test_")
        if RECORDING:
            recorded[test] = results
        assert test in recorded, "`make pins` records a new pin"
        expected = recorded[test]
        assert results == (expected if within is None else pytest.approx(expected, abs=within))

    return pin
