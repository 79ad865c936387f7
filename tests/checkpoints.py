"""Makes, changes and measures checkpoints."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
from programs import driver, tool, tool_json

from fixtures.tiny_models import write_json, write_weights

PRESETS = ["int8", "int4", "mixed", "fp8", "unary"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODINGS = [
    *(f"{kind}:g{group}" for kind in ("int8", "int4") for group in (32, 64, 128)),
    *("int3:g32", "int5:g64", "int6:g128", "int4:g32:sym", "int4:g128:sym"),
    "fp8",
    *(f"unary:{largest}" for largest in (1, 15, 255)),
    *("f32", "f16", "bf16"),
]
# Those that came after 0.1.0. The first two take only widths that are whole blocks.
LATER_ENCODINGS = [
    *("nvfp4", "mxfp4", "fp8:channel", "int4:g32:asym", "int2:g64", "int8:g64:offset"),
    *(f"int{bits}:g64:bf16" for bits in (2, 3, 4, 5, 6, 8)),
    *("int4:g128:sym:bf16", "int8:g32:offset:bf16"),
]
TRELLISES = [f"trellis{bits}" for bits in range(2, 7)]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
UP = "model.layers.0.mlp.up_proj.weight"

# An override of a config that removes the key.
ABSENT = object()


def gaussian(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(dtype)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(512, size=count).tolist()


def write_tensors(directory, tensors):
    """Writes a checkpoint that has no config."""
    directory.mkdir(parents=True, exist_ok=True)
    write_weights(directory, tensors)
    return directory


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def update_json(path, **changes):
    merged = (read_json(path) if path.exists() else {}) | changes
    write_json(path, {key: value for key, value in merged.items() if value is not ABSENT})


def split_safetensors(path):
    """The header's JSON, and the offset of the data."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), start


def contents(directory):
    """Everything under a directory, hidden or not, for comparison."""
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def writings(*directories):
    """The weight files in some directories. An entry changes if its file is written again."""
    files = [path for directory in directories for path in directory.glob("*.safetensors")]
    return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def differing_files(before, after):
    return sorted(n for n in before.keys() | after.keys() if before.get(n, 0) != after.get(n, 0))


def convert(source, destination, *arguments, **options):
    tool("convert", source, destination, *arguments, **options)
    return destination


def encode(source, destination, encoding, *arguments, **options):
    """Converts with one encoding for every matrix but the norms and biases."""
    return convert(
        source, destination, "--rule", f"*_proj.weight={encoding}", *arguments, **options
    )


def export(model, out, target, *arguments, **options):
    """Gives the report, with its tensors by name."""
    report = tool_json("export", model, out, "--to", target, *arguments, **options)
    return report | {"tensors": by_name(report["tensors"])}


def by_name(items):
    return {item["name"]: item for item in items}


def library_values(model, **options):
    """Every tensor, as the C interface decodes it."""
    with tempfile.NamedTemporaryFile() as out:
        listing = driver("decode", model, out.name, **options).stdout
        values = np.fromfile(out.name, np.float32)
    tensors = {}
    for line in listing.splitlines():
        name, *dims = line.split("\t")
        shape = [int(dim) for dim in dims]
        head, values = np.split(values, [math.prod(shape)])
        tensors[name] = head.reshape(shape)
    return tensors


def run(model, tokens, *arguments, **options):
    return tool_json("run", model, "--tokens", ",".join(map(str, tokens)), *arguments, **options)


def logits(model, tokens, device, *arguments, **options):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "logits.npy"
        run(model, tokens, "--device", device, "-n", 1, "--logits", path, *arguments, **options)
        return np.load(path)


def log_softmax(values):
    shifted = values.astype(np.float64) - values.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def sqnr_db(original, decoded):
    original = original.astype(np.float64)
    return 10 * np.log10(np.sum(original**2) / np.sum((original - decoded) ** 2))


def transformers_logits(model, tokens):
    # Imported here, since it takes seconds and the sanitizer pass has no use for it.
    import torch
    from transformers import AutoModelForCausalLM

    network, problems = AutoModelForCausalLM.from_pretrained(
        model,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(problems.values()), problems
    with torch.no_grad():
        return network(torch.tensor([tokens])).logits[0].numpy()
