"""convert, verify and export. Their keywords are the tools' options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from requant._errors import CheckFailed
from requant._evaluator import Evaluator
from requant._hub import locate
from requant._library import StrPath, c_options, c_string, call, library, take_json
from requant._watch import Progress, Relay, watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

Device = Literal["auto", "cpu", "cuda", "reference"]
Size = int | str  # bytes, or as in "4.5GiB"


class ConvertOptions(TypedDict, total=False):
    to: Literal["gguf", "compressed-tensors", "mlx"]
    shard_size: Size
    modelfile: bool
    preset: str  # such as "int4", vLLM's "w4a16", or llama.cpp's "Q4_K_M"
    rule: str | list[str]
    method: Literal["search", "rtn"]
    lora: StrPath | list[StrPath]
    calibrate: StrPath | list[StrPath]
    self_calibrate: bool
    imatrix: StrPath
    kv_cache: Literal["fp8"]
    max_tokens: int
    context: int
    target_size: Size
    target_bits: float
    recipe: StrPath
    save_recipe: StrPath
    compress: bool
    dry_run: bool
    force: bool
    device: Device
    threads: int


class VerifyOptions(TypedDict, total=False):
    source: StrPath
    lora: StrPath | list[StrPath]
    text: StrPath | list[StrPath]
    max_tokens: int
    context: int
    skip: int
    spread: bool
    all_turns: bool
    int8_cache: bool
    no_ranking: bool
    kernels: bool
    min_sqnr: float
    max_kl: float
    min_cosine: float
    report: StrPath
    model_card: StrPath
    force: bool
    device: Device | Literal["transformers"]
    threads: int


class ExportOptions(TypedDict, total=False):
    to: Literal["hf", "gguf", "mlx", "compressed-tensors", "packed", "tiles"]
    dtype: Literal["f32", "f16", "bf16"]
    shard_size: Size
    modelfile: bool
    force: bool
    threads: int


def _locate_adapters(options: ConvertOptions | VerifyOptions) -> None:
    if given := options.get("lora"):
        adapters = given if isinstance(given, list | tuple) else [given]
        options["lora"] = [locate(adapter, with_base=False) for adapter in adapters]


def _run(
    job: Callable[..., bool],
    paths: list[StrPath],
    options: Mapping[str, object],
    progress: Progress | None,
) -> dict[str, Any]:
    arguments = [*map(c_string, paths), c_options(options)]

    def work(callback: Relay) -> dict[str, Any]:
        result = c_void_p()
        try:
            call(job, *arguments, callback, None, result)
        except CheckFailed as failure:
            failure.result = take_json(result)
            raise
        return take_json(result)

    return watch(work, progress, depth=2)


def convert(
    source: StrPath,
    destination: StrPath,
    *,
    progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> dict[str, Any]:
    """Requantizes a checkpoint into a directory or a GGUF, as `requant-convert --json` does.

    After an exception the destination is as it was, and the same call goes on from the files that
    were finished.
    """
    _locate_adapters(options)
    return _run(library.rq_convert, [locate(source), destination], options, progress)


def verify(
    model: StrPath,
    *others: StrPath,
    progress: Progress | None = None,
    **options: Unpack[VerifyOptions],
) -> dict[str, Any]:
    """Checks models, and returns what `requant-verify --json` prints or raises CheckFailed.

    A text goes through transformers where the library cannot run the source, where `device` is
    "transformers", and for `min_cosine`.
    """
    if source := options.get("source"):
        options["source"] = locate(source)
    _locate_adapters(options)
    more = {"model": [locate(other) for other in others]}
    device = options.get("device") or "auto"
    always = device == "transformers" or (
        device == "auto" and options.get("min_cosine") is not None
    )
    if always:
        options["device"] = "auto"
    evaluator = Evaluator(always, options.get("threads"))
    return _run(evaluator.verify, [locate(model)], {**options, **more}, progress)


def export(
    model: StrPath,
    destination: StrPath,
    *,
    progress: Progress | None = None,
    **options: Unpack[ExportOptions],
) -> dict[str, Any]:
    """Writes a checkpoint for another engine, and returns what `requant-export --json` prints."""
    return _run(library.rq_export, [locate(model), destination], options, progress)
