"""What requant raises and warns of."""

from typing import Any


class Error(Exception):
    """The base of requant's exceptions."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UsageError(Error, ValueError):
    """A wrong argument, or an object that is closed."""


class InputError(Error):
    """A bad or missing file, or an I/O, memory or device error."""


class CheckFailed(Error):
    """verify found a fault. `result` is what it would have returned, with `failures`."""

    result: dict[str, Any]


class RequantWarning(UserWarning):
    """What a tool would print as a warning."""


def printable(message: str) -> str:
    """A message may quote a checkpoint, which must not get to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
