"""Cuts a text into the windows that each kind of model is given, and those into batches."""

import itertools
from typing import Any, NamedTuple

import torch

from requant._errors import InputError, UsageError
from requant._findings import Request
from requant._hf_view import HfView
from requant._transformers.embedding import longest_input
from requant._transformers.kinds import Kind
from requant._transformers.texts import Tokenizer

DEFAULT_CONTEXT = 512
# Each batch decodes the weights anew, so it is as large as these allow.
BATCH_TOKENS, BATCH_LOGITS = 2048, 1 << 25


class Batch(NamedTuple):
    """Windows of one length, so that none is padded."""

    inputs: torch.Tensor
    targets: torch.Tensor  # what each position predicts, as far as that is known
    indices: torch.Tensor  # in the text, of the token that each target follows


class Corpus(NamedTuple):
    tokens: list[int]
    batches: list[Batch]


class _Window(NamedTuple):
    inputs: list[int]
    targets: list[int]
    first_index: int


def choose_context(view: HfView, config: Any, kind: Kind, asked: int | None) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if asked and limit and asked > limit:
        raise UsageError(f"{view.path}: a context of {asked} is above its limit of {limit}")
    usual = longest_input(view) if kind is Kind.ENCODER else None
    return asked or min(each for each in (DEFAULT_CONTEXT, limit, usual) if each)


def _running_text(tokenizer: Tokenizer, path: str, limit: int, marks_ends: bool) -> list[int]:
    around = (tokenizer.prefix, tokenizer.suffix) if marks_ends else ([], [])
    gap = [] if any(around) else tokenizer.encode("\n\n")
    tokens: list[int] = []
    for passage, is_chat in tokenizer.passages(path, limit):
        tokens += passage if is_chat else (gap if tokens else []) + around[0] + passage + around[1]
        if len(tokens) >= limit:
            break
    if len(tokens) < 2:
        raise InputError(f"{path}: it has fewer than two tokens")
    return tokens[:limit]


def _for_decoder(
    tokenizer: Tokenizer, path: str, limit: int, context: int
) -> tuple[list[int], list[_Window]]:
    tokens = _running_text(tokenizer, path, limit, marks_ends=True)
    starts = range(0, len(tokens), context)
    for start in starts:
        tokens[start : start + len(tokenizer.bos)] = tokenizer.bos
    parts = [(tokens[start : start + context], start) for start in starts]
    return tokens, [_Window(part, part[1:], start) for part, start in parts]


def _for_encoder_decoder(
    tokenizer: Tokenizer, path: str, limit: int, context: int
) -> tuple[list[int], list[_Window]]:
    """The encoder reads the first half of a window, and the decoder predicts the second."""
    tokens = _running_text(tokenizer, path, limit, marks_ends=False)
    windows = []
    for start in range(0, len(tokens) - 1, context):
        end = min(start + context, len(tokens))
        middle = (start + end) // 2
        read = tokenizer.prefix + tokens[start:middle] + tokenizer.suffix
        windows.append(_Window(read, tokens[middle:end], middle - 1))
    return tokens, windows


def _for_encoder(
    tokenizer: Tokenizer, path: str, limit: int, context: int
) -> tuple[list[int], list[_Window]]:
    """No window holds two records, since each would get an embedding of its own."""
    room = context - len(tokenizer.prefix) - len(tokenizer.suffix)
    if room < 1:
        raise UsageError(f"a context of {context} holds only the tokens that go around a text")
    parts: list[list[int]] = []
    for passage, is_chat in tokenizer.passages(path, limit):
        before, after = ([], []) if is_chat else (tokenizer.prefix, tokenizer.suffix)
        kept = passage[:limit]
        parts += [before + kept[i : i + room] + after for i in range(0, len(kept), room)]
        if not (limit := limit - len(kept)):
            break
    if not parts:
        raise InputError(f"{path}: it has no tokens")
    parts.sort(key=len)
    return list(itertools.chain(*parts)), [_Window(part, [], 0) for part in parts]


_CUTTERS = {
    Kind.DECODER: _for_decoder,
    Kind.ENCODER_DECODER: _for_encoder_decoder,
    Kind.ENCODER: _for_encoder,
}


def _batch(windows: list[_Window]) -> Batch:
    inputs, targets, firsts = (
        torch.tensor(each, dtype=torch.long) for each in zip(*windows, strict=True)
    )
    return Batch(inputs, targets, firsts[:, None] + torch.arange(targets.shape[1]))


def read_corpus(
    path: str, tokenizer: Tokenizer, config: Any, kind: Kind, context: int, request: Request
) -> Corpus:
    if kind is Kind.ENCODER and request.skip:
        raise UsageError("--skip is for a model that predicts tokens")
    tokens, windows = _CUTTERS[kind](tokenizer, path, request.max_tokens, context)
    if kind is not Kind.ENCODER and request.skip >= len(windows[0].targets):
        raise UsageError(f"{path}: skipping {request.skip} positions leaves none to score")
    logits = 1 if kind is Kind.ENCODER else getattr(config.get_text_config(), "vocab_size", 1)
    batches = []
    for (length, _), group in itertools.groupby(windows, lambda w: (len(w.inputs), len(w.targets))):
        alike, size = list(group), max(min(BATCH_TOKENS, BATCH_LOGITS // logits) // length, 1)
        batches += [_batch(alike[i : i + size]) for i in range(0, len(alike), size)]
    return Corpus(tokens, batches)
