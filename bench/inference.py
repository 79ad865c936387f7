"""Decoding beside the rate at which memory can be read, and prefill."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.harness import BUILD, Panels, execute, median_ratio, print_table, tool

DEPTH = 4096


@dataclass(frozen=True)
class Rates:
    """In tokens a second."""

    prefill: float
    decode: float
    deep_decode: float  # after DEPTH tokens; NaN where it was not measured
    bytes_per_token: int


def ours(model: Path, deep: bool) -> Rates:
    result = tool("run", model, "--bench", "--device", "cpu").json()
    deep_decode = float("nan")
    if deep:
        tokens = ",".join(str(token) for token in range(DEPTH))
        later = tool("run", model, "--tokens", tokens, "-n", 65, "--device", "cpu").json()
        deep_decode = later["decode_tok_s"]
    return Rates(
        result["prefill_tok_s"], result["decode_tok_s"], deep_decode, result["bytes_per_token"]
    )


def llama_bench(llama_cpp: Path, gguf: Path, deep: bool) -> Rates:
    """The model's head is tied, so a token reads all of it."""
    command = [llama_cpp / "llama-bench", "-m", gguf, "-t", os.cpu_count(), "-r", 1, "-o", "json"]
    prefill, decode = execute(*command, "-p", 512, "-n", 128).json()
    deep_decode = float("nan")
    if deep:
        deep_decode = execute(*command, "-p", 0, "-n", 64, "-d", DEPTH).json()[0]["avg_ts"]
    return Rates(prefill["avg_ts"], decode["avg_ts"], deep_decode, decode["model_size"])


def compare(title: str, jobs: dict[str, Callable[[], Rates]], rounds: int) -> Panels:
    """The memory's rate is measured just before each job."""
    rates: dict[str, list[Rates]] = {name: [] for name in jobs}
    limits: dict[str, list[float]] = {name: [] for name in jobs}
    for name in rounds * list(jobs):
        limits[name].append(float(execute(BUILD / "tests" / "read_rate").output))
        rates[name].append(jobs[name]())

    shares, rows = {}, []
    for name, runs in rates.items():
        moved = [run.decode * run.bytes_per_token for run in runs]
        shares[name] = median_ratio(moved, limits[name])
        rows.append(
            [
                name,
                f"{runs[0].bytes_per_token / 1e6:.0f}",
                f"{median(run.prefill for run in runs):.0f}",
                f"{median(run.decode for run in runs):.1f}",
                f"{median(run.deep_decode for run in runs):.1f}".replace("nan", ""),
                f"{median(moved) / 1e9:.1f} of {median(limits[name]) / 1e9:.1f}",
                f"{shares[name]:.0%}",
            ]
        )
    header = ["", "MB a token", "prefill", "decode", f"after {DEPTH}", "GB/s", "of the limit"]
    print_table(f"{title}, in tokens a second", header, rows)
    return {
        "Decoding: % of the memory's rate": {name: 100 * share for name, share in shares.items()},
        "Prefill: tokens a second": {
            name: median(run.prefill for run in runs) for name, runs in rates.items()
        },
    }
