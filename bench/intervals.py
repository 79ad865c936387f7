"""How often requant-verify's intervals, from short samples of a long text, cover the whole text's
difference. Each RESULT is what `requant-verify --json` printed for several models on one text."""

import argparse
import itertools
import json
import subprocess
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


def _row(path: Path, scattered: bool) -> list[str]:
    pairs = _pairs(json.loads(path.read_bytes()))
    count, random = len(pairs[0]), np.random.default_rng(0)
    cells = [path.stem, str(count)]
    for size in SIZES:
        # With replacement, or a sample would be a large part of the whole, and flatter it.
        draws = random.integers(count, size=(SAMPLES, size))
        if not scattered:
            draws = (np.arange(count)[:, None] + np.arange(size)) % count
        covered = np.mean([coverage(pair, draws) for pair in pairs])
        cells.append(f"{covered:.1%}" if scattered or 3 * size <= count else "")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULT")
    paths = parser.parse_args().results
    header = ["", "windows", *(f"from {size}" for size in SIZES)]
    for title, scattered in ("Windows drawn at random", True), ("Windows in a row", False):
        print_table(title, header, [_row(path, scattered) for path in paths])


if __name__ == "__main__":
    main()
