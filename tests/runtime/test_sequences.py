"""Sequences that share batches, against requant-run on each alone."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from checkpoints import convert, logits, random_tokens, run
from programs import HAS_BF16, driver, emulated

from fixtures.tiny_models import write_model

FAMILIES = [
    "llama",
    "qwen3_moe",
    "qwen3_5_text",
    "gemma3",
    "gpt2",
    "gemma4",
    "deepseek_v3",
    "gpt_oss",
]
# Each token takes every expert, so that no rounding can turn a router's near tie.
UNROUTED = {
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 2},
    "gpt_oss": {"num_local_experts": 3},
}
# What the driver samples with.
SAMPLING = ["--temperature", 0.9, "--top-k", 40, "--repetition-penalty", 1.25]


class Text(NamedTuple):
    start: int  # the step at which it joins
    length: int
    seed: int  # 0 is greedy
    prompt: list[int]


# The second's prompt shares a batch with the first's decoding, and the third's with both. The first
# two go past Gemma's window of 21, one in its reply and one in its prompt.
TEXTS = [
    Text(0, 9, 0, random_tokens(17, seed=1)),
    Text(2, 4, 7, random_tokens(26, seed=2)),
    Text(4, 7, 8, random_tokens(3, seed=3)),
]


def together(model, device, texts, **options):
    words = [word for t in texts for word in (*t[:3], ",".join(map(str, t.prompt)))]
    lines = driver("sequences", model, device, model, *words, **options).stdout.splitlines()
    results = [json.loads(line) for line in lines]
    for index, (text, result) in enumerate(zip(texts, results, strict=True)):
        rows = len(text.prompt) + text.length - 1
        result["logits"] = np.fromfile(model / str(index), np.float32).reshape(rows, -1)
    return results


def alone(model, text):
    sampling = [*SAMPLING, "--seed", text.seed] if text.seed else []
    return run(model, text.prompt, "--device", "reference", "-n", text.length, *sampling)["tokens"]


def errors(model, text, result):
    """Of each position, against the reference on the same tokens."""
    expected = logits(model, text.prompt + result["tokens"][:-1], "reference")
    return np.linalg.norm(result["logits"] - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    write_model(directory, request.param, **UNROUTED.get(request.param, {}))
    return directory


@pytest.mark.parametrize("count", [2, 3])
def test_each_gives_the_tokens_that_it_gives_alone(model, count):
    texts = TEXTS[:count]
    for text, result in zip(texts, together(model, "reference", texts), strict=True):
        assert result["steps"] == [text.start, text.start + text.length - 1]
        assert result["tokens"] == alone(model, text)
        assert errors(model, text, result).max() < 1e-5


def test_the_cpu_agrees(model):
    for text, result in zip(TEXTS, together(model, "cpu", TEXTS), strict=True):
        assert errors(model, text, result).max() < 0.003


@pytest.mark.parametrize(
    ("preset", "prefill"), [("fp8", "integer"), ("int4", ""), ("int4", "bf16")]
)
def test_neighbours_change_nothing_where_prompts_have_their_own_arithmetic(
    tmp_path, preset, prefill
):
    write_model(tmp_path / "source", "llama")
    model = convert(tmp_path / "source", tmp_path / "out", "--preset", preset)
    env = {"REQUANT_PREFILL": prefill if HAS_BF16 else ""}
    for text, shared in zip(TEXTS, together(model, "cpu", TEXTS, env=env), strict=True):
        (single,) = together(model, "cpu", [text._replace(start=0)], env=env)
        assert shared["tokens"] == single["tokens"]
        np.testing.assert_allclose(shared["logits"], single["logits"], rtol=0, atol=5e-5)


def test_the_emulated_gpu_agrees(model):
    """Within the limit that a batch has there, whose products are in bf16."""
    for text, result in zip(TEXTS, together(model, "cuda", TEXTS, env=emulated()), strict=True):
        assert errors(model, text, result).max() ** 2 < 2e-3


def test_a_prompt_longer_than_a_batch_holds_up_no_reply(tmp_path):
    write_model(tmp_path, "qwen3_5_text")
    texts = [Text(1, 3, 5, random_tokens(600)), TEXTS[0], Text(1, 2, 0, random_tokens(30))]
    results = together(tmp_path, "reference", texts)
    assert [result["steps"] for result in results] == [[2, 4], [0, 8], [2, 3]]
    assert [result["tokens"] for result in results] == [alone(tmp_path, text) for text in texts]
