"""requant-verify: its hashing beside reading the files, its comparison beside transformers', five
models at once beside five runs, and its KL in bf16 beside that in f32."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import BUILD, Run, execute, median_ratio, print_table, shaped_model, tool

PEER, READ = "transformers, f32", "reading the files"
CANDIDATES = {
    "int4": ["--preset", "int4"],
    "int4-rtn": ["--preset", "int4", "--method", "rtn"],
    **{name: ["--rule", f"*={name}"] for name in ("int3:g32", "int4:g32", "int5:g128")},
}


@dataclass(frozen=True)
class Setting:
    source: Path
    work: Path
    text: Path
    tokens: int
    rounds: int

    def model(self, name: str) -> Path:
        out = self.work / name.replace(":", "-")
        if not out.exists():
            tool("convert", self.source, out, *CANDIDATES.get(name, ["--preset", name]))
        return out

    def verify(self, *words: object) -> Run:
        text = ["--text", self.text, "--max-tokens", self.tokens]
        return tool("verify", *words, "--source", self.source, *text)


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


def _time_integrity(setting: Setting) -> None:
    model, rounds = setting.model("int4"), max(setting.rounds, 5)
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


def _time_comparison(setting: Setting) -> None:
    model, floats, tokens = setting.model("int4"), setting.work / "floats", setting.tokens
    tool("export", model, floats, "--to", "hf", "--dtype", "bf16")
    peer = [sys.executable, "-m", "bench.transformers_kl", floats, setting.source, setting.text]
    jobs: dict[str, Callable[[], Run]] = {
        PEER: partial(execute, *peer, tokens),
        "requant-verify": partial(setting.verify, model),
        "with --no-ranking": partial(setting.verify, model, "--no-ranking"),
    }
    runs = _rounds(jobs, setting.rounds)
    rows = [
        [
            name,
            f"{median(_seconds(done)):.1f}",
            f"{median_ratio(_seconds(done), _seconds(runs[PEER])):.2f}",
            f"{median(run.cpu_seconds for run in done):.1f}",
            f"{max(run.peak_bytes for run in done) / 1e6:.0f}",
            f"{done[0].json()['model']['kl_mean']:.4f}",
        ]
        for name, done in runs.items()
    ]
    header = ["", "seconds", f"over {PEER}", "CPU seconds", "peak MB", "mean KL"]
    print_table(f"Comparing int4 with its source on {tokens} tokens", header, rows)


def _time_five(setting: Setting) -> None:
    models = list(map(setting.model, CANDIDATES))
    jobs: dict[str, Callable[[], Run]]
    jobs = {model.name: partial(setting.verify, model) for model in models}
    *alone, together = _rounds(
        jobs | {"all": partial(setting.verify, *models)}, setting.rounds
    ).values()
    kls = [report["model"]["kl_mean"] for report in together[0].json()["models"]]
    if kls != [runs[0].json()["model"]["kl_mean"] for runs in alone]:
        sys.exit("the models do not get the KL that they get alone")
    rows = []
    for title, field in {"seconds": "seconds", "CPU seconds": "cpu_seconds"}.items():
        five = [sum(getattr(run, field) for run in runs) for runs in zip(*alone, strict=True)]
        one = [getattr(run, field) for run in together]
        rows.append(
            [title, f"{median(five):.1f}", f"{median(one):.1f}", f"{median_ratio(one, five):.2f}"]
        )
    title = f"Five models on {setting.tokens} tokens, each with the KL that it has alone"
    print_table(title, ["", "five runs", "one run", "ratio"], rows)


def _compare_precisions(setting: Setting) -> None:
    names = [*CANDIDATES, "int8"]
    words = [*map(setting.model, names), "--no-ranking"]
    quick, exact = (
        [report["model"] for report in setting.verify(*words, "--device", device).json()["models"]]
        for device in ("auto", "reference")
    )
    rows = []
    for name, found, expected in zip(names, quick, exact, strict=True):
        kl, truth = found["kl_mean"], expected["kl_mean"]
        rows.append(
            [name, found["precision"], f"{kl:.5f}", f"{truth:.5f}", f"{kl / truth - 1:+.2%}"]
        )
    header = ["", "products", "mean KL", "in f32", "difference"]
    print_table(f"The default against --device reference, on {setting.tokens} tokens", header, rows)


PARTS = {
    "integrity": _time_integrity,
    "transformers": _time_comparison,
    "five": _time_five,
    "precision": _compare_precisions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=BUILD / "bench", help="for the large files")
    parser.add_argument("--source", type=Path, help="default: a model of Qwen2.5-1.5B's shape")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    settings = parser.parse_args()

    work = settings.work / "verification"
    shutil.rmtree(work, ignore_errors=True)
    original = settings.source or shaped_model(settings.work, "qwen2.5-1.5b")
    source, text = _with_tokenizer(original, work / "source"), work / "text.txt"
    text.write_bytes(Path("fixtures/demo.txt").read_bytes() * (settings.tokens // 500 + 1))
    for part in settings.parts:
        PARTS[part](Setting(source, work, text, settings.tokens, settings.rounds))
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
