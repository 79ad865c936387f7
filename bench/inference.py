"""Decoding beside the rate at which memory can be read, and prefill.

As a command, it runs the same GGUF files here and in llama.cpp, and compares speed and memory.
"""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.harness import BUILD, Panels, execute, median_ratio, print_table, tool

PREFILL = 512  # as in `requant-run --bench`
THREADS = len(os.sched_getaffinity(0))
DEPTH = 4096
UNARY_HELD = (5 + 32 / 512) / 9  # the CPU keeps `unary:15` in five bits, and a scale for 512


@dataclass(frozen=True)
class Rates:
    """In tokens a second."""

    prefill: float
    decode: float
    deep_decode: float  # after DEPTH tokens; NaN where it was not measured
    bytes_per_token: int  # as they are held in memory
    load_seconds: float
    peak_bytes: int  # loading included, with PREFILL tokens in the cache


def ours(
    model: Path, deep: bool, threads: int = THREADS, env: Mapping[str, str] | None = None
) -> Rates:
    command = [model, "--device", "cpu", "--threads", threads]
    run = tool("run", *command, "--bench", env=env)
    deep_decode = float("nan")
    if deep:
        prompt = ["--tokens", ",".join(str(token) for token in range(DEPTH))]
        deep_decode = tool("run", *command, *prompt, "-n", 65, env=env).json()["decode_tok_s"]
    result = run.json()
    rates = result["prefill_tok_s"], result["decode_tok_s"], deep_decode
    tensors = tool("inspect", model).json()["tensors"]
    unary = sum(t["bytes"] for t in tensors if t["encoding"] in ("unary", "unary:15"))
    held = result["bytes_per_token"] - round(unary * (1 - UNARY_HELD))
    return Rates(*rates, held, result["load_seconds"], run.peak_bytes)


def llama_bench(llama_cpp: Path, gguf: Path, deep: bool, threads: int = THREADS) -> Rates:
    """The model's head is tied, so a token reads all of it."""
    command = [llama_cpp / "llama-bench", "-m", gguf, "-t", threads, "-r", 1, "-o", "json"]
    run = execute(*command, "-p", PREFILL, "-n", 128)
    deep_decode = float("nan")
    if deep:
        deep_decode = execute(*command, "-p", 0, "-n", 64, "-d", DEPTH).json()[0]["avg_ts"]
    prefill, decode = run.json()
    rates = prefill["avg_ts"], decode["avg_ts"], deep_decode
    return Rates(*rates, decode["model_size"], float("nan"), run.peak_bytes)


def _over(runs: Sequence[Rates], others: Sequence[Rates] | None, rate: str) -> str:
    if not others:
        return ""
    above, below = ([getattr(run, rate) for run in side] for side in (runs, others))
    return f"{median_ratio(above, below):.2f}"


def compare(
    title: str,
    jobs: Mapping[str, Callable[[], Rates]],
    rounds: int,
    peers: Mapping[str, str] | None = None,
) -> Panels:
    """The memory's rate is measured just before each job. `peers` names a job's equal in bits."""
    rates: dict[str, list[Rates]] = {name: [] for name in jobs}
    limits: dict[str, list[float]] = {name: [] for name in jobs}
    for name in rounds * list(jobs):
        limits[name].append(float(execute(BUILD / "tests" / "read_rate").output))
        rates[name].append(jobs[name]())

    shares, rows = {}, []
    for name, runs in rates.items():
        moved = [run.decode * run.bytes_per_token for run in runs]
        shares[name] = median_ratio(moved, limits[name])
        peer = rates.get((peers or {}).get(name, ""))
        cells = [
            f"{runs[0].bytes_per_token / 1e6:.0f}",
            f"{min(run.load_seconds for run in runs):.2f}",
            f"{median(run.prefill for run in runs):.0f}",
            _over(runs, rates.get("int8"), "prefill"),
            _over(runs, peer, "prefill"),
            f"{median(run.decode for run in runs):.1f}",
            _over(runs, peer, "decode"),
            f"{median(moved) / 1e9:.1f} of {median(limits[name]) / 1e9:.1f}",
            f"{shares[name]:.0%}",
            f"{max(moved) / max(limits[name]):.0%}",
            f"{median(run.deep_decode for run in runs):.1f}",
        ]
        rows.append([name, *(cell.replace("nan", "") for cell in cells)])
    header = ["", "MB a token", "seconds to load", "prefill", "over int8", "over the peer"]
    header += [
        "decode",
        "over the peer",
        "GB/s",
        "of the limit",
        "best over best",
        f"after {DEPTH}",
    ]
    print_table(f"{title}, in tokens a second", header, rows)
    return {
        "Decoding: % of the memory's rate": {name: 100 * share for name, share in shares.items()},
        "Prefill: tokens a second": {
            name: median(run.prefill for run in runs) for name, runs in rates.items()
        },
    }


def _cache_bytes(gguf: Path) -> int:
    """Keys and values are f16 on every device, so the plan for a GPU gives their size."""
    placement = tool("inspect", gguf, "--vram", "1TB", "--context", PREFILL).json()["placement"]
    return int(placement["cache_bytes"] + placement["state_bytes"])


def compare_files(ggufs: Sequence[Path], llama_cpp: Path, rounds: int, threads: int) -> None:
    """Each round runs every file in both engines, so that a drift in speed falls on all alike."""
    runs: dict[Path, dict[str, list[Rates]]]
    runs = {gguf: {"requant": [], "llama.cpp": []} for gguf in ggufs}
    for gguf in rounds * list(runs):
        runs[gguf]["requant"].append(ours(gguf, False, threads))
        runs[gguf]["llama.cpp"].append(llama_bench(llama_cpp, gguf, False, threads))

    rows = []
    for gguf, engines in runs.items():
        size, cache = gguf.stat().st_size, _cache_bytes(gguf)
        for engine, rates in engines.items():
            peak = max(run.peak_bytes for run in rates)
            rows.append(
                [
                    gguf.name,
                    f"{size / 1e6:.0f}",
                    engine,
                    f"{median(run.prefill for run in rates):.0f}",
                    f"{median(run.decode for run in rates):.1f}",
                    _over(rates, engines["llama.cpp"], "decode"),
                    _over(rates, runs[ggufs[0]][engine], "decode"),
                    f"{peak / 1e6:.0f}",
                    f"{(peak - cache) / size:.2f}",
                ]
            )
    header = ["file", "MB", "engine", "prefill", "decode", "over llama.cpp", "over the first file"]
    header += ["peak MB", "less the cache, over the file"]
    print_table(f"GGUF files with --threads {threads}, in tokens a second", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufs", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="the bin directory of a native build"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=THREADS)
    settings = parser.parse_args()
    compare_files(settings.ggufs, settings.llama_cpp, settings.rounds, settings.threads)


if __name__ == "__main__":
    main()
