"""Tensors that are decoded for each use, and then dropped.

Transformers loads them as it would real ones. Whatever it renames, splits or stacks on the way
becomes a recipe, so nothing here needs to know an architecture.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from requant._hf_view import HfView, Stored

aten = torch.ops.aten
SAME = {aten.detach.default, aten.alias.default}
COPIES = {aten.cat.default, aten.stack.default, aten.clone.default, aten._unsafe_view.default}
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}

BAND_VALUES = 1 << 22  # of a larger matrix, such as a head, only this many are decoded at once


@dataclass(eq=False)
class Recipe:
    """A stored tensor, or an operation that moves the values of other recipes."""

    meta: torch.Tensor
    stored: Stored | None = None
    operation: Any = None
    arguments: Any = ((), {})
    output: int | None = None  # for an operation that has several
    changed: torch.Tensor | None = None  # the values, once a model has written to them
    # So that each use of the same part of a weight has the same recipe.
    views: dict[str, Any] = field(default_factory=dict)

    @property
    def base(self) -> Recipe | None:
        """What this is a view of."""
        return self.arguments[0][0] if self.operation and self.operation.is_view else None

    def apply(self, value_of: Callable[[Recipe], torch.Tensor]) -> torch.Tensor:
        args, kwargs = tree_map_only(Recipe, value_of, self.arguments)
        result = self.operation(*args, **kwargs)
        return result if self.output is None else result[self.output]


class Weights:
    """A checkpoint's tensors, and what a model has done with them."""

    def __init__(self, view: HfView) -> None:
        self.view = view
        self.used: set[Stored] = set()
        self.looked_up: set[Stored] = set()
        # Gets each matrix, its axis that is summed over, and the inputs [..., tokens, that axis].
        self.watcher: Callable[[Recipe, int, torch.Tensor], None] | None = None
        self._stacks: dict[Recipe, torch.Tensor] = {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {
            each.name: Deferred(self, Recipe(torch.empty(each.shape, device="meta"), each))
            for each in self.view.tensors
        }

    def end_layer(self) -> None:
        self._stacks.clear()

    def value(self, recipe: Recipe) -> torch.Tensor:
        if recipe.changed is not None:
            return recipe.changed
        if recipe in self._stacks:
            return self._stacks[recipe]
        if recipe.stored:
            self.used.add(recipe.stored)
            return torch.from_numpy(self.view.read(recipe.stored))
        if recipe.operation is aten.select.int and recipe.base:
            self._stacks[recipe.base] = self.value(recipe.base)  # the other experts will follow
        return recipe.apply(self.value)

    def hold(self, recipe: Recipe) -> None:
        while recipe.base:
            recipe = recipe.base
        recipe.changed = self.value(recipe)

    def look_up(self, table: Stored, rows: torch.Tensor) -> torch.Tensor:
        self.used.add(table)
        self.looked_up.add(table)
        if rows.numel() and not 0 <= rows.min() <= rows.max() < table.shape[0]:
            raise IndexError(f"{table.name} has {table.shape[0]} rows, so no row {rows.max()}")
        values = self.view.rows(table, rows.flatten().numpy())
        return torch.from_numpy(values).reshape(*rows.shape, table.shape[1])

    def project(self, inputs: torch.Tensor, matrix: Stored) -> torch.Tensor:
        self.used.add(matrix)
        rows, cols = matrix.shape
        outputs = inputs.new_empty(len(inputs), rows)
        step = math.ceil(BAND_VALUES / cols)
        for first in range(0, rows, step):
            band = self.view.rows(matrix, np.arange(first, min(first + step, rows)))
            outputs[:, first : first + step] = inputs @ torch.from_numpy(band).T
        return outputs


def _as_stored(recipe: Recipe | None) -> Stored | None:
    return recipe.stored if recipe and recipe.changed is None else None


def _defer(weights: Weights, operation: Any, args: Any, kwargs: Any) -> Any:
    arguments = tree_map_only(Deferred, lambda each: each.recipe, (args, kwargs))
    known = arguments[0][0].views if operation.is_view else {}
    key = repr((operation, args[1:], kwargs)) if operation.is_view else ""
    if key not in known:
        shapes, options = tree_map_only(Recipe, lambda each: each.meta, arguments)
        meta = operation(*shapes, **options)
        known[key] = (
            Recipe(meta, None, operation, arguments)
            if isinstance(meta, torch.Tensor)
            else [Recipe(part, None, operation, arguments, i) for i, part in enumerate(meta)]
        )
    return tree_map_only(Recipe, lambda each: Deferred(weights, each), known[key])


def _multiply(weights: Weights, operation: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Shows the inputs to the watcher. Only a large stored matrix gives a result here."""
    *bias, left, right = args
    if isinstance(left, Deferred) == isinstance(right, Deferred):
        return None
    if isinstance(left, Deferred):
        if weights.watcher:
            weights.watcher(left.recipe, -1, right.mT)
        return None
    if weights.watcher:
        weights.watcher(right.recipe, -2, left)
    matrix = _as_stored(right.recipe.base) if right.recipe.operation is aten.t.default else None
    if not matrix or kwargs or right.numel() <= BAND_VALUES:
        return None
    outputs = weights.project(left, matrix)
    return outputs.add_(*bias) if bias else outputs


class Deferred(torch.Tensor):  # type: ignore[misc]
    """An f32 tensor whose values exist only during each operation that needs them."""

    weights: Weights
    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, weights: Weights, recipe: Recipe) -> Deferred:
        meta = recipe.meta
        self: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device="cpu"
        )
        self.weights, self.recipe = weights, recipe
        return self

    def tolist(self) -> Any:
        return self.weights.value(self.recipe).tolist()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        deferred = [each for each in tensors if isinstance(each, Deferred)]
        weights, recipe = deferred[0].weights, deferred[0].recipe
        is_first = bool(args) and args[0] is deferred[0]
        if operation in SAME:
            return Deferred(weights, recipe)
        if len(deferred) == len(tensors) and (operation.is_view or operation in COPIES):
            return _defer(weights, operation, args, kwargs)
        if operation is aten.embedding.default and is_first and (table := _as_stored(recipe)):
            return weights.look_up(table, _real(args[1]))
        if operation in PRODUCTS:
            product = _multiply(weights, operation, args, kwargs)
            if product is not None:
                return product
        writes = is_first and operation._schema.is_mutable
        if writes:
            weights.hold(recipe)
        result = operation(*_real(args), **_real(kwargs))
        return args[0] if writes else result


def _real(tree: Any) -> Any:
    return tree_map_only(Deferred, lambda each: each.weights.value(each.recipe), tree)
