"""What a run in transformers is asked for, and what it hands back to the library."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PREDICTION = np.dtype([("kl", "f8"), ("log_likelihood", "f8"), ("top", "i4")], align=True)
"""rq_prediction."""


class Request(NamedTuple):
    texts: list[str]
    max_tokens: int
    context: int | None
    skip: int
    threads: int | None
    progress: Callable[[int, int], None]
    replies_only: bool = False  # whether to score only the assistant's turns of a conversation


class Predictions(NamedTuple):
    indices: NDArray[np.uintp]  # of the token that each target follows
    source: NDArray[np.void]
    model: NDArray[np.void]


class Cosines(NamedTuple):
    tokens: NDArray[np.float64]
    embeddings: NDArray[np.float64]


class Measurements(NamedTuple):
    """Of one model on one text."""

    tokens: NDArray[np.int32]
    context: int
    scores: Predictions | Cosines
    drift: NDArray[np.float64]
    not_measured: list[str]
    replies_only: bool


class Importance(NamedTuple):
    sums: NDArray[np.float32]  # [matrices, columns], of the squared inputs
    counts: NDArray[np.float32]  # [matrices]


class Importances(NamedTuple):
    by_tensor: dict[str, Importance]
    tokens: int
    windows: int
    context: int
