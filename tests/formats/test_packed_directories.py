"""The packed unary directory and the drama-rs-v1 directory."""

import shutil

import decoder
import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    UP,
    contents,
    convert,
    encode,
    logits,
    random_tokens,
    read_json,
    update_json,
    write_tensors,
)
from programs import tool_json
from quantized import assert_rows, assert_values, excerpt, listing
from safetensors.numpy import load_file, save_file

from fixtures.drama_models import HEAD, head_tokens, to_drama
from fixtures.hybrid_models import write_hybrid
from fixtures.tiny_models import write_json

UP_STEM = UP.replace(".", "_")


def write_packed(converted, directory):
    manifest = {"fp16": {}, "packed": {}}
    directory.mkdir()
    for name, (entry, parts) in decoder.load_parts(converted).items():
        packed = len(parts) > 1
        manifest["packed" if packed else "fp16"][name] = entry["shape"]
        suffixes = ["mags", "signs", "scales", "rmm"] if packed else ["fp16"]
        for suffix, part in zip(suffixes, parts, strict=True):
            part.tofile(directory / f"{name.replace('.', '_')}.{suffix}")
    write_json(directory / "manifest.json", manifest)
    shutil.copy(converted / "config.json", directory)
    return directory


@pytest.fixture
def packed(source, tmp_path):
    rules = ["--rule", "*norm.weight=f16"]
    return write_packed(
        encode(source, tmp_path / "unary", "unary", "--preset", "unary", *rules),
        tmp_path / "packed",
    )


def test_packed_values(packed, tmp_path):
    values = decoder.decode(tmp_path / "unary")
    for path in (packed, packed / "manifest.json", packed / f"{UP_STEM}.mags"):
        assert_values(path, values)
    assert tool_json("inspect", packed)["format"] == "packed"
    assert_values(convert(packed, tmp_path / "out", "--preset", "unary"), values)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_packed_runs(packed, tmp_path, device):
    tokens = random_tokens(20)
    expected = logits(tmp_path / "unary", tokens, device)
    np.testing.assert_array_equal(logits(packed, tokens, device), expected)


def test_packed_magnitudes_past_the_default(source, tmp_path):
    wide = convert(source, tmp_path / "wide", "--rule", "*=f16", "--rule", f"{UP}=unary:200")
    packed = write_packed(wide, tmp_path / "packed")
    assert listing(packed)[UP]["encoding"] == "unary:200"
    assert_values(convert(packed, tmp_path / "out", "--rule", "*=keep"), decoder.decode(wide))


def test_packed_magnitudes_past_their_rows_largest_do_not_run(packed):
    magnitudes = packed / f"{UP_STEM}.mags"
    magnitudes.write_bytes(magnitudes.read_bytes()[:-1] + bytes([16]))
    error = tool_json("run", packed, "--tokens", "1,2", "--device", "cpu", code=3)["error"]
    assert magnitudes.name in error
    assert "magnitude above the limit" in error


def test_packed_files_that_are_short_or_missing(refuse, packed):
    signs = packed / f"{UP_STEM}.signs"
    size = signs.stat().st_size
    signs.write_bytes(signs.read_bytes()[:-8])
    refuse(packed, signs.name, size, size - 8)
    signs.unlink()
    refuse(packed, signs.name)


@pytest.mark.parametrize(
    ("entries", "word"),
    [({"../outside": [1, 1]}, "beside"), ({UP: [203]}, "matrix"), ({UP: [203, -1]}, UP)],
)
def test_packed_manifest_that_is_wrong(refuse, packed, entries, word):
    update_json(packed / "manifest.json", packed=entries)
    refuse(packed, "manifest.json", word)


@pytest.fixture
def drama(tmp_path):
    write_hybrid(tmp_path / "floats", tokenizer=True)
    return tmp_path / "drama", to_drama(tmp_path / "floats", tmp_path / "drama")


def test_drama_has_the_tensors_that_it_was_made_from(drama, tmp_path):
    directory, values = drama
    for path in (directory, directory / "drama.json", directory / "layer01.safetensors"):
        assert_values(path, values)
    query = "model.layers.1.self_attn.q_proj.weight"
    assert_rows(directory, query, values[query])
    assert excerpt(directory, "layer01.attn.qkv").shape == (384, 192)

    summary = tool_json("inspect", directory)
    assert (summary["format"], summary["architecture"]) == ("drama-rs-v1", "qwen3_5_moe_text")
    stored = [load_file(path) for path in directory.glob("*.safetensors")]
    assert summary["bytes"] == sum(part.nbytes for file in stored for part in file.values())

    original = listing(tmp_path / "floats")
    assert original.keys() - values.keys() == {"lm_head.weight"}
    assert all(
        list(values[name].shape) == original[name]["shape"] for name in values if name in original
    )


def test_drama_converts_with_its_config_tokenizer_and_head(drama, tmp_path):
    directory, values = drama
    (directory / "tokenizer.model").write_bytes(b"not\0text")
    out = convert(directory, tmp_path / "out", "--rule", "*=keep")
    assert_values(out, values)
    assert read_json(out / "config.json") == read_json(directory / "drama.json")["config"]
    for name in ("tokenizer.json", "tokenizer.model"):
        assert contents(out)[name] == contents(directory)[name]

    out = convert(directory, tmp_path / "int4", "--preset", "int4")
    assert listing(out)[HEAD]["encoding"] == "int8:g128"
    tool_json("verify", out, "--source", directory, "--min-sqnr", 19)


def test_drama_runs_with_logits_for_its_own_tokens(drama, tmp_path):
    directory, values = drama
    rows = head_tokens(read_json(directory / "drama.json")["config"])
    head = np.zeros((523, 192), np.float32)
    head[rows] = values.pop(HEAD)
    tokens = random_tokens(20)
    floats = write_tensors(tmp_path / "floats", values | {"lm_head.weight": head})
    # Scalar kernels do not round their inputs, which could change the experts.
    scalar = {"REQUANT_ISA": "scalar"}
    for model in (directory, convert(directory, tmp_path / "out", "--rule", "*=keep")):
        for device in ("reference", "cpu"):
            expected = logits(floats, tokens, device, env=scalar)[:, rows]
            actual = logits(model, tokens, device, env=scalar)
            np.testing.assert_allclose(actual[:, rows], expected, rtol=0, atol=1e-3)
            assert np.isneginf(np.delete(actual, rows, axis=1)).all()


def test_drama_stops_at_the_end_of_text_that_its_head_has(tmp_path):
    """With one semantic token, sampling soon picks the other row."""
    write_hybrid(tmp_path / "floats", tokenizer=True)
    to_drama(tmp_path / "floats", tmp_path / "drama", semantic=(300, 300))
    options = ["--raw", "-p", "a", "-n", 100, "--temperature", 100, "--top-p", 1, "--seed", 1]
    tokens = tool_json("run", tmp_path / "drama", *options)["tokens"]
    assert len(tokens) < 100 and set(tokens[:-1]) <= {300}


def test_drama_with_odd_widths_and_no_tower(tmp_path):
    write_hybrid(tmp_path / "floats", hidden_size=75, moe_intermediate_size=33)
    values = to_drama(tmp_path / "floats", tmp_path / "drama")
    (tmp_path / "drama" / "tower.safetensors").unlink()
    assert_values(tmp_path / "drama", {n: v for n, v in values.items() if "tower" not in n})


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"format": "drama-rs-v2"}, "drama-rs-v2"),
        ({"q4_group": 48}, "q4_group"),
        ({"q8_group": 64}, ".s as F16"),
        ({"config": ABSENT}, "no config"),
    ],
)
def test_drama_description_that_is_wrong(refuse, drama, changes, word):
    update_json(drama[0] / "drama.json", **changes)
    refuse(drama[0], word)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"semantic_end_token_id": 400}, "lm_head_cand"),
        ({"semantic_end_token_id": 523}, "semantic_end_token_id"),
        ({"semantic_end_token_id": 299}, "semantic_start_token_id"),
        ({"num_hidden_layers": 3}, "layer02.safetensors"),
        ({"num_key_value_heads": 4}, "attn.qkv"),
        ({"num_experts": None}, "num_experts"),
    ],
)
def test_drama_config_that_disagrees(refuse, drama, changes, word):
    path = drama[0] / "drama.json"
    config = read_json(path)["config"]
    (config if changes.keys() <= config.keys() else config["text_config"]).update(changes)
    update_json(path, config=config)
    refuse(drama[0], word)


@pytest.mark.parametrize("part", ["moe.down.sm", "moe.down.q4", "attn.o.q8"])
def test_drama_part_that_is_missing(refuse, drama, part):
    path = drama[0] / "layer01.safetensors"
    save_file({name: t for name, t in load_file(path).items() if name != part}, path)
    refuse(drama[0], path.name, part)
