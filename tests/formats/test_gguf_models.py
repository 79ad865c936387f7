"""A GGUF is the model that it was made from: its tensors, its config and its tokenizer."""

import gguf
import numpy as np
import pytest
from checkpoints import (
    by_name,
    convert,
    gaussian,
    library_values,
    logits,
    random_tokens,
    read_json,
    run,
    transformers_logits,
)
from programs import tool, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_gguf import (
    blocks_of,
    quantized,
    tokenizer_metadata,
    translate,
    write_from_hf,
    write_gguf,
)
from fixtures.tiny_models import FAMILIES, write_model
from fixtures.tiny_tokenizers import CORPUS, write_tokenizer

TOKENS = random_tokens(40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
TEXT = CORPUS[:600] + " it'S 1234567 cafe\u0301 中文<think>\n\n  <|im_end|><|eot_id|> "


def assert_same_tensors(ours, theirs, tolerance=0):
    assert sorted(ours) == sorted(theirs)
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, 0, tolerance, err_msg=name, strict=True)


def stored_bytes(path):
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", {}),
        ("qwen3", {"rope_scaling": YARN}),
        ("qwen3_moe", {"mlp_only_layers": []}),
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"linear_num_value_heads": 2}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_runs_as_its_source_does(tmp_path, family, settings):
    write_model(tmp_path / "hf", family, **settings)
    path = write_from_hf(tmp_path / "hf", tmp_path / "a.gguf")
    values = library_values(path)
    values.pop("rope_freqs.weight", None)
    # Adding one and taking the exponential both round.
    assert_same_tensors(values, library_values(tmp_path / "hf"), 1e-6 * ("3_5" in family))
    expected = logits(tmp_path / "hf", TOKENS, "reference")
    for model in (path, convert(path, tmp_path / "out", "--rule", "*=keep")):
        assert np.abs(logits(model, TOKENS, "reference") - expected).max() < 1e-4


def test_stored_name_gives_the_stored_order(source, tmp_path):
    path, out = write_from_hf(source, tmp_path / "a.gguf"), tmp_path / "q.npy"
    tool("inspect", path, "--tensor", "blk.0.attn_q.weight", "--out", out)
    assert np.array_equal(np.load(out), translate(source)[0]["blk.0.attn_q.weight"])


@pytest.mark.parametrize(("kind", "encoding"), [("Q8_0", "int8:g32"), ("Q4_0", "int4:g32")])
def test_quantized_model_carries_over_and_runs(tmp_path, kind, encoding):
    write_model(tmp_path / "hf", "llama", hidden_size=96, intermediate_size=160, head_dim=32)
    path = write_from_hf(tmp_path / "hf", tmp_path / "a.gguf", kind=kind)
    out = convert(path, tmp_path / "out", "--rule", f"*={encoding}")
    assert_same_tensors(library_values(out), library_values(path))
    assert np.array_equal(logits(path, TOKENS, "cpu"), logits(out, TOKENS, "cpu"))


def test_fused_attention(tmp_path):
    write_model(tmp_path / "hf", "llama", attention_bias=True, rope_scaling=None)
    tensors, metadata, architecture = translate(tmp_path / "hf")
    for kind in ("weight", "bias"):
        pieces = [tensors.pop(f"blk.1.attn_{letter}.{kind}") for letter in "qkv"]
        tensors[f"blk.1.attn_qkv.{kind}"] = np.concatenate(pieces)
    path = write_gguf(tmp_path / "a.gguf", tensors, metadata, architecture)
    assert_same_tensors(library_values(path), library_values(tmp_path / "hf"))
    assert tool_json("inspect", path)["bytes"] == stored_bytes(path)


DELTA_NET = {".block_count": 1, ".ssm.group_count": 2, ".ssm.time_step_rank": 6}


@pytest.mark.parametrize(("size", "encoding"), [(32, "gguf:Q8_0"), (16, "f32")])
def test_value_heads_in_quantized_columns(tmp_path, size, encoding):
    stored = quantized("Q8_0", gaussian(5, 6 * size))
    metadata = DELTA_NET | {".ssm.inner_size": 6 * size}
    path = write_gguf(tmp_path / "a.gguf", {"blk.0.ssm_out.weight": stored}, metadata, "qwen35")
    heads = gguf.dequantize(stored.data, gguf.GGMLQuantizationType.Q8_0).reshape(5, 6, size)
    expected = heads[:, [0, 2, 4, 1, 3, 5]].reshape(5, -1)
    out = convert(path, tmp_path / "out", "--rule", "*=keep")
    name = "model.layers.0.linear_attn.out_proj.weight"
    assert_same_tensors(library_values(out), {name: expected})
    assert by_name(tool_json("inspect", out)["tensors"])[name]["encoding"] == encoding


def test_fused_scaled_and_extra_tensors(tmp_path):
    rows = {name: gaussian(count, 64, seed=count) for name, count in (("qkvz", 32), ("ba", 12))}
    nvfp4 = np.random.default_rng(0).integers(0x60, size=(3, 8, 36), dtype=np.uint8)
    scales = np.float32([0.5, 0.3, 7])
    tensors = {
        "blk.0.attn_qkv_gate.weight": rows["qkvz"],
        "blk.0.ssm_beta_alpha.weight": rows["ba"],
        "blk.0.ffn_gate_up_exps.weight": blocks_of("NVFP4", nvfp4),
        "blk.0.ffn_gate_up_exps.scale": scales,
        "blk.0.ffn_gate_inp_shexp.weight": gaussian(64),
        "blk.0.novelty.weight": gaussian(3),
        "blk.1.attn_norm.weight": gaussian(64),
        "blk.1.nextn.eh_proj.weight": gaussian(2, 64),
    }
    metadata = DELTA_NET | {".ssm.inner_size": 12, ".block_count": 2, ".nextn_predict_layers": 1}
    path = write_gguf(tmp_path / "a.gguf", tensors, metadata, "qwen35moe")
    heads = np.array([0, 2, 4, 1, 3, 5])
    pairs = (2 * heads[:, None] + [0, 1]).ravel()
    experts = gguf.dequantize(nvfp4, gguf.GGMLQuantizationType.NVFP4) * scales[:, None, None]
    layer = {
        "linear_attn.in_proj_qkv": rows["qkvz"][[*range(8), *(8 + pairs)]],
        "linear_attn.in_proj_z": rows["qkvz"][20 + pairs],
        "linear_attn.in_proj_b": rows["ba"][heads],
        "linear_attn.in_proj_a": rows["ba"][6 + heads],
        "mlp.experts.gate_proj": experts[:, :4],
        "mlp.experts.up_proj": experts[:, 4:],
        "mlp.shared_expert_gate": gaussian(1, 64),
    }
    expected = {f"model.layers.0.{name}.weight": values for name, values in layer.items()} | {
        "blk.0.novelty.weight": gaussian(3),
        "mtp.layers.0.input_layernorm.weight": gaussian(64) - 1,
        "mtp.fc.weight": gaussian(2, 64),
    }
    assert_same_tensors(library_values(path), expected)
    assert tool_json("inspect", path)["bytes"] == stored_bytes(path)


def test_tensor_that_does_not_fit_its_heads(refuse, tmp_path):
    path, tensors = tmp_path / "a.gguf", {"blk.0.attn_q.weight": gaussian(10, 8)}
    refuse(write_gguf(path, tensors, {".attention.head_count": 4}, "llama"), "attn_q", "heads")
    # With no count of heads, the stored order is all that there is.
    assert_same_tensors(library_values(write_gguf(path, tensors, {}, "llama")), tensors)


@pytest.mark.parametrize("divisors", [np.ones(11, np.float32), np.zeros(12, np.float32)])
def test_bad_rope_divisors(source, tmp_path, divisors):
    tensors, *rest = translate(source)
    path = write_gguf(tmp_path / "a.gguf", tensors | {"rope_freqs.weight": divisors}, *rest)
    assert "rope_freqs.weight must hold 12" in tool("run", path, "--tokens", 1, code=3).stderr


def with_tokenizer(source, path, metadata):
    tensors, settings, architecture = translate(source)
    return write_gguf(path, tensors, settings | metadata, architecture)


@pytest.mark.parametrize(
    ("family", "pre"),
    [
        ("llama3", "llama-bpe"),
        ("qwen3", "qwen2"),
        ("deepseek-r1", "deepseek-v3"),
        ("gpt2", "gpt-2"),
    ],
)
def test_tokenizer_and_chat_template(source, tmp_path, family, pre):
    write_tokenizer(source, family)
    path = write_from_hf(source, tmp_path / "a.gguf", pre)
    out = convert(path, tmp_path / "out")
    for options in ([], ["--raw"]):
        ids = [
            tool_json("run", model, "-p", TEXT, "-n", 1, *options)["prompt_tokens"]
            for model in (source, path, out)
        ]
        assert ids[0] == ids[1] == ids[2]
    ours, theirs = (Tokenizer.from_file(str(d / "tokenizer.json")) for d in (out, source))
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.encode(TEXT).ids == theirs.encode(TEXT).ids
    assert ours.decode(list(range(523))) == theirs.decode(list(range(523)))


@pytest.mark.parametrize("pre", ["qwen35", "smollm", "smaug-bpe", "tekken", "gpt-4o", "default"])
def test_other_splittings_read_alike(source, tmp_path, pre):
    out = convert(write_from_hf(source, tmp_path / "a.gguf", pre), tmp_path / "out")
    expected = Tokenizer.from_file(str(out / "tokenizer.json")).encode(TEXT).ids
    assert tool_json("run", out, "-p", TEXT, "--raw", "-n", 1)["prompt_tokens"] == expected


def test_llama_with_experts_is_mixtral(tmp_path):
    tensors = {"blk.0.ffn_up_exps.weight": gaussian(2, 3, 8)}
    path = write_gguf(tmp_path / "a.gguf", tensors, {".expert_count": 2}, "llama")
    assert tool_json("inspect", path)["architecture"] == "mixtral"


def test_every_end_of_turn_stops_generation(source, tmp_path):
    metadata = tokenizer_metadata(source, "llama-bpe")
    tokens, path = metadata["tokenizer.ggml.tokens"], tmp_path / "a.gguf"
    reply = run(with_tokenizer(source, path, metadata), TOKENS, "-n", 5)["tokens"]
    plain_end = tokens.index("<|end_of_text|>")
    ids = {"tokenizer.ggml.eos_token_id": plain_end, "tokenizer.ggml.eom_token_id": reply[2]}
    with_tokenizer(source, path, metadata | ids)
    assert run(path, TOKENS, "-n", 5)["tokens"] == reply[: reply.index(reply[2])]
    stops = read_json(convert(path, tmp_path / "out") / "generation_config.json")["eos_token_id"]
    assert stops == [plain_end, reply[2], tokens.index("<|eot_id|>")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5'"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.merges": [b"\xff a"]}, "UTF-8"),
    ],
)
def test_tokenizer_that_we_cannot_express(source, tmp_path, change, cause):
    metadata = tokenizer_metadata(source, "llama-bpe") | change
    path, out = with_tokenizer(source, tmp_path / "a.gguf", metadata), tmp_path / "out"
    assert cause in tool("convert", path, out).stderr
    assert not (out / "tokenizer.json").exists()
    assert "tokenizer" in tool("verify", out, "--source", path, code=1).stdout
    message = tool("run", path, "-p", "Hi", code=3).stderr
    assert cause in message and "--tokenizer" in message
    assert tool_json("run", path, "-p", "Hi", "-n", 1, "--tokenizer", source)["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_takes_the_side_files(tmp_path, family):
    from transformers import AutoTokenizer

    hf = tmp_path / "hf"
    # GGUF has neither Llama 3's rope settings nor dense layers among sparse ones.
    write_model(hf, family, tokenizer=True, rope_scaling=YARN, mlp_only_layers=[])
    if family == "mistral":  # Nor can it say that no space follows a special token.
        write_tokenizer(hf, "llama2")
    path = write_from_hf(hf, tmp_path / "a.gguf", "llama-bpe" if family == "llama" else "qwen2")
    assert tool_json("verify", path, "--source", hf, "--min-sqnr", 100)["ok"]
    out = convert(path, tmp_path / "out")
    assert tool_json("verify", out, "--source", hf, "--min-sqnr", 19)["ok"]

    (out / "model.safetensors").symlink_to(hf / "model.safetensors")
    assert np.array_equal(transformers_logits(out, TOKENS), transformers_logits(hf, TOKENS))
    turn = [{"role": "user", "content": TEXT}]
    ours, theirs = (AutoTokenizer.from_pretrained(d).apply_chat_template(turn) for d in (out, hf))
    assert ours["input_ids"] == theirs["input_ids"]
