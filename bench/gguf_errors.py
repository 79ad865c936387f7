"""Each GGUF type's error beside llama-quantize's, on a sample of the rows of a model's matrices."""

import shutil
import sys
from math import log10
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from bench.harness import print_table, tool
from fixtures.ggml import WRITTEN, ggml_blocks, load_ggml, squared_error
from fixtures.tiny_gguf import write_gguf

ROWS = 32  # of each matrix


def _sample(model: Path) -> dict[str, NDArray[np.float32]]:
    samples: dict[str, NDArray[np.float32]] = {}
    for tensor in gguf.GGUFReader(model).tensors:
        if len(tensor.shape) == 2 and tensor.shape[0] % 256 == 0:
            rows = np.ascontiguousarray(tensor.data[:: max(1, len(tensor.data) // ROWS)])
            samples[f"matrix{len(samples)}"] = gguf.dequantize(rows, tensor.tensor_type)
    return samples or sys.exit(f"{model} has no matrix whose width is a multiple of 256")


def compare(model: Path, llama_cpp: Path, work: Path) -> None:
    """`model` is a GGUF of floats."""
    library, samples = load_ggml(llama_cpp), _sample(model)
    source, out = write_gguf(work / "sample.gguf", {**samples}), work / "sample"
    signal = sum(float(np.square(values, dtype=np.float64).sum()) for values in samples.values())
    rows = []
    for name in WRITTEN:
        tool("convert", source, out, "--force", "--rule", f"*=gguf:{name}")
        parts = load_file(out / "globals.safetensors")
        ours = [squared_error(name, parts[f"{key}.blocks"], x) for key, x in samples.items()]
        theirs = [squared_error(name, ggml_blocks(library, name, x), x) for x in samples.values()]
        worst = max(a / b for a, b in zip(ours, theirs, strict=True) if b)
        decibels = [f"{10 * log10(signal / sum(errors)):.2f}" for errors in (ours, theirs)]
        rows.append([name, *decibels, f"{sum(ours) / sum(theirs):.3f}", f"{worst:.3f}"])
    shutil.rmtree(out)
    source.unlink()
    header = ["", "SQNR, dB", "llama-quantize's", "error over its", "on the worst matrix"]
    print_table(f"Uncalibrated error on {len(samples)} matrices", header, rows)
