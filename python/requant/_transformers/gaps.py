"""What a run in transformers leaves unmeasured, as the phrases of a report."""

import json
from collections.abc import Iterator
from typing import Any

from requant._hf_view import HfView
from requant._transformers.deferred import Weights


def _section(parent: Any, key: str) -> dict[str, Any]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}


def unapplied_rounding(view: HfView) -> Iterator[str]:
    """Only the weights are as an engine has them."""
    config = json.loads(view.read_file("config.json") or "{}")
    key = "quantization_config"
    settings = _section(config, key) or _section(_section(config, "text_config"), key)
    groups = _section(settings, "config_groups").values()
    sides = ("input_activations", "output_activations")
    if settings.get("activation_scheme") or any(_section(g, s) for g in groups for s in sides):
        yield f"the rounding of activations that {key} asks for"
    if settings.get("kv_cache_scheme"):
        yield f"the rounding of the KV cache that {key} asks for"


def unreached_weights(weights: Weights) -> Iterator[str]:
    """Such as a vision tower, or a classifier's head."""
    names = [
        each.name
        for each in weights.view.tensors
        if each.shape[1:] and each not in weights.used and each.name.endswith("weight")
    ]
    if names:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        yield f"the effect of {names[0]}{more}, which the text did not reach"
