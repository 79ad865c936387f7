"""Comparing two models beside doing so with transformers, and hashing beside reading the files."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import BUILD, Run, execute, median_ratio, print_table, shaped_model, tool

PEER, READ = "transformers, f32", "reading the files"


def _with_tokenizer(source: Path, directory: Path) -> Path:
    """A shaped model has no tokenizer, and the time does not depend on which tokens are run."""
    directory.mkdir(parents=True)
    for path in source.iterdir():
        (directory / path.name).symlink_to(path.resolve())
    if not (directory / "tokenizer.json").exists():
        program = "import pathlib, sys, fixtures.tiny_tokenizers as t; "
        program += "t.write_tokenizer(pathlib.Path(sys.argv[1]), 'qwen2')"
        execute(sys.executable, "-c", program, directory)
    return directory


def _read(path: Path) -> None:
    chunk = bytearray(1 << 18)
    with path.open("rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def _read_all(directory: Path) -> Run:
    """On every processor, as the check does."""
    started = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_read, directory.iterdir()))
    return Run(time.perf_counter() - started, 0, "")


def _from_disk(directory: Path, job: Callable[[], Run]) -> Run:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return job()


def _rounds(jobs: dict[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in jobs}
    for name in rounds * list(jobs):
        runs[name].append(jobs[name]())
    return runs


def _seconds(runs: list[Run]) -> list[float]:
    return [run.seconds for run in runs]


def _time_integrity(model: Path, rounds: int) -> None:
    size = sum(path.stat().st_size for path in model.iterdir())
    warm: dict[str, Callable[[], Run]]
    warm = {READ: partial(_read_all, model), "check": partial(tool, "verify", model)}
    cold: dict[str, Callable[[], Run]]
    cold = {name: partial(_from_disk, model, job) for name, job in warm.items()}
    rows = []
    for place, jobs in {"from the disk": cold, "from the page cache": warm}.items():
        read, check = map(_seconds, _rounds(jobs, rounds).values())
        rates = [f"{size / median(times) / 1e9:.2f}" for times in (read, check)]
        rows.append([place, *rates, f"{median_ratio(read, check):.2f}"])
    print_table(f"Checking {size / 1e6:.0f} MB, in GB/s", ["", READ, "check", "ratio"], rows)


def _time_comparison(model: Path, source: Path, work: Path, tokens: int, rounds: int) -> None:
    text, floats = work / "text.txt", work / "floats"
    text.write_bytes(Path("fixtures/demo.txt").read_bytes() * (tokens // 500 + 1))
    tool("export", model, floats, "--to", "hf", "--dtype", "bf16")
    ours = partial(
        tool, "verify", model, "--source", source, "--text", text, "--max-tokens", tokens
    )
    peer = partial(
        execute, sys.executable, "-m", "bench.transformers_kl", floats, source, text, tokens
    )
    jobs: dict[str, Callable[[], Run]] = {
        PEER: peer,
        "requant-verify": ours,
    }
    runs = _rounds(jobs, rounds)
    rows = [
        [
            name,
            f"{median(_seconds(done)):.1f}",
            f"{median_ratio(_seconds(done), _seconds(runs[PEER])):.2f}",
            f"{max(run.peak_bytes for run in done) / 1e6:.0f}",
            f"{done[0].json()['model']['kl_mean']:.4f}",
        ]
        for name, done in runs.items()
    ]
    header = ["", "seconds", f"over {PEER}", "peak MB", "mean KL"]
    print_table(f"Comparing int4 with its source on {tokens} tokens", header, rows)


def compare(source: Path, work: Path, rounds: int, tokens: int = 4096) -> None:
    work = work / "verification"
    shutil.rmtree(work, ignore_errors=True)
    source, model = _with_tokenizer(source, work / "source"), work / "int4"
    tool("convert", source, model, "--preset", "int4")
    _time_integrity(model, max(rounds, 5))
    _time_comparison(model, source, work, tokens, rounds)
    shutil.rmtree(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=BUILD / "bench", help="for the large files")
    parser.add_argument("--source", type=Path, help="default: a model of Qwen2.5-1.5B's shape")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=1)
    settings = parser.parse_args()
    source = settings.source or shaped_model(settings.work, "qwen2.5-1.5b")
    compare(source, settings.work, settings.rounds, settings.tokens)


if __name__ == "__main__":
    main()
