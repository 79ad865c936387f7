"""The reference's logits against their record, and the other back ends against the reference.

Rounded activations leave noise that would hide a mistake of 1% in one step. But such a mistake
moves all logits along one known direction, and noise does not, so each direction is measured.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from checkpoints import convert, logits, write_tensors
from pinned_models import COMMON, MODELS, draw_tokens, write_pinned
from programs import ISAS, driver, emulated

pytestmark = pytest.mark.slow

TOKENS = draw_tokens("prompt", 150, COMMON["vocab_size"]).tolist()

# The tensors that scale attention's or a router's scores, and a block's result or the logits.
SCORES = r"(q_proj|q_norm|mlp\.gate)\.weight"
RESULTS = r"(o_proj|out_proj|down_proj|model\.norm)\.weight"


class Limits(NamedTuple):
    """In percent: of the logits' norm, and of one step's scale. Scores move the logits least."""

    noise: float
    results: float
    scores: float


# By the arithmetic of the activations. Floats still meet a cache of f16.
IN_FLOATS = Limits(noise=0.07, results=0.1, scores=0.1)
IN_BF16 = Limits(noise=1.5, results=0.5, scores=1.2)
IN_INT8 = Limits(noise=4, results=0.5, scores=1.2)


@pytest.fixture(scope="module", params=MODELS)
def source(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    return directory, write_pinned(directory, request.param)[1]


@pytest.fixture(scope="module")
def directions(source, tmp_path_factory):
    """For each step, how the logits move as its result grows by 1%."""
    directory, tensors = source
    changed = tmp_path_factory.mktemp("changed")
    (changed / "config.json").write_bytes((directory / "config.json").read_bytes())
    steps = {}
    for name in filter(re.compile(f"{SCORES}|{RESULTS}").search, tensors):
        if name.replace("q_proj", "q_norm") in tensors.keys() - {name}:
            continue  # the norm would undo it
        steps.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(name)

    def logits_with(names):
        write_tensors(changed, tensors | {n: tensors[n].astype(np.float32) * 1.01 for n in names})
        return logits(changed, TOKENS, "reference")

    return {step: logits_with(names) - reference(directory) for step, names in steps.items()}


@pytest.fixture(scope="module", params=["bf16", "int8", "int4"])
def model(request, source, tmp_path_factory):
    if request.param == "bf16":
        return source[0]
    out = tmp_path_factory.mktemp("model") / "out"
    return convert(source[0], out, "--preset", request.param)


@cache
def reference(model):
    return logits(model, TOKENS, "reference")


def one_by_one(model, device, count, scratch, env):
    driver("token_logits", model, device, scratch, *TOKENS[:count], env=env)
    values = np.fromfile(scratch, np.float32).reshape(count, -1)
    scratch.unlink()
    return values


def assert_follows(actual, model, directions, limits):
    """By medians over the positions, since noise sends the odd token to another expert."""
    expected = reference(model)[: len(actual)]
    errors = actual - expected
    assert np.isfinite(errors).all()
    mistakes = {}
    for step, direction in directions.items():
        # The first token has no other to attend to, so scores do not move it.
        moves = direction[1 : len(actual)]
        percent = np.median(np.sum(moves * errors[1:], 1) / np.sum(moves * moves, 1))
        if abs(percent) > (limits.scores if re.search(SCORES, step) else limits.results):
            mistakes[step] = f"{percent:+.2f}%"
    assert not mistakes
    noise = np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)
    assert 100 * np.median(noise) < limits.noise


def test_reference(model, pin):
    sampled = {f"{t:03}": reference(model)[t, 2 * t] for t in range(0, len(TOKENS), 13)}
    pin({position: round(float(logit), 5) for position, logit in sampled.items()}, within=2e-4)


def test_cpu(model, source, directions, tmp_path):
    limits = IN_FLOATS if model == source[0] else IN_INT8
    for isa, threads in zip(ISAS, (1, 3, 2), strict=False):
        env = {"REQUANT_ISA": isa}
        prefilled = logits(model, TOKENS, "cpu", "--threads", threads, env=env)
        assert_follows(prefilled, model, directions, limits)
        decoded = one_by_one(model, "cpu", len(TOKENS), tmp_path / "logits", env)
        assert_follows(decoded, model, directions, limits)


def test_emulated_cuda(model, directions, tmp_path):
    prefilled = logits(model, TOKENS[:40], "cuda", env=emulated())
    assert_follows(prefilled, model, directions, IN_BF16)
    decoded = one_by_one(model, "cuda", 12, tmp_path / "logits", emulated())
    assert_follows(decoded, model, directions, IN_FLOATS)
