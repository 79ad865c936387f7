"""How time and memory follow the threads, the tensors, the bytes and the rules.

The files lie in /dev/shm, so that no disk hides the processor's share."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Run, median_ratio, print_table, tool

COLUMNS = 2048

Job = Callable[[], Run]


def _write_source(path: Path, tensors: int, rows: int, in_a_layer: int = 1000) -> Path:
    """Each bf16 is random, and between 2⁻⁷ and 2⁻⁵ in size."""
    row_bytes = 2 * COLUMNS
    size = rows * row_bytes
    entry = {"dtype": "BF16", "shape": [rows, COLUMNS]}
    header = {
        f"model.layers.{i // in_a_layer}.part{i}.weight": entry
        | {"data_offsets": [i * size, (i + 1) * size]}
        for i in range(tensors)
    }
    text = json.dumps(header).encode()
    block = bytearray(os.urandom(min(rows, 256) * row_bytes))
    block[1::2] = bytes(0x3C | byte & 0x80 for byte in block[1::2])
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(block for _ in range(tensors * size // len(block)))
    return path


def _convert(source: Path, *options: object) -> Run:
    run = tool("convert", source, source.with_name("out"), "--preset", "int4", *options)
    shutil.rmtree(source.with_name("out"))
    return run


def _plan(source: Path, *options: object) -> Run:
    return tool("convert", source, source.with_name("out"), "--dry-run", *options)


def _planning_pairs(directory: Path) -> dict[str, tuple[Job, Job]]:
    """Like tensors tie for every step of a budget, which is its hardest case."""
    budgets, ruled = [], []
    for layers in (2000, 200):
        source = _write_source(directory / f"{layers}.safetensors", 7 * layers, 1, in_a_layer=7)
        rules = [f"--rule=*.layers.{layer}.*=int4" for layer in range(layers)]
        budgets.append(partial(_plan, source, "--target-bits", 5))
        ruled.append(partial(_plan, source, *rules))
    return {
        "a budget for 2,000 layers, over 200": (budgets[0], budgets[1]),
        "a rule for each of 2,000 layers, over 200": (ruled[0], ruled[1]),
    }


def _prefill(model: Path, threads: int) -> Run:
    tokens = ",".join(map(str, range(256)))
    run = tool("run", model, "--tokens", tokens, "-n", 1, "--device", "cpu", "--threads", threads)
    return Run(256 / run.json()["prefill_tok_s"], run.peak_bytes, "")


def compare(model: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        small, large, few, many = (
            _write_source(Path(directory, f"{tensors}x{rows}.safetensors"), tensors, rows)
            for tensors, rows in [(8, 4096), (8, 40960), (2000, 16), (20000, 16)]
        )
        pairs: dict[str, tuple[Job, Job]] = {
            "int4 on one thread, over two": (
                partial(_convert, large, "--threads", 1),
                partial(_convert, large, "--threads", 2),
            ),
            "prefill on one thread, over two": (
                partial(_prefill, model, 1),
                partial(_prefill, model, 2),
            ),
            "1.3 GB, over 0.13 GB": (partial(_convert, large), partial(_convert, small)),
            "20,000 tensors, over 2,000": (partial(_convert, many), partial(_convert, few)),
            **_planning_pairs(Path(directory)),
        }
        rows = []
        for name, jobs in pairs.items():
            runs = [[job() for job in jobs] for _ in range(rounds)]
            above, below = ([pair[side].seconds for pair in runs] for side in (0, 1))
            seconds = f"{median(above):.2f} and {median(below):.2f}"
            peaks = " and ".join(f"{run.peak_bytes / 1e6:.0f}" for run in runs[0])
            rows.append([name, seconds, f"{median_ratio(above, below):.2f}", peaks])
    print_table("Scaling", ["", "seconds", "ratio", "peak MB"], rows)
