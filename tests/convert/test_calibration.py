"""--calibrate, --target-size and recipe files."""

import resource

import decoder
import numpy as np
import pytest
import xxhash
from checkpoints import (
    EMBEDDING,
    HEAD,
    UP,
    by_name,
    contents,
    convert,
    differing_files,
    gaussian,
    log_softmax,
    logits,
    random_tokens,
    read_json,
    write_tensors,
)
from programs import driver, tool, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_models import LATER_FAMILIES, UNLIKE_LLAMA, write_json, write_model

WORDS = [
    "the",
    "a",
    "river",
    "stone",
    "light",
    "runs",
    "under",
    "over",
    "quickly,",
    "and",
    "12",
    "7",
    "(while)",
    "it's",
    "we",
    "They.",
    "\n",
]


def prose(words, seed):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(1500, 0))
    return tmp_path / "text.txt"


def calibrate(source, out, text, *options):
    return convert(
        source, out, "--calibrate", text, "--context", 128, "--max-tokens", 2000, *options
    )


def mean_kl(model, source):
    """On other text of the same kind."""
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokens = tokenizer.encode(prose(200, 1)).ids[:128]
    p, q = (log_softmax(logits(path, tokens, "reference")) for path in (source, model))
    return np.mean(np.sum(np.exp(p) * (p - q), axis=-1))


@pytest.mark.parametrize(
    ("family", "encoding"),
    [
        *[
            ("llama", kind)
            for kind in (
                "int3:g32",
                "int4",
                "int4:sym",
                "int6:g128",
                "int8",
                "unary:7",
                "gguf:IQ4_NL",
                "gguf:Q5_1",
            )
        ],
        *[(family, "int4") for family in ("qwen2", "qwen3_moe", "qwen3_5_moe_text", *UNLIKE_LLAMA)],
    ],
)
def test_calibration_lowers_the_divergence(tmp_path, text, family, encoding):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True)
    layers, tables = ("*.c_*.weight", "*.w?e.*") if family == "gpt2" else ("*proj*", "*embed*")
    recipe = ["--rule", f"{layers}={encoding}", "--rule", f"{tables}=keep"]
    plain = convert(source, tmp_path / "plain", *recipe)
    calibrated = calibrate(source, tmp_path / "calibrated", text, *recipe)
    assert mean_kl(calibrated, source) < 0.7 * mean_kl(plain, source)

    # Nothing but the codes and scales differs, and the manifest still tells the truth.
    assert tool_json("inspect", calibrated) == tool_json("inspect", plain)
    measured = by_name(tool_json("verify", calibrated, "--source", source)["tensors"])
    listed = read_json(calibrated / "manifest.json")["tensors"]
    assert {n: t["sqnr_db"] for n, t in listed.items()} == {
        n: t["sqnr_db"] for n, t in measured.items()
    }


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_calibration_reaches_every_projection(tmp_path, text, family):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True)
    recipe = ["--preset", "int4", "--rule", "*embed*=keep"]
    plain = convert(source, tmp_path / "plain", *recipe)
    calibrated = calibrate(source, tmp_path / "calibrated", text, *recipe)
    assert mean_kl(calibrated, source) < 0.7 * mean_kl(plain, source)
    before, after = (read_json(out / "manifest.json")["tensors"] for out in (plain, calibrated))
    coded = [name for name in before if before[name]["encoding"].startswith("int")]
    unchanged = {name for name in coded if before[name]["xxh3"] == after[name]["xxh3"]}
    # That one runs with the embedding, which calibration leaves.
    assert coded and unchanged <= {"model.per_layer_model_projection.weight"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "gpt_oss", "qwen3_next"])
def test_a_measured_budget_beats_a_guessed_one(tmp_path, text, family):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True)
    guessed = convert(source, tmp_path / "guessed", "--target-bits", 6)
    measured = calibrate(source, tmp_path / "measured", text, "--target-bits", 6)
    assert mean_kl(measured, source) < 0.7 * mean_kl(guessed, source)


def test_head_that_repeats_the_embedding_is_calibrated(tmp_path, text):
    source = tmp_path / "source"
    tensors = write_model(source, "qwen2", tokenizer=True, tie_word_embeddings=True)
    once = decoder.decode(calibrate(source, tmp_path / "once", text))[EMBEDDING]
    write_tensors(source, tensors | {HEAD: tensors[EMBEDDING]})
    twice = decoder.decode(calibrate(source, tmp_path / "twice", text))[EMBEDDING]
    plain = decoder.decode(convert(source, tmp_path / "plain"))[EMBEDDING]
    assert np.array_equal(once, twice) and not np.array_equal(once, plain)


def test_unary_rows_record_their_largest_magnitude(source, tmp_path, text):
    out = calibrate(source, tmp_path / "out", text, "--rule", "*proj*=unary:200")
    _, (magnitudes, _, _, largest) = decoder.load_parts(out)[UP]
    np.testing.assert_array_equal(magnitudes.max(axis=1), largest)


def test_manifest_names_the_text_however_it_was_saved(source, tmp_path, text):
    out = calibrate(source, tmp_path / "out", text, "--preset", "int4")
    recipe = read_json(out / "manifest.json")["recipe"]
    expected = {"xxh3": xxhash.xxh3_64_hexdigest(text.read_bytes()), "tokens": 2000, "context": 128}
    assert (recipe["method"], recipe["calibration"]) == (
        "calibrated",
        expected | {"method": "search"},
    )

    text.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    again = calibrate(source, tmp_path / "again", text, "--preset", "int4")
    assert not differing_files(contents(out), contents(again))


def test_experts_that_the_text_never_reaches_are_listed_and_searched(tmp_path, text):
    source = tmp_path / "source"
    write_model(source, "qwen3_moe", tokenizer=True, num_experts=9, num_experts_per_tok=1)
    result = tool("convert", source, tmp_path / "out", "--calibrate", text, "--max-tokens", 4)
    line = next(line for line in result.stderr.splitlines() if "experts of layer 0" in line)
    listed = [int(word) for word in line.split("reaches ")[1].split(", ")[:-1]]
    name = "model.layers.0.mlp.experts.down_proj.weight"
    ours, searched = (
        decoder.decode(out)[name] for out in (tmp_path / "out", convert(source, tmp_path / "plain"))
    )
    assert listed == [e for e in range(9) if np.array_equal(ours[e], searched[e])]
    assert 5 <= len(listed) < 9


def test_singular_moments_and_dead_rows(tmp_path, text):
    source = tmp_path / "source"
    tensors = write_model(source, "llama", tokenizer=True)
    tensors["model.layers.0.input_layernorm.weight"][:] = 0
    tensors[UP][::2] = 0
    write_tensors(source, tensors)
    text.write_text("a" + " a" * 300)
    out = convert(source, tmp_path / "out", "--preset", "int4", "--calibrate", text)
    tool("verify", out, "--source", source, "--min-sqnr", 10)
    assert not decoder.decode(out)[UP][::2].any()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "fewer than two"), ("words".encode("utf-16"), "UTF-16"), (b"caf\xe9 au lait", "UTF-8")],
)
def test_unusable_text(source, tmp_path, text, content, message):
    text.write_bytes(content)
    result = tool("convert", source, tmp_path / "out", "--calibrate", text, code=3)
    assert message in result.stderr and text.name in result.stderr
    assert not (tmp_path / "out").exists()


def test_nan_is_named_before_it_spreads(tmp_path, text):
    source = tmp_path / "source"
    tensors = write_model(source, "llama", tokenizer=True)
    tensors[UP][3, 5] = np.nan
    write_tensors(source, tensors)
    result = tool("convert", source, tmp_path / "out", "--calibrate", text, code=3)
    assert f"{UP} holds NaN at [3, 5]" in result.stderr


@pytest.mark.parametrize("size", [290_000, 333_333, 400_000, 520_000])
def test_budget_is_met_within_one_percent(source, tmp_path, size):
    result = tool_json("convert", source, tmp_path / "out", "--target-size", size)
    assert 0.99 * size <= result["bytes"] <= size
    assert tool_json("inspect", tmp_path / "out")["bytes"] == result["bytes"]


def test_budget_in_bits_and_units(source, tmp_path):
    def plan(*options):
        return tool_json("convert", source, tmp_path / "out", "--dry-run", *options)

    assert 4.95 <= plan("--target-bits", 5)["bits_per_weight"] <= 5
    assert plan("--target-size", "0.35MB")["bytes"] == plan("--target-size", 350_000)["bytes"]
    assert plan("--target-size", "350 KiB")["bytes"] == plan("--target-size", 358_400)["bytes"]
    pinned = by_name(plan("--target-bits", 5, "--rule", f"{UP}=fp8")["tensors"])
    assert pinned[UP]["encoding"] == "fp8"
    for wrong in ["big", "-5MB", "5MBs", "0", "nan"]:
        tool("convert", source, tmp_path / "out", "--target-size", wrong, code=2)


def test_impossible_budget_names_the_smallest(source, tmp_path):
    message = tool("convert", source, tmp_path / "out", "--target-size", "1kB", code=2).stderr
    smallest = int(message.split("the smallest is ")[1].split()[0])
    tool("convert", source, tmp_path / "out", "--target-size", smallest - 1, code=2)
    assert (
        tool_json("convert", source, tmp_path / "out", "--target-size", smallest)["bytes"]
        == smallest
    )


def test_budget_follows_the_measured_effect(tmp_path, text):
    """One layer's block is made to matter, and the other's not, which no name or weight shows."""
    source = tmp_path / "source"
    tensors = write_model(source, "llama", tokenizer=True)
    for loud in (0, 1):
        gains = {f"model.layers.{i}.mlp.down_proj.weight": 2 if i == loud else 0.02 for i in (0, 1)}
        write_tensors(
            source, tensors | {n: tensors[n].astype(np.float32) * g for n, g in gains.items()}
        )
        options = ["--dry-run", "--target-bits", 5, "--calibrate", text]
        plan = by_name(tool_json("convert", source, tmp_path / "out", *options)["tensors"])
        sizes = [plan[f"model.layers.{i}.mlp.up_proj.weight"]["bytes"] for i in (loud, 1 - loud)]
        assert sizes[0] > 1.3 * sizes[1]


@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_measured_budget_beats_an_even_spread(tmp_path, text, family):
    source = tmp_path / "source"
    write_model(source, family, tokenizer=True)
    calibrate(source, tmp_path / "even", text, "--rule", "*.weight=int4")
    even = tool_json("inspect", tmp_path / "even")["bytes"]
    calibrate(source, tmp_path / "out", text, "--target-size", even)
    spent = tool_json("inspect", tmp_path / "out")["bytes"]
    assert 0.99 * even <= spent <= even
    assert mean_kl(tmp_path / "out", source) < mean_kl(tmp_path / "even", source)


def test_priors_go_by_a_tensors_job(tmp_path):
    """Attention's output matters least, and the outer layers most, under any names."""
    write_model(tmp_path / "source", "gpt2", n_layer=3, n_inner=160, n_embd=160)
    dry_run = ["convert", tmp_path / "source", tmp_path / "out", "--dry-run", "--target-bits"]
    plans = [by_name(tool_json(*dry_run, bits)["tensors"]) for bits in (5, 5.5, 6)]
    attention, inner, outer = (
        sum(plan[f"transformer.h.{module}.c_proj.weight"]["bytes"] for plan in plans)
        for module in ("1.attn", "1.mlp", "0.mlp")
    )
    assert attention < inner < outer


@pytest.mark.slow
def test_layers_that_share_a_trial_are_told_apart(tmp_path, text):
    """A model this deep has ten layers in most trials."""
    source, layers = tmp_path / "source", 64
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 8}
    tensors = write_model(source, "llama", tokenizer=True, num_hidden_layers=layers, **sizes)
    for i in range(layers):
        name = f"model.layers.{i}.mlp.down_proj.weight"
        tensors[name] = tensors[name].astype(np.float32) * (1 if i % 3 == 0 else 0.01)
    options = ["--dry-run", "--target-bits", 6, "--calibrate", text, "--max-tokens", 16]
    result = tool_json("convert", write_tensors(source, tensors), tmp_path / "out", *options)
    plan = by_name(result["tensors"])
    spent = np.array([plan[f"model.layers.{i}.mlp.up_proj.weight"]["bytes"] for i in range(layers)])
    assert spent[::3].min() > np.delete(spent, np.s_[::3]).max()


@pytest.mark.slow
def test_budget_is_spent_among_thousands_of_tensors_that_tie(tmp_path):
    weights = gaussian(1, 128)
    names = [f"model.layers.{i // 4}.part{i}.weight" for i in range(8000)]
    source = write_tensors(tmp_path / "source", dict.fromkeys(names, weights))
    result = tool_json("convert", source, tmp_path / "out", "--dry-run", "--target-size", 650_000)
    assert 650_000 - 16 < result["bytes"] <= 650_000
    assert len({tensor["encoding"] for tensor in result["tensors"][100:-100]}) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text"])
def test_progress_follows_the_work(tmp_path, text, family):
    """The head holds a third of the bytes or more, and is little of the work."""
    write_model(tmp_path / "source", family, tokenizer=True, vocab_size=1500)
    lines = driver("progress", tmp_path / "source", tmp_path / "out", text, 2500, 5).stdout
    steps = [line.split() for line in lines.splitlines()]
    for stage in ("measuring", "converting"):
        done, total, files = np.array([step[1:] for step in steps if step[0] == stage], int).T
        assert done[0] == 0 and done[-2] < done[-1] == total[0]
        assert np.diff(done).min() > 0 and np.diff(done).max() < 0.25 * total[0]
        assert np.diff(done)[-1] < 0.02 * total[0]  # the forecast was of the steps that came
    assert done[files == 0].max() > 0.8 * total[0] / (files.max() + 1)
    assert done[files < files.max()].max() > 0.8 * total[0]


def test_overflow_under_a_budget_names_the_rule(tmp_path):
    """A trellis's scales would hold such weights."""
    source = write_tensors(tmp_path / "source", {UP: gaussian(8, 64) * 1e12, "w": gaussian(64, 64)})
    result = tool(
        "convert", source, tmp_path / "out", "--target-bits", 4, "--method", "rtn", code=3
    )
    assert f"--rule '{UP}=keep'" in result.stderr
    tool("convert", source, tmp_path / "out", "--target-bits", 7, "--rule", f"{UP}=keep")


def test_saved_recipe_gives_the_same_model(tmp_path):
    names = ["a[0].weight", "a0.weight", "b*=c.weight", "b\\?.weight"]
    source = write_tensors(tmp_path / "source", {n: gaussian(32, 128, seed=len(n)) for n in names})
    recipe = tmp_path / "recipe.json"
    options = ["--target-bits", 5.1, "--method", "rtn", "--save-recipe", recipe]
    first = convert(source, tmp_path / "first", *options)
    second = convert(source, tmp_path / "second", "--recipe", recipe)
    assert not differing_files(contents(first), contents(second))
    changed = tool_json(
        "convert", source, tmp_path / "third", "--recipe", recipe, "--rule", "a0*=fp8"
    )
    assert by_name(changed["tensors"])["a0.weight"]["encoding"] == "fp8"


@pytest.mark.parametrize(
    "content", [{}, {"rules": [1]}, {"rules": ["*=int7"]}, {"rules": [], "preset": "x"}]
)
def test_unusable_recipe(source, tmp_path, content):
    write_json(tmp_path / "recipe.json", content)
    result = tool("convert", source, tmp_path / "out", "--recipe", tmp_path / "recipe.json", code=3)
    assert "recipe.json" in result.stderr


def test_another_method_is_another_conversion(source, tmp_path, text):
    out = calibrate(source, tmp_path / "out", text, "--method", "rtn")
    options = ["--calibrate", text, "--context", 128, "--max-tokens", 2000]
    tool("convert", source, out, *options, "--method", "rtn")
    tool("convert", source, out, *options, "--method", "search", code=3)


def test_nan_keeps_nothing(source, tmp_path, text, refuse):
    tensors = decoder.load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = np.nan
    write_tensors(source, tensors)
    refuse(source, "NaN", to=(tmp_path / "out", "--calibrate", text))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_one_line_repeated_does_no_harm_on_other_text(tmp_path, text, family):
    """Over several models, since the luck of rounding moves so small a one by 5%."""
    text.write_text("the river runs under the stone\n" * 300)
    tokens, ratios = random_tokens(400), []
    for seed in range(4):
        source = tmp_path / f"source{seed}"
        write_model(source, family, tokenizer=True, seed=seed)
        p = log_softmax(logits(source, tokens, "reference"))
        plain = convert(source, tmp_path / f"plain{seed}", "--preset", "int4")
        ours = calibrate(source, tmp_path / f"ours{seed}", text, "--preset", "int4")
        kls = [
            np.sum(np.exp(p) * (p - log_softmax(logits(m, tokens, "reference"))))
            for m in (ours, plain)
        ]
        ratios.append(kls[0] / kls[1])
    assert np.mean(ratios) < 1


def test_a_budget_is_not_spent_on_what_feedback_removes(tmp_path, text):
    """One channel of a layer's inputs is huge and constant, and its weights are zero there."""
    source = tmp_path / "source"
    tensors = write_model(source, "gpt2", tokenizer=True, n_inner=256)
    tensors["transformer.h.0.mlp.c_fc.bias"][::64] = 300
    tensors["transformer.h.0.mlp.c_proj.weight"][::64] = 0
    write_tensors(source, tensors)
    options = ["--dry-run", "--target-bits", 5, "--calibrate", text, "--context", 128]
    plan = by_name(tool_json("convert", source, tmp_path / "out", *options)["tensors"])
    first, second = (plan[f"transformer.h.{i}.mlp.c_proj.weight"]["bytes"] for i in (0, 1))
    assert first < 1.5 * second


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe"])
def test_a_budget_trusts_its_priors_over_one_word_repeated(tmp_path, text, family):
    write_model(tmp_path / "source", family, tokenizer=True)
    text.write_text("a" * 2000)
    dry_run = ["convert", tmp_path / "source", tmp_path / "out", "--dry-run", "--target-bits", 5.5]
    guessed, measured = (
        np.array([tensor["bytes"] for tensor in tool_json(*dry_run, *options)["tensors"]])
        for options in ([], ["--calibrate", text])
    )
    assert np.abs(measured - guessed).sum() < 0.03 * guessed.sum()


@pytest.mark.slow
def test_a_small_stack_is_enough(source, tmp_path, text):
    def limit():
        resource.setrlimit(resource.RLIMIT_STACK, (400 << 10, 400 << 10))

    options = ["--preset", "int4", "--calibrate", text, "--max-tokens", 128]
    tool("convert", source, tmp_path / "out", *options, preexec_fn=limit)
    tool("verify", tmp_path / "out", "--source", source, "--text", text, preexec_fn=limit)
