"""requant-verify --text: what a conversion cost, where, and what to change."""

import fnmatch
import math
import shlex
import shutil
from pathlib import Path

import decoder
import numpy as np
import pytest
from checkpoints import (
    EMBEDDING,
    HEAD,
    UP,
    by_name,
    convert,
    export,
    log_softmax,
    logits,
    read_json,
    sqnr_db,
    transformers_logits,
    update_json,
    write_tensors,
)
from programs import ISAS, tool, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_models import FAMILIES, LATER_FAMILIES, UNLIKE_LLAMA, write_json, write_model

TEXT = Path(__file__).parents[2] / "fixtures" / "demo.txt"
EXPERTS = "model.layers.0.mlp.experts.up_proj.weight"
HYBRID = "qwen3_5_moe_text"


def verify(model, source, *arguments, text=TEXT, tokens=150, **options):
    words = ["--source", source, "--text", text, "--max-tokens", tokens, *arguments]
    return tool_json("verify", model, *words, **options)


def checks(report):
    return {failure["check"] for failure in report["failures"]}


def windows_of(source, tokens, context, text=TEXT):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = tokenizer.encode(text.read_text(encoding="utf-8")).ids[:tokens]
    assert len(ids) == tokens
    bos = tokenizer.encode("").ids
    return [bos + ids[start + len(bos) : start + context] for start in range(0, tokens, context)]


def expected_figures(windows, source_logits, model_logits, skip=0):
    log_p, log_q = (
        np.concatenate([log_softmax(of(window))[skip:-1] for window in windows])
        for of in (source_logits, model_logits)
    )
    targets = np.arange(len(log_p)), [token for window in windows for token in window[skip + 1 :]]
    with np.errstate(invalid="ignore"):  # a partial head's other tokens have a logit of -inf
        kl = np.where(log_p > -np.inf, np.exp(log_p) * (log_p - log_q), 0).sum(axis=1)

    def mean(name, values):
        return {name: values.mean(), f"{name}_se": values.std(ddof=1) / math.sqrt(len(values))}

    def perplexity(name, losses):
        if np.isinf(losses).any():
            return {name: math.inf}
        loss, error = mean(name, losses).values()
        return {name: math.exp(loss), f"{name}_se": math.exp(loss) * error}

    return {
        "tokens": len(kl),
        "kl_median": np.median(kl),
        "kl_p99": np.quantile(kl, 0.99),
        **mean("kl_mean", kl),
        **mean("top1_agreement", log_p.argmax(axis=1) == log_q.argmax(axis=1)),
        **perplexity("perplexity", -log_q[targets]),
        **perplexity("source_perplexity", -log_p[targets]),
    }


def assert_figures(found, expected, tolerance=1e-4):
    found = {key: math.inf if found[key] is None else found[key] for key in expected}
    assert found == pytest.approx(expected, rel=tolerance)


def assert_matches_run(model, source, device="auto", tokens=150, context=64, skip=0, **options):
    """Holds the streamed figures to those of whole forward passes."""
    words = ["--device", device, "--context", context, "--skip", skip]
    report = verify(model, source, *words, tokens=tokens, **options)
    measured = "reference" if device == "auto" else device
    assert report["device"] == report["model"]["device"] == measured
    expected = expected_figures(
        windows_of(source, tokens, context, options.get("text", TEXT)),
        lambda window: logits(source, window, "reference"),
        lambda window: logits(model, window, measured, env=options.get("env")),
        skip,
    )
    # On the CPU, the last bit of the final norm can turn an input's rounding.
    assert_figures(report["model"], expected, 2e-3 if device == "cpu" else 1e-4)
    return report


def make_pair(directory, family, **overrides):
    write_model(directory / "source", family, tokenizer=True, **overrides)
    return convert(
        directory / "source", directory / "int4", "--preset", "int4"
    ), directory / "source"


def changed(source, destination, name, change):
    shutil.copytree(source, destination)
    tensors = decoder.load_file(source / "model.safetensors")
    return write_tensors(destination, tensors | {name: change(tensors[name].astype(np.float32))})


def with_noise(values):
    return (values + np.random.default_rng(0).normal(0, values.std(), values.shape)).astype("f4")


def dequantized(model, source, destination):
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    return write_tensors(destination, decoder.decode(model))


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("family", [*FAMILIES, *UNLIKE_LLAMA, *LATER_FAMILIES])
def test_figures_of_each_architecture(tmp_path, family, device):
    assert_matches_run(*make_pair(tmp_path, family), device, tokens=100)


@pytest.mark.slow
@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_figures_match_transformers_on_the_export(tmp_path, family):
    model, source = make_pair(tmp_path, family)
    export(model, tmp_path / "export", "hf", "--dtype", "f32")
    expected = expected_figures(
        windows_of(source, 100, 64),
        lambda window: transformers_logits(source, window),
        lambda window: transformers_logits(tmp_path / "export", window),
    )
    assert_figures(verify(model, source, "--context", 64, tokens=100)["model"], expected, 1e-3)


@pytest.mark.slow
def test_fused_projection_matches_transformers(tmp_path):
    """Its three slots count as one tensor."""
    import torch
    from transformers import AutoModelForCausalLM

    model, source = make_pair(tmp_path, "gpt2")
    [window] = windows_of(source, 64, 512)
    name = "transformer.h.1.attn.c_attn.weight"
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    block, products, streams = network.transformer.h[1], [], []
    fused = block.attn.c_attn
    fused.register_forward_hook(lambda _, x, y: products.append((y - fused.bias)[0].numpy()))
    block.ln_2.register_forward_hook(lambda _, x, y: streams.append(x[0][0]))
    with torch.no_grad():
        network(torch.tensor([window]))
        fused.weight.copy_(torch.tensor(decoder.decode(model)[name].T))
        network(torch.tensor([window]))

    found = by_name(verify(model, source, tokens=64)["tensors"])[name]
    before, after = streams
    change = ((after - before).square().sum(1) / before.square().sum(1)).mean().sqrt().item()
    assert found["stream_error"] == pytest.approx(change, rel=1e-3)
    assert found["output_sqnr_db"] == pytest.approx(sqnr_db(*products), abs=0.01)


@pytest.mark.parametrize("isa", ISAS)
def test_head_of_several_slices(tmp_path, isa):
    pair = make_pair(tmp_path, "llama", vocab_size=9001, num_hidden_layers=1)
    assert_matches_run(*pair, tokens=40, env={"REQUANT_ISA": isa})


@pytest.mark.parametrize(
    ("tokens", "context", "skip"), [(129, 64, 0), (140, 64, 32), (700, 600, 5)]
)
def test_windows(tmp_path, tokens, context, skip):
    pair = make_pair(tmp_path, "llama", num_hidden_layers=1)
    assert_matches_run(*pair, tokens=tokens, context=context, skip=skip)


@pytest.mark.slow
def test_text_of_several_rounds(tmp_path):
    text = tmp_path / "long.txt"
    text.write_text(TEXT.read_text(encoding="utf-8") * 30, encoding="utf-8")
    pair = make_pair(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2, hidden_size=32)
    assert_matches_run(*pair, tokens=17500, context=1000, text=text)


def test_partial_head(tmp_path):
    source = tmp_path / "source"
    ids = {"eos_token_id": 2, "semantic_start_token_id": 100, "semantic_end_token_id": 299}
    tensors = write_model(source, "qwen3", tokenizer=True, **ids)
    tensors["lm_head_cand.weight"] = tensors.pop(HEAD)[:201]
    write_tensors(source, tensors)
    assert_matches_run(convert(source, tmp_path / "int4", "--preset", "int4"), source)


def test_source_may_lack_the_prefix_of_its_names(tmp_path):
    """GPT-2 was published without it, and a GGUF's names come back with it."""
    model, source = make_pair(tmp_path, "gpt2")
    expected = verify(model, source, tokens=40)["model"]
    tensors = decoder.load_file(source / "model.safetensors")
    write_tensors(source, {n.removeprefix("transformer."): t for n, t in tensors.items()})
    found = verify(model, source, tokens=40)["model"]
    assert (found["kl_mean"], found["ranking"]) == (expected["kl_mean"], expected["ranking"])
    rules = [item["rule"].removeprefix("transformer.") for item in expected["advice"]]
    assert [item["rule"] for item in found["advice"]] == rules != []


def test_a_model_is_exactly_itself(source):
    found = verify(source, source, "--max-kl", 0)["model"]
    assert (found["kl_mean"], found["top1_agreement"]) == (0, 1)
    assert found["ranking"] == found["advice"] == found["worst_positions"] == []


def test_positions(source, converted):
    found = verify(converted, source)["model"]
    [window] = windows_of(source, 150, 512)
    log_p, log_q = (log_softmax(logits(m, window, "reference"))[:-1] for m in (source, converted))
    kl = np.sum(np.exp(log_p) * (log_p - log_q), axis=1)
    edges = [0, *(cell["from"] for cell in found["kl_histogram"][1:]), np.inf]
    counts = [cell["count"] for cell in found["kl_histogram"]]
    assert np.abs(counts - np.histogram(kl, edges)[0]).sum() <= 2  # one may lie on an edge
    spell = Tokenizer.from_file(str(source / "tokenizer.json")).decode
    for at, index in zip(found["worst_positions"], np.argsort(-kl)[:8], strict=True):
        assert at["index"] == index
        assert at["before"].endswith(spell(window[max(index - 5, 1) : index + 1]))
        assert at["next"] == spell([window[index + 1]])


@pytest.mark.slow
def test_layers_and_projections_match_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model, source = make_pair(tmp_path, "qwen3_moe")
    report = verify(model, source, tokens=128)
    weights = decoder.decode(model)
    [window] = windows_of(source, 128, 512)

    def trace(swapped):
        """Each module's input and output, with these tensors of the model in the source."""
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        network = AutoModelForCausalLM.from_pretrained(source, **options)
        seen = {}
        for name, module in network.named_modules():
            module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x, y)}))
        with torch.no_grad():
            for name, parameter in network.named_parameters():
                stem, fused = name.removesuffix("gate_up_proj"), ["gate_proj", "up_proj"]
                names = [stem + part for part in fused] if stem != name else [name]
                names = [f"{part.removesuffix('.weight')}.weight" for part in names]
                for part, piece in zip(
                    names, parameter.chunk(len(names), 1 % parameter.ndim), strict=True
                ):
                    if part in swapped:
                        piece.copy_(torch.tensor(weights[part].astype(np.float32)))
            network(torch.tensor([window]))
        return seen

    def drift(seen, layer):
        before, after = (s[f"model.layers.{layer}"][1][0] for s in (original, seen))
        return ((after - before).square().sum(1) / before.square().sum(1)).mean().sqrt().item()

    original, whole = trace([]), trace(weights)
    for layer, found in enumerate(report["model"]["layers"]):
        expected = {"drift": drift(whole, layer)}
        if layer != 1:
            a, b = (s[f"model.layers.{layer}.mlp.gate"][1][2].sort()[0] for s in (original, whole))
            expected["rerouted"] = (a != b).any(1).float().mean().item()
        assert found == pytest.approx(expected, rel=1e-3)

    tensors = by_name(report["tensors"])
    for name in (EXPERTS, "model.layers.1.mlp.gate_proj.weight"):
        expected = drift(trace([name]), name.split(".")[2])
        assert tensors[name]["stream_error"] == pytest.approx(expected, rel=1e-3)
    projections = [name for name in fnmatch.filter(weights, "*_proj.*") if "experts" not in name]
    assert len(projections) == 15
    for name in projections:
        (inputs,), outputs = original[name.removesuffix(".weight")]
        expected = sqnr_db(outputs.numpy(), inputs.numpy() @ weights[name].T)
        assert tensors[name]["output_sqnr_db"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("family", "name", "device"),
    [
        ("llama", EMBEDDING, "auto"),
        ("llama", HEAD, "auto"),
        ("llama", "model.norm.weight", "auto"),
        ("llama", "model.layers.1.self_attn.k_proj.weight", "auto"),
        ("llama", "model.layers.1.post_attention_layernorm.weight", "auto"),
        ("llama", UP, "cpu"),
        ("qwen2", EMBEDDING, "auto"),
        ("qwen2", "model.layers.0.self_attn.v_proj.bias", "auto"),
        (HYBRID, "model.layers.2.linear_attn.in_proj_qkv.weight", "auto"),
        (HYBRID, "model.layers.1.mlp.gate.weight", "cpu"),
        ("gpt2", "transformer.wpe.weight", "auto"),
        ("gpt2", "transformer.h.1.attn.c_attn.weight", "cpu"),
        ("gpt2", "transformer.ln_f.bias", "auto"),
        ("gemma2", "model.layers.0.post_attention_layernorm.weight", "auto"),
        ("gemma3", "model.layers.1.mlp.down_proj.weight", "auto"),
        ("gemma4", "model.embed_tokens_per_layer.weight", "auto"),
        ("gemma4", "model.layers.1.self_attn.v_proj.weight", "cpu"),
        ("gemma4", "model.layers.2.per_layer_projection.weight", "auto"),
        ("gemma4_moe", "model.layers.1.experts.gate_up_proj", "auto"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.weight", "auto"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj", "cpu"),
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_qkvz.weight", "auto"),
    ],
)
def test_noisy_tensor_ranks_first(tmp_path, family, name, device):
    write_model(tmp_path / "source", family, tokenizer=True)
    noisy = changed(tmp_path / "source", tmp_path / "noisy", name, with_noise)
    report = verify(
        convert(noisy, tmp_path / "out"), tmp_path / "source", "--device", device, tokens=40
    )
    assert report["model"]["ranking"][0] == name
    assert sum(tensor.get("kl_share", 0) for tensor in report["tensors"]) == pytest.approx(1)


def test_min_sqnr_names_the_worst_expert(tmp_path):
    write_model(tmp_path / "source", "qwen3_moe", tokenizer=True)
    expert = EXPERTS.replace("experts", "experts.4")
    noisy = changed(tmp_path / "source", tmp_path / "noisy", expert, with_noise)
    report = verify(noisy, tmp_path / "source", "--min-sqnr", 5, code=1)
    [failure] = report["failures"]
    stack = by_name(report["tensors"])[EXPERTS]
    assert (failure["tensor"], stack["worst_expert"]) == (EXPERTS, 4)
    assert "expert 4" in failure["message"]
    values = (decoder.load_file(tmp_path / m / "model.safetensors") for m in ("source", "noisy"))
    assert failure["value"] == pytest.approx(sqnr_db(*(v[expert] for v in values)), abs=0.0051)
    assert stack["sqnr_db"] > 5, "the stack as a whole would have passed"
    assert report["model"]["ranking"] == [EXPERTS]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {"num_hidden_layers": 13}), ("qwen2", {}), (HYBRID, {}), ("gpt2", {"n_layer": 4})],
)
def test_advice_pastes_and_has_its_size(tmp_path, family, overrides):
    model, source = make_pair(tmp_path, family, **overrides)
    before = verify(model, source, tokens=64)
    summary = tool("verify", model, "--source", source, "--text", TEXT, "--max-tokens", 64).stdout
    words = shlex.split(
        summary[summary.index("--rule") : summary.index("not measured:")].replace("\\\n", "")
    )
    advice = before["model"]["advice"]
    assert words == [word for item in advice for word in ("--rule", item["rule"])]
    better = convert(source, tmp_path / "better", "--preset", "int4", *words)
    after = verify(better, source, tokens=64)
    added = after["checkpoint"]["bytes"] - before["checkpoint"]["bytes"]
    assert added == sum(item["added_bytes"] for item in advice)
    assert 0 < added <= before["checkpoint"]["bytes"] / 10
    assert after["model"]["kl_mean"] < before["model"]["kl_mean"]


def test_max_kl(source, converted):
    kl = verify(converted, source)["model"]["kl_mean"]
    assert verify(converted, source, "--max-kl", kl * 1.01)["ok"]
    [failure] = verify(converted, source, "--max-kl", kl * 0.99, code=1)["failures"]
    assert failure["check"] == "max-kl"
    assert (failure["value"], failure["limit"]) == pytest.approx((kl, kl * 0.99))


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("name", [UP, HEAD, EMBEDDING])
def test_nan_fails_every_gate(source, tmp_path, name, device):
    def spoil(values):
        values[-1, 5] = np.nan  # in the embedding, a token that no text has
        return values

    broken = changed(source, tmp_path / "broken", name, spoil)
    gates = ["--max-kl", 1000, "--min-sqnr", -1000, "--device", device]
    reports = [
        verify(*pair, *gates, tokens=20, code=1) for pair in ((broken, source), (source, broken))
    ]
    assert [checks(report) for report in reports] == [{"finite", "max-kl", "min-sqnr"}] * 2
    if name != EMBEDDING:
        assert (reports[0]["model"]["kl_mean"], reports[0]["model"]["ranking"]) == (None, [name])


def test_other_shape_is_named_and_fails_the_gate(source, tmp_path):
    other = changed(source, tmp_path / "other", UP, lambda values: values[1:])
    report = verify(other, source, "--max-kl", 1000, code=1)
    assert checks(report) == {"shape", "config", "architecture", "max-kl"}
    assert UP in {failure["tensor"] for failure in report["failures"]}
    assert "model" not in report


def test_other_config_is_reported(source, converted):
    update_json(source / "config.json", rope_theta=10000.0)
    report = verify(converted, source, code=1)
    assert (checks(report), report["model"]["kl_mean"] > 0.1) == ({"architecture"}, True)
    update_json(source / "config.json", num_hidden_layers=1)
    assert checks(verify(converted, source, code=1)) == {"architecture"}


@pytest.mark.parametrize("part", ["vocab", "merges"])
def test_other_tokenizer_is_named(source, converted, part):
    tokenizer = read_json(source / "tokenizer.json")
    table = tokenizer["model"]
    if part == "vocab":
        table["vocab"] |= {"Q": table["vocab"]["Z"], "Z": table["vocab"]["Q"]}
    else:
        table["merges"] = table["merges"][:10]
    write_json(source / "tokenizer.json", tokenizer)
    [failure] = verify(converted, source, code=1)["failures"]
    assert failure["check"] == "tokenizer"
    assert ("is 'Q', and 'Z'" if part == "vocab" else "merge 11") in failure["message"]


def test_one_tokenizer_is_enough(source, converted):
    expected = verify(converted, source)["model"]["kl_mean"]
    (source / "tokenizer.json").unlink()
    assert verify(converted, source)["model"]["kl_mean"] == expected
    report = verify(source, converted, code=1)
    assert (checks(report), report["model"]["tokens"]) == ({"tokenizer"}, 149)
    assert "tokenizer" in verify(source, source, code=3)["error"]


@pytest.mark.parametrize(
    "words",
    [
        "--text TEXT",
        "--source . --max-kl 1",
        "--source . --skip 3",
        "--source . --text TEXT --context 1",
        "--source . --text TEXT --context 2000",
        "--source . --text TEXT --context 8 --skip 7",
        "--source . --text TEXT --max-kl -1",
    ],
)
def test_wrong_usage(source, words):
    arguments = [TEXT if word == "TEXT" else word for word in words.split()]
    assert tool("verify", ".", *arguments, cwd=source, code=2).stdout == ""


@pytest.mark.parametrize("content", [None, b"", b"caf\xe9 au lait", "text".encode("utf-16")])
def test_bad_text_is_named(source, tmp_path, content):
    text = tmp_path / "words.txt"
    if content is not None:
        text.write_bytes(content)
    assert "words.txt" in verify(source, source, text=text, code=3)["error"]


@pytest.mark.slow
def test_real_model(real_model, tmp_path):
    """One test, since each part needs the same conversion and report."""
    model = convert(real_model, tmp_path / "int4", "--preset", "int4")
    report = verify(model, real_model, tokens=256)
    floats = dequantized(model, real_model, tmp_path / "floats")
    windows = windows_of(real_model, 256, 512)
    source_logits = transformers_logits(real_model, windows[0])
    expected = expected_figures(
        windows, lambda _: source_logits, lambda w: transformers_logits(floats, w)
    )
    assert_figures(report["model"], expected, 1e-3)

    # The advice is judged on words that it has not seen.
    unseen = windows_of(real_model, 512, 256)[1:]
    source_logits = logits(real_model, unseen[0], "reference")

    def kl_with(name, rules):
        words = [word for rule in rules for word in ("--rule", rule)]
        out = convert(real_model, tmp_path / name, "--preset", "int4", *words)
        figures = expected_figures(unseen, lambda _: source_logits, lambda w: logits(out, w, "cpu"))
        return figures["kl_mean"]

    advice = report["model"]["advice"]
    left, at_random = sum(item["added_bytes"] for item in advice), []
    tensors = [tensor for tensor in report["tensors"] if tensor["encoding"] == "int4:g64"]
    for tensor in np.random.default_rng(0).permutation(tensors):
        if left > 0:
            at_random.append(f"{tensor['name']}=int6")
            left -= tensor["bytes"] * 2 / 4.5
    advised, random = (
        kl_with("advised", [item["rule"] for item in advice]),
        kl_with("random", at_random),
    )
    print(f"mean KL: {advised:.3f} with the advice, {random:.3f} at random")
    assert advised < 0.9 * random
