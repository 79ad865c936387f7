"""The real model, as llama.cpp's own programs quantize, split and run it."""

import shutil

import numpy as np
import pytest
from checkpoints import convert, logits
from programs import execute, tool_json

from fixtures.tiny_gguf import write_from_hf

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
PROGRAMS = ["llama-quantize", "llama-gguf-split", "llama-completion"]
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason=f"needs {', '.join(PROGRAMS)} on PATH"
)


@pytest.fixture(scope="module")
def f16(real_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    yield write_from_hf(real_model, path, "smollm", "F16")
    path.unlink()


def ask(model, text=QUESTION):
    return tool_json("run", model, "-p", text, "-n", 8)


def test_f16_is_the_source(real_model, f16):
    text = "In 1887, 12345 naïve 猫 didn't\n\n  ask:" + QUESTION
    ours, theirs = ask(f16, text), ask(real_model, text)
    assert (ours["prompt_tokens"], ours["tokens"]) == (theirs["prompt_tokens"], theirs["tokens"])
    both = [logits(model, ours["prompt_tokens"], "reference") for model in (f16, real_model)]
    difference = np.abs(both[0] - both[1]).max()
    print(f"largest difference: {difference:.2g}")
    assert difference < 1e-3


@needs_llama_cpp
def test_llama_cpp_answers_from_the_same_file(f16):
    prompt = ["-p", "The capital of France is", "-n", 12, "--temp", 0, "-no-cnv", "-c", 64, "-t", 1]
    assert "Paris" in execute(["llama-completion", "-m", f16, *prompt], input="").stdout


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "exact"), [("Q8_0", "int8:g32"), ("Q4_0", "int4:g32"), ("Q4_K_M", ""), ("IQ4_XS", "")]
)
def test_quantized_and_split(f16, tmp_path, kind, exact):
    split = tmp_path / "split"
    split.mkdir()
    # Quantizing to IQ4 is slow, so most of that model is Q8_0.
    quick = ["--tensor-type", "attn_[qo]|ffn_(gate|up)=q8_0"] if kind == "IQ4_XS" else []
    execute(["llama-quantize", *quick, f16, tmp_path / "whole.gguf", kind])
    execute(["llama-gguf-split", "--split-max-tensors", 100, tmp_path / "whole.gguf", split / "m"])
    assert len(list(split.iterdir())) == 3
    rules = ["--rule", "*=int8:g32", "--rule", f"*_proj.weight={exact}"] if exact else []
    out = convert(split, tmp_path / "out", *rules)
    report = tool_json("verify", out, "--source", tmp_path / "whole.gguf", "--min-sqnr", 35)
    assert all(tensor["exact"] for tensor in report["tensors"]) == bool(exact)
    assert "Paris" in ask(out)["text"]
    assert "Paris" in ask(split)["text"]
