"""GPT-2 and Gemma, to and from GGUF."""

import gguf
import numpy as np
import pytest
from checkpoints import convert, export, logits, random_tokens, transformers_logits, update_json
from llama_tools import fields, llama_cpp_logits, needs_llama_cpp
from programs import tool, tool_json
from tokenizers import Tokenizer

from fixtures.portable_models import UNLIKE_LLAMA, YARN, write_portable
from fixtures.tiny_gguf import translate, write_from_hf, write_gguf

TOKENS = random_tokens(70)
TEXT = "In 1887, 12345 naïve 猫 didn't\n\n  ask: what is the capital of France, and of Peru?"


def assert_same_logits(model, source):
    assert (
        np.abs(logits(model, TOKENS, "reference") - logits(source, TOKENS, "reference")).max()
        < 1e-3
    )


@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_the_export_is_what_the_gguf_package_writes(tmp_path, family):
    source, path = write_portable(tmp_path / "source", family), tmp_path / "ours.gguf"
    export(source, path, "gguf")
    tensors, metadata, architecture = translate(source)
    written = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    assert written.keys() == tensors.keys()
    for name, values in written.items():
        np.testing.assert_allclose(values, tensors[name], rtol=1e-6, err_msg=name)
    ours = fields(path)
    assert {key: ours[architecture + key] for key in metadata} == pytest.approx(metadata)
    assert tool_json("verify", path, "--source", source)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_a_gguf_runs_and_goes_to_transformers(tmp_path, family):
    source = write_portable(tmp_path / "source", family, tokenizer=False)
    path = write_from_hf(source, tmp_path / "theirs.gguf")
    assert_same_logits(path, source)
    export(convert(path, tmp_path / "kept", "--rule", "*=keep"), tmp_path / "back", "hf")
    expected = transformers_logits(source, TOKENS)
    assert np.abs(transformers_logits(tmp_path / "back", TOKENS) - expected).max() < 1e-3


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in UNLIKE_LLAMA),
        ("gpt2", {"tie_word_embeddings": False}),
        ("gemma2", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("gemma3", {"final_logit_softcapping": 5.0, "tie_word_embeddings": False}),
        ("gemma3", {"sliding_window_pattern": 1}),
        # llama.cpp takes these for the 27B, whose scores have another scale.
        ("gemma2", {"num_hidden_layers": 46, "head_dim": 64}),
        ("gemma3", {"num_hidden_layers": 62, "head_dim": 64}),
    ],
)
def test_llama_cpp_agrees_on_tokens_and_logits(tmp_path, family, changes):
    source = write_portable(tmp_path / "source", family, **changes)
    # llama.cpp takes GELU from a table of f16, and rounds the inputs of codes to 8 bits.
    models = {"floats": (source, 3e-3)}
    if not changes:
        models["codes"] = (convert(source, tmp_path / "int4", "--preset", "int4"), 0.1)
    for name, (model, tolerance) in models.items():
        path = tmp_path / f"{name}.gguf"
        export(model, path, "gguf", "--dtype", "f32")
        tokens, theirs = llama_cpp_logits(path, TEXT)
        assert tokens == tool_json("run", model, "--raw", "-p", TEXT, "-n", 1)["prompt_tokens"]
        assert len(tokens) > 30  # past the window
        ours = logits(model, tokens, "reference")[-1]
        error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
        print(f"{family} {name}: {error:.2g}")
        assert error < tolerance
        assert np.abs(logits(path, tokens, "reference")[-1] - ours).max() < 1e-3


@pytest.mark.parametrize("pattern", [2, [True, False] * 3 + [True]])
def test_a_stated_pattern_of_windows_is_followed(tmp_path, pattern):
    source = write_portable(tmp_path / "source", "gemma3", sliding_window_pattern=2)
    tensors, metadata, architecture = translate(source)
    metadata[".attention.sliding_window_pattern"] = pattern
    assert_same_logits(write_gguf(tmp_path / "a.gguf", tensors, metadata, architecture), source)


def test_ollamas_own_gemma3_keeps_its_names(tmp_path):
    tensors, metadata, architecture = translate(write_portable(tmp_path / "source", "gemma3"))
    metadata[".rope.global.freq_base"] = metadata.pop(".rope.freq_base")
    out = convert(
        write_gguf(tmp_path / "a.gguf", tensors, metadata, architecture), tmp_path / "out"
    )
    assert {tensor["name"] for tensor in tool_json("inspect", out)["tensors"]} == tensors.keys()
    assert "GGUF's names" in tool("run", out, "--tokens", 1, code=3).stderr


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gemma2", {"query_pre_attn_scalar": 33}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "caps"),
        ("gemma2", {"tie_word_embeddings": False}, "a head of its own"),
        ("gemma3", {"sliding_window": None}, "no sliding_window"),
        ("gemma2", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "without sliding"),
        ("gemma3", {"sliding_window_pattern": 3}, "pattern"),
        ("gemma3", {"rope_scaling": YARN}, "rope scaling"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, changes, words):
    source = write_portable(tmp_path / "source", family, **changes)
    assert words in tool("export", source, tmp_path / "out.gguf", "--to", "gguf", code=3).stderr


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gpt2", {"n_head": 3}, "num_attention_heads"),
        ("gpt2", {"layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        ("gemma2", {"attn_logit_softcapping": 3.0}, "attn_logit_softcapping"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"query_pre_attn_scalar": 33}, "attention's scores"),
        ("gemma2", {"sliding_window": 22}, "sliding_window"),
        ("gemma3", {"sliding_window_pattern": 5}, "sliding layers"),
        ("gemma3", {"rope_local_base_freq": 201.0}, "sliding layers' rope_theta"),
    ],
)
def test_verify_names_a_setting_that_differs(tmp_path, family, changes, words):
    source = write_portable(tmp_path / "source", family)
    export(source, tmp_path / "a.gguf", "gguf")
    models = [tmp_path / "a.gguf", convert(source, tmp_path / "out")]
    update_json(source / "config.json", **changes)
    for model in models:
        assert words in tool("verify", model, "--source", source, "--json", code=1).stdout


def test_gemma3s_image_token_may_lie_past_the_embedding(tmp_path):
    source = write_portable(tmp_path / "source", "gemma3")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    write_portable(source, "gemma3", vocab_size=tokenizer.get_vocab_size())
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(source / "tokenizer.json"))
    export(source, tmp_path / "a.gguf", "gguf")
    assert tool_json("verify", tmp_path / "a.gguf", "--source", source)["ok"]


def test_a_gemma2_whose_tied_head_has_been_trained_is_refused(tmp_path):
    source = write_portable(tmp_path / "source", "gemma2", tie_word_embeddings=False)
    update_json(source / "config.json", tie_word_embeddings=True)
    assert "a head of its own" in tool("export", source, tmp_path / "a.gguf", code=3).stderr
