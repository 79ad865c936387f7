"""The settings of torch and transformers during a run, and their errors as ours."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers.utils import logging

from requant._errors import Error, InputError


@contextmanager
def quiet_run(threads: int | None) -> Iterator[None]:
    """Afterwards the caller's own settings are back."""
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices=[]):
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        if threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(int(threads))
        yield


@contextmanager
def blaming(path: str, failure: str) -> Iterator[None]:
    """Transformers meets a bad file with any kind of exception."""
    try:
        yield
    except Error:
        raise
    except Exception as cause:
        reason = " ".join(str(cause).split())[:400]
        raise InputError(f"{path}: {failure}: {type(cause).__name__}: {reason}") from cause
