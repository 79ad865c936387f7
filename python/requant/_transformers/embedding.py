"""How sentence-transformers makes one embedding of an encoder's states."""

import json
from collections.abc import Callable
from typing import Any

import torch

from requant._errors import InputError
from requant._hf_view import HfView
from requant._transformers.guards import blaming


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    ranks = torch.arange(1, states.shape[1] + 1)[:, None]
    return (states * ranks).sum(1) / ranks.sum()


# Each mode's name, its flag in older files, and what it makes of [windows, tokens, width].
MODES: list[tuple[str, str, Callable[[torch.Tensor], torch.Tensor]]] = [
    ("cls", "cls_token", lambda states: states[:, 0]),
    ("max", "max_tokens", lambda states: states.amax(1)),
    ("mean", "mean_tokens", lambda states: states.mean(1)),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", lambda s: s.sum(1) / s.shape[1] ** 0.5),
    ("weightedmean", "weightedmean_tokens", _weighted_mean),
    ("lasttoken", "lasttoken", lambda states: states[:, -1]),
]


def longest_input(view: HfView) -> int | None:
    with blaming(view.path, "sentence_bert_config.json is malformed"):
        length = json.loads(view.read_file("sentence_bert_config.json") or "{}").get(
            "max_seq_length"
        )
    return length if isinstance(length, int) and length > 0 else None


def _chosen_modes(view: HfView, settings: dict[str, Any]) -> list[str]:
    flagged = [name for name, flag, _ in MODES if settings.get(f"pooling_mode_{flag}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    names = [named] if isinstance(named, str) else list(named)
    for unknown in sorted(set(names) - {name for name, _, _ in MODES}):
        raise InputError(f"{view.path}: its pooling mode {unknown} is not known")
    return names


class Pooling:
    """The mean of the states, unless the checkpoint's modules say otherwise."""

    def __init__(self, view: HfView) -> None:
        self._modes = ["mean"]
        self.not_applied: list[str] = []
        with blaming(view.path, "modules.json or its pooling is malformed"):
            for module in json.loads(view.read_file("modules.json") or "[]"):
                kind = module["type"].rpartition(".")[2]
                if kind == "Pooling":
                    settings = view.read_file(f"{module['path']}/config.json") or "{}"
                    self._modes = _chosen_modes(view, json.loads(settings))
                elif kind not in ("Transformer", "Normalize"):  # a cosine ignores the length
                    self.not_applied.append(module["path"] or kind)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([pool(states) for name, _, pool in MODES if name in self._modes], 1)
