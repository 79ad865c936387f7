"""Cuts a text into the windows that each kind of model is given, and those into batches."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from requant._errors import InputError, UsageError
from requant._findings import Request
from requant._hf_view import HfView
from requant._transformers.embedding import longest_input
from requant._transformers.guards import blaming
from requant._transformers.kinds import Kind
from requant._transformers.replies import mark_prompts
from requant._transformers.texts import Passage, Tokenizer

DEFAULT_CONTEXT = 512
GAP_TOKENS, GAP_PERIOD = 3, 20  # as T5 was trained: 15% of a text, in spans of 3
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
    is_prompt: torch.Tensor | None  # for each token, where only a conversation's replies are scored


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


def _for_decoder(
    tokenizer: Tokenizer,
    path: str,
    limit: int,
    context: int,
    prompts: dict[int, list[bool]] | None = None,
) -> tuple[list[int], list[_Window]]:
    """`prompts` receives each conversation's marks, by the index of its first token."""
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    gap = [] if prefix or suffix else tokenizer.encode("\n\n")
    tokens: list[int] = []
    for passage, is_chat, _, record in tokenizer.passages(path, limit):
        if is_chat and record and prompts is not None:
            with blaming(path, "transformers cannot find the assistant's turns"):
                prompts[len(tokens)] = mark_prompts(tokenizer, record, passage, limit - len(tokens))
        tokens += passage if is_chat else (gap if tokens else []) + prefix + passage + suffix
        if len(tokens) >= limit:
            break
    del tokens[limit:]
    if len(tokens) < 2:
        raise InputError(f"{path}: it has fewer than two tokens")
    starts = range(0, len(tokens), context)
    for start in starts:
        tokens[start : start + len(tokenizer.bos)] = tokenizer.bos
    parts = [(tokens[start : start + context], start) for start in starts]
    return tokens, [_Window(part, part[1:], start) for part, start in parts]


def _pieces(
    tokenizer: Tokenizer, path: str, limit: int, context: int, with_targets: bool = False
) -> Iterator[Passage]:
    """Each fits a window with the tokens that go around a text, and none joins two records."""
    room = context - len(tokenizer.prefix) - len(tokenizer.suffix)
    if room < 1:
        raise UsageError(f"a context of {context} holds only the tokens that go around a text")
    for passage in tokenizer.passages(path, limit):
        tokens, target = passage.tokens[:limit], passage.target
        if target and with_targets:
            yield passage._replace(tokens=tokens[:room], target=target[:room])
        else:
            starts = range(0, len(tokens), room)
            yield from (passage._replace(tokens=tokens[i : i + room]) for i in starts)
        if not (limit := limit - len(tokens)):
            return


def _with_gaps(tokens: list[int], sentinels: list[int]) -> tuple[list[int], list[int]]:
    """The text with a sentinel in each gap, and each sentinel with what it stands for."""
    kept: list[int] = []
    dropped: list[int] = []
    starts = range(0, len(tokens) - GAP_PERIOD + 1, GAP_PERIOD)[: len(sentinels)]
    for start, sentinel in zip(starts, sentinels, strict=False):
        gap, end = start + GAP_PERIOD - GAP_TOKENS, start + GAP_PERIOD
        kept += [*tokens[start:gap], sentinel]
        dropped += [sentinel, *tokens[gap:end]]
    return kept + tokens[len(starts) * GAP_PERIOD :], dropped


def _for_encoder_decoder(
    tokenizer: Tokenizer, path: str, limit: int, context: int
) -> tuple[list[int], list[_Window]]:
    """A record may have a target. Otherwise the decoder fills gaps, or goes on from the middle."""
    sentinels, pairs = tokenizer.sentinels(), []
    for piece, _, target, _ in _pieces(tokenizer, path, limit, context, with_targets=True):
        if target:
            read, written = piece, tokenizer.prefix + target + tokenizer.suffix
        elif sentinels and len(piece) >= GAP_PERIOD:
            read, written = _with_gaps(piece, sentinels)
        else:
            read, written = piece[: len(piece) // 2], piece[len(piece) // 2 :]
        if read:
            pairs.append((tokenizer.prefix + read + tokenizer.suffix, written))
    if not pairs:
        raise InputError(f"{path}: it has fewer than two tokens")
    tokens: list[int] = []
    windows = []
    for read, written in pairs:
        windows.append(_Window(read, written, len(tokens) + len(read) - 1))
        tokens += read + written
    return tokens, windows


def _for_encoder(
    tokenizer: Tokenizer, path: str, limit: int, context: int
) -> tuple[list[int], list[_Window]]:
    parts = [
        piece if is_chat else tokenizer.prefix + piece + tokenizer.suffix
        for piece, is_chat, *_ in _pieces(tokenizer, path, limit, context)
    ]
    if not parts:
        raise InputError(f"{path}: it has no tokens")
    return list(itertools.chain(*parts)), [_Window(part, [], 0) for part in parts]


_CUTTERS: dict[Kind, Callable[[Tokenizer, str, int, int], tuple[list[int], list[_Window]]]] = {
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
    prompts: dict[int, list[bool]] = {}
    cut = _CUTTERS[kind]
    if kind is Kind.DECODER and request.replies_only:
        cut = partial(_for_decoder, prompts=prompts)
    tokens, windows = cut(tokenizer, path, request.max_tokens, context)
    if kind is not Kind.ENCODER and all(len(each.targets) <= request.skip for each in windows):
        raise UsageError(f"{path}: skipping {request.skip} positions leaves none to score")
    logits = 1 if kind is Kind.ENCODER else getattr(config.get_text_config(), "vocab_size", 1)
    by_size = defaultdict(list)
    for window in windows:
        by_size[len(window.inputs), len(window.targets)].append(window)
    batches = []
    for lengths, alike in by_size.items():
        size = max(min(BATCH_TOKENS, BATCH_LOGITS // logits) // max(lengths), 1)
        batches += [_batch(alike[i : i + size]) for i in range(0, len(alike), size)]
    if not prompts:
        return Corpus(tokens, batches, None)
    is_prompt = torch.zeros(len(tokens), dtype=torch.bool)
    for first, marks in prompts.items():
        is_prompt[first : first + len(marks)] = torch.tensor(marks)
    if all(is_prompt[batch.indices[:, request.skip :] + 1].all() for batch in batches):
        raise UsageError(
            f"{path}: no turn of the assistant is left to score in {len(tokens)} tokens; "
            "take more, or give --all-turns"
        )
    return Corpus(tokens, batches, is_prompt)
