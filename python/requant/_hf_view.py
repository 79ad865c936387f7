"""Any checkpoint as transformers would find it after `--to hf`, with nothing written."""

import math
from ctypes import c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from requant._library import Handle, c_string, call, library, take, take_json


class Stored(NamedTuple):
    """A tensor under transformers' name, and its place among the library's logical tensors."""

    name: str
    shape: tuple[int, ...]
    origins: tuple[str, ...]
    first_matrix: int
    transposed: bool


class HfView:
    """The checkpoint must stay open while this is read."""

    def __init__(self, checkpoint: Handle | int) -> None:
        text = c_void_p()
        pointer = call(library.rq_checkpoint_as_hf, checkpoint, text)
        self._checkpoint = checkpoint
        self._handle = Handle(pointer, library.rq_checkpoint_close, checkpoint)
        listing = take_json(text)
        self.path: str = listing["path"]
        self.config: str | None = listing["config"]
        self.side_files: list[str] = listing["side_files"]
        self.tensors = [
            Stored(**each | {"shape": tuple(each["shape"]), "origins": tuple(each["origins"])})
            for each in listing["tensors"]
        ]
        self.bytes_in_f32 = 4 * sum(math.prod(tensor.shape) for tensor in self.tensors)

    def read_file(self, name: str) -> bytes | None:
        """As the checkpoint has it, so config.json still has its quantization_config."""
        data, size = c_void_p(), c_size_t()
        call(library.rq_checkpoint_read_file, self._checkpoint, c_string(name), data, size)
        return take(data, size.value) if data else None

    def rows(self, tensor: Stored, rows: NDArray[np.integer]) -> NDArray[np.float32]:
        found = call(library.rq_checkpoint_find, self._handle, c_string(tensor.name))
        numbers = np.ascontiguousarray(rows, np.uint64)
        values = np.empty((len(rows), math.prod(tensor.shape[-1:])), np.float32)
        call(library.rq_tensor_gather, found, numbers.ctypes.data, len(rows), values.ctypes.data)
        return values

    def read(self, tensor: Stored) -> NDArray[np.float32]:
        return self.rows(tensor, np.arange(math.prod(tensor.shape[:-1]))).reshape(tensor.shape)
