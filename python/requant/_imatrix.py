"""An importance matrix for any model that transformers runs."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from requant._errors import InputError, UsageError
from requant._findings import Importances, Request
from requant._hf_view import HfView
from requant._hub import locate
from requant._library import Handle, StrPath, c_string, c_strings, call, library
from requant._transformers import require_torch
from requant._watch import Progress, Relay, tell_progress, watch

DEFAULT_TOKENS = 32768  # as in calibration


class _Importance(ctypes.Structure):
    _fields_ = (("tensor", c_char_p), ("sums", c_void_p), ("counts", c_void_p))


class _Contents(ctypes.Structure):
    _fields_ = (
        ("entries", POINTER(_Importance)),
        ("count", c_size_t),
        ("texts", POINTER(c_char_p)),
        ("text_count", c_size_t),
        ("windows", c_size_t),
        ("context", c_size_t),
    )


def _in_c(found: Importances, texts: list[str]) -> _Contents:
    """It points into `found`."""
    entries = [
        _Importance(c_string(name), sums.ctypes.data, counts.ctypes.data)
        for name, (sums, counts) in found.by_tensor.items()
    ]
    array = (_Importance * len(entries))(*entries)
    return _Contents(
        array, len(entries), c_strings(texts), len(texts), found.windows, found.context
    )


def _check_count(name: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, int) and value >= least):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _check_destination(path: Path, force: bool) -> None:
    """The library would find these too, but only after the model has run."""
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: its directory is missing, or cannot be written to")
    if path.is_dir():
        raise InputError(f"{path}: it is a directory")
    if path.is_file() and path.stat().st_size and not force:
        raise InputError(f"{path}: it exists; --force replaces it")


def imatrix(
    source: StrPath,
    destination: StrPath,
    *,
    text: StrPath | list[StrPath],
    max_tokens: int | None = None,
    context: int | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Runs the start of each text in transformers, and writes a file for `convert(imatrix=)`."""
    texts = [os.fsdecode(each) for each in (text if isinstance(text, list | tuple) else [text])]
    if not texts:
        raise UsageError("an importance matrix needs a text")
    _check_count("max_tokens", max_tokens, 2)
    _check_count("context", context, 2)
    _check_count("threads", threads, 1)
    path = Path(destination)
    _check_destination(path, force)
    pointer = call(library.rq_checkpoint_open, c_string(locate(source)))
    checkpoint = Handle(pointer, library.rq_checkpoint_close)

    def work(relay: Relay) -> Importances:
        view = HfView(checkpoint)
        require_torch(view.path)
        from requant._transformers.importance import gather

        report = partial(tell_progress, relay)
        return gather(
            view, Request(texts, max_tokens or DEFAULT_TOKENS, context, 0, threads, report)
        )

    found = watch(work, progress)
    call(library.rq_imatrix_write, checkpoint, byref(_in_c(found, texts)), c_string(path), force)
    return {
        "path": str(path),
        "tensors": list(found.by_tensor),
        "tokens": found.tokens,
        "windows": found.windows,
        "context": found.context,
    }
