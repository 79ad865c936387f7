"""A published chat model, from its logits to its answer. pytest -rP shows the figures."""

import functools

import numpy as np
import pytest
from checkpoints import convert, log_softmax, logits, transformers_logits
from programs import tool_json
from tokenizers import Tokenizer

pytestmark = pytest.mark.slow

PROSE = (
    "The town's only bridge was built in 1887, when the river still carried timber down from the "
    "hills. For most of a century nobody thought about it. Carts crossed it, then buses, and "
    "children dropped sticks from one side and ran to the other to see whose came out first. "
    "Then, after a wet spring, an engineer noticed that the second pier had sunk by the width of "
    "a thumb. She measured it again in June and again in September, and each time it was a "
    "little lower. The council met to decide what to do. Some members wanted to pull the bridge "
    "down and build a wider one in concrete, which would cost less to maintain. Others said that "
    "the old stones were the reason visitors came at all. In the end they closed it for two "
    "years, drove steel piles into the river bed, and lifted the arch back to where it had been. "
    "While the work went on, a ferry ran every twenty minutes from six in the morning until "
    "midnight. People complained about it at first, but they soon learned each other's names, "
    "and when the bridge opened again, many of them were sorry to see the boat go. It is now "
    "moored beside the library, where it serves tea in the summer, and the engineer, who has "
    "since retired, still walks down every month to check the pier."
)

KL_LIMITS = {"int8": 0.01, "mixed": 0.01, "fp8": 0.02, "int4": 0.3, "unary": 0.3}


@pytest.fixture(scope="module")
def tokens(real_model):
    return Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(PROSE).ids


@pytest.fixture(scope="module")
def source_logits(real_model, tokens):
    return logits(real_model, tokens, "reference")


@pytest.fixture(scope="module")
def converted_with(real_model, tmp_path_factory):
    @functools.cache
    def converted_with(preset):
        return convert(real_model, tmp_path_factory.mktemp(preset), "--preset", preset)

    return converted_with


def test_reference_matches_transformers(real_model, tokens, source_logits):
    difference = np.abs(source_logits - transformers_logits(real_model, tokens)).max()
    print(f"largest difference: {difference:.2g}")
    assert difference < 1e-3


@pytest.mark.parametrize("preset", KL_LIMITS)
def test_kl_from_the_source(converted_with, tokens, source_logits, preset):
    log_p = log_softmax(source_logits[:-1])
    log_q = log_softmax(logits(converted_with(preset), tokens, "cpu")[:-1])
    kl = np.sum(np.exp(log_p) * (log_p - log_q), axis=-1).mean()
    print(f"mean KL over {len(log_p)} positions: {kl:.4f}")
    assert 0 < kl < KL_LIMITS[preset]


@pytest.mark.parametrize("preset", ["int8", "int4"])
def test_verifies_and_answers(real_model, converted_with, preset):
    model = converted_with(preset)
    assert tool_json("verify", model, "--source", real_model, "--min-sqnr", 19, "--kernels")["ok"]
    question = "What is the capital of France?"
    assert "Paris" in tool_json("run", model, "-p", question, "--temperature", 0, "-n", 24)["text"]
