"""The cpu back end runs the encodings that came after 0.1.0 packed, experts and tables too."""

import numpy as np
import pytest
from checkpoints import LATER_ENCODINGS, by_name, encode, logits, random_tokens
from programs import ISAS, tool, tool_json

from fixtures.tiny_models import write_model

TOKENS = random_tokens(23)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Every expert takes every token, so that no near tie sends one elsewhere."""
    directory = tmp_path_factory.mktemp("mixture")
    widths = {"hidden_size": 96, "moe_intermediate_size": 160, "head_dim": 32}
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "mlp_only_layers": []}
    write_model(directory, "qwen3_moe", **widths, **experts)
    return directory


@pytest.fixture(scope="module", params=LATER_ENCODINGS)
def model(request, mixture, tmp_path_factory):
    tables = [f"--rule=*{name}.weight={request.param}" for name in ("embed_tokens", "lm_head")]
    return encode(mixture, tmp_path_factory.mktemp("model") / "out", request.param, *tables)


def test_logits_are_the_references(model):
    expected = logits(model, TOKENS, "reference")
    for isa in ISAS:
        actual = logits(model, TOKENS, "cpu", env={"REQUANT_ISA": isa})
        errors = np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)
        # Only the SIMD kernels round their inputs.
        assert errors.max() < (1e-5 if isa == "scalar" else 2.5e-3), isa
    assert "no kernel" not in tool("run", model, "--tokens", 1, "-n", 1, "--device", "cpu").stderr


def test_paged_experts_give_the_same_logits(model):
    paged = logits(model, TOKENS, "cpu", "--ram", "1kB")
    np.testing.assert_array_equal(paged, logits(model, TOKENS, "cpu"))


def test_verify_passes_the_kernels(model):
    kernels = by_name(tool_json("verify", model, "--kernels", "--device", "cpu")["kernels"])
    assert kernels and all(each["error"] <= each["tolerance"] for each in kernels.values())
