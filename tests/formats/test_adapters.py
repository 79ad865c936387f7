"""Where adapters are found, what they bring along, and what is refused.

test_adapters_peft.py holds the arithmetic to PEFT's.
"""

import random
import re
import shutil
import signal

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    EMBEDDING,
    HEAD,
    UP,
    contents,
    convert,
    export,
    gaussian,
    library_values,
    logits,
    read_json,
    run,
    update_json,
    write_tensors,
)
from programs import ISAS, STRESS, faulty_convert, tool, tool_json
from safetensors.numpy import save_file

from fixtures.tiny_models import write_json, write_model
from tests.convert.test_scale import CAPPED, write_sparse

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
MODULE = UP.removesuffix(".weight")
QUERY = "model.layers.1.self_attn.q_proj"
SHAPES = {MODULE: (203, 150), QUERY: (144, 150)}
RANK, SCALE = 4, 3


def factors(shapes=SHAPES, seed=0, rank=RANK):
    tensors = {}
    for module, (rows, cols) in shapes.items():
        tensors[f"{module}.lora_A.weight"] = 5 * gaussian(rank, cols, seed=seed)
        tensors[f"{module}.lora_B.weight"] = 5 * gaussian(rows, rank, seed=seed + 1)
    return tensors


def write_adapter(directory, tensors=None, **settings):
    directory.mkdir(parents=True, exist_ok=True)
    tensors = factors() if tensors is None else tensors
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, directory / WEIGHTS)
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK}
    write_json(directory / CONFIG, usual | settings)
    return directory


def delta(tensors, module):
    return SCALE * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def merged(base, out, *adapters, **options):
    words = [word for adapter in adapters for word in ("--lora", adapter)]
    return convert(base, out, "--rule", "*=keep", *words, **options)


@pytest.fixture
def adapter(source, tmp_path):
    return write_adapter(tmp_path / "adapter", base_model_name_or_path=str(source))


@pytest.mark.parametrize("form", ["hf", "int4", "fp8", "gguf", "mlx", "compressed-tensors"])
def test_any_base(source, adapter, tmp_path, form):
    base = source
    if form != "hf":
        base = convert(source, tmp_path / "base", "--preset", "fp8" if form == "fp8" else "int4")
    if form in ("gguf", "mlx", "compressed-tensors"):
        export(base, base := tmp_path / "exported", form)
    before, after = library_values(base), decoder.decode(merged(base, tmp_path / "out", adapter))
    assert after.keys() == before.keys()
    for name, values in before.items():
        module = name.removesuffix(".weight")
        if module in SHAPES:
            assert np.allclose(after[name], values + delta(factors(), module), 2**-8, 1e-6)
        else:
            assert np.array_equal(after[name], values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_instruction_set_gives_the_same_bytes(tmp_path, dtype):
    """Wide enough for several tiles of A and several bands, with ragged ends."""
    shape, rank = (301, 1100), 260
    base = write_tensors(tmp_path / "base", {UP: gaussian(*shape, seed=5)})
    tensors = {k: v.astype(dtype) for k, v in factors({MODULE: shape}, rank=rank).items()}
    tensors[f"{MODULE}.lora_magnitude_vector"] = norms = np.linspace(1, 2, 301).astype(dtype)
    adapter = write_adapter(tmp_path / "a", tensors, r=rank, lora_alpha=SCALE * rank, use_dora=True)
    outs = [merged(base, tmp_path / isa, adapter, env={"REQUANT_ISA": isa}) for isa in ISAS]
    assert all(contents(out) == contents(outs[0]) for out in outs)
    exact = {name: values.astype(np.float64) for name, values in tensors.items()}
    expected = gaussian(*shape, seed=5) + delta(exact, MODULE)
    expected *= (norms.astype(np.float64) / np.linalg.norm(expected, axis=1))[:, None]
    assert np.abs(decoder.decode(outs[0])[UP] - expected).max() < 1e-6


def test_an_embedding_of_several_bands_and_tiles(tmp_path):
    rank, module = 260, EMBEDDING.removesuffix(".weight")
    weight, a, b = gaussian(301, 1100), gaussian(rank, 301, seed=1), gaussian(1100, rank, seed=2)
    norms = np.linspace(1, 2, 1100, dtype=np.float32)
    parts = {"lora_embedding_A": a, "lora_embedding_B": b, "lora_magnitude_vector": norms}
    tensors = {f"{module}.{part}": values for part, values in parts.items()}
    adapter = write_adapter(tmp_path / "a", tensors, r=rank, lora_alpha=rank, use_dora=True)
    out = merged(write_tensors(tmp_path / "base", {EMBEDDING: weight}), tmp_path / "out", adapter)
    expected = weight + (b.astype(np.float64) @ a).T
    expected *= norms / np.linalg.norm(expected, axis=0)
    assert np.abs(decoder.decode(out)[EMBEDDING] - expected).max() < 1e-6


def test_memory_does_not_grow_with_the_adapter(tmp_path):
    """Its 1 GB of zeros is a hole in the file."""
    rank, cols = 4096, 2**17
    base = write_tensors(tmp_path / "base", {UP: gaussian(2, cols)})
    adapter = write_adapter(tmp_path / "adapter", r=rank)
    shapes = {f"{MODULE}.lora_A.weight": [rank, cols], f"{MODULE}.lora_B.weight": [2, rank]}
    write_sparse(adapter / WEIGHTS, shapes)
    out = merged(base, tmp_path / "out", adapter, **CAPPED)
    assert np.array_equal(decoder.decode(out)[UP], gaussian(2, cols))


def test_single_experts_of_a_stack(tmp_path):
    """As PEFT named them before transformers fused the experts."""
    tensors = write_model(tmp_path / "base", "qwen3_moe", dtype=np.float32)
    prefix = "model.layers.0.mlp.experts"
    own = factors({f"{prefix}.5.up_proj": (45, 150)})
    out = merged(tmp_path / "base", tmp_path / "out", write_adapter(tmp_path / "adapter", own))
    expected = np.stack([tensors[f"{prefix}.{i}.up_proj.weight"] for i in range(7)])
    expected[5] += delta(own, f"{prefix}.5.up_proj")
    assert np.abs(decoder.decode(out)[f"{prefix}.up_proj.weight"] - expected).max() < 1e-6


def test_a_base_saved_without_its_prefix(tmp_path):
    base = write_tensors(tmp_path / "base", {"h.0.mlp.fc.weight": gaussian(8, 6)})
    own = factors({"transformer.h.0.mlp.fc": (8, 6)})
    out = merged(base, tmp_path / "out", write_adapter(tmp_path / "adapter", own))
    expected = gaussian(8, 6) + delta(own, "transformer.h.0.mlp.fc")
    assert np.allclose(decoder.decode(out)["h.0.mlp.fc.weight"], expected, atol=1e-6)


def test_every_way_to_name_an_adapter(source, adapter, tmp_path):
    expected = contents(merged(source, tmp_path / "expected", adapter))
    assert CONFIG not in expected
    ways = [[adapter], [adapter / CONFIG], [source, adapter / WEIGHTS], [adapter, adapter]]
    for i, (base, *adapters) in enumerate(ways):
        assert contents(merged(base, tmp_path / f"out{i}", *adapters)) == expected
    tokens = [5, 17, 200]
    wanted = logits(tmp_path / "expected", tokens, "reference")
    assert np.array_equal(logits(adapter, tokens, "reference"), wanted)
    assert not np.allclose(logits(source, tokens, "reference"), wanted, atol=1e-2)


def test_an_adapter_beside_its_base(source, adapter, tmp_path):
    expected = decoder.decode(merged(source, tmp_path / "expected", adapter))[UP]
    write_adapter(source, base_model_name_or_path="somewhere/else")
    for i, words in enumerate([[source], [source / "model.safetensors"], [source, source]]):
        out = merged(words[0], tmp_path / f"out{i}", *words[1:])
        assert np.array_equal(decoder.decode(out)[UP], expected)
        assert not list(out.glob("adapter*"))
    export(source, tmp_path / "hf", "hf")
    assert np.array_equal(library_values(tmp_path / "hf")[UP], expected)


def test_the_base_is_found_in_the_cache_at_its_revision(source, tmp_path):
    repository = tmp_path / "hub" / "models--org--base"
    shutil.copytree(source, repository / "snapshots" / "older")
    write_model(repository / "snapshots" / "newer", "llama", seed=1, tokenizer=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("newer")
    (repository / "refs" / "v1").write_text("older")
    adapter = write_adapter(tmp_path / "a", base_model_name_or_path="org/base", revision="v1")
    out = merged(adapter, tmp_path / "out", env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    assert tool_json("verify", out, "--source", source, "--lora", adapter, "--min-sqnr", 999)["ok"]


@pytest.mark.parametrize("base", [ABSENT, "/no/such/base", "org/base", "itself"])
def test_a_base_that_is_not_found(adapter, refuse, base):
    own = base == "itself"
    update_json(adapter / CONFIG, base_model_name_or_path=str(adapter) if own else base)
    refuse(adapter, "its own base" if own else "--lora")


@pytest.mark.parametrize("place", ["own folder", "beside the base", "renamed"])
def test_an_adapters_file_alone_is_refused(source, adapter, tmp_path, refuse, place):
    path = write_adapter(source) / WEIGHTS if place == "beside the base" else adapter / WEIGHTS
    if place == "renamed":
        path = path.rename(tmp_path / "weights.safetensors")
    refuse(path, "an adapter, not a model", "--lora")
    assert tool_json("inspect", path)["tensors"]


def test_a_model_with_factors_of_its_own_is_no_adapter(tmp_path):
    tensors = factors({"proj": (8, 6)}) | {"proj.base_layer.weight": gaussian(8, 6)}
    convert(write_tensors(tmp_path / "model", tensors), tmp_path / "out")


def test_an_adapter_whose_weights_are_absent(source, refuse):
    (write_adapter(source) / WEIGHTS).unlink()
    refuse(source, WEIGHTS)
    (source / "adapter_model.bin").write_bytes(b"PK\3\4")
    refuse(source, "pickle")


def test_a_config_that_an_earlier_release_copied_is_no_adapter(source, tmp_path):
    export(source, tmp_path / "hf", "hf")
    (write_adapter(tmp_path / "hf") / WEIGHTS).unlink()
    assert run(tmp_path / "hf", [1, 2], "-n", 1)["tokens"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "VERA"}, "VERA"),
        ({"peft_type": None, "lora_parameters": {"rank": 8}}, "MLX"),
        *(({"init_lora_weights": kind}, kind) for kind in ("pissa_niter_4", "olora", "loftq")),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [7]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [7]}, "trainable_token_indices"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"use_rslora": "yes"}, "use_rslora"),
        ({"r": 8}, "a rank of 8"),
        ({"r": 0}, "whole number"),
        ({"rank_pattern": {"up_proj": 2}}, "a rank of 2"),
        ({"alpha_pattern": {"(up": 2}}, "alpha_pattern"),
        ({"lora_alpha": "16"}, "lora_alpha"),
    ],
)
def test_a_setting_that_is_not_honoured(source, adapter, tmp_path, refuse, settings, words):
    update_json(adapter / CONFIG, **settings)
    refuse(source, words, to=(tmp_path / "out", "--lora", adapter))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{MODULE}.lora_B.weight": None}, "lacks"),
        ({f"{MODULE}.lora_A.weight": None}, f"{MODULE}.lora_B.weight"),
        ({f"{MODULE}.lora_E": gaussian(4, 1)}, "lora_E"),
        ({f"{MODULE}.lora_magnitude_vector": gaussian(203)}, "lora_magnitude_vector"),
        ({f"{MODULE}.lora_B.bias": gaussian(203)}, f"no {MODULE}.bias"),
        ({f"{MODULE}.lora_A.weight": gaussian(4, 151)}, "[4, 150]"),
        ({f"{MODULE}.lora_A.weight": np.zeros((4, 150), np.int8)}, "floats"),
        (factors({"model.layers.9.mlp.up_proj": (203, 150)}), "layers.9"),
        (factors({"model.norm": (150, 1)}), "no matrix"),
        ({"score.weight": gaussian(2, 150)}, "score.weight"),
        ({"model.norm.weight": gaussian(151)}, "[151]"),
        ({EMBEDDING: gaussian(530, 150)}, "lm_head.weight with 523"),
        (dict.fromkeys(factors()), "no tensors"),
    ],
)
def test_no_tensor_is_dropped(source, tmp_path, refuse, changes, words):
    tensors = {name: t for name, t in (factors() | changes).items() if t is not None}
    adapter = write_adapter(tmp_path / "adapter", tensors)
    refuse(source, WEIGHTS, words, to=(tmp_path / "out", "--lora", adapter))


def test_nan_is_laid_to_the_adapter(source, tmp_path):
    tensors = factors()
    tensors[f"{MODULE}.lora_B.weight"][7, 1] = np.nan
    adapter = write_adapter(tmp_path / "adapter", tensors)
    message = tool("convert", source, tmp_path / "out", "--lora", adapter, code=3).stderr
    assert f"{WEIGHTS}: {MODULE}.lora_B.weight holds NaN" in message


def test_a_tie_that_cannot_be_undone_is_refused(tmp_path, refuse):
    base = write_tensors(tmp_path / "base", {"shared.weight": gaussian(20, 8)})
    update_json(base / "config.json", model_type="t5", vocab_size=20, is_encoder_decoder=True)
    adapter = write_adapter(tmp_path / "adapter", {"shared.weight": gaussian(20, 8, seed=1)})
    refuse(base, "untie", to=(tmp_path / "out", "--lora", adapter))


def test_the_adapters_tokenizer_and_template_come_along(source, tmp_path):
    grown = {name: gaussian(530, 150, seed=i) for i, name in enumerate([EMBEDDING, HEAD])}
    adapter = write_adapter(tmp_path / "adapter", factors() | grown)
    shutil.copy(source / "tokenizer_config.json", adapter)
    added = {"512": {"content": "<tool>", "special": True}}
    template = "<tool>{{ messages[0].content }}"
    update_json(
        adapter / "tokenizer_config.json", added_tokens_decoder=added, chat_template=template
    )
    (source / "chat_template.jinja").write_text("the base's")
    for directory in (source, adapter):
        (directory / "LICENSE").write_text(directory.name)
    (adapter / "training_args.bin").write_text("private")

    out = merged(source, tmp_path / "out", adapter)
    assert tool_json("run", out, "-p", "a", "-n", 1)["prompt_tokens"][0] == 512
    assert read_json(out / "config.json") == read_json(source / "config.json") | {"vocab_size": 530}
    assert (out / "LICENSE").read_text() == "source"
    assert not (out / "training_args.bin").exists()
    assert tool_json("verify", out, "--source", source, "--lora", adapter)["ok"]


def test_a_link_out_of_the_adapter_is_not_followed(source, adapter, tmp_path, refuse):
    (tmp_path / "secret").write_text("secret")
    (adapter / "chat_template.jinja").symlink_to(tmp_path / "secret")
    refuse(adapter, "chat_template.jinja", "links out")


def test_calibration_sees_the_merged_model(source, adapter, tmp_path):
    (tmp_path / "text").write_text("The river runs to the sea. " * 9)
    words = ["--preset", "int4", "--calibrate", tmp_path / "text"]
    once = convert(source, tmp_path / "once", "--lora", adapter, *words)
    twice = convert(merged(source, tmp_path / "merged", adapter), tmp_path / "twice", *words)
    assert np.array_equal(decoder.decode(once)[UP], decoder.decode(twice)[UP])


def change(adapter, how):
    """Gives the options for another adapter."""
    if how == "weights":
        write_adapter(adapter, factors(seed=7))
    elif how == "alpha":
        update_json(adapter / CONFIG, lora_alpha=1)
    elif how == "folder":
        return ["--lora", write_adapter(adapter.parent / "other" / adapter.name, factors(seed=7))]
    return ["--lora", adapter] * {"none": 0, "twice": 2}.get(how, 1)


CHANGES = ["weights", "alpha", "folder", "none", "twice"]


@pytest.mark.parametrize("how", ["same", *CHANGES])
def test_resuming_notices_another_adapter(source, adapter, tmp_path, how):
    out = tmp_path / "out"
    faulty_convert("rename 1 9", source, out, "--lora", adapter, code=-signal.SIGKILL)
    words = change(adapter, how)
    # The globals are the only file that the adapter leaves alone.
    assert tool_json("convert", source, out, *words)["resumed_files"] == (3 if how == "same" else 1)
    assert contents(out) == contents(convert(source, tmp_path / "fresh", *words))


@pytest.mark.parametrize("how", CHANGES)
def test_a_finished_model_is_not_taken_for_another_adapters(source, adapter, tmp_path, how):
    out = convert(source, tmp_path / "out", "--lora", adapter)
    assert tool_json("convert", source, out, "--lora", adapter)["was_finished"]
    assert "not empty" in tool("convert", source, out, *change(adapter, how), code=3).stderr


def test_verify_needs_a_source_for_an_adapter(converted, adapter):
    assert "--source" in tool("verify", converted, "--lora", adapter, code=2).stderr


def test_each_allocation_fails_in_turn(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    write_tensors(base, {EMBEDDING: gaussian(9, 8), UP: gaussian(5, 8)})
    update_json(base / "config.json", model_type="other", vocab_size=9, tie_word_embeddings=True)
    tensors = factors({MODULE: (5, 8)}) | {
        f"{MODULE}.lora_magnitude_vector": gaussian(5),
        "model.embed_tokens.base_layer.weight": gaussian(11, 8),
        "model.embed_tokens.lora_embedding_A": gaussian(4, 11),
        "model.embed_tokens.lora_embedding_B": gaussian(8, 4),
        "model.embed_tokens.lora_magnitude_vector": gaussian(8),
    }
    settings = {"use_dora": True, "alpha_pattern": {"up_proj": 2}}
    adapter = write_adapter(tmp_path / "a", tensors, base_model_name_or_path=str(base), **settings)
    (adapter / "chat_template.jinja").write_text("x")

    def attempt(call):
        result = faulty_convert(f"allocation {call}", adapter, out, "--threads", 1, code=None)
        for path in tmp_path.glob("*out*"):
            shutil.rmtree(path)
        return result

    calls = range(1, int(re.search(r"\((\d+) calls\)", attempt(0).stderr)[1]) + 1)
    for call in calls if STRESS else random.Random(0).sample(calls, 25):
        result = attempt(call)
        assert (result.returncode, "out of memory" in result.stderr) == (3, True), result.stderr
