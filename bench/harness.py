"""Runs and times programs, and prints tables."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("REQUANT_BUILD", "build")).resolve()

Panels = dict[str, dict[str, float]]  # of a bar chart: each has a title, and named values


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    output: str
    cpu_seconds: float = 0

    def json(self) -> Any:
        return json.loads(self.output)


def execute(*command: object, env: Mapping[str, str] | None = None) -> Run:
    """The peak is at least this process's own size, so benchmarks of memory import no NumPy."""
    words = [str(word) for word in command]
    log = BUILD / "bench.log"
    with log.open("w") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            words,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env={**os.environ, **(env or {})},
        )
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{' '.join(words)[:300]} failed:\n{log.read_text(errors='replace')[-2000:]}")
    return Run(seconds, usage.ru_maxrss * 1024, output, usage.ru_utime + usage.ru_stime)


def tool(name: str, *arguments: object, env: Mapping[str, str] | None = None) -> Run:
    return execute(BUILD / "bin" / f"requant-{name}", *arguments, "--json", "--quiet", env=env)


def shaped_model(work: Path, shape: str) -> Path:
    directory = work / shape
    if not (directory / "config.json").exists():
        execute(sys.executable, "-m", "fixtures.shaped_models", directory, "--shape", shape)
    return directory


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Each round's own ratio, since the machine's speed drifts between rounds."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n## {title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |", flush=True)
