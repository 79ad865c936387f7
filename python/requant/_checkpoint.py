"""A checkpoint's tensors as NumPy arrays."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Iterable, Iterator
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from requant._errors import RequantWarning, UsageError, printable
from requant._hub import locate
from requant._library import Handle, StrPath, c_string, call, library, take, take_json

if TYPE_CHECKING:
    from typing_extensions import Self

Floats = NDArray[np.float32]

TILE_ROWS, TILE_COLS = 512, 256
VALUES_A_READ = 1 << 22  # Ctrl-C is seen between reads


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    encoding: str
    bytes: int


class Tile(NamedTuple):
    """512 x 256 values, padded with zeros, and the place of the first in its matrix."""

    row: int
    col: int
    values: Floats


class _Selection:
    """A tensor, or one expert of it."""

    def __init__(self, owner: Handle, name: str, expert: int | None) -> None:
        self.owner, self.first_row = owner, 0
        self.tensor = call(library.rq_checkpoint_find, owner, c_string(name))
        dims = POINTER(c_uint64)()
        rank = library.rq_tensor_shape(self.tensor, dims)
        self.shape: tuple[int, ...] = tuple(dims[:rank])
        if expert is not None:
            if rank != 3 or not 0 <= operator.index(expert) < self.shape[0]:
                raise UsageError(f"{name} is {list(self.shape)}, so it has no expert {expert}")
            self.shape = self.shape[1:]
            self.first_row = operator.index(expert) * self.shape[0]
        self.rows, self.cols = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])

    def read(self, rows: range | list[int]) -> Floats:
        values = np.empty((len(rows), self.cols), np.float32)
        step = max(VALUES_A_READ // max(self.cols, 1), 1)
        for i in range(0, len(rows) if self.cols else 0, step):
            some = np.array(rows[i : i + step], np.uint64) + np.uint64(self.first_row)
            into = values[i:].ctypes.data
            call(library.rq_tensor_gather, self.tensor, some.ctypes.data, len(some), into)
        return values

    def read_all(self) -> Floats:
        return self.read(range(self.rows)).reshape(self.shape)


class Checkpoint:
    """Any checkpoint, under Hugging Face's names and conventions. Threads may share one.

    Values are float32, whatever their encoding. A read touches only the bytes that it needs, so it
    checks no hashes.
    """

    def __init__(self, source: StrPath) -> None:
        # Files are opened for each read, by when the working directory may be another.
        self.path = Path(locate(source)).absolute()
        pointer = call(library.rq_checkpoint_open, c_string(self.path))
        self._handle: Handle | None = Handle(pointer, library.rq_checkpoint_close)
        listing = take_json(call(library.rq_checkpoint_describe, self._handle))
        for message in listing["warnings"]:
            warnings.warn(printable(message), RequantWarning, stacklevel=3)
        self.format: str = listing["format"]
        self.architecture: str | None = listing["architecture"]
        self.parameters: int = listing["parameters"]
        self.tensors: dict[str, TensorInfo] = {
            each["name"]: TensorInfo(tuple(each["shape"]), each["encoding"], each["bytes"])
            for each in listing["tensors"]
        }

    def tensor(self, name: str) -> Floats:
        return _Selection(self._open_handle(), name, None).read_all()

    def expert(self, name: str, expert: int) -> Floats:
        """One matrix of a stack."""
        return _Selection(self._open_handle(), name, expert).read_all()

    def rows(self, name: str, rows: Iterable[int], *, expert: int | None = None) -> Floats:
        """A row is the last axis. Without `expert`, rows count through all the axes before it."""
        selection = _Selection(self._open_handle(), name, expert)
        numbers = []
        for row in map(operator.index, rows):
            if not 0 <= row < selection.rows:
                raise UsageError(f"{name} has {selection.rows} rows, so no row {row}")
            numbers.append(row)
        return selection.read(numbers)

    def tiles(self, name: str, *, expert: int | None = None) -> Iterator[Tile]:
        """A matrix's tiles, from left to right and then downwards."""
        shape = _Selection(self._open_handle(), name, expert).shape
        if len(shape) != 2:
            raise UsageError(f"{name} is {list(shape)}; tiles need a matrix, or an `expert`")
        return self._tiles(name, expert, *shape)

    def _tiles(self, name: str, expert: int | None, rows: int, cols: int) -> Iterator[Tile]:
        for row in range(0, rows, TILE_ROWS):
            strip = self.rows(name, range(row, min(row + TILE_ROWS, rows)), expert=expert)
            for col in range(0, cols, TILE_COLS):
                self._open_handle()
                part = strip[:, col : col + TILE_COLS]
                values = np.zeros((TILE_ROWS, TILE_COLS), np.float32)
                values[: part.shape[0], : part.shape[1]] = part
                yield Tile(row, col, values)

    def read_file(self, name: str) -> bytes | None:
        """A side file such as "config.json", or None. A GGUF's are made from its metadata."""
        data, size = c_void_p(), c_size_t()
        call(library.rq_checkpoint_read_file, self._open_handle(), c_string(name), data, size)
        return take(data, size.value) if data else None

    def close(self) -> None:
        self._handle = None

    def _open_handle(self) -> Handle:
        if (handle := self._handle) is None:
            raise UsageError(f"{self.path}: the checkpoint is closed")
        return handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<requant.Checkpoint {str(self.path)!r}: {len(self.tensors)} tensors>"


def open(source: StrPath) -> Checkpoint:
    """Opens a directory, a file, one shard of a set, or "org/name". No weights are read."""
    return Checkpoint(source)
