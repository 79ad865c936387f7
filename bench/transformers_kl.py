"""The mean KL between two checkpoints, as a user of transformers would take it.

Usage: python -m bench.transformers_kl MODEL SOURCE TEXT TOKENS
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

CONTEXT = 512


def _log_probabilities(path: str, tokens: list[int]) -> Iterator[torch.Tensor]:
    """The model is loaded for the first window and freed after the last."""
    network = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    for window in torch.split(torch.tensor(tokens), CONTEXT):
        yield network(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def main() -> None:
    model, source, text, count = sys.argv[1:]
    tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json")
    tokens = tokenizer.encode(Path(text).read_text(encoding="utf-8")).ids[: int(count)]
    with torch.inference_mode():
        expected = list(_log_probabilities(source, tokens))
        pairs = zip(expected, _log_probabilities(model, tokens), strict=True)
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs])
    print(json.dumps({"model": {"kl_mean": kl.mean().item()}}))


if __name__ == "__main__":
    main()
