"""Real checkpoints of other architectures than Llama's."""

import os

import decoder
import numpy as np
import pytest
from checkpoints import convert, logits, sqnr_db, transformers_logits
from hub import download
from programs import ROOT, tool_json
from safetensors.numpy import load_file
from tokenizers import Tokenizer

LARGE = pytest.mark.skipif(
    not os.environ.get("REQUANT_LARGE_MODELS"),
    reason="a download of half a gigabyte; set REQUANT_LARGE_MODELS=1",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "matrix"),
    [
        ("timm/resnet18.a1_in1k", "fc.weight"),
        ("openai/whisper-tiny", "model.encoder.layers.0.fc1.weight"),
        pytest.param("openai-community/gpt2", "h.0.attn.c_attn.weight", marks=LARGE),
        pytest.param("google-bert/bert-base-uncased", "bert.pooler.dense.weight", marks=LARGE),
    ],
)
def test_every_tensor_is_converted_or_carried(tmp_path, repository, matrix):
    source = download(repository, "config.json", "model.safetensors")
    out = convert(source, tmp_path / "out")
    assert tool_json("verify", out, "--source", source, "--min-sqnr", 30)["ok"]

    original, decoded = load_file(source / "model.safetensors"), decoder.decode(out)
    entries = decoder.load_manifest(out)["tensors"]
    assert sorted(decoded) == sorted(original)
    assert entries[matrix]["encoding"] == "int8:g128"
    for name, tensor in original.items():
        tensor = tensor.T if entries[name]["stored"].get("transposed") else tensor
        assert decoded[name].shape == tensor.shape
        if entries[name]["sqnr_db"] is None:
            np.testing.assert_array_equal(decoded[name], tensor.astype(np.float32), name)
        else:
            assert sqnr_db(tensor, decoded[name]) > 30, name


@pytest.mark.slow
@LARGE
def test_the_real_gpt2_gives_transformers_logits():
    """Its logits reach 338. Later in this text, transformers is itself 4e-3 from its own f64."""
    source = download("openai-community/gpt2", "config.json", "tokenizer.json", "model.safetensors")
    text = (ROOT / "fixtures" / "demo.txt").read_text()
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids[:500]
    error = np.abs(logits(source, tokens, "reference") - transformers_logits(source, tokens)).max()
    print(f"{len(tokens)} tokens: {error:.2g}")
    assert error < 1e-3
