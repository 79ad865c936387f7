"""--imatrix: llama.cpp's importance matrix, for scales and for budgets."""

import shutil
import signal
from pathlib import Path

import decoder
import gguf
import numpy as np
import pytest
import xxhash
from checkpoints import (
    UP,
    contents,
    convert,
    export,
    gaussian,
    library_values,
    read_json,
    write_tensors,
)
from imatrices import FORMS, read_imatrix, write_imatrix
from llama_tools import needs_llama_cpp
from programs import ROOT, execute, faulty_convert, tool, tool_json

from fixtures.ggml import WRITTEN, ggml_blocks, load_ggml
from fixtures.hybrid_models import read_model
from fixtures.portable_models import write_portable
from fixtures.tiny_gguf import translate, write_gguf

TEXT = ROOT / "fixtures" / "demo.txt"
NAME = "blk.0.ffn_up.weight"


def uneven(*shape, seed=0):
    return np.random.default_rng(seed).lognormal(0, 1.5, shape)


def weighted_error(model, name, weights, sums):
    return np.sum((decoder.decode(model)[name] - weights) ** 2 * sums)


def both_ways(tmp_path, weights, sums, encoding, name=NAME):
    """A GGUF of a family that we do not run, converted without the matrix and with it."""
    source = write_gguf(tmp_path / "model.gguf", {name: weights})
    imatrix = write_imatrix(tmp_path / "imatrix", {name: sums})
    rule = ["--rule", f"{name}={encoding}"]
    plain = convert(source, tmp_path / "plain", *rule)
    return plain, convert(source, tmp_path / "weighted", *rule, "--imatrix", imatrix)


@pytest.mark.parametrize(
    "encoding", ["int3:g32", "int4", "int5", "int6:g128", "int4:sym", "int8", "unary:7", "trellis5"]
)
def test_the_weighted_error_falls(tmp_path, encoding):
    weights, sums = gaussian(140, 600), uneven(1, 600, seed=1)
    models = both_ways(tmp_path, weights, sums, encoding)
    plain, weighted = (weighted_error(model, NAME, weights, sums) for model in models)
    assert weighted < (1 if encoding == "unary:7" else 0.93) * plain


@needs_llama_cpp
@pytest.mark.parametrize("kind", WRITTEN)
def test_the_weighted_error_is_below_that_of_llama_quantize(tmp_path, kind):
    weights, sums = gaussian(37, 512), uneven(1, 512, seed=1)
    _, ours = both_ways(tmp_path, weights, sums, f"gguf:{kind}")
    library = load_ggml(Path(shutil.which("llama-quantize")).resolve().parent)
    blocks = ggml_blocks(library, kind, weights, sums.astype(np.float32))
    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    errors = [(values - weights) ** 2 for values in (library_values(ours)[NAME], theirs)]
    assert np.sum(errors[0] * sums) < np.sum(errors[1] * sums)


@pytest.mark.parametrize("encoding", ["int4", "int4:sym"])
def test_an_outlying_column_leaves_its_group_sound(tmp_path, encoding):
    weights, sums = gaussian(64, 128), np.ones((1, 128))
    sums[0, 5] = 1e30
    models = both_ways(tmp_path, weights, sums, encoding)
    plain, weighted = (np.mean((decoder.decode(m)[NAME] - weights) ** 2, axis=0) for m in models)
    assert weighted[5] < 0.5 * plain[5]
    assert weighted[:64].mean() < 1.3 * plain[:64].mean()


def test_each_expert_has_its_row_and_some_have_none(tmp_path):
    weights, sums = gaussian(4, 40, 128), uneven(4, 128, seed=1)
    sums[1], sums[2] = 0, 1  # as each form has one that was never reached
    models = both_ways(tmp_path, weights, sums, "int4", name := "blk.0.ffn_up_exps.weight")
    plain, weighted = (decoder.decode(model)[name] - weights for model in models)
    assert np.array_equal(plain[1:3], weighted[1:3])
    for e in (0, 3):
        assert np.sum(weighted[e] ** 2 * sums[e]) < 0.9 * np.sum(plain[e] ** 2 * sums[e])


def test_values_too_large_for_the_scales_are_kept(tmp_path):
    weights = gaussian(8, 64) * np.float32(1e25)
    _, weighted = both_ways(tmp_path, weights, uneven(1, 64), "int4")
    assert np.array_equal(decoder.decode(weighted)[NAME], weights)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe_text"])
def test_what_llama_imatrix_writes_lowers_the_divergence(tmp_path, family):
    source = write_portable(tmp_path / "source", family)
    tensors = read_model(source)[1]
    for name, gains in tensors.items():  # as in a trained model, some inputs are far larger
        if family == "llama" and "layernorm" in name:
            tensors[name] = (gains * np.sqrt(uneven(len(gains)) / 3)).astype(gains.dtype)
    write_tensors(source, tensors)
    export(source, tmp_path / "model.gguf", "gguf", "--dtype", "f32")
    models = {"plain": convert(source, tmp_path / "plain", "--preset", "int4")}
    for form in FORMS:
        path = tmp_path / f"imatrix.{form}"
        options = ["-f", TEXT, "-c", 64, "--chunks", 4, "-t", 1, "--no-ppl", "--process-output"]
        options += ["-o", path, "--output-format", form]
        execute(["llama-imatrix", "-m", tmp_path / "model.gguf", *options], errors="replace")
        result = tool("convert", source, tmp_path / form, "--preset", "int4", "--imatrix", path)
        assert "warning" not in result.stderr
        recipe = read_json(tmp_path / form / "manifest.json")["recipe"]
        assert recipe["imatrix"] == {"xxh3": xxhash.xxh3_64_hexdigest(path.read_bytes())}
        models[form] = tmp_path / form

    text = ["--source", source, "--text", TEXT, "--context", 64, "--max-tokens", 256]
    kl = {k: tool_json("verify", m, *text)["model"]["kl_mean"] for k, m in models.items()}
    assert max(kl["gguf"], kl["dat"]) < kl["plain"]
    assert len(read_imatrix(tmp_path / "imatrix.gguf")) >= 8


def test_names_and_columns_are_those_of_llama_cpp(tmp_path):
    """The weights in GGUF's order must suit the sums as the file has them, fused or not."""
    source = write_portable(tmp_path / "source", "qwen3_5_moe_text")
    tensors = translate(source)[0]
    attention = next(name for name in tensors if name.endswith("attn_q.weight"))
    entries = {
        "blk.0.ssm_out.weight": "blk.0.ssm_out.weight",
        "blk.0.ffn_up_exps.weight": "blk.0.ffn_gate_up_exps.weight",
        "blk.0.attn_gate.weight": "blk.0.attn_qkv_gate.weight",
        attention.replace("_q.", "_v."): attention.replace("_q.", "_qkv."),
    }
    sums = {name: uneven(*tensors[name].shape[:-2], 1, tensors[name].shape[-1]) for name in entries}
    rows = {entries[name]: each.reshape(-1, each.shape[-1]) for name, each in sums.items()}
    imatrix = write_imatrix(tmp_path / "imatrix", rows, "dat")

    def errors(name, *options):
        model = convert(source, tmp_path / name, "--preset", "int4", *options)
        export(model, tmp_path / f"{name}-hf", "hf", "--dtype", "f32")
        ours = translate(tmp_path / f"{name}-hf")[0]
        return np.array([np.sum((ours[n] - tensors[n]) ** 2 * sums[n]) for n in entries])

    assert (errors("weighted", "--imatrix", imatrix) < 0.85 * errors("plain")).all()


def test_a_budget_spares_the_tensor_whose_important_columns_suffer(tmp_path):
    weights = gaussian(64, 256)
    weights[:, ::2] /= 8  # which share their groups' coarse grids
    names = [NAME, NAME.replace(".0.", ".1.")]
    source = write_gguf(tmp_path / "model.gguf", dict.fromkeys(names, weights))
    for first in (0, 1):
        sums = {name: np.arange(256)[None] % 2 ^ (i == first) for i, name in enumerate(names)}
        imatrix = write_imatrix(tmp_path / "imatrix", sums)
        options = ["--dry-run", "--target-bits", 5, "--imatrix", imatrix]
        sizes = [
            t["bytes"] for t in tool_json("convert", source, tmp_path / "out", *options)["tensors"]
        ]
        assert sizes[first] > sizes[1 - first]


@pytest.fixture
def sums(source):
    return {NAME: uneven(1, translate(source)[0][NAME].shape[1])}


def test_a_tensor_that_it_lacks_is_unweighted(source, converted, tmp_path, sums):
    imatrix = write_imatrix(tmp_path / "imatrix", sums)
    assert "not weighted" in tool("convert", source, tmp_path / "out", "--imatrix", imatrix).stderr
    plain, weighted = decoder.decode(converted), decoder.decode(tmp_path / "out")
    assert [name for name in plain if not np.array_equal(plain[name], weighted[name])] == [UP]


def test_another_matrix_does_not_resume(source, tmp_path, sums):
    options = ["--imatrix", write_imatrix(tmp_path / "imatrix", sums)]
    faulty_convert("sync 4 9", source, tmp_path / "out", *options, code=-signal.SIGKILL)
    write_imatrix(tmp_path / "imatrix", {NAME: 1 / sums[NAME]})
    assert tool_json("convert", source, tmp_path / "out", *options)["resumed_files"] == 0
    assert contents(tmp_path / "out") == contents(convert(source, tmp_path / "fresh", *options))


@pytest.mark.parametrize("form", FORMS)
def test_refusals(source, tmp_path, refuse, sums, form):
    def refused(entries, *words, cut=None):
        path = write_imatrix(tmp_path / "bad.imatrix", entries, form)
        path.write_bytes(path.read_bytes()[:cut])
        refuse(source, "bad.imatrix", *words, to=(tmp_path / "out", "--imatrix", path))

    refused({NAME: sums[NAME][:, 1:]}, "another model", NAME, UP)
    refused({NAME: np.tile(sums[NAME], (2, 1))}, "another model", NAME)
    refused({"blk.9.ffn_up.weight": sums[NAME]}, "another model", "blk.9.ffn_up.weight")
    refused({NAME: -sums[NAME]}, "damaged", NAME)
    refused({NAME: sums[NAME] * np.nan}, "damaged", NAME)
    refused(sums, cut=-40)
    refused({}, "empty")


def test_other_files_are_refused(source, tmp_path, refuse):
    for path in (TEXT, write_gguf(tmp_path / "model.gguf", {NAME: gaussian(2, 2)})):
        refuse(source, path.name, "importance matrix", to=(tmp_path / "out", "--imatrix", path))


@pytest.mark.parametrize(
    "other", [["--calibrate", TEXT], ["--self-calibrate"], ["--method", "rtn"]]
)
def test_wrong_usage(source, tmp_path, other):
    result = tool("convert", source, tmp_path / "out", "--imatrix", TEXT, *other, code=2)
    assert "--imatrix" in result.stderr
