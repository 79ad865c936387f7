"""The accuracy protocol: KL on four texts, beside llama.cpp's, llm-compressor's and mlx-lm's.

Both sides calibrate on one file, and sizes are of the files that a user ships. Every model and
figure stays in the work directory, and the tables show all that is there."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.accuracy_rows import ROWS, Record, Study, is_peer, shipped_bytes
from bench.harness import BUILD, execute, print_table, tool

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXTS = ["prose.txt", "code.txt", "chat.jsonl", "german.txt"]
HEADLINE = ["Q4_K_M", "IQ4_XS", "Q3_K_M"]
CONTEXT, LONG_CONTEXT = 512, 4096


@dataclass(frozen=True)
class Measure:
    """One run of requant-verify."""

    texts: list[Path]
    tokens: int
    context: int

    def key(self, text: Path) -> str:
        return f"KL on {text.parent.name}/{text.name}, {self.tokens} tokens by {self.context}"

    def label(self, text: Path) -> str:
        return text.stem if self.context == CONTEXT else f"{text.stem} at {self.context:,}"


def _measure_missing(study: Study, rows: list[str], measure: Measure) -> None:
    keys = [measure.key(text) for text in measure.texts]
    missing = [row for row in rows if not study.record(row).keys() >= set(keys)]
    if not missing:
        return
    words = [word for text in measure.texts for word in ("--text", text)]
    cut = ["--max-tokens", measure.tokens, "--context", measure.context, "--no-ranking"]
    models = map(study.model_path, missing)
    result = tool("verify", *models, "--source", study.source, *words, *cut, "--all-turns").json()
    for row, report in zip(missing, result.get("models", [result]), strict=True):
        kls = [found["kl_mean"] for found in report.get("texts", [report["model"]])]
        record = study.record(row) | dict(zip(keys, kls, strict=True))
        study.record_path(row).write_text(json.dumps(record, indent=1))


def _cell(record: Record, beside: Record, key: str, spell: Callable[[float], str]) -> str:
    if key not in record:
        return ""
    return spell(record[key]) + (f" ({record[key] / beside[key]:.2f})" if key in beside else "")


def _print_kls(records: dict[str, Record], measures: list[Measure]) -> None:
    columns = {each.label(text): each.key(text) for each in measures for text in each.texts}
    lines = []
    for row, record in records.items():
        beside = records.get(ROWS[row].beside or "", {})
        cells = [_cell(record, beside, key, "{:.4f}".format) for key in columns.values()]
        ratios = [record[k] / beside[k] for k in columns.values() if k in record and k in beside]
        worst = f"{max(ratios):.2f} of {ROWS[row].beside}" if ratios else ""
        lines.append([row, f"{record['bytes'] / 1e6:.2f}", *cells, worst])
    first = measures[0]
    title = f"Mean KL on {first.tokens:,} tokens of each text in {first.texts[0].parent.name}/"
    print_table(title, ["", "MB", *columns, "worst ratio"], lines)


def _print_costs(study: Study, records: dict[str, Record]) -> None:
    lines = []
    for row, whole in records.items():
        beside = records.get(ROWS[row].beside or "", {})
        writing = whole.get("writing_seconds", 0)
        share = 1 - writing / whole["seconds"]
        record = whole | {key: whole[key] * share for key in ("seconds", "cpu_seconds")}
        times = [_cell(record, beside, key, "{:.1f}".format) for key in ("seconds", "cpu_seconds")]
        peak = _cell(record, beside, "peak_bytes", lambda size: f"{size / 1e6:.0f}")
        lines.append([row, *times, peak, f"{writing:.1f}" if writing else ""])
    source = sum(path.stat().st_size for path in study.source.glob("*.safetensors"))
    title = f"Converting {source / 1e6:.0f} MB, with {study.tokens:,} tokens"
    print_table(title, ["", "seconds", "CPU seconds", "peak MB", "seconds writing, apart"], lines)


def _has_chat_template(source: Path) -> bool:
    config = source / "tokenizer_config.json"
    in_config = config.exists() and "chat_template" in json.loads(config.read_bytes())
    return in_config or (source / "chat_template.jinja").exists()


def compare_rows(study: Study, settings: argparse.Namespace) -> None:
    texts = [study.data / settings.texts / name for name in TEXTS]
    if not _has_chat_template(study.source):
        print("The model has no chat template, so the conversations are left out.")
        texts = [text for text in texts if text.suffix != ".jsonl"]
    measures = [Measure(texts, settings.text_tokens, CONTEXT)]
    if settings.long_context:
        measures.append(Measure(texts[:1], max(settings.text_tokens, LONG_CONTEXT), LONG_CONTEXT))

    for row in settings.rows:
        if settings.fresh_ours and not is_peer(row):
            study.record_path(row).unlink(missing_ok=True)
        study.record(row)
    made = [row for row in ROWS if study.record_path(row).exists()]
    wanted = {*settings.rows, *(ROWS[row].beside for row in settings.rows)}
    for measure in [] if settings.convert_only else measures:
        _measure_missing(study, [row for row in made if row in wanted], measure)
    records = {row: study.record(row) for row in made}
    _print_kls(records, measures)
    _print_costs(study, records)


def measure_depth(study: Study, settings: argparse.Namespace) -> None:
    """Memory does not depend on the weights' values, so they are random."""
    lines, peaks = [], []
    for layers in (settings.layers, 10 * settings.layers):
        source, out = study.work / "deep-source", study.work / "deep"
        execute(sys.executable, "-m", "bench.inputs", "model", layers, source)
        run = tool("convert", source, out, "--target-bits", 5, "--force", *study.calibrate("mixed"))
        peaks.append(run.peak_bytes)
        sizes = [f"{size / 1e6:.0f}" for size in (shipped_bytes(source), run.peak_bytes)]
        lines.append([str(layers), *sizes, f"{peaks[-1] / peaks[0]:.2f}"])
        shutil.rmtree(source)
        shutil.rmtree(out)
    title = f"A budget and calibration on {study.tokens:,} tokens, by depth"
    print_table(title, ["layers", "source MB", "peak MB", "ratio"], lines)


def compare_with_llama_perplexity(study: Study, settings: argparse.Namespace) -> None:
    """It scores the second half of each window, and rounds activations for quantized weights."""
    pairs = [(ROWS[row].beside, row) for row in settings.rows if ROWS[row].is_gguf]
    rows = list(dict.fromkeys(row for pair in pairs for row in pair if row))
    logits, text = study.work / "logits", study.data / settings.texts / TEXTS[0]
    common = [study.llama_cpp / "llama-perplexity", "-f", text, "--kl-divergence-base", logits]
    common += ["-c", CONTEXT, "--chunks", settings.text_tokens // CONTEXT]
    words = ["--text", text, "--max-tokens", settings.text_tokens, "--skip", CONTEXT // 2]
    execute(*common, "-m", study.floats(study.peer_source))
    lines = []
    for row in rows:
        study.record(row)
        model = study.model_path(row)
        printed = execute(*common, "-m", model, "--kl-divergence").output
        line = next(line for line in printed.splitlines() if line.startswith("Mean    KLD:"))
        ours = tool("verify", model, "--source", study.source, *words, "--no-ranking").json()
        lines.append([row, line.split()[2], f"{ours['model']['kl_mean']:.6f}"])
    logits.unlink()
    print_table(f"Mean KL on {text.name}", ["", "llama-perplexity", "requant-verify"], lines)


PARTS = {"rows": compare_rows, "depth": measure_depth, "agreement": compare_with_llama_perplexity}


def _locate(model: str) -> Path:
    """In another process, so that this one stays small."""
    if Path(model).is_dir():
        return Path(model).resolve()
    program = "import sys, huggingface_hub as hub; "
    program += "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    return Path(execute(sys.executable, "-c", program, model, *patterns).output.strip())


def _without_masks(source: Path, copy: Path) -> Path:
    """GPT-2 was published with 50 MB of causal masks, which a directory keeps and a GGUF drops."""
    tensors = tool("inspect", source).json()["tensors"]
    if not any(len(t["shape"]) == 4 and t["name"].endswith(".bias") for t in tensors):
        return source
    if not (copy / "config.json").exists():
        execute(sys.executable, "-m", "bench.inputs", "unmasked", source, copy)
    return copy


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the directory with the calibration texts, test/ and tuning/")
    add("--llama-cpp", type=Path, default=Path(), help="its bin directory")
    add("--llm-compressor", type=Path, default=Path(sys.executable), help="the Python that has it")
    add("--model", default=MODEL, help="a directory, or a name on the Hugging Face hub")
    add("--work", type=Path, default=BUILD / "bench" / "accuracy")
    add("--parts", nargs="+", choices=PARTS, default=["rows"])
    add("--rows", nargs="+", choices=ROWS, default=HEADLINE, help="to make and to measure")
    add("--fresh-ours", action="store_true", help="make those rows again, but for the peer's")
    add("--convert-only", action="store_true", help="leave the measuring to a later run")
    add("--tokens", type=int, default=32768, help="to calibrate on, in whole windows")
    add("--context", type=int, default=512, help="of calibration; the peer needs two windows")
    add("--peer-source", choices=["bf16", "f16", "f32"], default="bf16", help="its fastest type")
    add("--texts", choices=["test", "tuning"], default="test")
    add("--text-tokens", type=int, default=4096, help="of each text to measure on")
    add("--long-context", action="store_true", help=f"add prose in windows of {LONG_CONTEXT}")
    add("--layers", type=int, default=4, help="of the shallower model, for the depth part")
    settings = parser.parse_args()
    if settings.tokens % settings.context:
        parser.error("--tokens must be a multiple of --context")
    return settings


def main() -> None:
    settings = _parse_arguments()
    amount = f"{settings.tokens}-by-{settings.context}"
    work = settings.work / Path(settings.model).resolve().name / amount
    work.mkdir(parents=True, exist_ok=True)
    study = Study(
        _without_masks(_locate(settings.model), work.parent / "source"),
        settings.data,
        settings.llama_cpp,
        work,
        settings.tokens,
        settings.context,
        settings.peer_source,
        settings.llm_compressor,
    )
    for part in settings.parts:
        PARTS[part](study, settings)


if __name__ == "__main__":
    main()
