"""The rq_evaluator that has transformers run the models of a verification."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_size_t, c_void_p
from functools import partial
from typing import Any

from requant._errors import Error
from requant._findings import Measurements, Predictions, Request
from requant._hf_view import HfView
from requant._library import CANCELLED, CError, c_string, c_strings, call, library
from requant._transformers import require_torch
from requant._watch import Relay, tell_progress


class _Evaluation(ctypes.Structure):
    _fields_ = (
        ("source", c_void_p),
        ("models", POINTER(c_void_p)),
        ("model_count", c_size_t),
        ("texts", POINTER(c_char_p)),
        ("text_count", c_size_t),
        ("max_tokens", c_size_t),
        ("context", c_size_t),
        ("skip", c_size_t),
        ("all_turns", c_bool),
        ("findings", c_void_p),
    )


class _Measurements(ctypes.Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("token_count", c_size_t),
        ("context", c_size_t),
        ("count", c_size_t),
        ("indices", c_void_p),
        ("source", c_void_p),
        ("model", c_void_p),
        ("token_cosines", c_void_p),
        ("embedding_cosines", c_void_p),
        ("embedding_count", c_size_t),
        ("drift", c_void_p),
        ("layer_count", c_size_t),
        ("not_measured", POINTER(c_char_p)),
        ("replies_only", c_bool),
    )


_Run = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(_Evaluation), POINTER(CError))
_Spell = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(c_int32), c_size_t)


class _Evaluator(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("always", c_bool),
        ("run", _Run),
        ("spell", _Spell),
        ("context", c_void_p),
    )


def _in_c(found: Measurements) -> _Measurements:
    """It points into `found`."""
    given = _Measurements(
        tokens=found.tokens.ctypes.data,
        token_count=len(found.tokens),
        context=found.context,
        count=len(found.scores[0]),
        drift=found.drift.ctypes.data,
        layer_count=len(found.drift),
        not_measured=c_strings(found.not_measured),
        replies_only=found.replies_only,
    )
    if isinstance(found.scores, Predictions):
        given.indices, given.source, given.model = (each.ctypes.data for each in found.scores)
    else:
        given.token_cosines, given.embedding_cosines = (each.ctypes.data for each in found.scores)
        given.embedding_count = len(found.scores.embeddings)
    return given


class Evaluator:
    """Serves one verification. Nothing imports torch until the library asks for a run."""

    def __init__(self, always: bool, threads: int | None) -> None:
        self._always, self._threads = always, threads
        self._decode: Callable[[list[int]], str] = str
        self._spelling = ctypes.create_string_buffer(0)
        # An exception cannot pass through C, so it waits here until the library has cleared up.
        self._raised: BaseException | None = None

    def verify(self, model: bytes, options: object, relay: Relay, *rest: object) -> bool:
        """Stands for rq_verify."""
        run = _Run(partial(self._run, relay))
        evaluator = _Evaluator(b"transformers", self._always, run, _Spell(self._spell))
        passed: bool = library.rq_verify_with(byref(evaluator), model, options, relay, *rest)
        if self._raised:
            raise self._raised
        return passed

    def _run(self, relay: Relay, _context: None, evaluation: Any, error: Any) -> bool:
        try:
            self._measure(relay, evaluation.contents)
        except BaseException as exception:
            self._raised = self._raised or exception
            error.contents.status = CANCELLED
        return not self._raised

    def _spell(self, _context: None, tokens: Any, count: int) -> int | None:
        try:
            text = self._decode(tokens[:count])
            self._spelling = ctypes.create_string_buffer(text.encode(errors="replace"))
        except BaseException as exception:
            self._raised = exception
            return None
        return ctypes.addressof(self._spelling)

    def _measure(self, relay: Relay, asked: _Evaluation) -> None:
        source = HfView(asked.source)
        require_torch(source.path)
        from requant._transformers.comparison import compare

        request = Request(
            texts=[os.fsdecode(path) for path in asked.texts[: asked.text_count]],
            max_tokens=asked.max_tokens,
            context=asked.context or None,
            skip=asked.skip,
            threads=self._threads,
            progress=partial(tell_progress, relay),
            replies_only=not asked.all_turns,
        )
        models = [partial(HfView, pointer) for pointer in asked.models[: asked.model_count]]
        outcomes, self._decode = compare(source, models, request)
        for model, outcome in enumerate(outcomes):
            if isinstance(outcome, Error):
                call(library.rq_evaluation_refuse, byref(asked), model, c_string(str(outcome)))
                continue
            for text, found in enumerate(outcome):
                call(library.rq_evaluation_submit, byref(asked), model, text, byref(_in_c(found)))
