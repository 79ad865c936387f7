"""Sampling, stopping, prompts and output of requant-run, on models whose answers are known."""

import itertools
import shutil

import numpy as np
import pytest
from checkpoints import (
    ABSENT,
    EMBEDDING,
    HEAD,
    convert,
    log_softmax,
    logits,
    random_tokens,
    read_json,
    run,
    update_json,
    write_tensors,
)
from programs import tool, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import write_model
from fixtures.tiny_tokenizers import write_tokenizer

SMALL = {"hidden_size": 36, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
DRAWS = 3000


def tokenizer_of(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def write_reciter(directory, script):
    """Writes a model that follows each token of the script with the next."""
    assert len(set(script)) == len(script)
    tensors = write_model(directory, "llama", tokenizer=True, dtype=np.float32, **SMALL)
    for name, tensor in tensors.items():
        tensor[:] = name.endswith("norm.weight")
    for step, (token, successor) in enumerate(itertools.pairwise(script)):
        tensors[EMBEDDING][token, step] = tensors[HEAD][successor, step] = 10
    return write_tensors(directory, tensors)


@pytest.fixture(scope="module")
def die(tmp_path_factory):
    """A model whose tokens all have one embedding, so that every step has the same logits."""
    directory = tmp_path_factory.mktemp("die")
    tensors = write_model(directory, "llama", max_position_embeddings=4096, **SMALL)
    tensors[EMBEDDING][:] = tensors[EMBEDDING][0]
    return write_tensors(directory, tensors)


def roll(die, count, *arguments):
    return run(die, [1], "--device", "reference", "-n", count, *arguments)["tokens"]


def probabilities(scores, temperature, top_k, top_p, min_p):
    """Temperature, then top-k, then the fewest tokens that reach top-p, then min-p."""
    order = np.argsort(-scores)[: top_k or None]
    kept = np.exp(log_softmax(scores[order] / temperature))
    kept[np.cumsum(kept) - kept >= top_p] = 0
    kept[kept < min_p * kept[0]] = 0
    result = np.zeros(len(scores))
    result[order] = kept / kept.sum()
    return result


def settings(words):
    names = ["--temperature", "--top-k", "--top-p", "--min-p"]
    return list(itertools.chain(*zip(names, words.split(), strict=True)))


@pytest.mark.parametrize(
    "words",
    [
        *("1 0 1 0", "0.5 0 1 0", "2.5 0 1 0", "1 5 1 0", "1 9999 1 0", "0.8 0 0.6 0"),
        *("1.5 20 0.7 0", "2 0 1 0.4", "1.5 40 0.9 0.5"),
    ],
)
def test_tokens_follow_the_distribution(die, words):
    temperature, top_k, top_p, min_p = map(float, words.split())
    scores = logits(die, [1], "reference")[0]
    expected = DRAWS * probabilities(scores, temperature, int(top_k), top_p, min_p)
    counts = np.bincount(roll(die, DRAWS, *settings(words), "--seed", 1), minlength=len(expected))
    assert counts.sum() == DRAWS
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    # The Kolmogorov-Smirnov bound at a level of 0.001, with tokens in order of probability.
    order = np.argsort(expected)
    assert np.abs(np.cumsum((counts - expected)[order])).max() < 1.95 * np.sqrt(DRAWS)


@pytest.mark.parametrize(
    "given",
    [
        "--temperature 0",
        "--temperature 1e-30",
        "--temperature 3 --top-k 1",
        "--temperature 3 --top-p 1e-9",
        "--min-p 1",
    ],
)
def test_greedy(die, given):
    assert roll(die, 30, *given.split()) == [logits(die, [1], "reference").argmax()] * 30


@pytest.mark.parametrize(
    ("saved", "given", "meaning"),
    [
        ({}, "", "0 0 1 0"),
        ({"temperature": 2, "top_k": 9}, "", "0 0 1 0"),
        ({"do_sample": True}, "", "1 50 1 0"),
        ({"do_sample": True, "temperature": 2, "top_k": 9, "top_p": 0.8}, "", "2 9 0.8 0"),
        ({"do_sample": True, "temperature": 2, "top_k": -1, "top_p": None}, "", "2 0 1 0"),
        ({"do_sample": True, "temperature": 2, "top_k": 9}, "--top-k 0 --top-p 0.9", "2 0 0.9 0"),
        ({"do_sample": True, "min_p": 0.5}, "", "1 50 1 0.5"),
        ({"do_sample": True, "min_p": 0.5}, "--min-p 0", "1 50 1 0"),
        ({"top_k": 9}, "--temperature 3", "3 9 1 0"),
        ({}, "--top-p 0.9", "1 0 0.9 0"),
        ({"temperature": 2}, "--top-k 9", "2 9 1 0"),
        ({"temperature": 0}, "--min-p 0.1", "1 0 1 0.1"),
        ({}, "--top-p 0.9 --temperature 0", "0 0 1 0"),
        ({"typical_p": 0.5, "num_beams": 1, "suppress_tokens": [], "min_length": 0}, "", "0 0 1 0"),
        ({"do_sample": True, "num_beams": 4}, "--no-model-sampling", "0 0 1 0"),
    ],
)
def test_sampling_defaults_to_the_generation_config(die, tmp_path, saved, given, meaning):
    model = shutil.copytree(die, tmp_path / "model")
    update_json(model / "generation_config.json", **saved)
    expected = roll(die, 200, "--seed", 1, *settings(meaning))
    assert roll(model, 200, "--seed", 1, *given.split()) == expected


def test_the_config_counts_only_without_a_generation_config(die, tmp_path):
    model = shutil.copytree(die, tmp_path / "model")
    update_json(model / "config.json", do_sample=True, temperature=2)
    update_json(model / "generation_config.json")
    assert roll(model, 50) == roll(die, 50)
    (model / "generation_config.json").unlink()
    assert roll(model, 50, "--seed", 1) == roll(die, 50, "--seed", 1, *settings("2 50 1 0"))


def penalized_run(scores, prompt, penalty, count):
    text = list(prompt)
    for _ in range(count):
        lowered = np.where(scores < 0, scores * np.float32(penalty), scores / np.float32(penalty))
        text.append(int(np.where(np.isin(range(len(scores)), text), lowered, scores).argmax()))
    return text[len(prompt) :]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("partial_head", [False, True])
def test_the_penalty_is_on_the_prompt_and_the_answer(tmp_path, device, partial_head):
    tensors = write_model(tmp_path, "llama", **SMALL)
    tensors[EMBEDDING][:] = tensors[EMBEDDING][0]
    if partial_head:
        tensors["lm_head_cand.weight"] = tensors.pop(HEAD)[:201]
        semantic = {"semantic_start_token_id": 300, "semantic_end_token_id": 499}
        update_json(tmp_path / "config.json", eos_token_id=7, **semantic)
    write_tensors(tmp_path, tensors)
    scores = logits(tmp_path, [1], device)[0]
    prompt = [1, int(scores.argmax())]
    expected = penalized_run(scores, prompt, 1.5, 30)
    assert expected[0] != prompt[1] and len(set(expected)) > 3
    assert run(tmp_path, prompt, "--device", device, "-n", 30, "--repetition-penalty", 1.5)[
        "tokens"
    ] == list(itertools.takewhile(lambda token: token != 7 or not partial_head, expected))


@pytest.mark.parametrize(
    "saved",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[5]]},
        {"stop_strings": "END"},
        {"forced_bos_token_id": 0},
        {"typical_p": 0.5, "do_sample": True},
    ],
    ids=lambda saved: next(iter(saved)),
)
def test_a_setting_that_is_not_honoured_is_refused(source, saved):
    update_json(source / "generation_config.json", **saved)
    message = run(source, [1], code=3)["error"]
    assert f"generation_config.json: {next(iter(saved))} is not supported" in message


@pytest.mark.parametrize("key", ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
def test_a_sampling_default_that_is_not_a_number_is_refused(source, key):
    update_json(source / "generation_config.json", **{key: "high"})
    assert f"generation_config.json: {key} must be" in run(source, [1], code=3)["error"]


def test_seed_decides_the_tokens(die):
    first, again, other = (roll(die, 50, "--temperature", 1, "--seed", seed) for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.parametrize(
    ("config", "generation_config", "stop"),
    [(13, None, 13), ([15, 12], None, 12), (15, 13, 13), (12, [14, 15], 12), (None, [16, 14], 14)],
)
def test_any_end_of_text_stops(tmp_path, config, generation_config, stop):
    model = write_reciter(tmp_path / "model", range(10, 20))
    update_json(model / "config.json", eos_token_id=config)
    update_json(model / "generation_config.json", eos_token_id=generation_config)
    for path in (model, convert(model, tmp_path / "out")):
        report = run(path, [10], "-n", 8, "--temperature", 0)
        assert report["tokens"] in (list(range(11, stop)), list(range(11, stop + 1)))
        assert report["text"] == tokenizer_of(model).decode(list(range(11, stop)))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_end_of_text_that_is_not_a_number_is_refused(source, file):
    update_json(source / file, eos_token_id=["13"])
    assert f"{file}: eos_token_id" in run(source, [1], code=3)["error"]


def test_characters_split_across_tokens_are_printed_whole(source, tmp_path):
    answer = "ñ🦊ж語"
    start, *pieces = tokenizer_of(source).encode("Q" + answer, add_special_tokens=False).ids
    assert len(pieces) > len(answer)
    end = read_json(source / "config.json")["eos_token_id"]
    model = write_reciter(tmp_path / "model", [start, *pieces, end])
    arguments = [model, "-p", "Q", "--raw", "--temperature", 0]
    assert tool("run", *arguments).stdout == answer + "\n"
    assert tool_json("run", *arguments)["text"] == answer
    # Both decode as UTF-8 although the last character is cut short.
    assert tool("run", *arguments, "-n", 4).stdout.startswith("ñ")
    assert tool_json("run", *arguments, "-n", 4)["text"].startswith("ñ")


def test_token_beyond_the_tokenizer_has_no_text(source, tmp_path):
    first, second = (tokenizer_of(source).token_to_id(letter) for letter in "ab")
    model = write_reciter(tmp_path / "model", [1, first, 520, second])
    assert run(model, [1], "-n", 3, "--temperature", 0)["text"] == "ab"


def prompt_tokens(model, *arguments):
    return tool_json("run", model, "-n", 1, *arguments)["prompt_tokens"]


@pytest.mark.parametrize("config_bos", [3, None])
def test_prompt_has_the_tokenizers_bos_once(source, config_bos):
    update_json(source / "config.json", bos_token_id=config_bos)
    tokenizer = tokenizer_of(source)
    bos = tokenizer.token_to_id("<|begin_of_text|>")
    assert prompt_tokens(source, "-p", "Ahoy", "--raw") == tokenizer.encode("Ahoy").ids
    chat = prompt_tokens(source, "-p", "Ahoy")
    assert (chat[0], chat.count(bos)) == (bos, 1)


def test_gemma_gets_one_bos_and_only_the_stops_that_its_files_list(tmp_path):
    write_tokenizer(text := tmp_path / "text", "gemma")
    tokenizer = tokenizer_of(text)
    prompt = tokenizer.encode("<start_of_turn>user\nAhoy<end_of_turn>\n<start_of_turn>model\n").ids
    assert prompt.count(tokenizer.token_to_id("<bos>")) == 1
    # No file lists the token that ends a turn as an end of text.
    script = [prompt[-1], *map(tokenizer.token_to_id, ["a", "<end_of_turn>", "b"])]
    model = write_reciter(tmp_path / "model", script)
    report = tool_json("run", model, "--tokenizer", text, "-p", "Ahoy", "-n", 3)
    assert (report["prompt_tokens"], report["text"][-1]) == (prompt, "b")


def test_a_model_without_a_template_continues_the_prompt(tmp_path):
    write_model(tmp_path, "gpt2", tokenizer=True)
    assert prompt_tokens(tmp_path, "-p", "Ahoy") == tokenizer_of(tmp_path).encode("Ahoy").ids
    assert "no chat template" in tool("run", tmp_path, "-p", "Ahoy", "-n", 1).stderr
    assert "--system" in tool("run", tmp_path, "-p", "Ahoy", "--system", "a", code=2).stderr


@pytest.mark.parametrize(
    ("template", "code", "cause"),
    [("\n{{ a.b }}", 3, "line 2: a is undefined"), ("{{ raise_exception('No') }}", 2, "s: No")],
)
def test_a_template_that_fails_leaves_a_way_out(source, template, code, cause):
    (source / "chat_template.jinja").write_text(template)
    message = tool("run", source, "-p", "Ahoy", code=code).stderr
    assert "chat_template.jinja" in message and cause in message and "--raw" in message
    assert prompt_tokens(source, "-p", "Ahoy", "--raw")


@pytest.mark.parametrize("template_file", [False, True])
def test_chat_prompt(tmp_path, template_file):
    model = tmp_path / "model"
    write_model(model, "qwen2", tokenizer=True)
    if template_file:
        settings = model / "tokenizer_config.json"
        (model / "chat_template.jinja").write_text(read_json(settings)["chat_template"])
        update_json(settings, chat_template=ABSENT)
    out = convert(model, tmp_path / "out")
    for system, arguments in (("You are a tiny model.", []), ("Be brief.", ["--system=Be brief."])):
        text = (
            f"<|im_start|>system\n{system}<|im_end|>\n"
            "<|im_start|>user\nAhoy<|im_end|>\n<|im_start|>assistant\n"
        )
        assert prompt_tokens(out, "-p", "Ahoy", *arguments) == tokenizer_of(model).encode(text).ids


@pytest.mark.parametrize("piped", ["a\nb", "a\nb\n", "\ufeffa\r\nb\r\n"])
def test_prompt_from_a_pipe(source, piped):
    report = tool_json("run", source, "-n", 1, "--raw", input=piped)
    assert report["prompt_tokens"] == prompt_tokens(source, "-p", "a\nb", "--raw")


@pytest.mark.parametrize(
    ("piped", "code", "cause"),
    [("\n", 2, "is empty"), ("a\0b", 3, "zero"), ("a" * (16 << 20 | 1), 3, "16 MiB")],
    ids=["empty", "binary", "long"],
)
def test_a_pipe_without_a_usable_prompt_is_refused(source, piped, code, cause):
    message = tool("run", source, input=piped, code=code).stderr
    assert "standard input" in message and cause in message


def test_tokenizer_from_elsewhere(source, tmp_path):
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "--tokenizer" in tool("run", bare, "-p", "Ahoy", code=3).stderr
    supplied = prompt_tokens(bare, "-p", "Ahoy", "--tokenizer", source)
    assert supplied == prompt_tokens(source, "-p", "Ahoy")


@pytest.mark.parametrize("kind", ["gguf", "shard", "converted", "tokenizer.json"])
def test_tokenizer_from_any_checkpoint(source, converted, tmp_path, kind):
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    other = {
        "gguf": write_from_hf(source, tmp_path / "a.gguf", "llama-bpe"),
        "shard": source / "model.safetensors",
        "converted": converted,
        "tokenizer.json": source / "tokenizer.json",
    }[kind]
    supplied = prompt_tokens(bare, "-p", "Ahoy", "--tokenizer", other)
    assert supplied == prompt_tokens(source, "-p", "Ahoy")


def test_only_a_raw_prompt_has_control_tokens(source):
    end, text = tokenizer_of(source).token_to_id("<|eot_id|>"), "a<|eot_id|>b"
    assert prompt_tokens(source, "-p", text, "--system", text).count(end) == 2
    assert prompt_tokens(source, "-p", "a").count(end) == 2
    assert prompt_tokens(source, "-p", text, "--raw") == tokenizer_of(source).encode(text).ids


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_report(converted, device):
    report = run(converted, [5, 6, 7], "--device", device, "-n", 4, "--temperature", 0)
    assert (report["device"], report["prompt_tokens"]) == (device, [5, 6, 7])
    assert len(report["tokens"]) == 4
    assert isinstance(report["text"], str)
    assert min(report[key] for key in ("prefill_tok_s", "decode_tok_s", "bytes_per_token")) > 0


def test_bench_needs_no_tokenizer_and_ignores_end_of_text(tmp_path):
    write_model(tmp_path, "qwen2", eos_token_id=[*range(16)], **SMALL | {"vocab_size": 16})
    report = tool_json("run", tmp_path, "--bench", "--device", "cpu")
    assert min(report["prefill_tok_s"], report["decode_tok_s"]) > 0
    # With tied embeddings, a token reads nearly every weight.
    assert report["bytes_per_token"] == pytest.approx(tool_json("inspect", tmp_path)["bytes"], 0.1)


def test_context_bounds_prompt_and_answer(die):
    assert len(run(die, random_tokens(10), "--context", 16, "-n", 100)["tokens"]) in (6, 7)
    for length, arguments in ((17, ["--context", 16]), (4097, [])):
        report = run(die, random_tokens(length), *arguments, code=2)
        assert str(length) in report["error"]


def test_logits_that_cannot_be_written(converted, tmp_path):
    path = tmp_path / "nowhere" / "logits.npy"
    assert str(path) in run(converted, [1], "--logits", path, code=3)["error"]
