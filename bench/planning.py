"""Times the plans and placements of huge models, from sparse files in their published shapes."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench.harness import execute, print_table, tool
from fixtures.sparse_models import MODELS

MAX_SECONDS, MAX_BYTES = 2, 256e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rows, met = [], True
    with tempfile.TemporaryDirectory() as directory:
        for model in MODELS:
            source = Path(directory, model)
            execute(sys.executable, "-m", "fixtures.sparse_models", source, model)
            dry_run = [source.with_name("out"), "--dry-run"]
            for name, words in ("inspect", []), ("convert", dry_run):
                runs = [tool(name, source, *words, "--vram", "80GB") for _ in range(rounds)]
                seconds = median(run.seconds for run in runs)
                busy = median(run.cpu_seconds for run in runs)
                peak = max(run.peak_bytes for run in runs)
                met &= seconds < MAX_SECONDS and peak < MAX_BYTES
                rows.append([model, name, f"{seconds:.2f}", f"{busy:.2f}", f"{peak / 1e6:.0f}"])
    print_table("Planning huge models", ["", "", "seconds", "CPU seconds", "peak MB"], rows)
    sys.exit(0 if met else f"The goals are {MAX_SECONDS} s and {MAX_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
