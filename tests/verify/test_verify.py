"""requant-verify against a source, and its check of the kernels."""

import shutil

import decoder
import numpy as np
import pytest
from checkpoints import (
    ENCODINGS,
    PRESETS,
    UP,
    by_name,
    convert,
    encode,
    gaussian,
    sqnr_db,
    update_json,
    write_tensors,
)
from programs import ISAS, tool, tool_json

from fixtures.tiny_models import write_model


@pytest.fixture
def tensors(source):
    return decoder.load_file(source / "model.safetensors")


def failed_tensors(*arguments):
    report = tool_json("verify", *arguments, code=1)
    assert report["ok"] is False
    return {failure["tensor"] for failure in report["failures"]}


def test_intact_model(converted):
    report = tool_json("verify", converted, "--device", "cpu")
    assert (report["ok"], report["device"], report["failures"]) == (True, "cpu", [])
    assert "error" not in report


@pytest.mark.parametrize("preset", PRESETS)
def test_error_against_the_source(source, tensors, tmp_path, preset):
    out = convert(source, tmp_path / "out", "--preset", preset)
    report = by_name(tool_json("verify", out, "--source", source)["tensors"])
    assert report.keys() == tensors.keys()
    for name, values in decoder.decode(out).items():
        error = np.abs(tensors[name].astype(np.float64) - values).max()
        assert report[name]["exact"] == (error == 0)
        assert report[name]["max_abs_error"] == pytest.approx(error, rel=1e-3)
        expected = pytest.approx(sqnr_db(tensors[name], values), abs=0.0051) if error else None
        assert report[name]["sqnr_db"] == expected


def test_any_two_checkpoints_compare(source, converted, tmp_path):
    write_model(tmp_path / "sharded", "llama", shards=2, tokenizer=True)
    for model, other in ((source, tmp_path / "sharded"), (converted, converted)):
        report = tool_json("verify", model, "--source", other, "--min-sqnr", 1000)
        assert {tensor["exact"] for tensor in report["tensors"]} == {True}


def test_min_sqnr_names_the_tensors_below_it(source, tmp_path):
    out = convert(source, tmp_path / "out", "--rule", f"{UP}=int4")
    measured = decoder.load_manifest(out)["tensors"][UP]["sqnr_db"]
    assert tool_json("verify", out, "--source", source, "--min-sqnr", measured - 0.02)["ok"]
    report = tool_json("verify", out, "--source", source, "--min-sqnr", measured + 0.02, code=1)
    [failure] = report["failures"]
    assert (failure["tensor"], failure["file"]) == (UP, "layer00.safetensors")
    assert failure["value"] == pytest.approx(measured, abs=0.0051)
    assert failure["limit"] == pytest.approx(measured + 0.02)
    assert failure["check"]


def test_error_is_measured_and_not_read_from_the_manifest(converted, tmp_path):
    write_model(tmp_path / "other", "llama", seed=1, tokenizer=True)
    failed = failed_tensors(converted, "--source", tmp_path / "other", "--min-sqnr", 20)
    assert failed == decoder.load_manifest(converted)["tensors"].keys()


@pytest.mark.parametrize("change", ["dropped", "added", "transposed", "zeroed"])
def test_source_that_differs_fails_the_gate(source, tensors, converted, change):
    name = "model.extra.weight" if change == "added" else UP
    original = tensors.pop(name, gaussian(4, 4))
    replacements = {"added": original, "transposed": original.T, "zeroed": original * 0}
    write_tensors(source, tensors | ({name: replacements[change]} if change != "dropped" else {}))
    assert failed_tensors(converted, "--source", source, "--min-sqnr", 0) == {name}


def test_nan_never_passes_the_gate(source, tensors, converted):
    tensors[UP] = tensors[UP].copy()
    tensors[UP][5, 5] = np.nan
    write_tensors(source, tensors)
    for model, other in ((converted, source), (source, converted), (source, source)):
        result = tool("verify", model, "--source", other, "--min-sqnr", 0, code=None)
        assert result.returncode in (1, 3)
        assert UP in result.stdout + result.stderr


def test_missing_source_is_bad_input(converted, tmp_path):
    report = tool_json("verify", converted, "--source", tmp_path / "nowhere", code=3)
    assert "nowhere" in report["error"]
    assert not report.get("ok")


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_kernels(source, tmp_path, encoding, isa):
    out = encode(source, tmp_path / "out", encoding)
    report = tool_json("verify", out, "--kernels", "--device", "cpu", env={"REQUANT_ISA": isa})
    assert any(encoding.partition(":")[0] in kernel["name"] for kernel in report["kernels"])
    for kernel in report["kernels"]:
        assert 0 <= kernel["error"] <= kernel["tolerance"] <= 5e-4, kernel["name"]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("encoding", ["int3:g32", "int4:g64", "int5:g128", "int6:g128"])
def test_kernels_on_rows_that_are_unpacked_in_several_runs(tmp_path, encoding, isa):
    write_tensors(tmp_path / "wide", {UP: gaussian(40, 1100)})
    out = encode(tmp_path / "wide", tmp_path / "out", encoding)
    report = tool_json("verify", out, "--kernels", "--device", "cpu", env={"REQUANT_ISA": isa})
    assert 0 <= by_name(report["kernels"])[f"matmul {encoding}"]["error"] <= 5e-4


def test_a_tie_does_not_stand_in_for_another_head(source, tensors, tmp_path):
    tied = shutil.copytree(source, tmp_path / "tied")
    update_json(tied / "config.json", tie_word_embeddings=True)
    write_tensors(tied, {name: t for name, t in tensors.items() if name != "lm_head.weight"})
    assert failed_tensors(tied, "--source", source) == {"lm_head.weight"}
    write_tensors(source, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    tool("verify", tied, "--source", source)


def test_only_an_export_may_lack_what_does_not_run(source, converted, tensors, tmp_path):
    write_tensors(source, tensors | {"visual.proj.weight": gaussian(4, 32)})
    tool("export", source, tmp_path / "out.gguf", "--to", "gguf")
    report = tool_json("verify", tmp_path / "out.gguf", "--source", source, "--min-sqnr", 99)
    assert "visual.proj.weight" in report["not_measured"][0]
    assert failed_tensors(converted, "--source", source) == {"visual.proj.weight"}
    part = shutil.copytree(source, tmp_path / "part")
    write_tensors(source, decoder.load_file(part / "model.safetensors") | {"mtp.fc": gaussian(4)})
    write_tensors(part, {name: t for name, t in tensors.items() if name != UP})
    assert failed_tensors(part, "--source", source) - {None} == {UP, "visual.proj.weight"}


@pytest.mark.parametrize("name", ["chat_template.jinja", "layer07-2.safetensors"])
def test_a_file_that_the_manifest_does_not_list(converted, name):
    for harmless in ("NOTES.md", "layer00 copy.safetensors"):
        (converted / harmless).write_text("x")
    tool("verify", converted)
    (converted / name).write_text("x")
    [failure] = tool_json("verify", converted, code=1)["failures"]
    assert (failure["check"], failure["file"]) == ("unlisted", name)
    assert name in tool("run", converted, "-p", "hi", code=3).stderr


def test_the_json_says_whether_there_were_hashes(source, converted):
    assert tool_json("verify", source)["hashed_files"] == 0
    assert tool_json("verify", converted)["hashed_files"] == len(list(converted.iterdir())) - 1
