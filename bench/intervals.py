"""How often requant-verify's intervals, from short samples of a long text, cover the whole text's
difference. Each RESULT is what `requant-verify --json` printed for several models on one text."""

import argparse
import itertools
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import BUILD, print_table

SIZES = [2, 4, 8, 16]
SAMPLES = 4000


def intervals(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """From [samples, windows, (positions, one KL, another)] to [samples, (mean, low, high)]."""
    command = [str(BUILD / "tests" / "interval"), str(samples.shape[1])]
    output = subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True)
    return np.frombuffer(output.stdout).reshape(-1, 3)


def coverage(windows: NDArray[np.float64], draws: NDArray[np.int64]) -> float:
    whole = np.average(windows[:, 2] - windows[:, 1], weights=windows[:, 0])
    _, low, high = intervals(windows[draws]).T
    return float(np.mean((low <= whole) & (whole <= high)))


def _pairs(result: dict[str, Any]) -> list[NDArray[np.float64]]:
    each = [report["model"]["windows"] for report in result["models"]]
    return [
        np.array([(a["tokens"], a["kl_mean"], b["kl_mean"]) for a, b in zip(*pair, strict=True)])
        for pair in itertools.combinations(each, 2)
    ]


def _at_random(count: int, size: int) -> NDArray[np.int64]:
    """With replacement, or a sample would be a large part of the whole, which flatters it."""
    return np.random.default_rng(0).integers(count, size=(SAMPLES, size))


def _spread(count: int, size: int) -> NDArray[np.int64]:
    return (np.arange(count)[:, None] + np.arange(size) * count // size) % count


def _in_a_row(count: int, size: int) -> NDArray[np.int64]:
    return (np.arange(count)[:, None] + np.arange(size)) % count


DRAWS = {"at random": _at_random, "evenly spread": _spread, "in a row": _in_a_row}


def _rows(path: Path) -> Iterator[list[str]]:
    pairs = _pairs(json.loads(path.read_bytes()))
    count = len(pairs[0])
    for name, draw in DRAWS.items():
        covered = (np.mean([coverage(pair, draw(count, size)) for pair in pairs]) for size in SIZES)
        yield [f"{path.stem}, {count} windows", name, *(f"{share:.1%}" for share in covered)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULT")
    paths = parser.parse_args().results
    header = ["", "drawn", *(f"{size} windows" for size in SIZES)]
    print_table("Coverage of 95% intervals", header, [row for path in paths for row in _rows(path)])


if __name__ == "__main__":
    main()
