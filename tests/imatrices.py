"""llama.cpp's importance matrices, in both of their forms."""

import struct

import gguf
import numpy as np

from fixtures.tiny_gguf import write_gguf

FORMS = ["gguf", "dat"]


def write_imatrix(path, sums, form="gguf"):
    """`sums` has an array of [experts, columns] for each of llama.cpp's names."""
    sums = {name: np.asarray(rows, np.float32) for name, rows in sums.items()}
    if form == "gguf":
        tensors = {f"{name}.in_sum2": rows for name, rows in sums.items()}
        tensors |= {f"{name}.counts": np.ones_like(rows[:, :1]) for name, rows in sums.items()}
        write_gguf(path, tensors, {"general.type": "imatrix"})
        return path
    content = struct.pack("<i", len(sums))
    for name, rows in sums.items():
        content += struct.pack(f"<i{len(name)}s2i", len(name), name.encode(), 1, rows.size)
        content += rows.tobytes()
    path.write_bytes(content)
    return path


def read_imatrix(path):
    return {
        tensor.name.removesuffix(".in_sum2"): np.atleast_2d(np.array(tensor.data))
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.endswith(".in_sum2")
    }
