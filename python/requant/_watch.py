"""Long calls, which run on a thread of their own so that the caller's can take Ctrl-C."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from requant._errors import RequantWarning, printable
from requant._library import PROGRESS, WARNING, Callback

Progress = Callable[[str, int, int], object]
"""Gets the stage's name, the bytes that are done, and the stage's total."""

Relay = Callable[[None, int, bytes, int, int], bool]
"""An rq_callback."""

T = TypeVar("T")


class Cancelled(BaseException):
    """Ends work that is done in Python. The caller of `watch` gets its own exception instead."""


def tell_progress(relay: Relay, done: int, total: int) -> None:
    if not relay(None, PROGRESS, b"running", done, total):
        raise Cancelled


def watch(work: Callable[[Relay], T], progress: Progress | None, depth: int = 1) -> T:
    """Calls `work` with an rq_callback, whose events are handled on this thread.

    An exception here cancels the work, and is raised once that has cleared up. Warnings are
    attributed to the code that is `depth` calls above the caller.
    """
    events: SimpleQueue[tuple[int, bytes, int, int] | None] = SimpleQueue()
    verdicts: SimpleQueue[bool] = SimpleQueue()

    def relay(_context: None, event: int, text: bytes, done: int, total: int) -> bool:
        events.put((event, text, done, total))
        return verdicts.get()

    with ThreadPoolExecutor(1, "requant") as pool:
        try:
            outcome = pool.submit(work, Callback(relay))
            outcome.add_done_callback(lambda _: events.put(None))
            for event, text, done, total in iter(events.get, None):
                message = text.decode(errors="backslashreplace")
                if event == WARNING:
                    warnings.warn(printable(message), RequantWarning, stacklevel=depth + 2)
                elif event == PROGRESS and progress is not None:
                    progress(message, done, total)
                verdicts.put(True)
        finally:
            verdicts.put(False)  # one is enough, since the library then asks no more
    return outcome.result()
