"""requant.imatrix, held to llama-imatrix and to hooks on whole models."""

import sys

import numpy as np
import pytest
import torch
import transformers
from checkpoints import convert, export
from foreign import TEXT, WORDS, ids_of, load, write_bert, write_foreign
from imatrices import read_imatrix
from llama_tools import needs_llama_cpp
from package import requant
from programs import execute, tool
from requant.__main__ import main

from fixtures.portable_models import write_portable

pytestmark = pytest.mark.slow

SHORT = {"text": TEXT, "max_tokens": 64, "context": 32, "threads": 1}


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe_text", "granite4"])
def test_it_has_the_names_and_sums_of_llama_imatrix(tmp_path, family):
    source, gguf = write_portable(tmp_path / "source", family), tmp_path / "model.gguf"
    export(source, gguf, "gguf", "--dtype", "f32")
    options = ["-f", TEXT, "-c", 64, "--chunks", 2, "-t", 1, "--no-ppl", "-o", tmp_path / "theirs"]
    options += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--output-format", "gguf"]
    execute(["llama-imatrix", "-m", gguf, *options], errors="replace")
    requant.imatrix(source, tmp_path / "ours", text=TEXT, max_tokens=128, context=64, threads=1)

    ours, theirs = read_imatrix(tmp_path / "ours"), read_imatrix(tmp_path / "theirs")
    assert len(theirs) >= 8
    for name, sums in theirs.items():
        np.testing.assert_allclose(
            ours[name], sums, rtol=1e-2, atol=1e-4 * sums.max(), err_msg=name
        )
    execute(
        ["llama-quantize", "--imatrix", tmp_path / "ours", gguf, tmp_path / "small", "Q4_0", 1],
        errors="replace",
    )


def test_each_expert_gets_its_own_inputs(tmp_path):
    """Transformers fuses and stacks them, and the checkpoint has each apart."""
    source = write_foreign(tmp_path / "source", "phimoe")
    model, seen = load(transformers.AutoModelForCausalLM, source), []
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with torch.no_grad():
        model(torch.tensor(ids_of(source, WORDS[:64])).view(2, 32))
    states, routes, _ = seen

    requant.imatrix(source, tmp_path / "imatrix", **SHORT)
    found = read_imatrix(tmp_path / "imatrix")
    assert len(routes.unique()) > 2
    for expert in routes.unique():
        inputs = states[(routes == expert).any(1)]
        gate, up = (inputs @ experts.gate_up_proj[expert].detach().T).chunk(2, 1)
        inner = torch.nn.functional.silu(gate) * up
        for matrix, wanted in ("w1", inputs), ("w3", inputs), ("w2", inner):
            name = f"model.layers.1.block_sparse_moe.experts.{expert}.{matrix}.weight"
            np.testing.assert_allclose(found[name][0], wanted.square().sum(0), rtol=1e-3)


def test_an_encoder_converts_better_with_it(tmp_path, monkeypatch):
    source, matrix = write_bert(tmp_path / "source"), tmp_path / "imatrix"
    model = load(transformers.AutoModel, source)
    with torch.no_grad():  # so that some columns matter far more than others
        for name, weights in model.named_parameters():
            if name.endswith("LayerNorm.weight"):
                weights.copy_(torch.where(torch.arange(64) % 16 == 0, 3.0, 0.2))
    model.save_pretrained(source)
    words = ["imatrix", source, matrix, "--text", TEXT, "--max-tokens", 256, "--threads", 1]
    monkeypatch.setattr(sys, "argv", ["requant", *map(str, words)])
    assert main() == 0

    rule = ["--preset", "int4"]
    result = tool("convert", source, tmp_path / "weighted", *rule, "--imatrix", matrix)
    assert "warning" not in result.stderr
    models = convert(source, tmp_path / "plain", *rule), tmp_path / "weighted"
    plain, weighted = requant.verify(*models, source=source, **SHORT)["models"]
    assert weighted["model"]["token_cosine_mean"] > plain["model"]["token_cosine_mean"]


def test_only_force_replaces_a_file(tmp_path):
    source, path = write_bert(tmp_path / "source"), tmp_path / "notes"
    path.write_text("mine")
    with pytest.raises(requant.InputError, match=f"{path}: it exists"):
        requant.imatrix(source, path, **SHORT)
    with pytest.raises(requant.InputError, match=r"absent\.txt: cannot read it"):
        requant.imatrix(source, path, text=tmp_path / "absent.txt", force=True)
    with pytest.raises(requant.UsageError, match="context"):
        requant.imatrix(source, path, text=TEXT, context=1, force=True)
    assert path.read_text() == "mine"
    result = requant.imatrix(source, path, force=True, **SHORT)
    assert result["tensors"] == sorted(read_imatrix(path))
