"""Presets, rules and reports of requant-convert, and the listing of requant-inspect."""

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    EMBEDDING,
    HEAD,
    PRESETS,
    UP,
    by_name,
    contents,
    convert,
    differing_files,
    gaussian,
    update_json,
    write_tensors,
)
from programs import tool, tool_json

from fixtures.tiny_models import write_model

LAYER = "model.layers.0."
LINEAR = {UP: (40, 200), LAYER + "self_attn.k_proj.weight": (2, 70), "tower.fc.weight": (9, 64)}
EXPERTS = {LAYER + "mlp.experts.down_proj.weight": (3, 20, 100)}
TABLES = {EMBEDDING: (50, 200), HEAD: (50, 200)}
KEPT = {
    "model.norm.weight": (200,),
    LAYER + "self_attn.k_proj.bias": (2,),
    LAYER + "mlp.gate.weight": (3, 200),
    LAYER + "mlp.shared_expert_gate.weight": (1, 200),
    LAYER + "linear_attn.in_proj_a.weight": (4, 200),
    LAYER + "linear_attn.in_proj_b.weight": (4, 200),
    LAYER + "linear_attn.conv1d.weight": (64, 1, 4),
}

INT8, INT4 = "int8:g128", "int4:g64"
# Linear weights, routed experts, and embeddings with the head.
PRESET_TABLE = {
    "int8": (INT8, INT8, INT8),
    "int4": (INT4, INT4, INT8),
    "mixed": (INT8, INT4, INT8),
    "fp8": ("fp8", "fp8", "bf16"),
    "unary": ("unary:15", "unary:15", "f16"),
}


@pytest.fixture
def every_role(tmp_path):
    shapes = LINEAR | EXPERTS | TABLES | KEPT
    tensors = {name: gaussian(*shape, dtype=ml_dtypes.bfloat16) for name, shape in shapes.items()}
    return write_tensors(tmp_path / "roles", tensors)


def encodings(report):
    return {tensor["name"]: tensor["encoding"] for tensor in report["tensors"]}


def planned(source, *arguments):
    return encodings(tool_json("convert", source, source.parent / "out", "--dry-run", *arguments))


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(every_role, tmp_path, preset):
    expected = dict.fromkeys(KEPT, "bf16")
    for names, encoding in zip((LINEAR, EXPERTS, TABLES), PRESET_TABLE[preset], strict=True):
        expected |= dict.fromkeys(names, encoding)
    out = convert(every_role, tmp_path / "out", "--preset", preset)
    assert encodings(tool_json("inspect", out)) == expected


def test_default_is_mixed_with_search(every_role, tmp_path):
    default = convert(every_role, tmp_path / "default")
    stated = convert(every_role, tmp_path / "stated", "--preset", "mixed", "--method", "search")
    assert differing_files(contents(default), contents(stated)) == []


def test_later_rule_wins_and_star_crosses_dots(every_role):
    broad, narrow = ["--rule", "model.l*_proj.weight=fp8"], ["--rule", "*.up_proj.weight=keep"]
    changed = dict.fromkeys([UP, LAYER + "self_attn.k_proj.weight", *EXPERTS], "fp8")
    assert planned(every_role, *narrow, *broad) == planned(every_role) | changed
    assert planned(every_role, *broad, *narrow) == planned(every_role) | changed | {UP: "bf16"}


def test_rule_reaches_what_presets_keep(every_role):
    rules = {LAYER + "mlp.gate.weight": INT8, "model.norm.weight": "f32", HEAD: "int4:g32"}
    arguments = [f"--rule={name}={encoding}" for name, encoding in rules.items()]
    assert planned(every_role, *arguments) == planned(every_role) | rules


@pytest.mark.parametrize("glob", ["up_proj", "*up_proj", "mlp*", "*.layers.7.*"])
def test_rule_that_matches_no_whole_name_is_wrong_usage(source, tmp_path, glob):
    assert glob in tool("convert", source, tmp_path / "out", f"--rule={glob}=int4", code=2).stderr
    assert not (tmp_path / "out").exists()


def test_plan_warns_of_a_tensor_that_grows(tmp_path):
    source = write_tensors(tmp_path / "source", {UP: gaussian(5000, 3, dtype=np.float16)})
    warning = tool("convert", source, tmp_path / "out", "--preset", "unary", "--dry-run").stderr
    assert f"{UP}=keep" in warning


@pytest.mark.parametrize("preset", PRESETS)
def test_reports_agree_with_the_files(source, tmp_path, preset):
    out = tmp_path / "out"
    plan = tool_json("convert", source, out, "--preset", preset, "--dry-run")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    report = tool_json("convert", source, out, "--preset", preset)
    listing = tool_json("inspect", out)

    stored = decoder.load_parts(out)
    sizes = {name: sum(part.nbytes for part in parts) for name, (_, parts) in stored.items()}
    parameters = sum(np.prod(entry["shape"]) for entry, _ in stored.values())
    assert plan["bytes"] == report["bytes"] == listing["bytes"] == sum(sizes.values())
    assert report["bits_per_weight"] == pytest.approx(8 * report["bytes"] / parameters, abs=0.01)
    assert report["seconds"] > 0
    assert (listing["format"], listing["architecture"]) == ("requant", "llama")
    assert listing["parameters"] == parameters
    assert encodings(plan) == encodings(report) == encodings(listing)
    for name, (entry, _) in stored.items():
        assert by_name(report["tensors"])[name]["sqnr_db"] == entry["sqnr_db"]
        listed = by_name(listing["tensors"])[name]
        assert (listed["shape"], listed["encoding"]) == (entry["shape"], entry["encoding"])
        assert listed["bytes"] == sizes[name]


def test_summary_names_the_worst_tensor(source, tmp_path):
    result = tool("convert", source, tmp_path / "out", "--rule", f"{UP}=unary:3")
    assert UP in result.stdout
    assert "bits a weight" in result.stdout
    assert result.stderr == ""


def test_force_replaces_the_whole_model(converted, tmp_path):
    write_model(tmp_path / "smaller", "qwen2", num_hidden_layers=1)
    expected = contents(convert(tmp_path / "smaller", tmp_path / "fresh"))
    convert(tmp_path / "smaller", converted, "--force", "--dry-run")
    assert (converted / "layer01.safetensors").exists()
    convert(tmp_path / "smaller", converted, "--force")
    assert differing_files(expected, contents(converted)) == []
    assert {path.name for path in tmp_path.iterdir()} == {"converted", "smaller", "fresh"}


def test_inspect_lists_a_source(tmp_path):
    tensors = write_model(tmp_path, "qwen2", dtype=np.float16, shards=2)
    listing = tool_json("inspect", tmp_path)
    assert (listing["format"], listing["architecture"]) == ("safetensors", "qwen2")
    assert listing["parameters"] == sum(tensor.size for tensor in tensors.values())
    assert listing["bytes"] == 2 * listing["parameters"]
    assert by_name(listing["tensors"]) == {
        name: {"name": name, "shape": list(t.shape), "encoding": "f16", "bytes": t.nbytes}
        for name, t in tensors.items()
    }
    assert set(tensors) <= set(tool("inspect", tmp_path).stdout.split())


def test_options_that_change_nothing_are_named(source, tmp_path):
    tensors = decoder.load_file(source / "model.safetensors")
    write_tensors(source, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    update_json(source / "config.json", tie_word_embeddings=True)
    dry_run = ["convert", source, tmp_path / "out", "--dry-run"]
    assert "the head is tied" in tool(*dry_run, "--rule", "lm_head.*=keep").stderr
    assert "--preset" in tool(*dry_run, "--preset", "unary", "--target-bits", 6).stderr
