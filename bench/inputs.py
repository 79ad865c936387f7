"""Makes inputs for bench.accuracy, in a process of its own so that the benchmark's stays small.

Usage: python -m bench.inputs prefix MODEL TEXT TOKENS OUT
       python -m bench.inputs model LAYERS OUT
"""

import sys
from pathlib import Path

from tokenizers import Tokenizer

from fixtures.shaped_models import SHAPES, write_shaped_model
from fixtures.tiny_tokenizers import write_tokenizer

NARROW = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 8,
}


def write_prefix(model: str, path: str, count: str, out: str) -> None:
    """A cut can change the tokens next to it, so it tries the nearest places in turn."""
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    text, tokens = Path(path).read_text(encoding="utf-8"), int(count)
    offsets = tokenizer.encode(text).offsets
    if len(offsets) < tokens:
        sys.exit(f"{path} has only {len(offsets)} tokens")
    for shift in sorted(range(-16, 17), key=abs):
        prefix = text[: offsets[tokens - 1][1] + shift]
        if len(tokenizer.encode(prefix).ids) == tokens:
            Path(out).write_text(prefix, encoding="utf-8")
            return
    sys.exit(f"no prefix of {path} has exactly {tokens} tokens")


def write_model(layers: str, out: str) -> None:
    SHAPES["narrow"] = SHAPES["qwen2.5-1.5b"] | NARROW | {"num_hidden_layers": int(layers)}
    write_shaped_model(Path(out), "narrow")
    write_tokenizer(Path(out), "qwen2")


if __name__ == "__main__":
    if sys.argv[1] == "prefix":
        write_prefix(*sys.argv[2:])
    else:
        write_model(*sys.argv[2:])
