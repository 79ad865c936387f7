"""Drama 3 as it is released, and as drama-rs really writes it."""

import numpy as np
import pytest
from checkpoints import (
    contents,
    convert,
    export,
    gaussian,
    logits,
    random_tokens,
    read_json,
    update_json,
)
from programs import tool, tool_json
from quantized import listing
from safetensors.numpy import load_file, save_file

from fixtures.drama_models import head_tokens, to_drama
from fixtures.hybrid_models import write_hybrid
from fixtures.quantized_models import to_block_fp8

TOKENS = random_tokens(20)
TOWER = {"codebook_emb": "int8", "t0.tok_emb": "int8", "heads": "int8", "t0.qkv": "int4"}
SWITCHES = {
    "attn_output_gate": True,
    "use_qk_norm": True,
    "layernorm_zero_centered_gamma": True,
    "shared_expert_gate": True,
    "rotary_interleaved": False,
}


@pytest.fixture
def fp8(tmp_path):
    """The same weights as a Qwen3.5-MoE."""
    write_hybrid(
        tmp_path / "floats", tokenizer=True, linear_key_head_dim=32, linear_value_head_dim=32
    )
    to_block_fp8(tmp_path / "floats", tmp_path / "fp8")
    return tmp_path / "fp8"


@pytest.fixture
def original(fp8, tmp_path):
    directory = tmp_path / "original"
    to_block_fp8(tmp_path / "floats", directory)
    config = read_json(directory / "config.json")
    settings = config.pop("quantization_config") | {"quant_method": "bsgemm-moe"}
    (directory / "config.json").unlink()
    update_json(
        directory / "config.json",
        model_type="fish_omni",
        architectures=["FishOmniModel"],
        text_config=config | SWITCHES | {"model_type": "fish_omni_text"},
        quantization_config=settings,
    )
    return directory


@pytest.fixture
def drama(fp8, tmp_path):
    directory = tmp_path / "drama"
    to_drama(tmp_path / "floats", directory)
    ids = np.array(head_tokens(read_json(directory / "drama.json")["config"]), np.int32)
    path = directory / "globals.safetensors"
    save_file(load_file(path) | {"lm_head_cand_ids": ids}, path)
    save_file({name: gaussian(40, 192) for name in TOWER}, directory / "tower.safetensors")
    save_file({"decoder.weight": gaussian(8, 8)}, directory / "codec.safetensors")
    return directory


def drop_experts(directory):
    for path in directory.glob("layer*.safetensors"):
        tensors = load_file(path)
        routed = ("moe.gate_up.", "moe.down.")
        save_file({n: t for n, t in tensors.items() if not n.startswith(routed)}, path)


def test_the_original_runs_as_its_backbone(original, fp8, tmp_path):
    expected = logits(fp8, TOKENS, "reference")
    for model in (original, convert(original, tmp_path / "kept", "--rule", "*=keep")):
        np.testing.assert_array_equal(logits(model, TOKENS, "reference"), expected)
    export(original, tmp_path / "model.gguf", "gguf")


def test_the_codec_is_carried_and_tables_are_no_projections(drama, tmp_path):
    out = convert(drama, tmp_path / "out", "--preset", "int4")
    assert contents(out)["codec.safetensors"] == contents(drama)["codec.safetensors"]
    assert {name: listing(out)[name]["encoding"][:4] for name in TOWER} == TOWER
    assert tool_json("verify", out, "--source", drama)["ok"]
    assert np.isfinite(logits(out, TOKENS, "cpu")).any()


def test_dense_only_takes_its_experts_from_the_original(drama, original, tmp_path):
    expected = logits(drama, TOKENS, "reference", "--experts-from", original)
    assert not np.array_equal(logits(drama, TOKENS, "reference"), expected)
    drop_experts(drama)
    update_json(drama / "drama.json", dense_only=True)
    for model in (drama, convert(drama, tmp_path / "kept", "--rule", "*=keep")):
        actual = logits(model, TOKENS, "reference", "--experts-from", original)
        np.testing.assert_array_equal(actual, expected)
        assert "--experts-from" in tool("run", model, "--tokens", 1, code=3).stderr


def test_missing_experts_that_nothing_explains(refuse, drama):
    drop_experts(drama)
    refuse(drama, "dense_only")
