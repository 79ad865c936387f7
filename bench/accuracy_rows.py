"""The models that bench.accuracy compares. Each is made once, and kept with its figures."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness import Run, execute, tool

TEXTS = {"mixed": "mixed-calibration.txt", "wiki": "wikitext2-calibration.txt"}
PRESETS = ["Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XS", "Q2_K"]
ONE_LINE = "The quick brown fox jumps over the lazy dog.\n"
BY_SIZE = ["int3:g64", "int3:g32", "int4:g128", "int4:g64", "int4:g32", "int5:g128", "int5:g64"]
BY_SIZE += ["int5:g32", "int6:g128", "int6:g64", "int6:g32", "int8:g32"]
TORCH_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
ROOM_FOR_A_RECIPE = 1 << 16  # in the manifest

Record = dict[str, Any]
Words = list[object]


def shipped_bytes(model: Path) -> int:
    files = model.rglob("*") if model.is_dir() else [model]
    return sum(path.stat().st_size for path in files if path.is_file())


def cost(run: Run) -> Record:
    return {"seconds": run.seconds, "cpu_seconds": run.cpu_seconds, "peak_bytes": run.peak_bytes}


def kept(path: Path, make: Callable[[], Record]) -> Record:
    """A record is written last, so whatever has one is complete."""
    if not path.exists():
        path.write_text(json.dumps(make(), indent=1))
    record: Record = json.loads(path.read_text())
    return record


@dataclass(frozen=True)
class Study:
    source: Path
    data: Path
    llama_cpp: Path
    work: Path  # of this model, and this amount of calibration
    tokens: int
    context: int
    peer_source: str
    llm_compressor: Path  # its Python

    def model_path(self, row: str) -> Path:
        return self.work / (f"{row}.gguf" if ROWS[row].is_gguf else row)

    def record_path(self, row: str) -> Path:
        return self.work / f"{row}.json"

    def record(self, row: str) -> Record:
        """Makes the row's model if it is missing."""
        return kept(self.record_path(row), lambda: ROWS[row].make(self, row))

    def text(self, name: str, tokens: int | None = None) -> Path:
        tokens = tokens or self.tokens
        path, whole = self.work / f"{name}-{tokens}.txt", self.data / TEXTS.get(name, "")
        if name == "one-line":
            whole = self.work / "lines.txt"
            whole.write_text(ONE_LINE * tokens)
        if not path.exists():
            execute(
                sys.executable, "-m", "bench.inputs", "prefix", self.source, whole, tokens, path
            )
        return path

    def amount(self, tokens: int | None = None) -> Words:
        return ["--max-tokens", tokens or self.tokens, "--context", self.context]

    def calibrate(self, name: str, tokens: int | None = None) -> Words:
        return ["--calibrate", self.text(name, tokens), *self.amount(tokens)]

    def floats(self, dtype: str) -> Path:
        path = self.work.parent / f"{dtype}.gguf"
        if not path.exists():
            tool("export", self.source, path, "--to", "gguf", "--dtype", dtype)
        return path

    def imatrix(self, text: str) -> tuple[Path, Record]:
        path = self.work / f"imatrix-{text}.gguf"

        def gather() -> Record:
            # -f would drop a last newline, and with it a whole window.
            words = ["--binary-file", self.text(text), "-c", self.context, "--no-ppl", "-o", path]
            model = self.floats(self.peer_source)
            run = execute(self.llama_cpp / "llama-imatrix", "-m", model, *words)
            if _chunk_count(path) * self.context != self.tokens:
                sys.exit(f"llama-imatrix did not take {self.tokens} tokens of {self.text(text)}")
            return cost(run)

        return path, kept(path.with_suffix(".json"), gather)

    def overhead(self) -> int:
        """What a directory holds besides its tensors."""

        def weigh() -> Record:
            out = self.work / "overhead"
            run = tool("convert", self.source, out, "--preset", "int4", "--method", "rtn")
            found = {"bytes": shipped_bytes(out) - run.json()["bytes"]}
            shutil.rmtree(out)
            return found

        return int(kept(self.work.parent / "overhead.json", weigh)["bytes"]) + ROOM_FOR_A_RECIPE


def _chunk_count(imatrix: Path) -> int:
    """In a GGUF, four bytes of type lie between a key and its value."""
    with imatrix.open("rb") as file:
        _, _, rest = file.read(1 << 16).partition(b"imatrix.chunk_count")
    return int.from_bytes(rest[4:8], "little")


def _convert(study: Study, row: str, words: Words) -> Record:
    """From nothing, since a conversion that resumes would not show its cost."""
    out = study.model_path(row)
    if out.is_dir():
        shutil.rmtree(out)
    out.unlink(missing_ok=True)
    run = tool("convert", study.source, out, *words)
    writing = run.json().get("writing_seconds", 0)
    return cost(run) | {"bytes": shipped_bytes(out), "writing_seconds": writing}


def _spread_evenly(study: Study, size: int) -> Words:
    """The two encodings around that size, with the larger one scattered over the tensors."""
    plans = []
    for encoding in BY_SIZE:
        words = ["--rule", f"*={encoding}", "--dry-run"]
        plans.append(tool("convert", study.source, study.work / "unmade", *words).json())
    low = sum(plan["bytes"] <= size for plan in plans) - 1
    if not 0 <= low < len(plans) - 1:
        sys.exit(f"{size} bytes are not between those of {BY_SIZE[0]} and {BY_SIZE[-1]}")
    left, rules = size - plans[low]["bytes"], [f"*={BY_SIZE[low]}"]
    pairs = list(zip(plans[low]["tensors"], plans[low + 1]["tensors"], strict=True))
    for index in sorted(range(len(pairs)), key=lambda index: index * 0.618034 % 1):
        small, large = pairs[index]
        if 0 < (added := large["bytes"] - small["bytes"]) <= left:
            left -= added
            rules.append(f"{large['name']}={large['encoding']}")
    return [word for rule in rules for word in ("--rule", rule)]


@dataclass(frozen=True)
class Row:
    make: Callable[[Study, str], Record]
    beside: str | None  # the row that its ratios are to
    is_gguf: bool = False


def _peer(preset: str, text: str | None) -> Row:
    def make(study: Study, row: str) -> Record:
        out = study.model_path(row)
        words: Words = [study.floats(study.peer_source), out, preset]
        steps = []
        if text:
            imatrix, gathering = study.imatrix(text)
            words, steps = ["--imatrix", imatrix, *words], [gathering]
        steps.append(cost(execute(study.llama_cpp / "llama-quantize", *words)))
        return {
            "seconds": sum(step["seconds"] for step in steps),
            "cpu_seconds": sum(step["cpu_seconds"] for step in steps),
            "peak_bytes": max(step["peak_bytes"] for step in steps),
            "bytes": shipped_bytes(out),
        }

    return Row(make, None, is_gguf=True)


def _gguf(preset: str | None, peer: str, evidence: Callable[[Study], Words]) -> Row:
    """Without a preset, the budget is the peer's size."""

    def make(study: Study, row: str) -> Record:
        size = ["--preset", preset] if preset else ["--target-size", study.record(peer)["bytes"]]
        record = _convert(study, row, [*size, *evidence(study)])
        if record["bytes"] > study.record(peer)["bytes"]:
            sys.exit(f"{study.model_path(row)} is larger than {study.model_path(peer)}")
        return record

    return Row(make, peer, is_gguf=True)


def _mixed_text(study: Study) -> Words:
    return study.calibrate("mixed")


def _own_text(study: Study) -> Words:
    return ["--self-calibrate", *study.amount()]


def _peers_matrix(study: Study) -> Words:
    return ["--imatrix", study.imatrix("mixed")[0]]


def _rows_for(preset: str) -> dict[str, Row]:
    peer = f"peer-{preset}"
    return {
        peer: _peer(preset, "mixed"),
        preset: _gguf(preset, peer, _mixed_text),
        f"{preset}-self": _gguf(preset, peer, _own_text),
        f"{preset}-imatrix": _gguf(preset, peer, _peers_matrix),
        f"{peer}-no-text": _peer(preset, None),
        f"{preset}-no-text": _gguf(preset, f"{peer}-no-text", lambda _: []),
    }


def _at_size_of(
    peer: str,
    evidence: Callable[[Study], Words],
    spend: Callable[[Study, int], Words] = lambda _, size: ["--target-size", size],
) -> Row:
    def make(study: Study, row: str) -> Record:
        limit = study.record(peer)["bytes"]
        size = limit - study.overhead()
        while True:
            record = _convert(study, row, [*spend(study, size), *evidence(study)])
            if record["bytes"] <= limit:
                return record
            size -= record["bytes"] - limit + ROOM_FOR_A_RECIPE

    return Row(make, peer)


def _preset(name: str) -> Row:
    return Row(lambda study, row: _convert(study, row, ["--preset", name]), "peer-Q4_K_M")


def _calibrated(preset: str) -> Row:
    def make(study: Study, row: str) -> Record:
        return _convert(study, row, ["--preset", preset, *_mixed_text(study)])

    return Row(make, "peer-Q4_K_M")


def _int4_from(text: str, tokens: int | None = None) -> Row:
    def make(study: Study, row: str) -> Record:
        return _convert(study, row, ["--preset", "int4", *study.calibrate(text, tokens)])

    return Row(make, "int4")


def _run_peer(
    study: Study, row: str, python: object, module: str, source: Path, words: Words
) -> Record:
    out = study.model_path(row)
    shutil.rmtree(out, ignore_errors=True)
    run = execute(python, "-m", f"bench.peers.{module}", source, out, study.text("mixed"), *words)
    # transformers saves a tokenizer that is larger, and may split text otherwise.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(study.source / name, out / name)
    return cost(run) | {"bytes": shipped_bytes(out)}


def _llm_compressor(scheme: str, method: str, observer: str) -> Row:
    def make(study: Study, row: str) -> Record:
        words: Words = ["--scheme", scheme, "--method", method, "--observer", observer]
        words += ["--context", study.context, "--dtype", TORCH_DTYPES[study.peer_source]]
        return _run_peer(study, row, study.llm_compressor, "llm_compressor", study.source, words)

    return Row(make, None)


def _for_vllm(preset: str, peer: str) -> Row:
    def make(study: Study, row: str) -> Record:
        words: Words = ["--to", "compressed-tensors", "--preset", preset]
        return _convert(study, row, [*words, *_mixed_text(study)])

    return Row(make, peer)


def _mlx_rows(method: str) -> dict[str, Row]:
    peer = f"peer-mlx-{method}"

    def make_theirs(study: Study, row: str) -> Record:
        source = study.work.parent / "f32"
        if not source.exists():
            tool("export", study.source, source, "--to", "hf", "--dtype", "f32")
        words: Words = ["--method", method]
        if method != "dynamic_quant":  # which has no such options, and takes all the text by 512
            words += [
                "--sequence-length",
                study.context,
                "--num-samples",
                study.tokens // study.context,
            ]
        return _run_peer(study, row, sys.executable, "mlx_methods", source, words)

    def make_ours(study: Study, row: str) -> Record:
        size: Words = ["--to", "mlx", "--target-size", study.record(peer)["bytes"]]
        return _convert(study, row, [*size, *_mixed_text(study)])

    return {peer: Row(make_theirs, None), f"mlx-at-{method}": Row(make_ours, peer)}


def is_peer(row: str) -> bool:
    return ROWS[row].beside is None


ROWS = {
    **{name: row for preset in PRESETS for name, row in _rows_for(preset).items()},
    "Q4_K_M-size": _gguf(None, "peer-Q4_K_M", _mixed_text),
    "peer-wiki": _peer("Q4_K_M", "wiki"),
    "Q4_K_M-wiki": _gguf("Q4_K_M", "peer-wiki", lambda study: study.calibrate("wiki")),
    # The peer's observers are those that did best on tuning/.
    "peer-w4a16-gptq": _llm_compressor("W4A16", "gptq", "imatrix_mse"),
    "peer-w4a16-awq": _llm_compressor("W4A16", "awq", "memoryless_mse"),
    "peer-nvfp4": _llm_compressor("NVFP4", "gptq", "nvfp4_expanded_imatrix"),
    "w4a16": _for_vllm("w4a16", "peer-w4a16-gptq"),
    "nvfp4": _for_vllm("nvfp4", "peer-nvfp4"),
    **_mlx_rows("gptq"),
    **_mlx_rows("awq"),
    **_mlx_rows("dynamic_quant"),
    # Our own directory, at the size of Q4_K_M.
    "ours-mixed": _at_size_of("peer-Q4_K_M", _mixed_text),
    "ours-wiki": _at_size_of("peer-wiki", lambda study: study.calibrate("wiki")),
    "ours-self": _at_size_of("peer-Q4_K_M", _own_text),
    "ours-imatrix": _at_size_of("peer-Q4_K_M", _peers_matrix),
    "ours-no-text": _at_size_of("peer-Q4_K_M", lambda _: []),
    "ours-even": _at_size_of("peer-Q4_K_M", _mixed_text, _spread_evenly),
    **{name: _preset(name) for name in ("mixed", "int8", "fp8", "unary", "int4")},
    **{f"trellis{bits}": _calibrated(f"trellis{bits}") for bits in range(2, 7)},
    "trellis4-no-text": _preset("trellis4"),
    "int4-512": _int4_from("mixed", 512),
    "int4-one-line": _int4_from("one-line", 2048),
}
