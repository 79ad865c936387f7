"""Each form of the hybrid fixture gives the logits that its weights have in other programs."""

import shutil

import gguf
import numpy as np
import pytest
from checkpoints import logits, random_tokens, read_json, transformers_logits, write_tensors
from programs import execute

from fixtures.drama_models import HEAD, head_tokens, to_drama
from fixtures.hybrid_models import arrange_experts, write_hybrid
from fixtures.quantized_models import to_block_fp8, to_mlx
from fixtures.tiny_gguf import write_from_hf

pytestmark = pytest.mark.slow

TOKENS = random_tokens(70)


def to_gguf(source, path, values):
    """Norms, convolutions and routers stay floats, and the other matrices are Q8_0."""
    write_from_hf(source, path, kind="Q8_0")
    kind = gguf.GGMLQuantizationType.Q8_0
    floats = (".conv1d.weight", ".mlp.gate.weight", ".shared_expert_gate.weight")
    return values | {
        name: gguf.dequantize(gguf.quantize(tensor.astype(np.float32), kind), kind)
        for name, tensor in values.items()
        if tensor.ndim > 1 and not name.endswith(floats)
    }


@pytest.mark.parametrize("form", ["bf16", "fp8", "gguf", "drama", "mlx"])
def test_logits_are_those_of_the_dequantized_weights(form, tmp_path):
    floats, model, rows = tmp_path / "floats", tmp_path / "model", slice(None)
    # A GGUF reorders value heads along a row, so they are whole blocks here.
    values = write_hybrid(floats, **{"linear_value_head_dim": 64} if form == "gguf" else {})
    if form == "bf16":
        shutil.copytree(floats, model)
    elif form == "gguf":
        values = to_gguf(floats, model := tmp_path / "model.gguf", values)
    else:
        values = {"fp8": to_block_fp8, "drama": to_drama, "mlx": to_mlx}[form](floats, model)
    if form == "drama":
        rows = head_tokens(read_json(model / "drama.json")["config"])
        head = np.zeros_like(values["model.embed_tokens.weight"])
        head[rows] = values[HEAD]
        values = {n: v for n, v in values.items() if n.startswith("model.")}
        values["lm_head.weight"] = head

    values = {name: tensor.astype(np.float32) for name, tensor in values.items()}
    expected = transformers_logits(write_tensors(floats, arrange_experts(values, "fused")), TOKENS)
    difference = np.abs(logits(model, TOKENS, "reference") - expected)[:, rows].max()
    print(f"largest difference: {difference:.2g}")
    assert expected[:, rows].std() > 1
    assert difference < 1e-3


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama-debug on PATH")
def test_llama_cpp_agrees_on_the_gguf_form(tmp_path):
    # llama.cpp needs key and value heads of one size.
    write_hybrid(tmp_path / "floats", tokenizer=True, linear_value_head_dim=32)
    model = write_from_hf(tmp_path / "floats", tmp_path / "model.gguf", "qwen2")
    prompt = "The experts of a mixture seldom fit one card, so some of them wait on the host."
    options = ["--save-logits", "--logits-output-dir", tmp_path, "-c", 256, "-t", 1, "-fa", "off"]
    execute(["llama-debug", "-m", model, "-p", prompt, *options])
    tokens = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32)
    expected = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    difference = np.abs(logits(model, tokens, "reference")[-1] - expected).max()
    print(f"largest difference: {difference:.2g} after {len(tokens)} tokens")
    assert len(tokens) > 20
    assert difference < 1e-2
