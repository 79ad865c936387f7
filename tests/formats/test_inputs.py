"""Checkpoints as people really have them give the same result as a clean one."""

import json
import math

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    EMBEDDING,
    HEAD,
    contents,
    convert,
    differing_files,
    gaussian,
    logits,
    random_tokens,
    read_json,
    update_json,
    write_tensors,
)
from programs import tool, tool_json
from safetensors.numpy import save_file

from fixtures.tiny_models import write_json, write_model

TOKENS = random_tokens(24)


def stored_tensors(model):
    return {
        name: (entry["shape"], entry["encoding"], entry["xxh3"])
        for name, entry in decoder.load_manifest(model)["tensors"].items()
    }


def assert_same_logits(model, clean):
    np.testing.assert_array_equal(logits(model, TOKENS, "cpu"), logits(clean, TOKENS, "cpu"))


@pytest.fixture
def assert_as_clean(converted, tmp_path):
    """Asserts that a checkpoint converts to the tensors of `source`, and then runs alike."""

    def check(path, **options):
        out = convert(path, tmp_path / "out", "--force", **options)
        assert stored_tensors(out) == stored_tensors(converted)
        assert_same_logits(out, converted)
        assert tool_json("verify", out, "--source", path, **options)["ok"]
        return out

    return check


def test_cache_snapshot_of_links(assert_as_clean, converted, tmp_path):
    repository = tmp_path / "models--org--tiny"
    write_model(repository / "blobs", "llama", tokenizer=True, shards=3)
    snapshot = repository / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list((repository / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(file.with_name(str(number)))

    for path in (snapshot, snapshot / "model-00002-of-00003.safetensors"):
        out = assert_as_clean(path)
        assert differing_files(contents(converted), contents(out)) == ["manifest.json"]
        assert not any(file.is_symlink() for file in out.iterdir())
        assert decoder.load_manifest(out)["source"]["name"] == "tiny"


@pytest.mark.parametrize("name", ["my model", "modèle-模型", "m[0-9]*?", "100%s", 'a"b\\c'])
def test_unusual_paths(assert_as_clean, source, tmp_path, name):
    renamed = source.rename(tmp_path / name)
    assert decoder.load_manifest(assert_as_clean(f"{renamed}/"))["source"]["name"] == name
    nested = tmp_path / "new" / name
    convert(renamed, f"{nested}/")
    assert tool_json("verify", f"{nested}/")["ok"]


@pytest.mark.parametrize("path", [".", "./", "../source", "model.safetensors"])
def test_relative_paths(assert_as_clean, source, converted, path):
    out = assert_as_clean(path, cwd=source)
    assert differing_files(contents(converted), contents(out)) == []


@pytest.mark.parametrize("shards", [1, 3])
def test_other_weights_beside_the_real_ones(assert_as_clean, converted, tmp_path, shards):
    crowded = tmp_path / "crowded"
    write_model(crowded, "llama", tokenizer=True, shards=shards)
    for file in list(crowded.iterdir()):
        file.with_name("._" + file.name).write_bytes(b"\0\5\x16\7" + bytes(100))
    save_file({"output.weight": gaussian(4, 4)}, crowded / "consolidated.safetensors")
    (crowded / "pytorch_model.bin").write_bytes(b"PK\3\4")
    for folder in ("original", "onnx"):
        write_model(crowded / folder, "qwen2")
    out = assert_as_clean(crowded)
    assert differing_files(contents(converted), contents(out)) == ["manifest.json"]


def test_lone_file_converts_and_verifies_but_does_not_run(source, converted, tmp_path):
    lone = (source / "model.safetensors").rename(tmp_path / "weights.safetensors")
    out = convert(lone, tmp_path / "out")
    assert stored_tensors(out) == stored_tensors(converted)
    assert tool_json("verify", out, "--source", lone, "--min-sqnr", 40, "--kernels")["ok"]
    for model in (lone, out):
        assert "config.json" in tool("run", model, "--tokens", "1", code=3).stderr


def nested(config):
    return json.dumps({"model_type": "wrapper", "vision_config": {}, "text_config": config})


def with_rope_parameters(config):
    rope = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    config["dtype"] = config.pop("torch_dtype")
    return json.dumps(config | {"rope_parameters": rope})


def with_old_rope_key(config):
    config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")
    return json.dumps(config)


NULLS = ["sliding_window", "rope_parameters", "quantization_config", "text_config", "mlp_bias"]
SPELLINGS = {
    "byte order mark": lambda config: "\ufeff" + json.dumps(config),
    "crlf": lambda config: json.dumps(config, indent="\t").replace("\n", "\r\n") + "\r\n",
    "nulls": lambda config: json.dumps(config | dict.fromkeys(NULLS)),
    "python floats": lambda config: json.dumps(config | {"x": [math.inf, -math.inf, math.nan]}),
    "whole theta": lambda config: json.dumps(config | {"rope_theta": 3000}),
    "text_config": nested,
    "rope_parameters": with_rope_parameters,
    "old rope key": with_old_rope_key,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_config_spellings(assert_as_clean, source, spelling):
    text = SPELLINGS[spelling](read_json(source / "config.json"))
    (source / "config.json").write_bytes(text.encode())
    assert_as_clean(source)


@pytest.mark.parametrize("key", ["rms_norm_eps", "rope_theta", "num_key_value_heads"])
def test_nan_in_a_config_is_no_default(source, key):
    update_json(source / "config.json", **{key: math.nan})
    assert f"{key} must be" in tool("run", source, "--tokens", "1", code=3).stderr


def test_nan_in_a_config_survives_export(source, tmp_path):
    odd = {"NaN": ["NaN", 1.0, math.nan, None, -math.inf, {"x": math.nan}, 0]}
    update_json(source / "config.json", odd=odd)
    tool("export", source, tmp_path / "out", "--to", "hf")
    assert repr(read_json(tmp_path / "out" / "config.json")["odd"]) == repr(odd)


@pytest.mark.parametrize("text", ['{"x": -NaN}', '{"x": 1NaN}', '{"x": NaN.5}', "{NaN: 1}"])
def test_nan_is_a_whole_value(refuse, source, text):
    (source / "config.json").write_text(text)
    refuse(source, "config.json", "not valid JSON")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_as_other_editors_save_it(assert_as_clean, refuse, tmp_path, name):
    source = tmp_path / "sharded"
    write_model(source, "llama", shards=3)
    text = json.dumps(read_json(source / name), indent="\t", sort_keys=True)
    (source / name).write_text(text, encoding="utf-16")
    refuse(source, name, "UTF-8")
    (source / name).write_text(text[:-1] + ",}")
    refuse(source, name, "line")
    (source / name).write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert_as_clean(source)


@pytest.mark.parametrize("unset", [ABSENT, None], ids=["absent", "null"])
def test_head_counts_that_are_implied(tmp_path, unset):
    for name in ("stated", "implied"):
        write_model(tmp_path / name, "llama", hidden_size=144, num_key_value_heads=6)
    update_json(tmp_path / "implied" / "config.json", head_dim=unset, num_key_value_heads=unset)
    assert_same_logits(tmp_path / "implied", tmp_path / "stated")


@pytest.mark.parametrize(
    ("body", "head"),
    [("model.language_model.", HEAD), ("language_model.model.", f"language_model.{HEAD}")],
)
def test_language_model_prefixes(assert_as_clean, tmp_path, body, head):
    tensors = write_model(tmp_path / "wrapped", "llama")
    renamed = {head if n == HEAD else n.replace("model.", body, 1): t for n, t in tensors.items()}
    assert_as_clean(write_tensors(tmp_path / "wrapped", renamed))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_source_dtype_does_not_matter(tmp_path, dtype):
    tensors = write_model(tmp_path / "other", "qwen3")
    # Clears what f16 cannot hold.
    tensors = {name: t * (np.abs(t) > 2**-14) for name, t in tensors.items()}
    write_tensors(tmp_path / "other", {name: t.astype(dtype) for name, t in tensors.items()})
    write_model(tmp_path / "clean", "qwen3")
    write_tensors(tmp_path / "clean", tensors)
    assert_same_logits(
        convert(tmp_path / "other", tmp_path / "a"), convert(tmp_path / "clean", tmp_path / "b")
    )


@pytest.mark.parametrize("stored", [[EMBEDDING, HEAD], [HEAD]], ids=["both", "head alone"])
def test_tied_embeddings_are_stored_once(tmp_path, stored):
    write_model(tmp_path / "clean", "qwen2")
    tensors = write_model(tmp_path / "tied", "qwen2")
    table = tensors.pop(EMBEDDING)
    tied = write_tensors(tmp_path / "tied", tensors | dict.fromkeys(stored, table))
    out, clean = convert(tied, tmp_path / "a"), convert(tmp_path / "clean", tmp_path / "b")
    assert sorted(stored_tensors(out).values()) == sorted(stored_tensors(clean).values())
    assert tool_json("verify", out, "--source", tied, "--min-sqnr", 40)["ok"]
    assert_same_logits(out, clean)
    assert_same_logits(tied, tmp_path / "clean")


def test_stray_tensors_are_carried_along(converted, tmp_path):
    kept = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": gaussian(12),
        "model.position_ids": np.arange(2**60, 2**60 + 64).reshape(1, 64),
        "model.causal_mask": np.tri(9, dtype=bool),
        "model.step": np.array(7, np.int32),
        "model.temperature": np.array(0.1, np.float64),
        "model.nothing": gaussian(0),
        "model.no_rows.weight": gaussian(0, 64),
        "model.no_columns.weight": gaussian(64, 0),
        "visual.patch_embed.proj.weight": gaussian(8, 3, 2, 4, 4, dtype=ml_dtypes.bfloat16),
    }
    encoded = {
        "visual.blocks.0.attn.qkv.weight": gaussian(96, 40),
        "mtp.layers.0.mlp.up_proj.weight": gaussian(203, 150),
        "model.layers.2.eh_proj.weight": gaussian(150, 300),
    }
    stray = tmp_path / "stray"
    write_tensors(stray, write_model(stray, "llama") | kept | encoded)
    out = convert(stray, tmp_path / "out")

    parts = decoder.load_parts(out)
    assert parts.keys() == stored_tensors(converted).keys() | kept.keys() | encoded.keys()
    for name, tensor in kept.items():
        np.testing.assert_array_equal(parts[name][1][0], tensor, name, strict=True)
    assert {parts[name][0]["encoding"] for name in encoded} == {"int8:g128"}
    assert tool_json("verify", out, "--source", stray, "--min-sqnr", 40, "--kernels")["ok"]
    assert_same_logits(out, converted)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"hidden_act": "gelu_new"}, "gelu_new"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4.0}}, "short_factor"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": ABSENT}, "hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_model_that_we_do_not_run_still_converts(source, tmp_path, change, named):
    update_json(source / "config.json", **change)
    out = convert(source, tmp_path / "out")
    assert named in tool("run", out, "--tokens", "1", code=3).stderr


def test_names_stay_text_in_a_terminal_and_in_paths(tmp_path):
    name = 'model.layers.0./../\x1b[2J\n"\u00e9%n.weight'
    source = write_tensors(tmp_path / "source", {name: gaussian(8, 64)})
    write_json(source / "config.json", {"model_type": "\x1b]0;title\x07"})
    out = tmp_path / "out"
    for command in (
        ("convert", source, out),
        ("inspect", out),
        ("verify", out, "--source", source),
    ):
        result = tool(*command)
        assert "\x1b" not in result.stdout + result.stderr
    assert [tensor["name"] for tensor in tool_json("inspect", out)["tensors"]] == [name]
    assert list(decoder.decode(out)) == [name]
