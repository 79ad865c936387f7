"""Makes inputs for bench.accuracy, in a process of its own so that the benchmark's stays small.

Usage: python -m bench.inputs prefix MODEL TEXT TOKENS OUT
       python -m bench.inputs model LAYERS OUT
       python -m bench.inputs unmasked MODEL OUT
"""

import shutil
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path

from safetensors.numpy import load_file, save_file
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
    """A cut can change the tokens next to it, so it tries the nearest places in turn. Where every
    cut skips the count, as one among newlines can, a full stop makes it up."""
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    text, tokens = Path(path).read_text(encoding="utf-8"), int(count)
    offsets = tokenizer.encode(text).offsets
    if len(offsets) < tokens:
        sys.exit(f"{path} has only {len(offsets)} tokens")
    for ending, shift in product(["", "."], sorted(range(-16, 17), key=abs)):
        prefix = text[: offsets[tokens - 1][1] + shift] + ending
        if len(tokenizer.encode(prefix).ids) == tokens:
            Path(out).write_text(prefix, encoding="utf-8")
            return
    sys.exit(f"no prefix of {path} has exactly {tokens} tokens")


def write_model(layers: str, out: str) -> None:
    SHAPES["narrow"] = SHAPES["qwen2.5-1.5b"] | NARROW | {"num_hidden_layers": int(layers)}
    write_shaped_model(Path(out), "narrow")
    write_tokenizer(Path(out), "qwen2")


def write_unmasked(model: str, out: str) -> None:
    """The config comes last, and marks a finished copy."""
    shutil.copytree(
        model,
        out,
        ignore=shutil.ignore_patterns("*.safetensors", "config.json"),
        dirs_exist_ok=True,
    )
    for path in Path(model).glob("*.safetensors"):
        tensors = {name: values for name, values in load_file(path).items() if values.ndim < 4}
        save_file(tensors, Path(out) / path.name, {"format": "pt"})
    shutil.copy(Path(model) / "config.json", out)


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]]
    jobs = {"prefix": write_prefix, "model": write_model, "unmasked": write_unmasked}
    jobs[sys.argv[1]](*sys.argv[2:])
