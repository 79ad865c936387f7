"""Conversion that ends in a GGUF, against the gguf package and llama.cpp."""

import re

import gguf
import numpy as np
import pytest
from checkpoints import UP, by_name, convert, gaussian, library_values, logits, sqnr_db, update_json
from imatrices import write_imatrix
from llama_tools import fields, llama_cpp_logits, needs_llama_cpp
from programs import ROOT, execute, tool, tool_json
from safetensors.numpy import load_file, save_file

from fixtures.portable_models import write_wide
from fixtures.tiny_gguf import translate, write_from_hf
from fixtures.tiny_models import FAMILIES
from tests.formats.test_adapters import factors, merged, write_adapter

Q4_K = ["--rule", "*=gguf:Q4_K"]
CALIBRATE = ["--calibrate", ROOT / "fixtures" / "demo.txt", "--max-tokens", 64, "--context", 32]
TEXT = "What is the capital of France?"
HYBRID = "qwen3_5_moe_text"


def stored(*paths):
    return {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("wide") / "source", "llama")


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "gemma2", "gemma3"])
def test_each_tensor_is_rounded_once_in_ggufs_order(tmp_path, family):
    source = write_wide(tmp_path / "source", family)
    report = tool_json("convert", source, out := tmp_path / "out.gguf", *Q4_K)
    expected, written = translate(source)[0], stored(out)
    assert written.keys() == expected.keys()
    assert report["files"] == [str(out)] and report["file_bytes"] == out.stat().st_size
    errors = []
    for name, tensor in written.items():
        if expected[name].ndim < 2 or re.search("conv1d|_inp|position_embd", name):
            np.testing.assert_allclose(values_of(tensor), expected[name], rtol=1e-6, err_msg=name)
        else:
            assert tensor.tensor_type.name == "Q4_K", name
            errors.append(sqnr_db(expected[name], values_of(tensor)))
    reported = [item["sqnr_db"] for item in report["tensors"] if item["encoding"] == "gguf:Q4_K"]
    assert min(errors) > 20 and sorted(errors) == pytest.approx(sorted(reported), abs=0.011)
    tool("verify", out)
    assert sorted(tmp_path.iterdir()) == [out, source]


@needs_llama_cpp
@pytest.mark.parametrize("family", ["smollm3", "mistral", "gemma3", "gpt2", "qwen3_5_text"])
def test_llama_cpp_runs_the_shards(tmp_path, family):
    if family == "smollm3":
        source = write_wide(tmp_path / "source", "llama", num_hidden_layers=4, rope_scaling=None)
        update_json(source / "config.json", model_type=family, architectures=["SmolLM3ForCausalLM"])
    else:
        source = write_wide(tmp_path / "source", family)
    report = tool_json("convert", source, tmp_path / "out.gguf", "--shard-size", "300KB")
    first, *others = sorted(tmp_path.glob("*.gguf"))
    assert others and report["files"] == [str(path) for path in (first, *others)]
    assert report["file_bytes"] == sum(path.stat().st_size for path in (first, *others))
    tokens, theirs = llama_cpp_logits(first, " " * (family == "mistral") + TEXT)
    assert tokens == tool_json("run", source, "--raw", "-p", TEXT, "-n", 1)["prompt_tokens"]
    ours = logits(first, tokens, "reference")[-1]
    # llama.cpp rounds the inputs of a product with codes to 8 bits.
    assert np.linalg.norm(theirs - ours) / np.linalg.norm(ours) < 0.1


@needs_llama_cpp
@pytest.mark.parametrize("name", ["convert", "export"])
def test_shards_merge_into_the_whole_file(llama, tmp_path, name):
    options = Q4_K * (name == "convert")
    tool(name, llama, tmp_path / "whole.gguf", *options)
    tool(name, llama, tmp_path / "split.gguf", *options, "--shard-size", "200KB")
    shards = sorted(tmp_path.glob("split-*.gguf"))
    for tensors in (stored(shard).values() for shard in shards):
        assert len(tensors) == 1 or sum(tensor.n_bytes for tensor in tensors) <= 200_000
    execute(["llama-gguf-split", "--merge", shards[0], tmp_path / "merged.gguf"])
    merged, whole = (
        [(name, tensor.data.tobytes()) for name, tensor in stored(tmp_path / file).items()]
        for file in ("merged.gguf", "whole.gguf")
    )
    assert len(shards) > 2 and merged == whole
    tool("verify", shards[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", HYBRID])
def test_calibration_gives_a_directorys_values(tmp_path, family):
    """Value heads of 32 move whole in blocks of 32, and not in blocks of 256."""
    source = write_wide(tmp_path / "source", family)
    out = convert(source, tmp_path / "out.gguf", *Q4_K, *CALIBRATE)
    listed = tool_json("convert", source, out, *Q4_K, *CALIBRATE, "--dry-run")["tensors"]
    rules = [f"--rule={item['name']}={item['encoding']}" for item in listed]
    directory = convert(source, tmp_path / "directory", *rules, *CALIBRATE)
    plain = stored(convert(source, tmp_path / "plain.gguf", *Q4_K))
    tool("export", directory, tmp_path / "exported.gguf")
    written, exported = stored(out), stored(tmp_path / "exported.gguf")
    for name, tensor in written.items():
        assert np.array_equal(values_of(tensor), values_of(exported[name])), name
        if "ssm_out" in name:
            assert gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] == 32
    up = next(name for name in written if re.match(r"blk.0.ffn_up.*weight", name))
    assert written[up].data.tobytes() != plain[up].data.tobytes()


def test_an_importance_matrix_follows_columns_that_move(tmp_path):
    source = write_wide(tmp_path / "source", "qwen3_5_text")
    name, sums = "blk.0.ssm_out.weight", np.ones((1, 256))
    sums[0, 35:64:4] = 1e4  # in the second value head, which moves
    write_imatrix(tmp_path / "imatrix.gguf", {name: sums})
    expected = translate(source)[0][name]

    def weighted_error(out, *options):
        values = values_of(stored(convert(source, tmp_path / out, *Q4_K, *options))[name])
        return np.sum((values - expected) ** 2 * sums)

    weighted = weighted_error("weighted.gguf", "--imatrix", tmp_path / "imatrix.gguf")
    assert weighted < 0.8 * weighted_error("plain.gguf")


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(("encoding", "kind"), [("int4:g128", "Q4_1"), ("fp8", "F32")])
def test_keeping_a_directory_changes_no_value(tmp_path, family, encoding, kind):
    source = write_wide(tmp_path / "source", family)
    model = convert(source, tmp_path / "model", "--rule", f"*_proj.weight={encoding}")
    out = convert(model, tmp_path / "out.gguf", "--rule", "*=keep")
    assert stored(out)["blk.0.ffn_up.weight"].tensor_type.name == kind
    before, after = library_values(model), library_values(out)
    assert all(np.array_equal(after[n], before[n]) for n in before if "_proj.weight" in n)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_an_adapter_is_merged_before_rounding(llama, tmp_path, is_gguf):
    adapter = write_adapter(
        tmp_path / "a", factors({"model.layers.0.self_attn.q_proj": (256, 256)})
    )
    base = write_from_hf(llama, tmp_path / "base.gguf", "llama-bpe") if is_gguf else llama
    at_once = stored(convert(base, tmp_path / "once.gguf", "--lora", adapter, *Q4_K))
    in_turn = stored(convert(merged(base, tmp_path / "m", adapter), tmp_path / "turn.gguf", *Q4_K))
    plain = stored(convert(base, tmp_path / "plain.gguf", *Q4_K))
    for name, tensor in at_once.items():
        assert np.array_equal(tensor.data, in_turn[name].data), name
        assert np.array_equal(tensor.data, plain[name].data) != (name == "blk.0.attn_q.weight")


def test_a_modelfile_names_the_file(llama, tmp_path):
    for name in ("convert", "export"):
        tool(name, llama, tmp_path / f"{name}.gguf", "--modelfile")
        assert f"{name}.gguf" in (tmp_path / f"{name}.Modelfile").read_text()


@pytest.mark.parametrize(
    "choice", [["--target-bits", 5], ["--preset", "Q8_0", "--self-calibrate", *CALIBRATE[2:]]]
)
def test_a_dry_run_gives_the_size(llama, tmp_path, choice):
    options = [tmp_path / "model", "--to", "gguf", *choice]
    planned = tool_json("convert", llama, *options, "--dry-run")
    assert not list(tmp_path.iterdir())
    tool("convert", llama, *options)
    assert planned["file_bytes"] == (tmp_path / "model").stat().st_size
    assert fields(tmp_path / "model")["general.architecture"] == "llama"


def test_towers_are_said_to_be_left_out(tmp_path):
    source = write_wide(tmp_path / "source", "qwen3")
    towers = dict.fromkeys(["model.visual.fc.weight", "audio_tower.fc.weight"], gaussian(4, 256))
    save_file(load_file(source / "model.safetensors") | towers, source / "model.safetensors")
    for name in ("convert", "export"):
        report = tool_json(name, source, tmp_path / f"{name}.gguf")
        assert sorted(report["left_out"]) == sorted(towers)
        assert not by_name(report["tensors"]).keys() & towers.keys()
        for tower in ("vision", "audio"):
            assert any(f"the {tower} tower is left out" in line for line in report["warnings"])


def test_an_export_that_widens_codes_points_to_conversion(llama, tmp_path):
    model, out = convert(llama, tmp_path / "model", "--preset", "int4"), tmp_path / "out.gguf"
    assert f"requant-convert SRC {out}" in tool("export", model, out).stderr
    assert "requant-convert" not in tool("export", llama, out, "--force").stderr


def test_values_that_a_type_cannot_hold_are_refused(tmp_path):
    source = write_wide(tmp_path / "source", "llama")
    tensors = load_file(source / "model.safetensors")
    tensors[UP][0, 0] = 1e30
    save_file(tensors, source / "model.safetensors")
    out = tmp_path / "out.gguf"
    assert f"--rule '{UP}=keep'" in tool("convert", source, out, *Q4_K, code=3).stderr
    assert not out.exists()
    tool("convert", source, out, *Q4_K, "--rule", f"{UP}=keep")


@pytest.mark.parametrize(
    ("destination", "options", "words"),
    [
        ("out", ["--to", "hf"], "requant-export"),
        ("out", ["--shard-size", "1MB"], "needs --to"),
        ("out", ["--modelfile"], "--to gguf"),
        ("out.gguf", ["--compress"], "compress"),
        ("out-00001-of-00002.gguf", [], "--shard-size"),
    ],
)
def test_usage(llama, tmp_path, destination, options, words):
    assert words in tool("convert", llama, tmp_path / destination, *options, code=2).stderr
    assert not list(tmp_path.iterdir())
