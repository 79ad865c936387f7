"""--to gguf, against the gguf package and llama.cpp's own programs."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import UP, convert, export, library_values, log_softmax, logits
from llama_tools import fields, llama_cpp_logits, needs_llama_cpp
from programs import execute, tool, tool_json
from tokenizers import Tokenizer

from fixtures.portable_models import YARN, write_portable
from fixtures.tiny_gguf import tokenizer_metadata, translate, write_from_hf
from fixtures.tiny_models import FAMILIES

TEXT = "In 1887, 12345 naïve 猫 didn't\n\n  ask: what is the capital of France, and of Peru?"


def our_tokens(model, text):
    return tool_json("run", model, "--raw", "-p", text, "-n", 1)["prompt_tokens"]


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_are_what_the_gguf_package_writes(tmp_path, family):
    source = write_portable(tmp_path / "source", family)
    export(source, tmp_path / "ours.gguf", "gguf")
    tensors, metadata, architecture = translate(source)
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "ours.gguf").tensors}
    assert written.keys() == tensors.keys()
    for name, tensor in written.items():
        is_matrix = tensors[name].ndim > 1 and not re.search("conv1d|_inp", name)
        assert tensor.tensor_type.name == ("BF16" if is_matrix else "F32"), name
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(values, tensors[name], rtol=1e-6, err_msg=name)

    pre = "llama-bpe" if family == "llama" else "qwen2"
    metadata |= tokenizer_metadata(source, pre, len(tensors["token_embd.weight"]))
    if "moe" in family:
        del metadata[".feed_forward_length"]
    metadata.pop("tokenizer.ggml.scores", None)  # only their order matters
    ours = fields(tmp_path / "ours.gguf")
    for key, value in metadata.items():
        assert ours[architecture + key if key[0] == "." else key] == pytest.approx(value), key
    assert ours["general.file_type"] == gguf.LlamaFileType.MOSTLY_BF16


@pytest.mark.parametrize(
    ("encoding", "kind"),
    [
        *(("int8", "Q8_0"), ("int3", "Q4_1"), ("int4:g128", "Q4_1"), ("int5", "Q5_1")),
        ("int4:sym", "Q4_0"),
        *(("unary:1", "TQ1_0"), ("unary:7", "Q4_0"), ("unary:15", "Q5_0")),
        *(("unary:127", "Q8_0"), ("unary:128", "F32"), ("f16", "F16")),
    ],
)
def test_the_gguf_package_decodes_our_values(tmp_path, encoding, kind):
    source = write_portable(tmp_path / "source", "qwen3", hidden_size=256, tokenizer=False)
    model = convert(source, tmp_path / "model", "--rule", f"{UP}={encoding}")
    report = export(model, tmp_path / "out.gguf", "gguf")
    assert all(tensor["exact"] for tensor in report["tensors"].values())
    tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    up = next(tensor for tensor in tensors if tensor.name == "blk.0.ffn_up.weight")
    assert up.tensor_type.name == kind
    assert np.array_equal(gguf.dequantize(up.data, up.tensor_type), library_values(model)[UP])


def test_kept_blocks_stay_as_they_are(tmp_path):
    source = write_portable(tmp_path / "source", "qwen3_5_moe_text")
    first = write_from_hf(source, tmp_path / "first.gguf", "qwen2", "MXFP4")
    kept = convert(first, tmp_path / "kept", "--rule", "*=keep")
    export(kept, tmp_path / "second.gguf", "gguf")
    before, after = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(path).tensors if t.tensor_type}
        for path in (first, tmp_path / "second.gguf")
    )
    assert len(before) > 30 and before == after


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen3", {"rope_scaling": YARN}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    ],
)
def test_llama_cpp_agrees_on_tokens_and_logits(tmp_path, family, changes):
    source = write_portable(tmp_path / "source", family, **changes)
    # llama.cpp rounds the inputs of a product with codes to 8 bits.
    models = {"floats": (source, 1e-4)}
    if not changes:
        models["codes"] = (convert(source, tmp_path / "int4", "--preset", "int4"), 0.1)
    for name, (model, tolerance) in models.items():
        path = tmp_path / f"{name}.gguf"
        export(model, path, "gguf", "--dtype", "f32")
        tokens, theirs = llama_cpp_logits(path, " " * (family == "mistral") + TEXT)
        assert tokens == our_tokens(model, TEXT)
        ours = logits(model, tokens, "reference")[-1]
        error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
        print(f"{family} {name}: {error:.2g}")
        assert error < tolerance
        assert np.abs(logits(path, tokens, "reference")[-1] - ours).max() < 1e-3


@needs_llama_cpp
def test_llama_cpp_takes_a_model_with_no_tokenizer(tmp_path):
    source = write_portable(tmp_path / "source", "qwen2", tokenizer=False)
    assert "no tokenizer" in tool("export", source, tmp_path / "a.gguf", "--to", "gguf").stderr
    execute(["llama-quantize", tmp_path / "a.gguf", tmp_path / "b.gguf", "Q4_0", 1])
    execute(["llama-bench", "-m", tmp_path / "b.gguf", "-p", 8, "-n", 2, "-r", 1, "-t", 1])


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("preset", ["int8", "int4"])
def test_the_real_model_in_llama_cpp(real_model, tmp_path, preset):
    model = convert(real_model, tmp_path / "model", "--preset", preset)
    path, text = tmp_path / "model.gguf", Path("fixtures/demo.txt")
    assert all(tensor["exact"] for tensor in export(model, path, "gguf")["tensors"].values())
    ids = execute(["llama-tokenize", "-m", path, "-p", TEXT, "--ids", "--no-escape"]).stdout
    assert json.loads(ids) == our_tokens(model, TEXT)

    # It scores the second half of each window.
    options = ["-c", 128, "-b", 128, "--chunks", 2, "-t", 1, "--no-warmup"]
    result = execute(["llama-perplexity", "-m", path, "-f", text, *options])
    theirs = float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])
    tokens = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(text.read_text()).ids
    scores = [
        log_softmax(logits(model, window, "cpu")[64:-1])[np.arange(63), window[65:]]
        for window in (tokens[:128], tokens[128:256])
    ]
    ours = np.exp(-np.mean(scores))
    print(f"{preset}: {theirs:.4f} in llama.cpp, {ours:.4f} here")
    assert theirs == pytest.approx(ours, rel=0.01)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "dense layers"),
        ("qwen3", {"rope_scaling": FAMILIES["llama"]["rope_scaling"]}, "Llama 3's rope"),
        ("qwen3", {"rope_scaling": YARN | {"truncate": False}}, "truncation"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 64}, "do not add up"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "differ in size"),
        ("qwen3", {"vocab_size": 500}, "500 rows"),
        ("qwen3", {"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, changes, words):
    source = write_portable(tmp_path / "source", family, **changes)
    assert words in tool("export", source, tmp_path / "out.gguf", "--to", "gguf", code=3).stderr
    assert list(tmp_path.iterdir()) == [source]
