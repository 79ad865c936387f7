"""Real checkpoints of architectures that are not run still convert and verify."""

import os

import decoder
import numpy as np
import pytest
from checkpoints import convert, sqnr_db
from hub import download
from programs import tool_json
from safetensors.numpy import load_file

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
