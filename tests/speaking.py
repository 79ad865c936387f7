"""Has requant-run speak with the tiny model of fixtures/speech_models.py."""

from typing import NamedTuple

import numpy as np
from programs import tool_json

from fixtures.speech_models import DECODER, FIRST_SEMANTIC

SIZE, BOOKS = DECODER["vocab_size"], DECODER["num_codebooks"]
SEED = 3
TEXT = "The ferry leaves at seven."
VOICE = np.random.default_rng(0).integers(SIZE, size=(9, BOOKS), dtype=np.int32)
NO_VOICE, LONG_VOICE = VOICE[:0], np.tile(VOICE, (62, 1))


class Speech(NamedTuple):
    report: dict
    codes: np.ndarray
    logits: np.ndarray
    voice: np.ndarray

    def frames(self):
        """The prompt's and then those that were spoken, each with its token first."""
        tokens = np.array([*self.report["prompt_tokens"], *self.codes[:, 0] + FIRST_SEMANTIC])
        codes = np.zeros((len(tokens), BOOKS), np.int64)
        codes[tokens >= FIRST_SEMANTIC] = np.concatenate([self.voice, self.codes])
        return np.column_stack([tokens, codes])

    def expected(self, reference, without=None):
        return reference.logits(self.frames(), len(self.report["prompt_tokens"]), without)


def speak(model, folder, *options, device="reference", voice=NO_VOICE, frames=20, **settings):
    if len(voice):
        np.save(folder / "voice.npy", voice)
        options += ("--voice", folder / "voice.npy", "--voice-text", "Well done.")
    if not {"-p", "--tokens"} & set(options) and "input" not in settings:
        options += ("-p", TEXT)
    outputs = ["--frames", folder / "frames.npy", "--logits", folder / "logits.npy"]
    usual = ["--device", device, "--seed", SEED, "-n", frames]
    report = tool_json("run", model, *outputs, *usual, *options, **settings)
    return Speech(report, np.load(folder / "frames.npy"), np.load(folder / "logits.npy"), voice)
