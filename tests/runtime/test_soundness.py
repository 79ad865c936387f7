"""A broken model is refused before anything is written, and a sound one never is."""

import os
import shutil

import numpy as np
import pytest
import xxhash
from checkpoints import (
    ABSENT,
    EMBEDDING,
    HEAD,
    UP,
    contents,
    convert,
    export,
    gaussian,
    logits,
    random_tokens,
    read_json,
    update_json,
    write_tensors,
)
from programs import tool, tool_json
from quantized import assert_values
from safetensors.numpy import load_file, save_file

from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import write_json, write_model, write_weights

TOKENS = random_tokens(12)
KEY = "model.layers.1.self_attn.k_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"


def edit_tensors(source, changes):
    tensors = load_file(source / "model.safetensors") | changes
    write_tensors(source, {name: t for name, t in tensors.items() if t is not ABSENT})


def shrink_vocabulary(source):
    tensors = load_file(source / "model.safetensors")
    edit_tensors(source, {name: tensors[name][:300] for name in (EMBEDDING, HEAD)})
    update_json(source / "config.json", vocab_size=300)


def add_token(source, content):
    rows = read_json(source / "config.json")["vocab_size"]
    update_json(source / "tokenizer_config.json", added_tokens_decoder={rows: {"content": content}})


def drop_prefix(source):
    tensors = load_file(source / "model.safetensors")
    write_tensors(source, {name.removeprefix("model."): t for name, t in tensors.items()})


DAMAGES = {
    "untied with no head": (lambda s: edit_tensors(s, {HEAD: ABSENT}), "tie_word_embeddings"),
    "a missing projection": (lambda s: edit_tensors(s, {KEY: ABSENT}), KEY),
    "an empty projection": (lambda s: edit_tensors(s, {KEY: gaussian(0)}), KEY),
    "a misshapen projection": (lambda s: edit_tensors(s, {UP: gaussian(150, 203)}), UP),
    "a layer too few": (lambda s: update_json(s / "config.json", num_hidden_layers=9), "layers."),
    "missing biases": (lambda s: update_json(s / "config.json", attention_bias=True), "bias"),
    "more tokens than rows": (shrink_vocabulary, "300 rows"),
    "a token added without a row": (lambda s: add_token(s, "<|tool|>"), "rows"),
    "an LFS pointer": (lambda s: (s / "tokenizer.json").write_text(POINTER), "LFS"),
    "a tokenizer cut short": (lambda s: os.truncate(s / "tokenizer.json", 900), "tokenizer.json"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_broken(refuse, source, tmp_path, damage):
    apply, word = DAMAGES[damage]
    apply(source)
    refuse(source, word)
    assert word in tool("export", source, tmp_path / "hf", "--to", "hf", code=3).stderr
    assert not (tmp_path / "hf").exists()
    report = tool_json("verify", source, code=1)
    assert not report["ok"]
    assert any(word in failure["message"] for failure in report["failures"])


def test_a_model_that_we_do_not_run_is_still_held_to_its_config(refuse, source):
    update_json(source / "config.json", hidden_act="gelu")
    edit_tensors(source, {KEY: ABSENT})
    refuse(source, KEY)


@pytest.mark.parametrize("damage", ["an empty projection", "an LFS pointer"])
def test_what_is_broken_in_any_family(refuse, source, damage):
    update_json(source / "config.json", model_type="unheard_of")
    apply, word = DAMAGES[damage]
    apply(source)
    refuse(source, word)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["LlamaModel"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"architectures": ["LlamaForCausalLMEagle3"]},
        {"auto_map": {"AutoModel": "modeling_own.Own"}},
        {"model_type": "unheard_of"},
    ],
    ids=str,
)
def test_models_that_need_no_head(source, tmp_path, config):
    edit_tensors(source, {HEAD: ABSENT})
    update_json(source / "config.json", **config)
    assert tool_json("verify", convert(source, tmp_path / "out"))["ok"]


def test_an_embedding_model_saved_from_the_base_class(source, tmp_path):
    edit_tensors(source, {HEAD: ABSENT})
    drop_prefix(source)
    export(convert(source, tmp_path / "kept", "--rule", "*=keep"), tmp_path / "hf", "hf")
    ours, theirs = (load_file(d / "model.safetensors") for d in (tmp_path / "hf", source))
    assert {n: t.tobytes() for n, t in ours.items()} == {n: t.tobytes() for n, t in theirs.items()}


def test_a_padding_token_needs_no_row(source, tmp_path):
    add_token(source, "<pad>")
    convert(source, tmp_path / "out")


def test_a_file_that_the_config_is_not_about(source, tmp_path):
    save_file({"layers.0.attention.wq.weight": gaussian(8, 8)}, source / "consolidated.safetensors")
    convert(source / "consolidated.safetensors", tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
def test_names_without_the_prefix(tmp_path, family):
    source = tmp_path / "source"
    write_model(source, family)
    expected = logits(source, TOKENS, "reference")
    drop_prefix(source)
    for model in (source, convert(source, tmp_path / "kept", "--rule", "*=keep")):
        np.testing.assert_array_equal(logits(model, TOKENS, "reference"), expected)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3", "is_causal", False),
        ("llama", "rope_traditional", True),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3", "rope_parameters", {"full_attention": {"rope_theta": 50.0}}),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_moe_text", "rotary_interleaved", True),
        ("qwen3_5_moe_text", "layernorm_zero_centered_gamma", False),
    ],
)
def test_settings_that_do_not_run_are_named(tmp_path, family, key, value):
    write_model(tmp_path / "source", family, **{key: value})
    out = convert(tmp_path / "source", tmp_path / "out")
    word = "rope" if key == "rope_parameters" else key
    assert word in tool("run", out, "--tokens", 1, code=3).stderr.replace(str(tmp_path), "")


@pytest.fixture
def saved_twice(source):
    """Gives the tensors of the shards, and of the single file that was saved over them."""
    old = load_file(source / "model.safetensors")
    new = {name: -tensor for name, tensor in old.items()}
    write_weights(source, old, shards=2)
    write_weights(source, new)
    return old, new


def test_a_single_file_wins_over_shards(source, saved_twice, tmp_path):
    old, new = saved_twice
    assert_values(source, new)
    assert_values(source / "config.json", new)
    assert_values(source / "model.safetensors.index.json", old)
    for name, arguments in [
        ("convert", [tmp_path / "out"]),
        ("export", [tmp_path / "hf", "--to", "hf"]),
        ("run", ["--tokens", 1, "-n", 1]),
        ("verify", []),
        ("inspect", []),
    ]:
        assert "not the shards" in tool(name, source, *arguments).stderr, name


def test_the_config_may_name_its_weights(refuse, source, saved_twice):
    update_json(source / "config.json", transformers_weights="model.safetensors.index.json")
    assert_values(source, saved_twice[0])
    update_json(source / "config.json", transformers_weights="../other.safetensors")
    refuse(source, "transformers_weights")


def test_an_index_that_adds_to_the_single_file(source):
    tensors = load_file(source / "model.safetensors")
    extra = {"mtp.fc.weight": gaussian(4, 4)}
    save_file(extra, source / "mtp.safetensors")
    files = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(extra, "mtp.safetensors")
    write_json(source / "model.safetensors.index.json", {"weight_map": files})
    assert_values(source, tensors | extra)


def test_names_in_any_letter_case(source, tmp_path):
    rules = ["*.q_proj.*=INT4:G32:Sym", "*.k_proj.*=Keep", "*.v_proj.*=BF16", "*.o_proj.*=FP8"]
    outputs = []
    for spell in (str, str.lower):
        options = [word for rule in rules for word in ("--rule", spell(rule))]
        out = convert(source, tmp_path / str(len(outputs)), "--preset", spell("INT4"), *options)
        outputs.append({n: data for n, data in contents(out).items() if n != "manifest.json"})
        assert read_json(out / "manifest.json")["recipe"]["preset"] == "int4"
    assert outputs[0] == outputs[1]


def test_kept_blocks_load_packed_and_checked(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "rope_scaling": None}
    write_model(tmp_path / "source", "llama", **sizes)
    model = write_from_hf(tmp_path / "source", tmp_path / "model.gguf", kind="Q4_0")
    kept = convert(model, tmp_path / "kept", "--rule", "*=keep")
    # Packed weights multiply rounded inputs, so floats would give other logits.
    packed = logits(convert(model, tmp_path / "int4", "--rule", "*=int4:g32"), TOKENS, "cpu")
    floats = logits(convert(model, tmp_path / "f32", "--rule", "*=f32"), TOKENS, "cpu")
    assert not np.array_equal(packed, floats)
    for options in ([], ["--no-verify"]):
        np.testing.assert_array_equal(logits(kept, TOKENS, "cpu", *options), packed)

    damaged = shutil.copytree(kept, tmp_path / "damaged") / "layer00.safetensors"
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    assert "damaged" in tool("run", damaged, "--tokens", 1, code=3).stderr.replace(str(damaged), "")


def test_a_draft_model_has_tensors_of_its_own(source, tmp_path):
    edit_tensors(source, {"model.norm.weight": ABSENT, HEAD: ABSENT, "fc.weight": gaussian(8, 16)})
    convert(source, tmp_path / "out")


def test_an_earlier_conversion_of_rotated_weights_opens_but_does_not_run(converted, tmp_path):
    update_json(converted / "config.json", quantization_config={"rotation": "hadamard"})
    config = (converted / "config.json").read_bytes()
    listed = {"config.json": {"bytes": len(config), "xxh3": xxhash.xxh3_64_hexdigest(config)}}
    manifest = converted / "manifest.json"
    update_json(manifest, files=read_json(manifest)["files"] | listed)
    assert tool_json("inspect", converted)["tensors"]
    assert "'rotation'" in tool("run", converted, "--tokens", 1, code=3).stderr
    assert "'rotation'" in tool("export", converted, tmp_path / "hf", "--to", "hf", code=3).stderr
    assert "'rotation'" in tool("verify", converted, code=1).stderr
