"""The 8-bit cache on each back end, and its cost as requant-verify measures it."""

import numpy as np
import pytest
from checkpoints import log_softmax, logits, random_tokens, run
from programs import ISAS, ROOT, emulated, tool, tool_json
from serving import COMPLETIONS, serving
from tokenizers import Tokenizer

from fixtures.tiny_models import write_model

TOKENS = random_tokens(70)
ROUNDED = "--int8-cache"


def error(actual, expected):
    """At the median position, since a code that falls the other way moves a few of them more."""
    return np.median(np.sum((actual - expected) ** 2, axis=1) / np.sum(expected**2, axis=1))


@pytest.mark.slow
def test_the_reference_matches_transformers_with_a_cache_that_rounds(source):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def rounded(heads):
        scales = heads.abs().amax(-1, keepdim=True) / 127
        return (heads / scales).round() * scales

    class RoundingCache(DynamicCache):
        def update(self, keys, values, *rest, **options):
            return super().update(rounded(keys), rounded(values), *rest, **options)

    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected = (
            network(torch.tensor([TOKENS]), past_key_values=RoundingCache()).logits[0].numpy()
        )
    cost = error(logits(source, TOKENS, "reference"), expected)
    assert error(logits(source, TOKENS, "reference", ROUNDED), expected) < cost / 100


@pytest.mark.parametrize("family", ["llama", "gemma4", "deepseek_v3", "gpt_oss", "qwen3_5_text"])
def test_the_cpu_matches_the_reference(tmp_path, family):
    write_model(tmp_path, family)
    expected = logits(tmp_path, TOKENS, "reference", ROUNDED)
    cost = error(logits(tmp_path, TOKENS, "reference"), expected)
    assert 0 < cost < 0.01
    for isa in ISAS:
        actual = logits(tmp_path, TOKENS, "cpu", ROUNDED, env={"REQUANT_ISA": isa})
        assert error(actual, expected) < cost / 100


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_cuda_matches_the_reference_in_about_half_the_memory(tmp_path, family):
    write_model(tmp_path, family, hidden_size=40, intermediate_size=16, num_hidden_layers=1)
    # A few tokens go one by one. A batch's inputs are rounded to bf16, which moves some codes.
    for tokens, tolerance in ((TOKENS[:4], 1e-7), (TOKENS[:20], 3e-4)):
        expected = logits(tmp_path, tokens, "reference", ROUNDED)
        assert (
            error(logits(tmp_path, tokens, "cuda", ROUNDED, env=emulated()), expected) < tolerance
        )
    whole, half = (
        run(tmp_path, [1], "-n", 0, "--device", "cuda", *option, env=emulated())["placement"]
        for option in ([], [ROUNDED])
    )
    assert half["cache_bytes"] <= 0.55 * whole["cache_bytes"]


def test_the_server_answers_from_it(source):
    expected = log_softmax(logits(source, TOKENS, "cpu", ROUNDED))[np.arange(69), TOKENS[1:]]
    with serving(source, ROUNDED) as server:
        answer = server.post(COMPLETIONS, prompt=TOKENS, max_tokens=0, echo=True, logprobs=0)
    scores = answer["choices"][0]["logprobs"]["token_logprobs"][1:]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_verify_measures_its_cost(source, tmp_path, device):
    text = ROOT / "fixtures/demo.txt"
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text.read_text()).ids[:100]
    exact, rounded = (
        log_softmax(logits(source, tokens, "reference", *option))[:-1] for option in ([], [ROUNDED])
    )
    expected = np.sum(np.exp(exact) * (exact - rounded), axis=1).mean()
    command = [source, "--source", source, "--text", text, "--max-tokens", 100, "--device", device]
    found = tool_json("verify", *command, ROUNDED)["model"]
    assert found["int8_cache"] and found["kl_mean"] == pytest.approx(expected, rel=0.05)
    assert tool_json("verify", *command)["model"]["kl_mean"] < expected / 100
    assert "8 bits" in tool("verify", *command, ROUNDED).stdout
    assert "needs --text" in tool("verify", source, ROUNDED, code=2).stderr
