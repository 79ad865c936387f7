"""Sums the squared inputs of each matrix, and traces them back to the checkpoint's columns."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from requant._findings import Importance, Importances, Request
from requant._hf_view import HfView, Stored
from requant._transformers.deferred import Recipe
from requant._transformers.guards import quiet_run
from requant._transformers.network import Meter, Network
from requant._transformers.texts import Tokenizer
from requant._transformers.windows import choose_context, read_corpus


def _matrices_and_columns(tensor: Stored) -> tuple[int, int]:
    """As the library's logical tensor has them."""
    if len(tensor.shape) not in (2, 3):
        return 0, 0
    return math.prod(tensor.shape[:-2]), tensor.shape[-2 if tensor.transposed else -1]


class _Columns:
    """Numbers every column of every matrix from 1.

    A recipe that is followed with these numbers in place of the weights shows where each column
    went, however transformers has fused, stacked or turned it.
    """

    def __init__(self, tensors: list[Stored]) -> None:
        self.spans: dict[Stored, slice] = {}
        self.count = 1
        for tensor in tensors:
            size = math.prod(_matrices_and_columns(tensor))
            self.spans[tensor] = slice(self.count, self.count + size)
            self.count += size
        self._stack: tuple[Recipe, torch.Tensor] | None = None

    def of(self, recipe: Recipe) -> torch.Tensor:
        if self._stack and self._stack[0] is recipe:
            return self._stack[1]
        if not (tensor := recipe.stored):
            if recipe.operation is torch.ops.aten.select.int and recipe.base:
                self._stack = recipe.base, self.of(recipe.base)
            return recipe.apply(self.of)
        span = self.spans[tensor]
        if span.start == span.stop:
            return torch.zeros(tensor.shape, dtype=torch.int32)
        numbers = torch.arange(span.start, span.stop, dtype=torch.int32)
        layout = (*tensor.shape[:-2], *((-1, 1) if tensor.transposed else (1, -1)))
        return numbers.view(layout).expand(tensor.shape).contiguous()


def _root(recipe: Recipe) -> Recipe:
    return _root(recipe.base) if recipe.base else recipe


class _Sums:
    def __init__(self) -> None:
        self._squares: dict[tuple[Recipe, int], torch.Tensor] = {}
        self._counts: defaultdict[tuple[Recipe, int], int] = defaultdict(int)

    def add(self, matrix: Recipe, axis: int, inputs: torch.Tensor) -> None:
        key = matrix, axis
        self._squares[key] = inputs.square().sum(-2).double() + self._squares.get(key, 0)
        self._counts[key] += inputs.shape[-2]

    def by_column(self, columns: _Columns) -> NDArray[Any]:
        """The sum of squares, and the count, for each column's number."""
        totals = np.zeros((2, columns.count))
        # The experts of one stack come together, so that it is numbered once.
        for key in sorted(self._squares, key=lambda key: id(_root(key[0]))):
            numbers = columns.of(key[0]).movedim(key[1], -1)
            matrices = numbers.reshape(-1, *numbers.shape[-2:]).numpy()
            sums = self._squares[key].reshape(len(matrices), -1).numpy()
            for rows, squares in zip(matrices, sums, strict=True):
                # One row of each stored matrix that is fused into this one.
                for row in rows[np.unique(rows[:, 0], return_index=True)[1]]:
                    # Numbers repeat where the inputs run down a column, which gives it no weight.
                    if len(np.unique(row)) == len(row):
                        totals[0, row] += squares
                        totals[1, row] += self._counts[key]
        return totals


def _by_logical_name(
    columns: _Columns, totals: NDArray[Any], left_out: set[Stored]
) -> dict[str, Importance]:
    pieces: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    for tensor in sorted(columns.spans, key=lambda tensor: tensor.first_matrix):
        if tensor not in left_out:
            piece = totals[:, columns.spans[tensor]].reshape(2, *_matrices_and_columns(tensor))
            for origin in tensor.origins:
                pieces[origin].append(piece)
    stacks = {name: np.concatenate(each, axis=1) for name, each in sorted(pieces.items())}
    return {
        name: Importance(sums.astype(np.float32), counts.max(1).astype(np.float32))
        for name, (sums, counts) in stacks.items()
        if counts.any()
    }


def gather(view: HfView, request: Request) -> Importances:
    with quiet_run(request.threads):
        network, sums = Network(view), _Sums()
        network.weights.watcher = sums.add
        tokenizer = Tokenizer(view, network.config)
        context = choose_context(view, network.config, network.kind, request.context)
        corpora = [
            read_corpus(path, tokenizer, network.config, network.kind, context, request)
            for path in request.texts
        ]
        batches = [batch for corpus in corpora for batch in corpus.batches]
        meter = Meter(request.progress, len(batches), view.bytes_in_f32)
        for batch in batches:
            network.run(batch, meter)
        columns = _Columns(view.tensors)
        # A head that is also the embedding is looked up too, where all its columns count alike.
        found = _by_logical_name(columns, sums.by_column(columns), network.weights.looked_up)
    tokens = sum(len(corpus.tokens) for corpus in corpora)
    return Importances(found, tokens, sum(len(batch.inputs) for batch in batches), context)
