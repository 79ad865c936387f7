"""Quantizes a model with llm-compressor, for bench.accuracy. It runs in that tool's own Python."""

import argparse
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

# Its usual 200 tries each of the nine or so E4M3 scales in its range a dozen times.
NVFP4_GRID = 25


def _recipe(settings: argparse.Namespace) -> list[Any]:
    scheme = preset_name_to_scheme(settings.scheme, ["Linear"])
    if settings.group:
        scheme.weights.group_size = settings.group
    if settings.observer:
        scheme.weights.observer = settings.observer
        if settings.observer.startswith("nvfp4_expanded"):
            scheme.weights.observer_kwargs = {"grid": NVFP4_GRID}
    rounding = GPTQModifier if settings.method == "gptq" else QuantizationModifier
    last = rounding(config_groups={"group_0": scheme}, ignore=["lm_head"])
    return [AWQModifier(), last] if settings.method == "awq" else [last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "out", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--scheme", required=True)
    parser.add_argument("--method", choices=["rtn", "gptq", "awq"], required=True)
    parser.add_argument("--observer")
    parser.add_argument("--group", type=int)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--dtype", default="float32", help="the fastest on this processor")
    settings = parser.parse_args()

    if not torch.cuda.is_available():  # its AWQ pins memory even then, which fails
        torch.Tensor.pin_memory = lambda tensor: tensor
    tokenizer = AutoTokenizer.from_pretrained(settings.source)
    model = AutoModelForCausalLM.from_pretrained(settings.source, dtype=settings.dtype)
    ids = torch.tensor(tokenizer(settings.text.read_text(encoding="utf-8"))["input_ids"])
    windows: Any = [
        {"input_ids": window, "attention_mask": torch.ones_like(window)}
        for window in ids.split(settings.context)
    ]
    oneshot(model=model, processor=tokenizer, dataset=DataLoader(windows), recipe=_recipe(settings))
    model.save_pretrained(settings.out, save_compressed=True)


if __name__ == "__main__":
    main()
