"""The library treats a user's files, and reports its warnings, as the tools do."""

import json
from ctypes import c_void_p

import pytest
from checkpoints import contents, convert, differing_files
from package import python, requant
from requant._library import Callback, c_options, c_string, call, library, take_json


def test_it_replaces_only_its_own_outputs(source, converted, tmp_path):
    (mine := tmp_path / "mine").write_text('<!doctype html>{\n\t"preset"')
    before = contents(tmp_path)
    for job in (
        lambda: requant.verify(source, report=mine),
        lambda: requant.convert(source, tmp_path / "out", save_recipe=mine),
        lambda: requant.export(source, mine, to="gguf", force=True),
        lambda: requant.export(source, converted, to="hf", force=True),
    ):
        with pytest.raises(requant.InputError):
            job()
    assert differing_files(before, contents(tmp_path)) == []


def test_a_file_that_appears_during_the_run_is_spared(source, tmp_path):
    mine = tmp_path / "index.html"
    with pytest.raises(requant.InputError, match="not an earlier result"):
        requant.verify(source, report=mine, progress=lambda *_: mine.write_text("mine"))
    assert mine.read_text() == "mine"
    assert sorted(tmp_path.iterdir()) == [mine, source]


def test_a_program_may_print_to_a_stream_that_it_closed(source, tmp_path):
    code = """
import contextlib, os, sys, requant
def shout(*_):
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            os.write(stream, b"progress")
os.close(1), os.close(2)
requant.verify(sys.argv[1], report=sys.argv[2], progress=shout)
"""
    report = tmp_path / "report.html"  # which quotes its own path
    python(code, source, report)
    closed = report.read_bytes()
    report.unlink()
    requant.verify(source, report=report)
    assert closed == report.read_bytes()


@pytest.fixture
def ambiguous(source):
    """Whatever opens it warns that it takes the single file, and not the index."""
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    return source


@pytest.mark.parametrize("job", ["convert", "verify", "export"])
def test_a_result_has_the_warnings(ambiguous, tmp_path, job):
    paths = [ambiguous] + [tmp_path / "out"] * (job != "verify")
    with pytest.warns(requant.RequantWarning) as caught:
        result = getattr(requant, job)(*paths, **({"to": "hf"} if job == "export" else {}))
    assert result["warnings"] == [str(warning.message) for warning in caught]


def test_a_c_program_gets_them_without_a_callback(converted, tmp_path):
    small = convert(converted, tmp_path / "small", "--preset", "fp8")
    paths, result = [c_string(small), c_string(tmp_path / "out")], c_void_p()
    call(library.rq_convert, *paths, c_options({"preset": "int4"}), Callback(), None, result)
    assert "again" in take_json(result)["warnings"][0]


def test_opening_passes_on_its_warning(ambiguous):
    with pytest.warns(requant.RequantWarning, match="model.safetensors"):
        requant.open(ambiguous).close()
