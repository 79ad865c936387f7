"""requant.h in ctypes, and the passing of strings, options, errors and handles."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from requant._errors import CheckFailed, InputError, UsageError

StrPath = str | os.PathLike[str]

CHECK_FAILED, BAD_USAGE, CANCELLED = 1, 2, 4
PROGRESS, WARNING = 0, 1
Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_int, c_char_p, c_uint64, c_uint64)


class CError(ctypes.Structure):
    _fields_ = (("status", c_int), ("message", ctypes.c_char * 1020))


def _load() -> ctypes.CDLL:
    beside = Path(__file__).parent / "lib" / "librequant.so.0"
    loaded = ctypes.CDLL(os.environ.get("REQUANT_LIBRARY") or str(beside))
    handle = array = struct = c_void_p
    out, size, error = POINTER(c_void_p), POINTER(c_size_t), POINTER(CError)
    job = (POINTER(c_char_p), Callback, c_void_p)
    signatures: dict[str, tuple[Any, ...]] = {  # the result, and then the parameters
        "version": (c_char_p,),
        "free": (None, c_void_p),
        "checkpoint_open": (handle, c_char_p, error),
        "checkpoint_close": (None, handle),
        "checkpoint_describe": (c_void_p, handle, error),
        "checkpoint_read_file": (c_bool, handle, c_char_p, out, size, error),
        "checkpoint_find": (handle, handle, c_char_p, error),
        "tensor_shape": (c_int, handle, POINTER(POINTER(c_uint64))),
        "tensor_gather": (c_bool, handle, array, c_size_t, array, error),
        "convert": (c_bool, c_char_p, c_char_p, *job, out, error),
        "verify_with": (c_bool, struct, c_char_p, *job, out, error),
        "export": (c_bool, c_char_p, c_char_p, *job, out, error),
        "checkpoint_as_hf": (handle, handle, out, error),
        "evaluation_submit": (c_bool, struct, c_size_t, c_size_t, struct, error),
        "evaluation_refuse": (c_bool, struct, c_size_t, c_char_p, error),
        "imatrix_write": (c_bool, handle, struct, c_char_p, c_bool, error),
        "runner_open": (handle, handle, *job, error),
        "runner_close": (None, handle),
        "runner_describe": (c_void_p, handle, error),
        "runner_chat_prompt_json": (c_void_p, handle, c_char_p, size, error),
        "runner_tokenize": (array, handle, c_char_p, c_size_t, c_bool, size, error),
        "runner_token_bytes": (c_void_p, handle, c_int32, c_bool, size, error),
        "runner_start": (c_bool, handle, array, c_size_t, *job, error),
        "runner_next": (c_bool, handle, POINTER(c_int32), error),
    }
    for name, (result, *parameters) in signatures.items():
        function = getattr(loaded, f"rq_{name}")
        function.restype, function.argtypes = result, parameters
    return loaded


library = _load()


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function that takes an error last, and raises if it fails."""
    error = CError()
    if result := function(*arguments, error):
        return result
    kind = {CHECK_FAILED: CheckFailed, BAD_USAGE: UsageError}.get(error.status, InputError)
    raise kind(error.message.decode(errors="backslashreplace"))


def c_string(text: StrPath) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise UsageError(f"{text!r} holds a zero byte")
    return encoded


def c_strings(texts: Sequence[StrPath]) -> ctypes.Array[c_char_p]:
    """They end with NULL."""
    return (c_char_p * (len(texts) + 1))(*map(c_string, texts))


def c_options(options: Mapping[str, object]) -> ctypes.Array[c_char_p]:
    """Keywords as the library's options. A list repeats one, and None and False leave it out."""
    words = []
    for keyword, given in options.items():
        name = keyword.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(name)
            elif value is not None and value is not False:
                text = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else value
                words.append(f"{name}={text}")
    return c_strings(words)


def take(pointer: c_void_p | int, size: int = -1) -> bytes:
    """Copies and frees what the library allocated. A string needs no size."""
    try:
        return ctypes.string_at(pointer, size)
    finally:
        library.rq_free(pointer)


def take_json(pointer: c_void_p | int) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(take(pointer))
    return document


class Handle:
    """A C object that is released with the last reference to it, and before `needs` is.

    A method holds a reference while it runs, so closing from another thread cannot pull the object
    out from under it.
    """

    def __init__(self, pointer: int, close: Callable[[int], None], needs: object = None) -> None:
        self._as_parameter_ = c_void_p(pointer)
        finalizer = weakref.finalize(self, lambda _needs: close(pointer), needs)
        finalizer.atexit = False  # a daemon thread may still be at work
