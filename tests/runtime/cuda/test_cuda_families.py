"""The later families on the emulated CUDA back end, through the tools.

Under sanitizers the emulator is slow, so there gpu-check's `features` stands for these.
"""

import numpy as np
import pytest
from checkpoints import convert, logits, random_tokens
from programs import ROOT, driver, emulated, tool, tool_json

from fixtures.tiny_models import LATER_FAMILIES, write_model

pytestmark = pytest.mark.slow

# The emulator's time goes with the number of rows.
SMALL = {"hidden_size": 48, "intermediate_size": 32, "vocab_size": 37}
OWN_SIZES = {
    "gemma4": {"vocab_size_per_layer_input": 37},
    "glm": {"eos_token_id": None},
    "glm4": {"eos_token_id": None},
    "phi3": {"hidden_size": 144},
    # A delta net would carry a tipped route to every later position.
    "qwen3_next": {"num_experts_per_tok": 7},
}
# Longer than any window.
TOKENS = [token % SMALL["vocab_size"] for token in random_tokens(26)]
CONTEXT = ["--context", 64]


def write_small(directory, family):
    write_model(directory, family, **SMALL | OWN_SIZES.get(family, {}))
    return directory


def errors(actual, expected):
    return np.sum((actual - expected) ** 2, axis=-1) / np.sum(expected**2, axis=-1)


def plan(model, vram):
    return tool_json("inspect", model, "--vram", vram, *CONTEXT)["placement"]


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_logits_are_the_references_in_the_memory_planned(family, tmp_path):
    model = write_small(tmp_path / "model", family)
    expected = logits(model, TOKENS, "reference")
    driver("token_logits", model, "cuda", tmp_path / "logits", *TOKENS, env=emulated())
    one_by_one = np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape)
    assert errors(one_by_one, expected).max() < 1e-5

    planned = plan(model, "1TB")
    batch = errors(logits(model, TOKENS, "cuda", env=emulated()), expected)
    # Rounding to bf16 tips a few routes, and those positions stray.
    assert np.quantile(batch, 0.75 if planned["experts"] else 1) < 2e-3
    assert batch.mean() < 0.05

    words = [model, "--tokens", 1, "-n", 1, "--device", "cuda", *CONTEXT]
    report = tool("run", *words, env=emulated(peak=1)).stderr
    assert f"a peak of {planned['device_bytes']} bytes" in report


def test_the_table_of_layer_inputs_can_stay_on_the_host(tmp_path):
    model = write_small(tmp_path, "gemma4")
    whole, least = plan(model, "1TB"), plan(model, 1)
    assert (whole["embedding"], least["embedding"]) == ("device", "host")
    assert least["pinned_bytes"] == least["embedding_bytes"] >= 37 * 4 * 20 * 2
    for tokens in TOKENS[:2], TOKENS[:7]:
        on_device, on_host = (
            logits(model, tokens, "cuda", "--vram", size, *CONTEXT, env=emulated(memory=size))
            for size in (whole["device_bytes"], least["device_bytes"])
        )
        assert np.isfinite(on_device).all()
        assert on_device.tobytes() == on_host.tobytes()


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "gemma4_moe", "gpt_oss", "olmo3"])
def test_streamed_passes_calibrate_and_verify(family, tmp_path):
    source = tmp_path / "source"
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    write_model(source, family, tokenizer=True, hidden_size=48, intermediate_size=32, **heads)
    (tmp_path / "text.txt").write_text((ROOT / "fixtures" / "demo.txt").read_text()[:200])
    text = [tmp_path / "text.txt", "--context", 32]

    def drifts(model, device):
        words = [model, "--source", source, "--text", *text, "--no-ranking", "--device", device]
        layers = tool_json("verify", *words, env=emulated())["model"]["layers"]
        return [layer["drift"] for layer in layers]

    recipe = ["--preset", "int4", "--calibrate", *text, "--device"]
    ours, theirs = (
        convert(source, tmp_path / device, *recipe, device, env=emulated())
        for device in ("cuda", "cpu")
    )
    expected = drifts(ours, "reference")
    assert drifts(ours, "cuda") == pytest.approx(expected, rel=0.15)
    assert expected[0] == pytest.approx(drifts(theirs, "reference")[0], rel=0.1)
