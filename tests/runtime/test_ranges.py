"""Activations far from the usual sizes, on the cpu back end and in calibration."""

import re

import numpy as np
import pytest
from checkpoints import convert, logits, random_tokens, run, write_tensors
from programs import ISAS, tool_json

from fixtures.tiny_models import write_model

TOKENS = random_tokens(41)
ALL, CHANNEL = np.s_[:], 5

# A close choice of experts, or a narrow delta net, would make more noise than the faults sought.
ALL_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3}
CALM = {
    "llama": {},
    "qwen3_moe": ALL_EXPERTS,
    "qwen3_5_moe_text": ALL_EXPERTS | {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
}


def write_scaled(directory, family, gains):
    """Each gain is a pattern of names, an index into those tensors, and a factor."""
    tensors = write_model(directory, family, tokenizer=True, dtype=np.float32, **CALM[family])
    for pattern, index, factor in gains:
        names = [name for name in tensors if re.search(pattern, name)]
        assert names
        for name in names:
            tensors[name][index] *= factor
    return write_tensors(directory, tensors)


def assert_cpu_follows_reference(model, share):
    expected = logits(model, TOKENS, "reference")
    assert expected.std() > 1
    for isa in ISAS:
        for length in (1, len(TOKENS)):
            actual = logits(model, TOKENS[:length], "cpu", env={"REQUANT_ISA": isa})
            errors = np.sum((actual - expected[:length]) ** 2, axis=-1)
            assert np.max(errors / np.sum(expected[:length] ** 2, axis=-1)) < share

    greedy = ["--device", "cpu", "--temperature", 0, "-n", 20]
    decoded = run(model, TOKENS[:5], *greedy)["tokens"]
    scores = logits(model, TOKENS[:5] + decoded[:-1], "reference")[4:]
    assert np.mean(scores.max(axis=1) - scores[np.arange(len(decoded)), decoded]) < 0.05


# What makes a channel, and what reads it. Their product stays as it was.
OUTLIERS = {
    "attention": ("llama", r"input_layernorm", r"[qkv]_proj"),
    "its output": ("llama", r"v_proj", r"o_proj"),
    "block": ("llama", r"post_attention", r"(gate|up)_proj"),
    "its down": ("llama", r"up_proj", r"down_proj"),
    "head": ("llama", r"model\.norm", r"lm_head"),
    "experts": ("qwen3_moe", r"post_attention", r"(gate|up)_proj|mlp\.gate\."),
    "their down": ("qwen3_moe", r"up_proj", r"down_proj"),
    "shared expert": ("qwen3_5_moe_text", r"shared_expert\.up", r"shared_expert\.down"),
}


@pytest.mark.parametrize("encoding", ["int8", pytest.param("int4:sym", marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", OUTLIERS)
def test_an_outlier_channel_spares_its_neighbours(tmp_path, place, encoding):
    family, maker, reader = OUTLIERS[place]
    # A value's channel reaches each of the three heads that share it.
    columns = np.s_[:, CHANNEL:72:24] if maker == "v_proj" else np.s_[:, CHANNEL]
    gains = [(maker, CHANNEL, 1000), (reader, columns, 1e-3)]
    source = write_scaled(tmp_path / "source", family, gains)
    model = convert(source, tmp_path / "out", "--rule", f"*_proj*={encoding}")
    assert_cpu_follows_reference(model, 5e-3)


CACHED = {"keys": ("k_proj", "q_proj"), "values": ("v_proj", "o_proj")}


@pytest.mark.parametrize("size", [1e6, 1e12, 1e-9])
@pytest.mark.parametrize("cached", CACHED)
def test_keys_and_values_beyond_f16(tmp_path, cached, size):
    maker, reader = CACHED[cached]
    model = write_scaled(tmp_path, "llama", [(maker, ALL, size), (reader, ALL, 1 / size)])
    assert_cpu_follows_reference(model, 1e-5)


def calibrated_kl(source, *options):
    text = source.parent / "text.txt"
    text.write_text(" ".join(map(str, random_tokens(400))))
    recipe = ["--preset", "int4", "--calibrate", text, "--context", 128, *options]
    model = convert(source, source.parent / "out", "--force", *recipe)
    gates = ["--source", source, "--text", text, "--max-tokens", 128, "--device", "cpu"]
    return tool_json("verify", model, *gates)["model"]["kl_mean"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e5, 1e9])
@pytest.mark.parametrize("cached", CACHED)
def test_calibrating_with_keys_and_values_beyond_f16(tmp_path, cached, size):
    maker, reader = CACHED[cached]
    kept = ["--rule", f"*{reader}*=keep"]  # f16 scales are too coarse for its small weights
    usual = calibrated_kl(write_scaled(tmp_path / "usual", "llama", []), *kept)
    gains = [(maker, ALL, size), (reader, ALL, 1 / size)]
    assert calibrated_kl(write_scaled(tmp_path / "large", "llama", gains), *kept) < 1.3 * usual


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "largest"), [("int4", 65400), ("int8", 127 * 65400)])
def test_calibration_moves_no_weight_past_what_its_scales_hold(tmp_path, encoding, largest):
    source = tmp_path / "source"
    tensors = write_model(source, "llama", tokenizer=True, dtype=np.float32)
    for name in tensors:
        if "v_proj" in name:
            tensors[name] = np.clip(tensors[name] * 8, -1, 1) * largest
        elif "o_proj" in name:
            tensors[name] *= 8**-1 / largest
    rules = ["--rule", f"*v_proj*={encoding}", "--rule", "*o_proj*=keep"]
    assert calibrated_kl(write_tensors(source, tensors), *rules) < 0.1
    listed = tool_json("inspect", tmp_path / "out")["tensors"]
    assert all(t["encoding"].startswith(encoding) for t in listed if "v_proj" in t["name"])
