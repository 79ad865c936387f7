"""Times conversion and inference beside their physical limits, and beside llama.cpp."""

import argparse
import platform
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import conversion, inference, scaling
from bench.harness import BUILD, Panels, execute, shaped_model, tool

PRESETS = ["int8", "int4", "fp8", "unary"]
PARTS = ["convert", "run", "experts", "export", "engines", "scaling", "quantize"]
DENSE, MIXTURE = "qwen2.5-1.5b", "qwen3-30b-a3b"

# The same bits as llama.cpp's Q8_0, and a little fewer than its Q4_0 with a Q6_K head.
LIKE_PEER = {
    "int8:g32": ["--rule", "*=int8:g32"],
    "int4, int6 head": ["--preset", "int4", "--rule", "*embed*=int6"],
}
PEERS = {
    "int8:g32": "llama.cpp Q8_0",
    "int4, int6 head": "llama.cpp Q4_0",
    "Q4_K_M": "llama.cpp Q4_K_M",
}


def _ggufs(source: Path, llama_cpp: Path, work: Path) -> dict[str, Path]:
    paths = {kind: work / f"{kind}.gguf" for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")}
    for kind, path in paths.items():
        if kind == "BF16" and not path.exists():
            tool("export", source, path, "--to", "gguf")
        elif not path.exists():
            execute(llama_cpp / "llama-quantize", paths["BF16"], path, kind)
    return paths


def _converted(source: Path, out: Path, *recipe: str) -> Path:
    tool("convert", source, out, "--force", *recipe)
    return out


def _time_inference(source: Path, ggufs: dict[str, Path], settings: argparse.Namespace) -> Panels:
    recipes = {preset: ["--preset", preset] for preset in settings.presets}
    models = {
        name: _converted(source, settings.work / "models" / name, *recipe)
        for name, recipe in (recipes | (LIKE_PEER if ggufs else {})).items()
    }
    models |= {"Q4_K_M": ggufs["Q4_K_M"]} if ggufs else {}

    def compare(title: str, llama_cpp: Path | None, deep: bool, env: dict[str, str]) -> Panels:
        jobs: dict[str, Callable[[], inference.Rates]] = {}
        for name, model in models.items():
            is_deep = deep and name in LIKE_PEER
            jobs[name] = partial(inference.ours, model, is_deep, env=env)
            if llama_cpp and name in PEERS:
                gguf = ggufs[PEERS[name].split()[-1]]
                jobs[PEERS[name]] = partial(inference.llama_bench, llama_cpp, gguf, is_deep)
        return inference.compare(title, jobs, settings.rounds, PEERS)

    panels = compare(f"Running {DENSE}", settings.llama_cpp, settings.deep, {})
    if platform.machine() == "x86_64":
        compare(f"Running {DENSE} on AVX2", settings.llama_cpp_avx2, False, {"REQUANT_ISA": "avx2"})
    shutil.rmtree(settings.work / "models")
    return panels


def _time_experts(dense: Path, work: Path, rounds: int) -> None:
    source = shaped_model(work, MIXTURE)
    conversion.compare(
        f"Converting {MIXTURE}", conversion.jobs_for(source, ["mixed"]), work, rounds
    )
    models = {
        f"{DENSE} int4": _converted(dense, work / "models" / DENSE, "--preset", "int4"),
        f"{MIXTURE} mixed": _converted(source, work / "models" / MIXTURE),
    }
    jobs: dict[str, Callable[[], inference.Rates]]
    jobs = {name: partial(inference.ours, model, False) for name, model in models.items()}
    inference.compare(f"Running {MIXTURE}", jobs, rounds)
    shutil.rmtree(work / "models")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=BUILD / "bench", help="for the large files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument("--presets", nargs="*", choices=PRESETS, default=PRESETS)
    parser.add_argument("--llama-cpp", type=Path, help="the bin directory of a native build")
    parser.add_argument("--llama-cpp-avx2", type=Path, help="the same for a build for AVX2")
    parser.add_argument("--deep", action="store_true", help="also decode after 4096 tokens")
    settings = parser.parse_args()

    work, llama_cpp = settings.work, settings.llama_cpp
    source = shaped_model(work, DENSE)
    ggufs = _ggufs(source, llama_cpp, work) if llama_cpp else {}
    panels: Panels = {}
    if "convert" in settings.parts:
        jobs = conversion.jobs_for(source, [*settings.presets, "mixed"])
        jobs = conversion.with_avx2(jobs | (conversion.requantizing_jobs(ggufs) if ggufs else {}))
        title = f"Converting {DENSE}"
        panels |= conversion.compare(title, jobs, work, settings.rounds, in_memory=True)
    if "quantize" in settings.parts and ggufs:
        jobs = conversion.jobs_for(source, []) | conversion.peer_jobs(llama_cpp, ggufs["BF16"])
        conversion.compare(f"llama-quantize on {DENSE}", jobs, work, settings.rounds)
    if "run" in settings.parts:
        panels |= _time_inference(source, ggufs, settings)
    if "export" in settings.parts:
        int4 = _converted(source, work / "models" / DENSE, "--preset", "int4")
        jobs = conversion.export_jobs(source, int4)
        conversion.compare(f"Exporting {DENSE}", jobs, work, settings.rounds)
        shutil.rmtree(work / "models")
    if "engines" in settings.parts:
        jobs = conversion.with_avx2(conversion.engine_jobs(source))
        title = f"Converting {DENSE} for vLLM and MLX"
        conversion.compare(title, jobs, work, settings.rounds, in_memory=True)
    if "scaling" in settings.parts:
        int4 = _converted(source, work / "models" / DENSE, "--preset", "int4")
        scaling.compare(int4, settings.rounds)
        shutil.rmtree(work / "models")
    if "experts" in settings.parts:
        _time_experts(source, work, settings.rounds)
    if panels:
        from bench import charts  # only now, since its size would count in each peak

        charts.bars(work / "performance.png", panels)
        print(f"\nThe chart is in {work / 'performance.png'}")


if __name__ == "__main__":
    main()
