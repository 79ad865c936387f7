"""KL against bytes, for our recipes and for llama.cpp and MLX, all calibrated on one text.

Whatever is already in the work directory is used again, so a run can be continued."""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import snapshot_download

from bench import charts
from bench.harness import BUILD, Run, execute, print_table, tool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 64, 512
PEER_KINDS = ["IQ4_XS", "Q4_K_M", "Q4_0", "Q5_K_M", "Q8_0"]
RECIPES = {
    **{preset: ["--preset", preset] for preset in ("int4", "int8", "fp8", "unary")},
    **{
        name: ["--preset", "unary", "--rule", f"*_proj*={name}"] for name in ("unary:7", "unary:31")
    },
}


@dataclass(frozen=True)
class Study:
    source: Path
    llama_cpp: Path
    work: Path
    calibration: Path
    texts: dict[str, Path]
    tokens: int
    runs: dict[str, Run] = field(default_factory=dict)

    @property
    def calibrate(self) -> list[object]:
        return ["--calibrate", self.calibration, "--max-tokens", WINDOWS * WINDOW]

    def ours(self, name: str, *recipe: object) -> Path:
        out = self.work / name
        if not out.exists():
            self.runs[name] = tool("convert", self.source, out, *recipe)
        return out

    def gguf(self, name: str, kind: str, *options: str) -> Path:
        floats, importance, out = (self.work / f"{stem}.gguf" for stem in ("F32", "imatrix", name))
        if not floats.exists():
            tool("export", self.source, floats, "--to", "gguf", "--dtype", "f32")
        if not importance.exists():
            text = ["-f", self.calibration, "-c", WINDOW, "--chunks", WINDOWS, "--no-ppl"]
            gather = self.llama_cpp / "llama-imatrix"
            self.runs["imatrix"] = execute(gather, "-m", floats, "-o", importance, *text)
        if not out.exists():
            quantize = self.llama_cpp / "llama-quantize"
            self.runs[name] = execute(
                quantize, "--imatrix", importance, *options, floats, out, kind
            )
        return out

    def mlx(self) -> Path:
        out = self.work / "mlx"
        if not out.exists():
            paths = ["--hf-path", self.source, "--mlx-path", out]
            execute(sys.executable, "-m", "mlx_lm", "convert", "-q", *paths)
        return out

    def measure(self, model: Path, text: str) -> Any:
        saved = self.work / f"{model.name}, {text}, {self.tokens}.json"
        if not saved.exists():
            options = ["--text", self.texts[text], "--max-tokens", self.tokens]
            saved.write_text(tool("verify", model, "--source", self.source, *options).output)
        return json.loads(saved.read_text())


def _bytes(model: Path) -> int:
    return int(tool("inspect", model).json()["bytes"])


def _models(study: Study) -> Iterator[tuple[str, str, Path]]:
    """Gives the series, the name and the checkpoint."""
    for kind in PEER_KINDS:
        peer = study.gguf(kind, kind)
        yield "llama.cpp", kind, peer
        if kind in PEER_KINDS[:2]:
            budget = ["--target-size", _bytes(peer)]
            name = f"size of {kind}"
            yield "calibrated", name, study.ours(f"{name}, calibrated", *budget, *study.calibrate)
            yield "no text", name, study.ours(name, *budget)
    yield "calibrated", "int4", study.ours("int4, calibrated", *RECIPES["int4"], *study.calibrate)
    for name, recipe in RECIPES.items():
        yield "no text", name, study.ours(name, *recipe)
    yield "MLX", "4-bit", study.mlx()


def _kl(result: Any) -> str:
    return f"{result['model']['kl_mean']:.4f} ± {result['model']['kl_mean_se']:.4f}"


def compare_models(study: Study) -> None:
    panels: dict[str, dict[str, dict[str, charts.Point]]] = {text: {} for text in study.texts}
    rows = []
    for series, name, model in _models(study):
        size = _bytes(model) / 1e6
        results = {text: study.measure(model, text) for text in study.texts}
        rows.append([series, name, f"{size:.2f}", *map(_kl, results.values())])
        for text, result in results.items():
            panels[text].setdefault(series, {})[name] = (size, result["model"]["kl_mean"])
    rows.sort(key=lambda row: float(row[2]))
    print_table("Mean KL", ["", "", "MB", *study.texts], rows)
    charts.scatter(study.work / "accuracy.png", panels)


def compare_wide_matrices(study: Study) -> None:
    """Only the down projections are wide enough for K-quants. The other tensors stay
    as they are in ours, and are Q8_0 in the peer's."""
    rules = ["--rule", "*=keep", "--rule", "*down_proj*=int4:g64"]
    models = {
        "Q4_K": study.gguf("down Q4_K", "Q8_0", "--tensor-type", "ffn_down=q4_k"),
        "int4:g64": study.ours("down int4", *rules, *study.calibrate),
    }
    rows = []
    for name, model in models.items():
        results = [study.measure(model, text) for text in study.texts]
        downs = [[t for t in result["tensors"] if "down_proj" in t["name"]] for result in results]
        noises = [fmean(10 ** (-t["output_sqnr_db"] / 10) for t in down) for down in downs]
        size = sum(tensor["bytes"] for tensor in downs[0]) / 1e6
        decibels = [f"{-10 * math.log10(noise):.2f}" for noise in noises]
        rows.append([name, f"{size:.2f}", *decibels, *map(_kl, results)])
    header = [f"{figure}, {text}" for figure in ("output dB", "KL") for text in study.texts]
    print_table("The down projections alone", ["", "MB", *header], rows)


def compare_with_llama_perplexity(study: Study) -> None:
    """It scores the second half of each window, and rounds activations for quantized weights."""
    model, text, logits = study.gguf("Q4_K_M", "Q4_K_M"), study.texts["prose"], study.work / "base"
    common = [study.llama_cpp / "llama-perplexity", "-f", text, "--kl-divergence-base", logits]
    common += ["-c", WINDOW, "--chunks", study.tokens // WINDOW]
    execute(*common, "-m", study.work / "F32.gguf")
    floats = study.work / "Q4_K_M as F32.gguf"
    execute(study.llama_cpp / "llama-quantize", "--allow-requantize", model, floats, "F32")
    rows = []
    for path in (model, floats):
        printed = execute(*common, "-m", path, "--kl-divergence").output
        line = next(line for line in printed.splitlines() if line.startswith("Mean    KLD:"))
        rows.append([f"llama-perplexity, {path.stem}", " ".join(line.split()[2:])])
    logits.unlink()
    options = ["--text", text, "--max-tokens", study.tokens, "--skip", WINDOW // 2]
    ours = tool("verify", model, "--source", study.source, *options).json()
    rows.append(["requant-verify", _kl(ours)])
    print_table("Q4_K_M against its source", ["", "mean KL"], rows)


def time_calibration(study: Study) -> None:
    """It makes again three files that the other parts then use."""
    shutil.rmtree(study.work / "int4, calibrated", ignore_errors=True)
    for name in ("imatrix", "Q4_K_M"):
        (study.work / f"{name}.gguf").unlink(missing_ok=True)
    study.gguf("Q4_K_M", "Q4_K_M")
    study.ours("int4, calibrated", *RECIPES["int4"], *study.calibrate)
    budget = ["--target-bits", 5, "--dry-run", *study.calibrate]
    study.runs["a budget's measuring"] = tool("convert", study.source, study.work / "-", *budget)
    peer = study.runs["imatrix"].seconds + study.runs["Q4_K_M"].seconds
    rows = [
        [name, f"{run.seconds:.0f}", f"{run.seconds / peer:.2f}", f"{run.peak_bytes / 1e6:.0f}"]
        for name, run in study.runs.items()
    ]
    header = ["", "seconds", "over imatrix + Q4_K_M", "peak MB"]
    print_table(f"Calibrating on {WINDOWS} windows of {WINDOW} tokens", header, rows)


def main() -> None:
    parts = {
        "time": time_calibration,
        "models": compare_models,
        "wide": compare_wide_matrices,
        "agreement": compare_with_llama_perplexity,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="the text to calibrate on")
    parser.add_argument("prose", type=Path, help="another text, to measure on")
    parser.add_argument("--code", type=Path, default=Path(argparse.__file__), help="a third")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its bin directory")
    parser.add_argument("--model", default=MODEL, help="on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text to measure on")
    parser.add_argument("--work", type=Path, default=BUILD / "bench" / "accuracy")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    settings = parser.parse_args()

    settings.work.mkdir(parents=True, exist_ok=True)
    source = Path(snapshot_download(settings.model, allow_patterns=["*.json", "*.safetensors"]))
    texts = {"prose": settings.prose, "code": settings.code}
    study = Study(
        source, settings.llama_cpp, settings.work, settings.calibration, texts, settings.tokens
    )
    for part in settings.parts:
        parts[part](study)


if __name__ == "__main__":
    main()
