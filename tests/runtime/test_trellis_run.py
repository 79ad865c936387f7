"""Trellis codes on the cpu back end and the emulated GPU, whole and damaged."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from checkpoints import (
    TRELLISES,
    by_name,
    convert,
    logits,
    random_tokens,
    read_json,
    split_safetensors,
)
from programs import ISAS, driver, emulated, tool, tool_json

from fixtures.tiny_models import write_json, write_model

TOKENS = [token % 37 for token in random_tokens(11)]

# Every expert takes every token, so that no near tie sends one elsewhere.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": []}
MODELS = {
    "llama": {"hidden_size": 70, "intermediate_size": 300, "head_dim": 10},
    "gpt2": {"n_embd": 70, "n_inner": 45},
    "qwen3_moe": {"hidden_size": 40, "moe_intermediate_size": 130, "head_dim": 10} | EXPERTS,
    "qwen3_5_text": {"hidden_size": 40, "intermediate_size": 45},
}


def make_model(directory, family, encoding):
    """The tables too, so that single rows are looked up. GPT-2 loads a matrix in slices."""
    write_model(directory / "source", family, vocab_size=37, **MODELS[family])
    rules = ["--rule", f"*.weight={encoding}", "--rule", "*.gate.weight=keep"]
    rules = rules if family == "qwen3_moe" else rules[:2]
    return convert(directory / "source", directory / "model", *rules)


@pytest.fixture(
    scope="module",
    params=[*zip(["gpt2", "qwen3_5_text", "qwen3_moe", "llama", "llama"], TRELLISES, strict=True)],
    ids="-".join,
)
def model(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), *request.param)


def error_of(actual, expected):
    return np.max(np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1))


def one_by_one(model, device, **options):
    path = model.parent / "logits"
    path.unlink(missing_ok=True)
    driver("token_logits", model, device, path, *TOKENS, **options)
    return np.fromfile(path, np.float32).reshape(len(TOKENS), -1)


def test_logits_are_the_references(model):
    expected = logits(model, TOKENS, "reference")
    for isa in ISAS:
        limit = 1e-5 if isa == "scalar" else 2e-2  # only the SIMD kernels round their inputs
        env = {"REQUANT_ISA": isa}
        assert error_of(logits(model, TOKENS, "cpu", "--threads", 3, env=env), expected) < limit
        assert error_of(one_by_one(model, "cpu", env=env), expected) < limit
    assert error_of(one_by_one(model, "cuda", env=emulated()), expected) < 1e-5
    assert error_of(logits(model, TOKENS, "cuda", env=emulated()), expected) < 2e-3


def test_they_run_packed_in_the_memory_that_was_planned(model):
    prompt = [model, "--tokens", 1, "-n", 1, "--device"]
    on_gpu = tool("run", *prompt, "cuda", env=emulated(peak=1)).stderr
    planned = tool_json("inspect", model, "--vram", "1GB")["placement"]["device_bytes"]
    assert f"a peak of {planned} bytes" in on_gpu
    assert "no kernel" not in on_gpu + tool("run", *prompt, "cpu").stderr


def test_verify_passes_the_kernels(model):
    kernels = by_name(tool_json("verify", model, "--kernels", "--device", "cpu")["kernels"])
    assert sum("trellis" in name for name in kernels) == 4
    assert all(each["error"] <= each["tolerance"] for each in kernels.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "gemma4", "phi3"])
def test_latents_biased_experts_and_fused_matrices(tmp_path, family):
    """Where two experts all but tie, rounding picks the other, so this goes by the median."""
    every_expert = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    write_model(tmp_path / "source", family, **(every_expert if family == "deepseek_v3" else {}))
    model = convert(tmp_path / "source", tmp_path / "model", "--preset", "trellis5")
    expected = logits(model, TOKENS, "reference")
    for actual, limit in [
        (logits(model, TOKENS, "cpu", env={"REQUANT_ISA": "scalar"}), 1e-5),
        (one_by_one(model, "cuda", env=emulated()), 1e-5),
        (logits(model, TOKENS, "cuda", env=emulated()), 2e-3),
    ]:
        assert np.median([error_of(*pair) for pair in zip(actual, expected, strict=True)]) < limit


def test_paged_experts_give_the_same_logits(tmp_path):
    model = make_model(tmp_path, "qwen3_moe", "trellis5")
    paged = logits(model, TOKENS, "cpu", "--ram", "1kB")
    np.testing.assert_array_equal(paged, logits(model, TOKENS, "cpu"))


PARTS = [".streams", ".row_scales", ".column_scales"]


def spoil(model, part, fill):
    """Overwrites that part of every tensor, and gives the manifest that would pass for it."""
    manifest = read_json(model / "manifest.json")
    for path in model.glob("*.safetensors"):
        (header, start), content = split_safetensors(path), bytearray(path.read_bytes())
        for key in (key for key in header if key.endswith(part)):
            first, end = (start + offset for offset in header[key]["data_offsets"])
            content[first:end] = fill(end - first)
            hashes = manifest["tensors"][key.removesuffix(part)]["xxh3"]
            hashes[PARTS.index(part)] = xxhash.xxh3_64_hexdigest(content[first:end])
        path.write_bytes(content)
        manifest["files"][path.name]["xxh3"] = xxhash.xxh3_64_hexdigest(content)
    return manifest


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", "trellis6")


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    "fill",
    [np.random.default_rng(0).bytes, bytes, lambda size: b"\x80\x7f" * (size // 2)],
    ids=["random", "zeros", "infinities"],
)
def test_damage_is_caught_and_under_new_hashes_harmless(mixture, tmp_path, part, fill):
    model, source = shutil.copytree(mixture, tmp_path / "model"), mixture.parent / "source"
    forged = spoil(model, part, fill)
    prompt = ["--tokens", "1,2,3", "-n", 2, "--json", "--device"]
    assert "is damaged" in tool("verify", model, code=1).stdout
    assert "is damaged" in tool("run", model, *prompt, "cpu", code=3).stderr

    write_json(model / "manifest.json", forged)
    for device in ("reference", "cpu", "cuda"):
        result = tool("run", model, *prompt, device, code=None, env=emulated())
        assert result.returncode == 0 or "not finite" in json.loads(result.stdout)["error"]
    assert tool("verify", model, "--source", source, code=None).returncode in (0, 1)
    rules = ["--rule", "*=keep", "--rule", "*.0.self_attn.k_proj.weight=trellis5"]
    again = tool("convert", model, tmp_path / "again", *rules, code=None)
    assert again.returncode == 0 or " holds " in again.stderr
