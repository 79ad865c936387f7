"""Conversion beside copying the source, which is as fast as the disk allows."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Panels, Run, execute, median_ratio, print_table, tool

Job = Callable[[Path], Run]
COPY = "cp + sync"


def _synced(*command: object) -> Run:
    """The command's last word is its output."""
    return execute("sh", "-c", '"$@" && for out; do :; done && sync "$out"', "sh", *command)


def convert(source: Path, preset: str, out: Path) -> Run:
    return tool("convert", source, out, "--preset", preset)


def quantize(llama_cpp: Path, gguf: Path, kind: str, out: Path) -> Run:
    quantized = execute(llama_cpp / "llama-quantize", gguf, out, kind, os.cpu_count())
    synced = execute("sync", out)
    return Run(quantized.seconds + synced.seconds, quantized.peak_bytes, "")


def jobs_for(source: Path, presets: list[str]) -> dict[str, Job]:
    copy: Job = partial(_synced, "cp", "--reflink=never", source / "model.safetensors")
    return {COPY: copy} | {preset: partial(convert, source, preset) for preset in presets}


def export_jobs(source: Path, int4: Path) -> dict[str, Job]:
    def export(model: Path, target: str, out: Path) -> Run:
        return tool("export", model, out, "--to", target)

    jobs = jobs_for(source, []) | {"bf16 to gguf": partial(export, source, "gguf")}
    return jobs | {f"int4 to {to}": partial(export, int4, to) for to in ("gguf", "mlx", "hf")}


def engine_jobs(source: Path) -> dict[str, Job]:
    """The presets for vLLM that need no text, and MLX's default."""

    def job(target: str, preset: str, out: Path) -> Run:
        return tool("convert", source, out, "--to", target, "--preset", preset)

    presets = ["w4a16", "w4a16-asym", "w8a16", "fp8-dynamic", "nvfp4a16", "mxfp4a16"]
    jobs = jobs_for(source, []) | {
        name: partial(job, "compressed-tensors", name) for name in presets
    }
    return jobs | {"int4 for MLX": partial(job, "mlx", "int4")}


def peer_jobs(llama_cpp: Path, ggufs: dict[str, Path]) -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    for kind in ("Q8_0", "Q4_K_M"):
        jobs[f"int4, from {kind}"] = partial(convert, ggufs[kind], "int4")
    for kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        jobs[f"llama-quantize {kind}"] = partial(quantize, llama_cpp, ggufs["BF16"], kind)
    return jobs


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def compare(title: str, jobs: dict[str, Job], work: Path, rounds: int) -> Panels:
    """One copy beforehand warms the page cache."""
    runs: dict[str, list[Run]] = {name: [] for name in jobs}
    out = work / "output"
    for name in [COPY, *rounds * list(jobs)]:
        remove(out)
        runs[name].append(jobs[name](out))
    remove(out)
    runs[COPY].pop(0)

    seconds = {name: [run.seconds for run in done] for name, done in runs.items()}
    ratios = {name: median_ratio(times, seconds[COPY]) for name, times in seconds.items()}
    rows = [
        [
            name,
            f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})",
            f"{ratios[name]:.2f}",
            f"{max(run.peak_bytes for run in runs[name]) / 1e6:.0f}",
        ]
        for name, times in seconds.items()
    ]
    print_table(title, ["", "seconds", f"over {COPY}", "peak MB"], rows)
    return {f"Converting: time over {COPY}": ratios}
