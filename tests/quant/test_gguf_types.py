"""Every GGUF type decodes bit for bit as others decode it, and carries over where it can."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from checkpoints import by_name, convert, gaussian, library_values, read_json, update_json
from programs import ISAS, tool, tool_json
from safetensors.numpy import load_file

from fixtures.tiny_gguf import BLOCKS, blocks_of, hole, quantized, write_gguf

QUANTIZED = [name for name, (_, values, _) in BLOCKS.items() if values > 1]


def halves(blocks):
    return blocks[:, :2].copy().view(np.float16).astype(np.float32)


def bits(blocks):
    return np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)


# The types that the `gguf` package does not decode.
DECODERS = {
    "Q1_0": lambda b: np.where(bits(b), halves(b), -halves(b)),
    "Q2_0": lambda b: (bits(b)[:, ::2] + 2 * bits(b)[:, 1::2] - 1) * halves(b),
    "Q8_1": lambda b: b[:, 4:].view(np.int8) * halves(b),
    "Q8_K": lambda b: b[:, 4:260].view(np.int8) * b[:, :4].copy().view(np.float32),
}


def decode(name, data):
    with np.errstate(all="ignore"):
        if name not in DECODERS:
            return gguf.dequantize(data, gguf.GGMLQuantizationType[name])
        return DECODERS[name](data.reshape(-1, BLOCKS[name][2])).reshape(*data.shape[:-1], -1)


def random_blocks(name, count):
    return np.random.default_rng(1).integers(256, size=(count, BLOCKS[name][2]), dtype=np.uint8)


def tame_blocks(name, rows=8, cols=512):
    """Random blocks whose values are of an ordinary size."""
    blocks = random_blocks(name, 40 * rows * cols // BLOCKS[name][1])
    peaks = np.abs(decode(name, blocks)).max(axis=1)
    return blocks[(peaks > 1e-2) & (peaks < 100)][: rows * cols // BLOCKS[name][1]].reshape(
        rows, -1
    )


def assert_same_bits(ours, theirs, name):
    assert ours.shape == theirs.shape, name
    same = (ours.view(np.uint32) == theirs.view(np.uint32)) | (np.isnan(ours) & np.isnan(theirs))
    assert same.all(), name


@pytest.mark.parametrize("isa", ISAS)
def test_random_blocks_of_every_type(tmp_path, isa):
    assert len(QUANTIZED) >= 27
    # Enough blocks to meet each entry of each codebook many times.
    data = {name: random_blocks(name, 1536).reshape(512, -1) for name in QUANTIZED}
    path = write_gguf(tmp_path / "a.gguf", {name: blocks_of(name, data[name]) for name in data})
    values = library_values(path, env={"REQUANT_ISA": isa})
    for name in QUANTIZED:
        assert_same_bits(values[name], decode(name, data[name]), name)


def test_plain_types(tmp_path):
    tensors = {
        k: (gaussian(3, 7) * 999).astype(k) for k in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
    }
    brain = gaussian(3, 7).astype(ml_dtypes.bfloat16)
    path = write_gguf(tmp_path / "a.gguf", tensors | {"b": blocks_of("BF16", brain.view(np.uint8))})
    values = library_values(path)
    for name, tensor in (tensors | {"b": brain}).items():
        assert_same_bits(values[name], tensor.astype(np.float32), name)


def test_keep_stores_the_blocks_as_they_are(tmp_path):
    data = {name: tame_blocks(name) for name in QUANTIZED}
    path = write_gguf(tmp_path / "a.gguf", {name: blocks_of(name, data[name]) for name in data})
    out = convert(path, tmp_path / "out", "--rule", "*=keep")
    parts, values = load_file(out / "globals.safetensors"), library_values(out)
    listed = read_json(out / "manifest.json")["tensors"]
    for name in QUANTIZED:
        assert (listed[name]["encoding"], listed[name]["sqnr_db"]) == (f"gguf:{name}", None)
        assert np.array_equal(parts[f"{name}.blocks"], data[name])
        assert_same_bits(values[name], decode(name, data[name]), name)
    assert all(t["exact"] for t in tool_json("verify", out, "--source", path)["tensors"])


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("int8:g32", "Q8_0 Q8_1 Q4_0 Q5_0 IQ4_NL MXFP4 Q1_0 Q2_0 TQ1_0 TQ2_0"),
        ("int4:g32", "Q4_0 Q4_1 Q1_0 Q2_0 TQ1_0 TQ2_0"),
        ("int4:g64", "Q1_0 Q2_0 TQ1_0 TQ2_0"),
    ],
)
def test_codes_carry_over(tmp_path, encoding, names):
    data = {name: tame_blocks(name) for name in names.split()}
    if "Q4_1" in data:  # a random scale can be too small beside its offset for f32 to tell codes
        data["Q4_1"] = quantized("Q4_1", gaussian(8, 512)).data
    path = write_gguf(tmp_path / "a.gguf", {name: blocks_of(name, data[name]) for name in data})
    result = tool("convert", path, tmp_path / "out", "--rule", f"*={encoding}")
    assert "rounded again" not in result.stderr
    values = library_values(tmp_path / "out")
    for name, listed in read_json(tmp_path / "out" / "manifest.json")["tensors"].items():
        assert (listed["encoding"], listed["sqnr_db"]) == (encoding, None), name
        assert np.array_equal(values[name], decode(name, data[name])), name


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "IQ4_XS"])
def test_rounding_again_warns(tmp_path, name):
    path = write_gguf(tmp_path / "a.gguf", {"w": blocks_of(name, tame_blocks(name))})
    assert "rounded again" in tool("convert", path, tmp_path / "out").stderr
    assert tool_json("verify", tmp_path / "out", "--source", path, "--min-sqnr", 30)["ok"]


def test_quantized_tensors_of_every_rank(tmp_path):
    shapes = {"vector": (64,), "stack": (3, 2, 64), "four": (2, 3, 2, 32)}
    tensors = {name: quantized("Q8_0", gaussian(*shape)) for name, shape in shapes.items()}
    path = write_gguf(tmp_path / "a.gguf", tensors | {"empty": hole("Q8_0", 0, 32)})
    out = convert(path, tmp_path / "out")
    values = library_values(out)
    assert values["empty"].shape == (0, 32)
    for name, tensor in tensors.items():
        assert_same_bits(values[name], decode("Q8_0", tensor.data), name)
    assert by_name(tool_json("inspect", path)["tensors"])["vector"]["bytes"] == 68
    assert tool_json("verify", out, "--source", path)["ok"]


def test_a_type_that_is_only_read_is_no_target(source, tmp_path):
    result = tool("convert", source, tmp_path / "out", "--rule", "*=gguf:TQ1_0", code=2)
    assert "cannot be converted to gguf:TQ1_0" in result.stderr


def test_manifest_with_part_of_a_block(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": quantized("Q8_0", gaussian(2, 64))})
    manifest = convert(path, tmp_path / "out", "--rule", "*=keep") / "manifest.json"
    update_json(manifest, tensors={"w": read_json(manifest)["tensors"]["w"] | {"shape": [2, 70]}})
    assert "impossible" in tool("inspect", tmp_path / "out", code=3).stderr
