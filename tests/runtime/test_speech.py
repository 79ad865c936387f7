"""Drama 3's audio tower, against PyTorch."""

import numpy as np
import pytest
from programs import emulated
from speaking import BOOKS, LONG_VOICE, SEED, SIZE, VOICE, speak

from fixtures.speech_models import FIRST_SEMANTIC, write_speech_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_speech_model(folder / "drama", folder / "backbone")
    return folder / "drama"


@pytest.fixture(scope="module")
def spoken(model):
    return speak(model, model.parent, voice=VOICE)


def load_reference(model):
    from torch_drama import Drama  # which takes seconds

    return Drama(model, model.parent / "backbone")


def assert_close(speech, reference, limit):
    """By the squared error of the worst draw's logits. Each limit is a mixture of experts'."""
    expected = speech.expected(reference)
    starts = [0, *range(SIZE + 1, expected.shape[1], SIZE)]
    errors, sizes = (np.add.reduceat(x**2, starts, 1) for x in (speech.logits - expected, expected))
    assert len(expected) == 20 and (errors / sizes).max() < limit


@pytest.fixture(scope="module")
def reference(model):
    return load_reference(model)


def test_twenty_frames_have_the_logits_of_pytorch(spoken, reference):
    assert (spoken.codes.shape, spoken.codes.dtype) == ((20, BOOKS), np.int32)
    assert (spoken.report["frames"], spoken.report["finished"]) == (20, False)
    np.testing.assert_allclose(spoken.logits, spoken.expected(reference), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "step",
    [
        "the backbone's added embeddings",
        "the tower's added embeddings",
        "zeros for text",
        "adjacent pairs",
        "the prompt in the caches",
        *("enorm", "hnorm", "input_norm", "q_norm", "k_norm", "post_norm", "final_norm"),
    ],
)
def test_the_logits_show_each_step(spoken, reference, step):
    assert np.abs(spoken.logits - spoken.expected(reference, step)).max() > 0.1


@pytest.mark.parametrize(
    "changes",
    [
        {"shared_enrichment_layers": 0, "vq_backbone_codebooks": 0, "rotary_percent": 1.0},
        {"vq_backbone_codebooks": BOOKS - 1, "n_local_heads": 6, "rotary_percent": 0.26},
    ],
)
def test_other_settings(tmp_path, changes):
    write_speech_model(model := tmp_path / "drama", tmp_path / "backbone", **changes)
    speech = speak(model, tmp_path, frames=5)
    expected = speech.expected(load_reference(model))
    np.testing.assert_allclose(speech.logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("voice", [VOICE, LONG_VOICE], ids=["short", "several batches"])
def test_the_cpu(model, reference, tmp_path, voice):
    # Only the SIMD kernels round their inputs to int8.
    scalar = {"REQUANT_ISA": "scalar"}
    assert_close(speak(model, tmp_path, device="cpu", voice=voice, env=scalar), reference, 1e-5)
    assert_close(speak(model, tmp_path, device="cpu", voice=voice), reference, 2e-2)


def test_a_prompt_of_several_batches(model, reference, tmp_path):
    speech = speak(model, tmp_path, voice=LONG_VOICE)
    np.testing.assert_allclose(speech.logits, speech.expected(reference), rtol=0, atol=1e-3)


def test_emulated_cuda(model, reference, tmp_path):
    speech = speak(model, tmp_path, device="cuda", voice=VOICE, env=emulated())
    assert speech.report["device"] == "cuda-emulated"
    assert_close(speech, reference, 2e-3)


def test_emulated_cuda_rounds_no_lone_frame_to_bf16(model, reference, tmp_path):
    speech = speak(model, tmp_path, "--tokens", 5, device="cuda", env=emulated())
    assert_close(speech, reference, 1e-5)


def draws(speech, without=None, **sampling):
    from torch_drama import draw_frames

    prompt = speech.report["prompt_tokens"]
    return draw_frames(speech.logits, prompt, FIRST_SEMANTIC, SIZE, SEED, without, **sampling)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0}, {"temperature": 1.7, "top_k": 4}, {"top_k": 0, "top_p": 0.5}],
)
def test_frames_are_drawn_by_the_rules(model, tmp_path, sampling):
    options = [x for key, value in sampling.items() for x in (f"--{key.replace('_', '-')}", value)]
    speech = speak(model, tmp_path, *options, voice=VOICE, frames=150)
    assert len(speech.codes) > 40
    assert speech.codes.tolist() == draws(speech, **sampling)
    assert speech.codes.tolist() != draws(speech, "the redraw", **sampling)


@pytest.mark.parametrize("step", ["a row's own probability", "the softmax over all rows"])
def test_the_frames_show_each_rule(model, tmp_path, step):
    speech = speak(model, tmp_path, "--top-k", 10, voice=VOICE, frames=40)
    assert speech.codes.tolist() == draws(speech, top_k=10) != draws(speech, step, top_k=10)


def test_the_redraw_looks_into_the_prompt(model, tmp_path):
    """With so short a text, the voice's last frame is the sixteenth position back."""
    redrawn = 0
    for code in range(SIZE):
        options = ["-p", "<|speaker:0|>", "--temperature", 0]
        speech = speak(model, tmp_path, *options, voice=np.full((2, BOOKS), code), frames=2)
        assert speech.codes.tolist() == draws(speech, temperature=0)
        redrawn += speech.codes.tolist() != draws(speech, "the prompt in the redraw", temperature=0)
    assert redrawn


def test_a_full_context_ends_it(model, reference, tmp_path):
    speech = speak(model, tmp_path, "--tokens", 5, "--context", 4)
    assert len(speech.codes) == 3 and "context of 4 is full" in speech.report["warnings"][0]
    np.testing.assert_allclose(speech.logits, speech.expected(reference), rtol=0, atol=1e-3)
    assert speak(model, tmp_path, frames=0).codes.shape == (0, BOOKS)
