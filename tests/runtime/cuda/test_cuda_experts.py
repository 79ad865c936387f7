"""Mixtures of experts and hybrids on the emulated CUDA back end, and where --vram puts them.

Under sanitizers the emulator is slow, so there gpu-check's `mixtures` stands for the longer tests.
"""

import re

import numpy as np
import pytest
from checkpoints import (
    convert,
    logits,
    random_tokens,
    read_json,
    run,
    split_safetensors,
)
from programs import ROOT, driver, emulated, tool, tool_json

from fixtures.drama_models import head_tokens, to_drama
from fixtures.hybrid_models import write_hybrid
from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import write_json, write_model

HYBRID = "qwen3_5_moe_text"
# The emulator's time goes with the number of rows.
SMALL = {
    "hidden_size": 70,
    "intermediate_size": 45,
    "head_dim": 12,
    "num_attention_heads": 4,
    "vocab_size": 37,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 17,
    "linear_value_head_dim": 10,
}
TOKENS = [token % SMALL["vocab_size"] for token in random_tokens(36)]
CONTEXT = ["--context", 64]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A source, and its conversion."""
    directory = tmp_path_factory.mktemp("hybrid")
    write_model(directory / "source", HYBRID, **SMALL)
    return directory / "source", convert(directory / "source", directory / "model")


def errors(actual, expected):
    return np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)


def assert_batch_close(actual, expected):
    """Rounding to bf16 tips a few routes, and those positions stray."""
    assert np.quantile(errors(actual, expected), 0.75) < 2e-3
    assert errors(actual, expected).mean() < 0.05


def plan(model, vram, context=CONTEXT):
    return tool_json("inspect", model, "--vram", vram, *context)["placement"]


def places(placement):
    return [placement["embedding"], *(layer["place"] for layer in placement["experts"])]


def budgets(model):
    """The least --vram that keeps on the device everything, one layer's experts, and none."""
    least = plan(model, 1)
    one = least["device_bytes"] + least["experts"][0]["bytes"]
    return plan(model, "1TB")["device_bytes"], one, least["device_bytes"]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", HYBRID])
@pytest.mark.slow
def test_logits_are_the_references(family, tmp_path):
    write_model(tmp_path / "source", family, **SMALL)
    model = convert(tmp_path / "source", tmp_path / "model")
    expected = logits(model, TOKENS, "reference")
    driver("token_logits", model, "cuda", tmp_path / "logits", *TOKENS, env=emulated())
    one_by_one = np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape)
    assert errors(one_by_one, expected).max() < 1e-5
    assert_batch_close(logits(model, TOKENS, "cuda", env=emulated()), expected)


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.slow
def test_every_placement_gives_the_same_bits(hybrid, count):
    _, model = hybrid
    assert [places(plan(model, vram)) for vram in budgets(model)] == [
        ["device", "device", "device", "device"],
        ["host", "device", "host", "host"],
        ["host", "host", "host", "host"],
    ]
    everything, some, none = (
        logits(model, TOKENS[:count], "cuda", "--vram", vram, *CONTEXT, env=emulated())
        for vram in budgets(model)
    )
    assert np.isfinite(everything).all()
    assert everything.tobytes() == some.tobytes() == none.tobytes()


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.slow
def test_a_run_allocates_what_the_plan_says(hybrid, converted):
    model = hybrid[converted]
    for vram in budgets(model):
        arguments = [model, "--tokens", "1,2,3,4,5", "-n", 2, "--device", "cuda", *CONTEXT]
        result = tool("run", *arguments, "--vram", vram, env=emulated(memory=vram, peak=1))
        assert f"a peak of {vram} bytes" in result.stderr


def test_the_default_budget_is_what_is_free(hybrid):
    _, model = hybrid
    memory = budgets(model)[1] * 16 // 15
    placement = run(model, [1], "-n", 1, *CONTEXT, env=emulated(memory=memory))["placement"]
    assert 0.9 * memory < placement["vram"] < memory
    assert placement == plan(model, placement["vram"])
    assert "host" in places(placement)
    arguments = [model, "--tokens", 1, "-n", 1, *CONTEXT, "--vram", "1GB"]
    assert "the GPU has only" in tool("run", *arguments, env=emulated(memory=memory)).stderr
    assert "--vram has no effect" in tool("run", *arguments, "--device", "cpu").stderr


def test_the_plan_adds_up(hybrid):
    _, model = hybrid
    for vram in budgets(model):
        placement = plan(model, vram)
        fixed = sum(placement[f"{key}_bytes"] for key in ("dense", "cache", "state", "scratch"))
        sizes = [placement["embedding_bytes"], *(e["bytes"] for e in placement["experts"])]
        pinned = sum(s for s, p in zip(sizes, places(placement), strict=True) if p == "host")
        assert (placement["fits"], placement["pinned_bytes"]) == (True, pinned)
        assert placement["device_bytes"] == fixed + sum(sizes) - pinned == vram
    assert plan(model, vram, ["--context", 128])["cache_bytes"] == 2 * placement["cache_bytes"]
    assert not plan(model, vram - 1)["fits"]
    assert "does not fit" in tool("inspect", model, "--vram", vram - 1, *CONTEXT).stdout
    text = tool("inspect", model, "--vram", budgets(model)[1], *CONTEXT).stdout
    assert re.search(r"^device .* experts of layer 0\nhost .* experts of layers 1-2, ", text, re.M)


@pytest.mark.parametrize("form", ["untied", "tied", "gguf"])
def test_a_dry_run_gives_the_converted_models_plan(form, tmp_path):
    source = tmp_path / "source"
    write_hybrid(source, tie_word_embeddings=form == "tied")
    recipe = ["--rule", "*.1.*.experts.*=int3"]
    if form == "gguf":
        source = write_from_hf(source, tmp_path / "a.gguf", kind="Q8_0")
        recipe += ["--rule", "*.0.*.experts.*=keep"]
    vram = plan(convert(source, tmp_path / "out", *recipe), "1TB")["device_bytes"] - 300_000
    options = [*recipe, "--dry-run", "--vram", vram, *CONTEXT]
    planned = tool_json("convert", source, tmp_path / "other", *options)["placement"]
    assert planned == plan(tmp_path / "out", vram) != plan(source, vram)
    assert (planned["embedding_bytes"] == 0) == (form == "tied")
    assert not (tmp_path / "other").exists()


def test_vram_is_refused_where_it_means_nothing(source, tmp_path):
    assert "needs --vram" in tool("inspect", source, *CONTEXT, code=2).stderr
    assert "--dry-run" in tool("convert", source, tmp_path / "out", "--vram", 9, code=2).stderr
    write_json(source / "config.json", {"model_type": "mamba"})
    assert "does not run" in tool("inspect", source, "--vram", "8GB", code=3).stderr


def test_host_experts_have_their_hashes_checked(hybrid, tmp_path):
    model = convert(hybrid[0], tmp_path / "model")
    name, path = "model.layers.2.mlp.experts.down_proj.weight", model / "layer02.safetensors"
    header, start = split_safetensors(path)
    content = bytearray(path.read_bytes())
    content[start + header[f"{name}.q4"]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(content)
    options = ["--device", "cuda", "--vram", budgets(hybrid[1])[2], *CONTEXT]
    assert f"{name} is damaged" in run(model, [1], *options, code=3, env=emulated())["error"]


@pytest.mark.slow
def test_a_partial_head(tmp_path):
    write_hybrid(tmp_path / "floats")
    model = tmp_path / "drama"
    to_drama(tmp_path / "floats", model)
    rows = head_tokens(read_json(model / "drama.json")["config"])
    for tokens in (TOKENS[:2], TOKENS[:12]):
        actual = logits(model, tokens, "cuda", env=emulated())
        assert_batch_close(actual[:, rows], logits(model, tokens, "reference")[:, rows])
        assert np.isneginf(np.delete(actual, rows, axis=1)).all()
    expected = run(model, TOKENS[:2], "-n", 2, "--device", "reference")["tokens"]
    assert run(model, TOKENS[:2], "-n", 2, "--device", "cuda", env=emulated())["tokens"] == expected


@pytest.mark.parametrize("family", ["llama", HYBRID])
@pytest.mark.slow
def test_verification_on_a_text(family, tmp_path):
    write_model(tmp_path / "source", family, tokenizer=True, **SMALL | {"vocab_size": 523})
    model = convert(tmp_path / "source", tmp_path / "model", "--preset", "int4")
    options = ["--source", tmp_path / "source", "--text", "fixtures/demo.txt", "--max-tokens", 70]
    ours, theirs = (
        tool_json("verify", model, *options, "--context", 40, "--device", device, env=emulated())
        for device in ("cuda", "reference")
    )
    assert (ours["failures"], ours["device"]) == ([], "cuda-emulated")
    assert ours["model"]["kl_mean"] != theirs["model"]["kl_mean"]
    assert ours["model"]["kl_mean"] == pytest.approx(theirs["model"]["kl_mean"], rel=0.15)

    # Only a source that runs on the GPU as well is exactly itself there.
    words = [model, tmp_path / "source", *options, "--context", 40, "--no-ranking"]
    both = tool_json("verify", *words, "--device", "cuda", env=emulated())["models"]
    assert [report["model"]["kl_mean"] for report in both] == [ours["model"]["kl_mean"], 0]


@pytest.mark.parametrize(
    ("family", "sizes", "recipe"),
    [
        (HYBRID, SMALL, ["--preset", "int4"]),
        ("gemma2", SMALL, ["--preset", "int4"]),
        ("gpt2", {"n_embd": 70, "n_inner": 45}, ["--preset", "int4"]),
        (
            "gpt2",
            {"n_embd": 256, "n_inner": 256, "n_head": 2, "n_layer": 1},
            ["--rule", "*.c_*.weight=gguf:Q4_K"],
        ),
    ],
)
@pytest.mark.slow
def test_calibration_gains_as_much_on_the_gpu(family, sizes, recipe, tmp_path):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True, **sizes | {"vocab_size": 523})
    size = 1500 if family == HYBRID else 600  # each expert gets only a share of the tokens
    (tmp_path / "text.txt").write_text((ROOT / "fixtures" / "demo.txt").read_text()[:size])
    cut = [tmp_path / "text.txt", "--context", 128]
    text = [*recipe, "--calibrate", *cut]

    def drift(name, *options):
        """After the first layer, since later ones also count tokens that change their experts."""
        model = convert(source, tmp_path / name, *options, env=emulated())
        report = tool_json("verify", model, "--source", source, "--text", *cut)
        return report["model"]["layers"][0]["drift"]

    ours, theirs = (drift(device, *text, "--device", device) for device in ("cuda", "cpu"))
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.1)
    assert ours < 0.8 * drift("plain", *recipe)

    arguments = [source, tmp_path / "d", "--device", "cuda"]
    assert "needs --calibrate" in tool("convert", *arguments, code=2).stderr
    full = emulated(memory=2 << 20)
    assert "GPU" in tool("convert", *arguments, *text, code=3, env=full).stderr
