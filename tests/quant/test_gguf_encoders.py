"""The GGUF types that we write, beside gguf-py's decoders and ggml's encoders."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import convert, gaussian, library_values, read_json
from llama_tools import needs_llama_cpp
from programs import tool
from safetensors.numpy import load_file

from fixtures.ggml import WRITTEN, ggml_blocks, load_ggml, squared_error
from fixtures.tiny_gguf import blocks_of, quantized, write_gguf

SHAPE = (33, 512)  # which leaves some lanes without a block


def distributions():
    random = np.random.default_rng(0)
    x = random.normal(size=SHAPE)
    kinds = {
        "gaussian": x / 50,
        "heavy": random.standard_t(3, SHAPE) / 50,
        "wild": random.standard_cauchy(SHAPE) / 50,
        "positive": np.abs(x),
        "near_one": 1 + x / 10,
        "near_minus_one": x / 10 - 1,
        "sparse": x * (random.random(SHAPE) < 0.05),
        "tiny": x * 1e-5,
        "huge": x * 1e4,
        "gaps": x * (np.arange(SHAPE[1]) % 64 < 32),
        "zeros": 0 * x,
    }
    return {kind: values.astype(np.float32) for kind, values in kinds.items()}


KINDS = distributions()


def decode(name, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def write_each(directory, tensors, *arguments):
    """A tensor's name starts with the type that it is to take."""
    source = write_gguf(directory / "source.gguf", tensors)
    names = {tensor.split(".")[0] for tensor in tensors}
    rules = [word for name in names for word in ("--rule", f"{name}.*=gguf:{name}")]
    out = convert(source, directory / "out", *rules, *arguments)
    parts = load_file(out / "globals.safetensors")
    return out, {name: parts[f"{name}.blocks"] for name in tensors}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    tensors = {f"{name}.{kind}": KINDS[kind] for name in WRITTEN for kind in KINDS}
    return write_each(tmp_path_factory.mktemp("written"), tensors)


@pytest.fixture(scope="module")
def ggml():
    return load_ggml(Path(shutil.which("llama-quantize")).resolve().parent)


def test_gguf_py_decodes_our_values(written):
    out, blocks = written
    ours = library_values(out)
    for tensor, data in blocks.items():
        assert ours[tensor].tobytes() == decode(tensor.split(".")[0], data).tobytes(), tensor


@needs_llama_cpp
@pytest.mark.parametrize("name", WRITTEN)
def test_error_is_no_larger_than_ggmls(written, ggml, name):
    for kind, values in KINDS.items():
        theirs = squared_error(name, ggml_blocks(ggml, name, values), values)
        assert squared_error(name, written[1][f"{name}.{kind}"], values) <= theirs, kind


@pytest.mark.parametrize("name", WRITTEN)
def test_zeros_stay_zeros(written, name):
    """A lone zero needs a level of its own, which IQ4 and the types with a min lack."""
    has_zero = name in ("Q3_K", "Q6_K", "Q4_0", "Q5_0", "Q8_0")
    for kind in ("zeros", "gaps", "sparse") if has_zero else ("zeros", "gaps"):
        assert not decode(name, written[1][f"{name}.{kind}"])[KINDS[kind] == 0].any(), kind


def test_rtn_takes_the_extremes(tmp_path):
    values = KINDS["gaussian"]
    names = ["Q4_0", "Q4_1", "Q5_0", "Q5_1"]
    _, blocks = write_each(tmp_path, {f"{name}.w": values for name in names}, "--method", "rtn")
    for name in names:
        theirs = quantized(name, values).data
        scale_bytes, size = 4 if name.endswith("1") else 2, theirs.size * 32 // values.size
        ours = blocks[f"{name}.w"].reshape(-1, size)
        assert np.array_equal(ours[:, :scale_bytes], theirs.reshape(-1, size)[:, :scale_bytes])


def test_values_on_a_grid_come_back(tmp_path):
    """As floats, so that only the search can find the grid."""
    pairs = [(name, name) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")] + [("Q4_0", "Q8_0")]
    tensors = {
        f"{target}.{source}": decode(source, quantized(source, gaussian(*SHAPE)).data)
        for source, target in pairs
    }
    _, blocks = write_each(tmp_path, tensors)
    for tensor, values in tensors.items():
        assert np.array_equal(decode(tensor.split(".")[0], blocks[tensor]), values), tensor


def test_a_narrower_types_codes_carry_over(tmp_path, written):
    """Our own blocks, whose peaks are at no particular level."""
    wider = {"Q4_0": "Q4_1 Q5_0 Q5_1 Q8_0", "Q4_1": "Q5_1", "Q5_0": "Q5_1 Q8_0", "IQ4_NL": "Q8_0"}
    tensors = {
        f"{target}.{source}": blocks_of(source, written[1][f"{source}.gaussian"])
        for source, targets in wider.items()
        for target in targets.split()
    }
    out, blocks = write_each(tmp_path, tensors)
    listed = read_json(out / "manifest.json")["tensors"]
    for tensor, data in tensors.items():
        target, source = tensor.split(".")
        assert (listed[tensor]["encoding"], listed[tensor]["sqnr_db"]) == (f"gguf:{target}", None)
        assert np.array_equal(decode(target, blocks[tensor]), decode(source, data.data)), tensor


def test_a_value_too_large_keeps_its_floats(tmp_path):
    values = gaussian(2, 256)
    values[1, 7] = 1e12
    source = write_gguf(tmp_path / "a.gguf", {"w": values})
    result = tool("convert", source, tmp_path / "out", "--rule", "*=gguf:Q4_K")
    assert "too large for gguf:Q4_K" in result.stderr
    assert np.array_equal(library_values(tmp_path / "out")["w"], values)
