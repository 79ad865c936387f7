"""The size that each of llama.cpp's presets stands for, against llama-quantize's own choices."""

import re
from collections import defaultdict

import gguf
import numpy as np
import pytest
from imatrices import write_imatrix
from llama_tools import needs_llama_cpp
from programs import driver, execute

from fixtures.tiny_gguf import BLOCKS, hole, write_gguf

SIZES = ["Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M"]
SIZES += ["IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "IQ4_XS"]
PLAIN = ["Q6_K", "Q8_0", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F16", "BF16"]
SMALLER_WITH_A_MATRIX = {"IQ3_XXS", "IQ4_XS", "IQ4_NL"}

# None of these is a family that we run, so their tensors keep GGUF's names.
SHAPES = {
    "dense": {},
    "grouped and tied": {"key_heads": 2, "tied": True, "layers": 35},
    "odd widths": {"width": 288, "inner": 352, "key_heads": 2},
    "eight experts": {"architecture": "olmoe", "experts": 8},
    "shared experts": {"architecture": "qwen2moe", "experts": 4, "shared": True, "tied": True},
    "fused": {"architecture": "falcon", "fused": True, "key_heads": 1},
}


def write_outline(
    path,
    architecture="internlm2",
    layers=17,
    width=256,
    inner=512,
    key_heads=8,
    experts=0,
    **traits,
):
    """A model of 8 heads whose weights are a hole in the file."""
    keys = key_heads * width // 8
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    if traits.get("fused"):
        layer = {"attn_qkv": (width + 2 * keys, width)}
    layer["attn_output"] = (width, width)
    dense = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if experts:
        layer |= {f"{name}_exps": (experts, *shape) for name, shape in dense.items()}
        layer |= {f"{name}_shexp": shape for name, shape in dense.items() if traits.get("shared")}
    else:
        layer |= dense
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    for name in ["token_embd"] if traits.get("tied") else ["token_embd", "output"]:
        shapes[name] = (300, width)
    metadata = {
        ".block_count": layers,
        ".context_length": 64,
        ".embedding_length": width,
        ".feed_forward_length": inner,
        ".attention.head_count": 8,
        ".attention.head_count_kv": key_heads,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        ".attention.layer_norm_epsilon": 1e-5,
    }
    if experts:
        metadata |= {".expert_count": experts, ".expert_used_count": 2}
    tensors = {f"{name}.weight": hole("F32", *shape) for name, shape in shapes.items()}
    return write_gguf(path, tensors, metadata, architecture)


def our_mixes(path, presets):
    mixes = defaultdict(dict)
    for line in driver("mix", path, *presets).stdout.splitlines():
        preset, name, kind = line.split()
        mixes[preset][name] = kind.removeprefix("gguf:").upper()
    return mixes


def their_mix(path, preset, with_matrix):
    sums = {"blk.0.attn_output.weight": np.ones((1, 8))}  # a dry run only asks if there is one
    options = ["--imatrix", write_imatrix(path.parent / "dat", sums, "dat")] if with_matrix else []
    log = execute(["llama-quantize", "--dry-run", *options, path, preset]).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*MiB \((\w+)\)$", log, re.M)
    return {name: kind.upper() for name, kind in rows}


def bits(kind):
    _, values, size = BLOCKS[kind]
    return 8 * size / values


@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_each_tensor_has_llama_quantizes_type(tmp_path, shape):
    path = write_outline(tmp_path / "model.gguf", **SHAPES[shape])
    for preset, ours in our_mixes(path, SIZES + PLAIN).items():
        assert int(ours.pop("file_type")) == gguf.LlamaFileType[f"MOSTLY_{preset}"]
        assert ours == their_mix(path, preset, preset in SMALLER_WITH_A_MATRIX), preset


@needs_llama_cpp
@pytest.mark.parametrize("preset", ["IQ3_XXS", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0"])
def test_the_smaller_of_two_mixes_counts(tmp_path, preset):
    path = write_outline(tmp_path / "model.gguf")
    ours = our_mixes(path, [preset])[preset]
    other = their_mix(path, preset, preset not in SMALLER_WITH_A_MATRIX)
    assert min(bits(kind) - bits(ours[name]) for name, kind in other.items()) == 0
    assert max(bits(kind) - bits(ours[name]) for name, kind in other.items()) > 0
