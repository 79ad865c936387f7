"""Writes uncalibrated GGUFs beside a native llama-quantize: time, memory and each type's error."""

import argparse
import os
from pathlib import Path
from statistics import median

from bench.conversion import convert, quantize, remove
from bench.harness import BUILD, Run, execute, median_ratio, print_table, tool

PRESETS = ["Q4_K_M", "IQ4_XS"]
PARTS = ["speed", "error"]
SOURCE_TYPES = ["BF16", "F16", "F32"]


def _peer_source(exported: Path, kind: str, llama_cpp: Path) -> Path:
    """Each is written anew, which leaves it in the page cache."""
    path = exported.with_name("peer-source.gguf")
    execute(llama_cpp / "llama-quantize", exported, path, kind)
    os.sync()
    return path


def _figures(runs: list[Run]) -> list[str]:
    seconds = [run.seconds for run in runs]
    return [
        f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
        f"{max(run.peak_bytes for run in runs) / 1e6:.0f}",
    ]


def _time(exported: Path, settings: argparse.Namespace) -> None:
    """The two take turns, and the row kept is that of the source type that suits the peer best."""
    out = settings.work / "output.gguf"
    rows: dict[str, list[tuple[float, list[str]]]] = {preset: [] for preset in settings.presets}
    for kind in settings.source_types:
        source = _peer_source(exported, kind, settings.llama_cpp)
        convert(settings.model, settings.presets[0], out)  # warms the page cache
        for preset in settings.presets:
            ours, theirs = [], []
            for _ in range(settings.rounds):
                remove(out)
                ours.append(convert(settings.model, preset, out))
                remove(out)
                theirs.append(quantize(settings.llama_cpp, source, preset, out))
            peer_seconds = [run.seconds for run in theirs]
            ratio = median_ratio(peer_seconds, [run.seconds for run in ours])
            row = [preset, *_figures(ours), *_figures(theirs), kind, f"{ratio:.1f}"]
            rows[preset].append((median(peer_seconds), row))
        remove(out)
        remove(source)
    header = ["", "seconds", "peak MB", "llama-quantize's seconds", "its peak MB", "its source"]
    fastest = [min(candidates)[1] for candidates in rows.values()]
    print_table(f"Writing {settings.model.name}", [*header, "times as fast"], fastest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face directory")
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="the bin directory of a native build"
    )
    parser.add_argument("--work", type=Path, default=BUILD / "bench", help="for the large files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--source-types", nargs="+", choices=SOURCE_TYPES, default=SOURCE_TYPES)
    settings = parser.parse_args()

    settings.work.mkdir(parents=True, exist_ok=True)
    exported = settings.work / "exported.gguf"
    remove(exported)
    tool("export", settings.model, exported, "--to", "gguf")
    if "speed" in settings.parts:
        _time(exported, settings)
    if "error" in settings.parts:
        from bench import gguf_errors  # only now, since its size would count in each peak

        gguf_errors.compare(exported, settings.llama_cpp, settings.work)
    remove(exported)


if __name__ == "__main__":
    main()
