"""What default threads give on two cores: beside other work, and alone beside another build.

A virtual machine's speed drifts by a tenth in seconds. So the runners that are compared live in one
process, through the C interface, and take short turns.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool, c_char_p, c_int32, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any

from bench.harness import BUILD, print_table, tool
from fixtures.tiny_models import write_model

LIBRARY = Path("lib", "librequant.so")
TURN_SECONDS = 0.4
TURNS_A_LOAD = 6  # each load gets other pages, and some are faster
SETTLE_SECONDS = 0.03  # for the last turn's threads to stop spinning
PREFILL = 192
PARTS = ["idle", "busy", "pair", "jobs"]

# Four layers of SmolLM2-135M's width.
SMALL: dict[str, Any] = {
    "num_hidden_layers": 4,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
DEEP: dict[str, Any] = SMALL | {"num_hidden_layers": 60}
TEXT = Path(__file__).parent.parent / "docs" / "tools.md"

Rows = list[list[str]]
Job = Callable[[], float]  # which gives a rate


class Runner:
    def __init__(self, prefix: Path, model: Path, *options: str) -> None:
        self.library = ctypes.CDLL(str(prefix / LIBRARY))
        self.checkpoint = self._call("checkpoint_open", c_void_p, os.fsencode(model))
        words = self._words("device=cpu", "context=1024", *options)
        self.runner = self._call("runner_open", c_void_p, self.checkpoint, words, None, None)
        self.random = Random(0)

    def _call(self, name: str, result: type, *arguments: object) -> c_void_p:
        function, error = getattr(self.library, f"rq_{name}"), ctypes.create_string_buffer(1024)
        function.restype = result
        return c_void_p(
            function(*arguments, error) or sys.exit(error.raw[4:].rstrip(b"\0").decode())
        )

    @staticmethod
    def _words(*options: str) -> ctypes.Array[c_char_p]:
        return (c_char_p * (len(options) + 1))(*(option.encode() for option in options))

    def _start(self, length: int) -> None:
        ids = (c_int32 * length)(*self.random.choices(range(100, 1000), k=length))
        greedy = self._words("temperature=0")
        self._call("runner_start", c_bool, self.runner, ids, c_size_t(length), greedy, None, None)

    def prefill(self) -> float:
        started = time.perf_counter()
        self._start(PREFILL)
        return PREFILL / (time.perf_counter() - started)

    def decode(self) -> float:
        """An answer that ends is followed by another."""
        token, count, started = c_int32(-1), 0, time.perf_counter()
        while time.perf_counter() - started < TURN_SECONDS:
            if token.value < 0:
                self._start(1)
            self._call("runner_next", c_bool, self.runner, byref(token))
            count += 1
        return count / (time.perf_counter() - started)

    def close(self) -> None:
        self.library.rq_runner_close(self.runner)
        self.library.rq_checkpoint_close(self.checkpoint)


def _row(name: str, pairs: list[list[float]]) -> list[str]:
    low, middle, high = quantiles([a / b for a, b in pairs], method="inclusive")
    rates = [f"{median(side):.3g}" for side in zip(*pairs, strict=True)]
    return [name, *rates, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"]


def _take_turns(jobs: list[Job], turns: int) -> list[list[float]]:
    pairs = []
    for turn in range(turns):
        pair = [0.0, 0.0]
        for side in (turn % 2, 1 - turn % 2):
            time.sleep(SETTLE_SECONDS)
            pair[side] = jobs[side]()
        pairs.append(pair)
    return pairs


def _compare_runners(name: str, openers: list[Callable[[], Runner]], rounds: int) -> Rows:
    decoded, prefilled = [], []
    for _ in range(rounds):
        runners = [opener() for opener in openers]
        decoded += _take_turns([runner.decode for runner in runners], TURNS_A_LOAD)
        prefilled += _take_turns([runner.prefill for runner in runners], TURNS_A_LOAD // 2)
        for runner in runners:
            runner.close()
    return [_row(f"{name}, decoding", decoded), _row(f"{name}, prefill", prefilled)]


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _rate(prefix: Path, *words: object, copies: int = 1) -> float:
    """Runs of a tool in a minute, when so many start together."""
    program = prefix / "bin" / f"requant-{words[0]}"
    command = [str(word) for word in (program, *words[1:], "--json", "--quiet")]
    started = time.perf_counter()
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(copies)]
    if any([process.wait() for process in processes]):
        sys.exit(f"{command} failed")
    return 60 * copies / (time.perf_counter() - started)


def _compare_pairs(model: Path, rounds: int) -> list[str]:
    words = ["run", model, "--tokens", 100, "-n", 64, "--temperature", 0, "--device", "cpu"]
    jobs: list[Job] = [
        partial(_rate, BUILD, *words, *threads, copies=2) for threads in ([], ["--threads", 1])
    ]
    return _row(model.name, _take_turns(jobs, rounds))


def _compare_jobs(work: Path, baseline: Path | None, rounds: int) -> None:
    source, deep, int4 = work / "source", work / "deep", work / "int4"
    write_model(deep, "qwen2", **DEEP)
    write_model(source, "qwen2", tokenizer=True, **SMALL)
    tool("convert", source, int4, "--preset", "int4")
    convert = ["convert", "--preset", "int4", "--force"]
    verify = ["verify", int4, "--source", source, "--device", "reference"]
    commands = {
        "converting": [*convert, deep],
        "calibrating": [*convert, source, "--calibrate", TEXT, "--max-tokens", 1024],
        "verifying": [*verify, "--text", TEXT, "--max-tokens", 2048],
    }
    crowded, idle = [], []
    for name, words in commands.items():
        out = [[work / f"{name}{side}"] if words[0] == "convert" else [] for side in (0, 1)]
        ours = partial(_rate, BUILD, *words, *out[0])
        with _busy_process():
            crowded.append(_row(name, _take_turns([ours, partial(ours, "--threads", 1)], rounds)))
        if baseline:
            theirs = partial(_rate, baseline, *words, *out[1])
            idle.append(_row(name, _take_turns([ours, theirs], rounds)))
    _print("Beside one busy process, in runs a minute", "one thread", crowded)
    _print("On idle cores, in runs a minute", "baseline", idle)


def _print(title: str, other: str, rows: Rows) -> None:
    if rows:
        print_table(title, ["", "default threads", other, "ratio", "its quartiles"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="converted, to run")
    parser.add_argument("--baseline", type=Path, help="another build or installation")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    settings = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    idle: Rows = []
    busy: Rows = []
    pairs: Rows = []
    for model in settings.models:
        ours = partial(Runner, BUILD, model)
        if "idle" in settings.parts and settings.baseline:
            theirs = partial(Runner, settings.baseline, model)
            idle += _compare_runners(model.name, [ours, theirs], settings.rounds)
        if "busy" in settings.parts:
            with _busy_process():
                one = partial(ours, "threads=1")
                busy += _compare_runners(model.name, [ours, one], settings.rounds)
        if "pair" in settings.parts:
            pairs.append(_compare_pairs(model, settings.rounds))
    _print("On idle cores, in tokens a second", "baseline", idle)
    _print("Beside one busy process, in tokens a second", "one thread", busy)
    _print("Two runs at once, in runs a minute", "one thread each", pairs)
    if "jobs" in settings.parts:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as work:
            _compare_jobs(Path(work), settings.baseline, settings.rounds)


if __name__ == "__main__":
    main()
