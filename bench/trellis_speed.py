"""A model in trellis codes beside our int4 and beside llama.cpp's Q4_K_M, taking turns."""

import argparse
import os
from pathlib import Path

from bench.harness import BUILD, execute, print_table
from bench.inference import THREADS, ours


def _llama_decoding(llama_cpp: Path, gguf: Path, threads: int) -> float:
    words = ["-m", gguf, "-t", threads, "-r", 1, "-p", 0, "-n", 128, "-o", "json"]
    return float(execute(llama_cpp / "llama-bench", *words).json()[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("trellis", "int4", "gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a native build's bin")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", action="store_true", help="one thread, timed by its CPU seconds")
    settings = parser.parse_args()
    threads = 1 if settings.busy else THREADS
    if settings.busy:
        clock = BUILD / "cpu_clock.so"
        execute("cc", "-shared", "-fPIC", Path(__file__).parent / "cpu_clock.c", "-o", clock)
        os.environ["LD_PRELOAD"] = str(clock)

    rounds = []
    for _ in range(settings.rounds):
        trellis, int4 = (ours(model, False, threads) for model in (settings.trellis, settings.int4))
        peer = _llama_decoding(settings.llama_cpp, settings.gguf, threads)
        rounds.append([trellis.decode, int4.decode, peer, trellis.prefill, int4.prefill])
    best = [max(rates) for rates in zip(*rounds, strict=True)]
    lines = [
        [name, *(f"{rate:.1f}" for rate in r), f"{r[0] / r[2]:.2f}", f"{r[3] / r[4]:.2f}"]
        for name, r in [*((f"round {i}", r) for i, r in enumerate(rounds, 1)), ("best", best)]
    ]
    header = ["", "decoding", "int4's", "llama.cpp's", "prefill", "int4's"]
    header += ["decoding over llama.cpp's", "prefill over int4's"]
    print_table(f"Tokens a second with --threads {threads}", header, lines)


if __name__ == "__main__":
    main()
