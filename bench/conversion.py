"""Conversion beside copying the source, which is as fast as the disk allows."""

import os
import platform
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.harness import Panels, Run, execute, median_ratio, print_table, tool

Job = Callable[[Path], Run]
COPY = "cp + sync"
TRIES = 2  # and one more for the copy, which first warms the page cache
MEMORY = Path("/dev/shm")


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
    """The presets for vLLM that need no text, and two for MLX."""

    def job(target: str, preset: str, out: Path) -> Run:
        return tool("convert", source, out, "--to", target, "--preset", preset)

    presets = ["w4a16", "w4a16-asym", "w8a16", "fp8-dynamic", "nvfp4a16", "mxfp4a16"]
    jobs = jobs_for(source, []) | {
        name: partial(job, "compressed-tensors", name) for name in presets
    }
    return jobs | {f"{name} for MLX": partial(job, "mlx", name) for name in ("int4", "int8")}


def requantizing_jobs(ggufs: dict[str, Path]) -> dict[str, Job]:
    pairs = [("int8", "Q8_0"), ("int4", "Q8_0"), ("int4", "Q4_K_M")]
    return {f"{to}, from {kind}": partial(convert, ggufs[kind], to) for to, kind in pairs}


def peer_jobs(llama_cpp: Path, bf16: Path) -> dict[str, Job]:
    kinds = ("Q8_0", "Q4_0", "Q4_K_M")
    return {f"llama-quantize {kind}": partial(quantize, llama_cpp, bf16, kind) for kind in kinds}


def _on_avx2(job: Job, out: Path) -> Run:
    before = os.environ.get("REQUANT_ISA", "")
    os.environ["REQUANT_ISA"] = "avx2"
    run = job(out)
    os.environ["REQUANT_ISA"] = before
    return run


def with_avx2(jobs: dict[str, Job]) -> dict[str, Job]:
    """Each of our jobs is followed by itself on AVX2, where the processor is of that family."""
    both = {}
    for name, job in jobs.items():
        both[name] = job
        if name != COPY and platform.machine() == "x86_64":
            both[f"{name}, AVX2"] = partial(_on_avx2, job)
    return both


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def _rounds(jobs: dict[str, Job], folder: Path, rounds: int) -> dict[str, list[Run]]:
    """A virtual machine may take seconds to find fresh pages for a file. So each job runs again at
    once, in the pages that it has just freed, and its fastest try counts."""
    runs: dict[str, list[Run]] = {name: [] for name in jobs}
    out = folder / "output"
    for name in rounds * list(jobs):
        tries = []
        for _ in range(TRIES + (name == COPY)):
            remove(out)
            tries.append(jobs[name](out))
        runs[name].append(min(tries, key=lambda run: run.seconds))
        if name == COPY:
            copied = out.stat().st_size
    remove(out)
    rates = sorted(copied / run.seconds / 1e9 for run in runs[COPY])
    print(
        f"\nIn {folder}, {COPY} wrote {copied / 1e9:.2f} GB at {median(rates):.2f} GB/s "
        f"({rates[0]:.2f} to {rates[-1]:.2f})."
    )
    return runs


def _seconds(runs: list[Run]) -> list[float]:
    return [run.seconds for run in runs]


def _cells(runs: list[Run], copies: list[Run]) -> list[str]:
    times, copying = _seconds(runs), _seconds(copies)
    return [
        f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})",
        f"{median_ratio(times, copying):.2f}",
        f"{min(times) / min(copying):.2f}",
    ]


def compare(
    title: str, jobs: dict[str, Job], work: Path, rounds: int, *, in_memory: bool = False
) -> Panels:
    places = {"on disk": _rounds(jobs, work, rounds)}
    if in_memory:
        with TemporaryDirectory(dir=MEMORY) as folder:
            places["in memory"] = _rounds(jobs, Path(folder), rounds)

    header = [""]
    for place in places:
        header += [f"seconds {place}", f"over {COPY}", "best over best"]
    disk = places["on disk"]
    rows = [
        [
            name,
            *(cell for runs in places.values() for cell in _cells(runs[name], runs[COPY])),
            f"{max(run.peak_bytes for run in disk[name]) / 1e6:.0f}",
        ]
        for name in jobs
    ]
    print_table(title, [*header, "peak MB"], rows)
    ratios = {name: min(_seconds(disk[name])) / min(_seconds(disk[COPY])) for name in jobs}
    return {f"Converting: best time over {COPY}": ratios}
