"""A second reader of the converted directory, which shares nothing with the first.

It follows the format's description, and opens files with the stock safetensors library.
"""

import json
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

DTYPES = {
    "BOOL": np.bool_,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "U32": np.uint32,
    "U64": np.uint64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
}


def load_file(path):
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def load_manifest(directory):
    return json.loads((directory / "manifest.json").read_text(encoding="utf-8"))


def _parse(encoding):
    """The kind, the option and any stream's bits. Some variants only choose other scales."""
    kind, _, setting = re.sub(":(sym|asym|bf16)", "", encoding).partition(":")
    if setting.endswith(":offset"):
        return "offset", setting.removesuffix(":offset"), 8
    if kind.startswith("trellis"):
        return "trellis", setting, int(kind[-1])
    if kind in ("int2", "int3", "int4", "int5", "int6"):
        return "offset", setting, int(kind[3])
    return (encoding if setting == "channel" else kind), setting, None


def part_layouts(encoding, shape):
    """The suffix, dtype and shape of each part, in the order of the manifest's hashes."""
    kind, setting, bits = _parse(encoding)
    if kind not in ("offset", "int8", "fp8", "fp8:channel", "nvfp4", "mxfp4", "unary", "trellis"):
        return [("", kind.upper(), shape)]
    *stack, n, k = shape

    def cells(length, step):
        return -(-length // step)

    match kind:
        case "int8":
            parts = [(".q8", "I8", [n, k]), (".s", "F16", [n, cells(k, int(setting[1:]))])]
        case "offset":
            groups = cells(k, int(setting[1:]))
            parts = [(f".q{bits}", "U8", [n, cells(k * bits, 8)]), (".sm", "F16", [n, groups, 2])]
        case "fp8":
            blocks = [cells(n, 128), cells(k, 128)]
            parts = [(".f8", "F8_E4M3", [n, k]), (".scale_inv", "F32", blocks)]
        case "fp8:channel":
            parts = [(".f8", "F8_E4M3", [n, k]), (".scale", "F32", [n])]
        case "nvfp4":
            parts = [(".f4", "U8", [n, k // 2]), (".s", "F8_E4M3", [n, k // 16])]
            parts += [(".global", "F32", [n])]
        case "mxfp4":
            parts = [(".f4", "U8", [n, k // 2]), (".e", "U8", [n, k // 32])]
        case "unary":
            parts = [(".mags", "U8", [n, k]), (".signs", "U64", [n, cells(k, 64)])]
            parts += [(".scales", "F32", [n]), (".rmm", "U8", [n])]
        case "trellis":
            parts = [(".streams", "U32", [n, cells(k, 128), 4 * bits])]
            parts += [(".row_scales", "BF16", [n]), (".column_scales", "BF16", [1, k])]
    return [(suffix, dtype, stack + dims) for suffix, dtype, dims in parts]


def inflate(streams, ends):
    pieces = np.split(streams, ends.astype(int))
    assert not pieces.pop().size
    chunks = [zlib.decompress(piece.tobytes()) for piece in pieces]
    assert all(len(chunk) == 2**20 for chunk in chunks[:-1])
    return b"".join(chunks)


def load_parts(directory):
    """Maps each tensor's name to its entry in the manifest and its parts."""
    manifest = load_manifest(directory)
    entries = manifest["tensors"]
    files = {file: load_file(directory / file) for file in {e["file"] for e in entries.values()}}
    tensors = {}
    for name, entry in entries.items():
        parts = []
        for suffix, dtype, shape in part_layouts(entry["encoding"], entry["shape"]):
            part = files[entry["file"]].pop(name + suffix)
            if "zlib" in manifest["requires"]:
                ends = files[entry["file"]].pop(name + suffix + ".ends")
                assert (part.dtype, ends.dtype) == (np.uint8, np.uint64)
                part = np.frombuffer(inflate(part, ends), DTYPES[dtype]).reshape(shape)
            assert (part.dtype, list(part.shape)) == (DTYPES[dtype], shape), name + suffix
            parts.append(part)
        tensors[name] = entry, parts
    assert not any(files.values()), "the files hold parts that belong to no tensor"
    return tensors


def _e2m1(pairs, k):
    codes = (pairs[..., k // 2] >> k % 2 * 4 & 15).astype(np.uint8)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) + 0  # code 8 is +0


def _trellis_table(bits, letter):
    """From the very page that specifies it."""
    page = (Path(__file__).parent.parent / "docs" / "format.md").read_text(encoding="utf-8")
    return np.array(re.search(rf"^\| {bits} \| {letter} \| (.*) \|$", page, re.M)[1].split(), int)


def _trellis_levels(streams, bits):
    word, stretch, bit = np.ogrid[: 4 * bits, :8, :4]
    ring = np.zeros((*streams.shape[:-1], 128 * bits), np.uint8)
    ring[..., 4 * (4 * bits * stretch + word) + bit] = streams[..., word] >> (4 * stretch + bit) & 1

    def nibble(offset):
        first = bits * np.arange(128) + offset
        return sum(ring[..., (first + i) % (128 * bits)] << i for i in range(4))

    by_place = _trellis_table(bits, "A")[nibble(0) ^ nibble(4) ^ nibble(10)]
    by_place += _trellis_table(bits, "B")[nibble(0) ^ nibble(6) ^ nibble(10)]
    j, i = np.divmod(np.arange(128), 16)
    levels = np.empty(by_place.shape, np.float32)
    levels[..., 8 * i + 4 * (j % 2) + j // 2] = by_place
    return levels.reshape(*levels.shape[:-2], -1)


def _hadamard(values):
    size = values.shape[-1]
    for d in (1 << stage for stage in range(size.bit_length() - 1)):
        x, y = np.moveaxis(values.reshape(*values.shape[:-1], -1, 2, d), -2, 0)
        values = np.stack([x + y, x - y], axis=-2).reshape(values.shape)
    return values * np.float32(1 / np.sqrt(size))


def _unrotated(values):
    width = values.shape[-1]
    span = 1 << width.bit_length() - 1
    if span != width:
        k = np.arange(width - span, width, dtype=np.uint32)
        last = _hadamard(values[..., -span:])
        values[..., -span:] = np.where(k * k * np.uint32(0x9E3779B1) >> 31, -last, last)
    values[..., :span] = _hadamard(values[..., :span])
    return values


def _decode(encoding, shape, parts):
    kind, setting, bits = _parse(encoding)
    if len(parts) == 1:
        return parts[0].astype(np.float32)
    n, k = np.arange(shape[-2]), np.arange(shape[-1])
    match kind:
        case "int8":
            q, s = (part.astype(np.float32) for part in parts)
            return q * s[..., k // int(setting[1:])]
        case "offset":
            stream = np.unpackbits(parts[0], axis=-1, bitorder="little")
            q = sum(stream[..., k * bits + bit] << bit for bit in range(bits))
            sm = parts[1].astype(np.float32)[..., k // int(setting[1:]), :]
            return q.astype(np.float32) * sm[..., 0] + sm[..., 1]
        case "fp8":
            f8, scale_inv = parts
            return f8.astype(np.float32) * scale_inv[..., n[:, None] // 128, k // 128]
        case "fp8:channel":
            f8, scale = parts
            return f8.astype(np.float32) * scale[..., None]
        case "nvfp4":
            f4, s, overall = parts
            return _e2m1(f4, k) * (s.astype(np.float32) / overall[..., None])[..., k // 16]
        case "mxfp4":
            f4, e = parts
            return _e2m1(f4, k) * e.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., k // 32]
        case "unary":
            mags, signs, scales, _ = parts
            negative = np.unpackbits(signs.view(np.uint8), axis=-1, bitorder="little")[..., k]
            values = mags.astype(np.float32) * scales[..., None]
            return np.where(negative, -values, values)
        case "trellis":
            rows, columns = (part.astype(np.float32) for part in parts[1:])
            return _unrotated(_trellis_levels(parts[0], bits)[..., k]) * rows[..., None] * columns


def decode(directory):
    """Maps each tensor's name to its values in f32."""
    return {
        name: _decode(entry["encoding"], entry["shape"], parts)
        for name, (entry, parts) in load_parts(directory).items()
    }
