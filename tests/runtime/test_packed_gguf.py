"""The cpu back end runs GGUF's types packed, and agrees with f32 weights that gguf-py decoded."""

import gguf
import numpy as np
import pytest
from checkpoints import by_name, convert, logits, random_tokens
from programs import ISAS, tool, tool_json
from safetensors.numpy import load_file

from fixtures.tiny_gguf import blocks_of, translate, write_gguf
from fixtures.tiny_models import write_model

TYPES = "Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS Q4_0 Q4_1 Q5_0 Q5_1 Q8_0"
TOKENS = random_tokens(23)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The vocabulary ends in a part of a panel."""
    directory = tmp_path_factory.mktemp("mixture")
    widths = {"hidden_size": 256, "moe_intermediate_size": 256}
    heads = {"num_attention_heads": 4, "head_dim": 64}
    write_model(directory, "qwen3_moe", **widths, **heads, num_experts=4, mlp_only_layers=[])
    return translate(directory)


def encoded(matrices, kind, work):
    """The blocks of each, by our encoder, since gguf-py has none for most of these types."""
    rows = {f"w{i}": values.reshape(-1, values.shape[-1]) for i, values in enumerate(matrices)}
    out = convert(write_gguf(work / "rows.gguf", rows), work / "rows", "--rule", f"*=gguf:{kind}")
    parts = load_file(out / "globals.safetensors")
    return [parts[f"w{i}.blocks"].reshape(*m.shape[:-1], -1) for i, m in enumerate(matrices)]


@pytest.fixture(scope="module", params=TYPES.split())
def models(request, mixture, tmp_path_factory):
    """The type's name, a GGUF of that type, and one of the same values in f32."""
    kind, work = request.param, tmp_path_factory.mktemp(request.param)
    tensors, *description = mixture
    names = [name for name, values in tensors.items() if values.ndim > 1 and "_inp" not in name]
    data = dict(zip(names, encoded([tensors[name] for name in names], kind, work), strict=True))
    blocks = {name: blocks_of(kind, data[name]) for name in names}
    floats = {name: gguf.dequantize(data[name], gguf.GGMLQuantizationType[kind]) for name in names}
    return (
        kind,
        write_gguf(work / "packed.gguf", tensors | blocks, *description),
        write_gguf(work / "floats.gguf", tensors | floats, *description),
    )


def test_logits(models):
    _, packed, floats = models
    expected = logits(floats, TOKENS, "reference")
    for isa in ISAS:
        actual = logits(packed, TOKENS, "cpu", env={"REQUANT_ISA": isa})
        errors = np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)
        # Only the SIMD kernels round their inputs. Where two experts all but tie, either may win.
        assert np.quantile(errors, 0.75) < (1e-5 if isa == "scalar" else 5e-3), isa


def test_a_directory_and_paged_experts_give_the_same_logits(models, tmp_path):
    _, packed, _ = models
    directory = convert(packed, tmp_path / "out", "--rule", "*=keep")
    np.testing.assert_array_equal(
        logits(directory, TOKENS, "cpu", "--ram", "1kB"), logits(packed, TOKENS, "cpu")
    )


def test_memory_for_the_file_and_the_cache_holds_every_expert(models):
    _, packed, _ = models
    options = ["--tokens", 1, "-n", 1, "--device", "cpu", "--context", 4]
    cache = 2 * 2 * 2 * 2 * 64 * 4
    assert (
        "warning"
        not in tool("run", packed, *options, "--ram", packed.stat().st_size + cache).stderr
    )


def test_verify_checks_the_kernels(models):
    kind, packed, _ = models
    report = tool_json("verify", packed, "--kernels", "--device", "cpu")
    kernels = by_name(report["kernels"])
    assert kernels[f"dequantize gguf:{kind}"]["error"] == 0
    # Products in f32 would be a million times closer.
    assert 1e-6 < kernels[f"matvec gguf:{kind}"]["error"] < 2e-4
    assert 1e-6 < kernels[f"matmul gguf:{kind}"]["error"] < 2e-4
