"""Mixture-of-experts and hybrid models on the reference and cpu back ends."""

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    by_name,
    convert,
    logits,
    random_tokens,
    read_json,
    run,
    split_safetensors,
    transformers_logits,
    update_json,
    write_tensors,
)
from programs import ISAS, tool, tool_json

from fixtures.tiny_models import write_json, write_model

TOKENS = random_tokens(230)
HYBRID = "qwen3_5_moe_text"
MODELS = {
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe unnormalized": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": []}),
    "qwen3_moe sparse step": ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5 tied biases": ("qwen3_5_text", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3_5_moe": (HYBRID, {}),
    "qwen3_5_moe wide": (HYBRID, {"linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    family, overrides = MODELS[request.param]
    write_model(tmp_path / "model", family, **overrides)
    return tmp_path / "model"


@pytest.fixture
def hybrid(tmp_path):
    write_model(tmp_path / "hybrid", HYBRID)
    return tmp_path / "hybrid"


def assert_close(actual, expected, limit):
    """Where two experts all but tie, rounding picks the other, so a few positions may stray."""
    errors = np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)
    assert np.quantile(errors, 0.75) < limit
    assert errors.mean() < 0.05


@pytest.mark.slow
def test_reference_matches_transformers(model):
    expected = transformers_logits(model, TOKENS)
    assert expected.std() > 1
    np.testing.assert_allclose(logits(model, TOKENS, "reference"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("isa", ISAS)
def test_cpu_matches_reference(model, isa):
    actual = logits(model, TOKENS, "cpu", env={"REQUANT_ISA": isa})
    assert_close(actual, logits(model, TOKENS, "reference"), 1e-5)


@pytest.mark.parametrize("preset", ["mixed", "int4", "fp8", "unary"])
def test_cpu_matches_reference_when_quantized(hybrid, tmp_path, preset):
    out = convert(hybrid, tmp_path / "out", "--preset", preset)
    expected = logits(out, TOKENS, "reference")
    # Only the SIMD kernels round their inputs to int8.
    assert_close(logits(out, TOKENS, "cpu", env={"REQUANT_ISA": "scalar"}), expected, 1e-5)
    assert_close(logits(out, TOKENS, "cpu"), expected, 2e-2)
    tool("verify", out, "--source", hybrid, "--kernels", "--device", "cpu", "--min-sqnr", 19)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_decoding_agrees_with_prefill(model, device):
    generated = run(model, TOKENS[:5], "--device", device, "-n", 130)["tokens"]
    rows = logits(model, TOKENS[:5] + generated[:-1], device)[4:]
    assert len(set(generated)) > 3
    assert np.max(rows.max(axis=-1) - rows[np.arange(130), generated]) < 1e-2


def test_mixed_preset(hybrid, tmp_path):
    tensors = by_name(tool_json("convert", hybrid, tmp_path / "out")["tensors"])
    expected = {
        "mlp.experts.up_proj": "int4:g64",
        "mlp.shared_expert.up_proj": "int8:g128",
        "linear_attn.in_proj_qkv": "int8:g128",
        "linear_attn.in_proj_a": "bf16",
        "linear_attn.conv1d": "bf16",
        "mlp.gate": "bf16",
        "mlp.shared_expert_gate": "bf16",
    }
    assert {
        name: tensors[f"model.layers.0.{name}.weight"]["encoding"] for name in expected
    } == expected


@pytest.mark.parametrize("form", ["stacked", "fused", "wrapped"])
def test_forms_of_one_model_give_the_same_logits(tmp_path, form):
    tensors = write_model(tmp_path, HYBRID)
    expected = logits(tmp_path, TOKENS[:20], "reference")
    for layer in range(3):
        prefix = f"model.layers.{layer}.mlp.experts"
        stacks = {
            name: np.stack([tensors.pop(f"{prefix}.{e}.{name}_proj.weight") for e in range(7)])
            for name in ("gate", "up", "down")
        }
        if form == "stacked":
            tensors |= {f"{prefix}.{name}_proj.weight": stack for name, stack in stacks.items()}
        else:
            tensors[f"{prefix}.gate_up_proj"] = np.concatenate([stacks["gate"], stacks["up"]], 1)
            tensors[f"{prefix}.down_proj"] = stacks["down"]
    if form == "wrapped":
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
        tensors["model.visual.blocks.0.attn.qkv.weight"] = np.ones((9, 3), np.float32)
        text_config = read_json(tmp_path / "config.json")
        write_json(
            tmp_path / "config.json", {"model_type": "qwen3_5_moe", "text_config": text_config}
        )
    write_tensors(tmp_path, tensors)
    np.testing.assert_array_equal(logits(tmp_path, TOKENS[:20], "reference"), expected)


def test_experts_from_another_checkpoint(hybrid, tmp_path, source):
    out = convert(hybrid, tmp_path / "out")
    kept = convert(hybrid, tmp_path / "kept", "--rule", "*.experts.*=keep")
    expected = logits(kept, TOKENS[:20], "cpu")
    assert not np.array_equal(logits(out, TOKENS[:20], "cpu"), expected)
    np.testing.assert_array_equal(
        logits(out, TOKENS[:20], "cpu", "--experts-from", hybrid), expected
    )

    write_model(tmp_path / "other", HYBRID, moe_intermediate_size=44)
    options = ["--tokens", 1, "--experts-from"]
    assert "[7, 44, 150]" in tool("run", out, *options, tmp_path / "other", code=3).stderr
    assert (
        "no tensor model.layers.0.mlp.experts" in tool("run", out, *options, source, code=3).stderr
    )
    assert "no routed experts" in tool("run", source, *options, hybrid, code=2).stderr


@pytest.mark.parametrize(("ram", "resident"), [("1kB", 1), ("820kB", 4)])
def test_experts_past_the_memory_are_read_on_demand(hybrid, tmp_path, ram, resident):
    out = convert(hybrid, tmp_path / "out")
    options = ["--device", "cpu", "--context", 256]
    warning = tool("run", out, "--tokens", 1, "-n", 1, "--ram", ram, *options).stderr
    assert f"holds {resident} of each layer's 7 experts" in warning
    np.testing.assert_array_equal(
        logits(out, TOKENS, "cpu", "--ram", ram, "--context", 256), logits(out, TOKENS, "cpu")
    )
    expected = run(out, TOKENS[:9], "-n", 60, *options)["tokens"]
    assert run(out, TOKENS[:9], "-n", 60, "--ram", ram, *options)["tokens"] == expected


@pytest.mark.parametrize("options", [["reference"], ["cpu"], ["cpu", "--ram", "1kB"]])
def test_a_damaged_expert_is_refused_even_if_unused(hybrid, tmp_path, options):
    out = convert(hybrid, tmp_path / "out")
    name = "model.layers.2.mlp.experts.down_proj.weight"
    header, start = split_safetensors(out / "layer02.safetensors")
    content = bytearray((out / "layer02.safetensors").read_bytes())
    content[start + header[f"{name}.q4"]["data_offsets"][1] - 1] ^= 1
    (out / "layer02.safetensors").write_bytes(content)
    result = tool("run", out, "--tokens", 1, "--device", *options, code=3)
    assert f"{name} is damaged" in result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention", "x"]}, "sliding_attention"),
        ({"layer_types": ["linear_attention"]}, "each layer"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ({"num_experts": ABSENT}, "num_experts"),
        ({"linear_num_key_heads": 4}, "must divide"),
        ({"partial_rotary_factor": 0.3}, "must be even"),
    ],
)
def test_configs_that_cannot_run(hybrid, changes, message):
    update_json(hybrid / "config.json", **changes)
    assert message in tool("run", hybrid, "--tokens", 1, code=3).stderr
