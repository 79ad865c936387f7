"""What every export keeps, what it reports, and where it lands."""

import json
import os
import resource
import signal
from pathlib import Path

import decoder
import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    EMBEDDING,
    HEAD,
    UP,
    by_name,
    contents,
    convert,
    differing_files,
    export,
    gaussian,
    library_values,
    read_json,
    update_json,
    write_tensors,
)
from programs import tool, tool_json

from fixtures.portable_models import write_portable
from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import FAMILIES, write_model, write_weights

STACKED = "model.layers.0.mlp.experts.up_proj.weight"
DIRECTORIES = ["hf", "mlx", "compressed-tensors", "tiles"]


def grouped(*kinds, suffix=""):
    return [f"{kind}:g{group}{suffix}" for kind in kinds for group in (32, 64, 128)]


CENTRED = [*grouped("int8"), *grouped("int4", suffix=":sym")]
CENTRED += [f"unary:{largest}" for largest in (1, 3, 7, 15, 31, 127, 255)] + ["f16", "bf16"]
EXACT = {
    "gguf": CENTRED + grouped("int3", "int4", "int5"),
    "mlx": CENTRED + grouped("int3", "int4", "int5", "int6"),
    "compressed-tensors": CENTRED,  # FP8 is exact only where its neighbours have it too
    "hf": [*CENTRED, *grouped("int3", "int6"), "fp8"],
}


def measured(out, model):
    return by_name(tool_json("verify", out, "--source", model)["tensors"])


def random_model(generator, directory, family, expert_widths):
    def width(*units):
        return int(generator.choice(units) * generator.integers(1, 4))

    sizes = {"hidden_size": width(32, 64, 128, 256), "vocab_size": width(37, 129)}
    sizes |= {"intermediate_size": width(32, 128, 45), "head_dim": width(8, 32)}
    if family == "qwen2":  # llama.cpp needs its heads to add up to its width
        heads = sizes["hidden_size"] // 32
        sizes |= {"head_dim": 32, "num_attention_heads": heads, "num_key_value_heads": heads}
    if "moe" in family:
        sizes |= {"moe_intermediate_size": width(*expert_widths), "num_experts": 3}
    if "qwen3_5" in family:
        sizes |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], width(32, 64))
    seed = generator.integers(1 << 30)
    return write_portable(directory, family, seed=seed, tokenizer=False, **sizes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("REQUANT_EXPORT_SEEDS", "6"))))
@pytest.mark.parametrize("target", EXACT)
def test_exact_mappings_change_no_value(tmp_path, target, seed):
    """The encodings take turns, so that one model has most of them, on shapes drawn at random."""
    generator = np.random.default_rng([seed, len(target)])
    family, fuses = list(FAMILIES)[seed % len(FAMILIES)], target == "compressed-tensors"
    source = random_model(generator, tmp_path / "source", family, [32, 64] + [45] * (not fuses))
    tensors = tool_json("inspect", source)["tensors"]
    names = [t["name"] for t in tensors if len(t["shape"]) > 1 and "conv1d" not in t["name"]]
    encodings = np.resize(generator.permutation(EXACT[target]), len(names))
    rules = [f"--rule={name}={encoding}" for name, encoding in zip(names, encodings, strict=True)]
    if fuses and "moe" in family:  # all experts need codes
        rules.append("--rule=*.experts.*=int4:g32:sym")
    model = convert(source, tmp_path / "model", *rules)

    report = export(model, tmp_path / "out", target, "--dtype", "f32")["tensors"]
    found = measured(tmp_path / "out", model)
    assert report.keys() == {tensor["name"] for tensor in tensors} <= found.keys()
    for name, tensor in report.items():
        assert (tensor["exact"], tensor["sqnr_db"]) == (
            found[name]["exact"],
            found[name]["sqnr_db"],
        )
        # GGUF holds -exp(A_log), which f32 does not give back to the last bit.
        assert tensor["exact"] or (target, name[-5:]) == ("gguf", "A_log"), name


@pytest.mark.parametrize(
    ("target", "encoding", "written", "least_db"),
    [
        ("gguf", "int6", "gguf:Q8_0", 44),
        ("gguf", "fp8", "gguf:Q8_0", 44),
        ("mlx", "fp8", "mlx:8:g32", 44),
        ("compressed-tensors", "int4", "compressed:8:g32", 44),
        ("hf", "int8", "bf16", 54),
    ],
)
def test_rounding_again_is_named_and_measured(tmp_path, target, encoding, written, least_db):
    source = write_tensors(tmp_path / "source", {UP: gaussian(160, 192, dtype=ml_dtypes.bfloat16)})
    if target != "compressed-tensors":  # where it would share the gate's floats
        write_portable(source, "llama", tokenizer=False)
    model = convert(source, tmp_path / "model", "--rule=*=keep", f"--rule={UP}={encoding}")
    result = tool("export", model, tmp_path / "out", "--to", target)
    tensor = export(model, tmp_path / "out", target, "--force")["tensors"][UP]
    assert (tensor["encoding"], tensor["exact"]) == (written, False)
    assert tensor["sqnr_db"] == measured(tmp_path / "out", model)[UP]["sqnr_db"] > least_db
    assert f"rounded again, most of all {UP}" in result.stderr
    assert result.stdout.splitlines()[1].split() == [f"{tensor['sqnr_db']:.2f}", "dB", written, UP]


@pytest.mark.parametrize(
    ("cols", "written"), [(256, "4:g128"), (576, "4:g64"), (96, "4:g32"), (100, None)]
)
@pytest.mark.parametrize(
    ("target", "prefix"), [("mlx", "mlx"), ("compressed-tensors", "compressed")]
)
def test_scales_repeat_at_the_largest_group_that_divides(tmp_path, target, prefix, cols, written):
    source = write_tensors(tmp_path / "source", {UP: gaussian(5, cols)})
    model = convert(source, tmp_path / "model", "--rule=*=int4:g128:sym")
    result = tool("export", model, tmp_path / "out", "--to", target, "--dtype", "f32")
    assert (f"became floats, such as {UP}" in result.stderr) == (not written)
    (tensor,) = tool_json("inspect", tmp_path / "out")["tensors"]
    assert tensor["encoding"] in ([f"{prefix}:{written}"] if written else ["f32"])
    assert measured(tmp_path / "out", model)[UP]["exact"]


@pytest.mark.parametrize("target", ["hf", "mlx", "tiles", "gguf"])
def test_f16_overflow_is_refused(tmp_path, target):
    tensors = write_model(tmp_path / "source", "llama")
    tensors[UP][3, 4] = 7e4
    write_weights(tmp_path / "source", tensors)
    arguments = [tmp_path / "source", tmp_path / "out", "--to", target, "--dtype", "f16"]
    assert f"{UP} is too large for f16" in tool("export", *arguments, code=3).stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


def test_verify_compares_rope_divisors_with_a_config(source, tmp_path):
    path = tmp_path / "out.gguf"
    export(source, path, "gguf")
    export(path, tmp_path / "back", "hf")
    pairs = [(path, source), (source, path), (tmp_path / "back", path)]
    assert all(tensor["exact"] for pair in pairs for tensor in measured(*pair).values())
    update_json(source / "config.json", rope_scaling=None)
    for model, other in pairs[:2]:
        assert "rope_scaling" in tool("verify", model, "--source", other, code=1).stderr


def test_an_offset_that_overflows_f16_is_refused(tmp_path):
    source = write_tensors(tmp_path / "source", {UP: 1e7 * gaussian(4, 64)})
    model = convert(source, tmp_path / "model", "--preset", "int8")
    result = tool("export", model, tmp_path / "out", "--to", "mlx", code=3)
    assert f"{UP} is too large for mlx:8:g64" in result.stderr


def load_packed(directory):
    """Knows the layout from its description alone."""
    manifest, tensors = read_json(directory / "manifest.json"), {}
    assert manifest.keys() == {"fp16", "packed"}

    def part(name, suffix, dtype):
        return np.fromfile(directory / (name.replace(".", "_") + suffix), dtype)

    for name, shape in manifest["fp16"].items():
        tensors[name] = part(name, ".fp16", "<f2").reshape(shape)
    for name, (rows, cols) in manifest["packed"].items():
        mags, k = part(name, ".mags", "u1").reshape(rows, cols), np.arange(cols, dtype=np.uint64)
        negative = part(name, ".signs", "<u8").reshape(rows, -1)[:, k // 64] >> k % 64 & 1
        assert np.array_equal(part(name, ".rmm", "u1"), mags.max(axis=1))
        values = mags * part(name, ".scales", "<f4")[:, None]
        tensors[name] = np.where(negative, -values, values)
    return manifest, tensors


def test_numpy_reads_the_packed_directory(tmp_path):
    write_model(tmp_path / "source", "qwen2", tokenizer=True, dtype=np.float16)
    model, out = convert(tmp_path / "source", tmp_path / "m", "--preset", "unary"), tmp_path / "out"
    export(model, out, "packed")
    manifest, tensors = load_packed(out)
    expected = decoder.decode(model)
    np.testing.assert_equal(tensors, expected | {HEAD: expected[EMBEDDING]})
    assert manifest["packed"].keys() == {name for name in expected if "_proj.weight" in name}
    assert all(tensor["exact"] for tensor in measured(out, model).values())
    question = ["-p", "Why?", "-n", 4, "--temperature", 0]
    assert (
        tool_json("run", out, *question)["tokens"] == tool_json("run", model, *question)["tokens"]
    )


@pytest.mark.parametrize(
    ("tensors", "preset", "words"),
    [
        ({UP: gaussian(4, 64)}, "int4", [UP, "int4:g64", "--preset unary"]),
        ({STACKED: gaussian(2, 4, 64)}, "unary", [STACKED, "experts"]),
        ({"ids": np.arange(4)}, "unary", ["ids", "i64"]),
        ({"../up": gaussian(4)}, "unary", ["../up", "name"]),
        ({"a.b": gaussian(4), "a_b": gaussian(4)}, "unary", ["a_b.fp16"]),
    ],
)
def test_packed_names_what_it_cannot_hold(tmp_path, tensors, preset, words):
    model = convert(write_tensors(tmp_path / "source", tensors), tmp_path / "m", "--preset", preset)
    message = tool("export", model, tmp_path / "out", "--to", "packed", code=3).stderr
    assert all(word in message.replace(str(tmp_path), "") for word in words), message
    assert not (tmp_path / "out").exists()


def test_tiles_put_together_are_the_padded_matrix(tmp_path):
    shapes = {UP: (1100, 600), "a.weight": (512, 256), "b.weight": (1, 1), STACKED: (2, 513, 257)}
    tensors = {name: gaussian(*shape) for name, shape in shapes.items()}
    others = {"norm.weight": gaussian(7), "ids": np.arange(5)}
    model = convert(write_tensors(tmp_path / "source", tensors | others), tmp_path / "model")
    export(model, tmp_path / "out", "tiles")
    index = read_json(tmp_path / "out" / "index.json")
    path, expected = tmp_path / "out" / index["file"], library_values(model)
    for name, shape in shapes.items():
        entry = index["tensors"][name]
        matrices = expected[name].astype(np.float16).reshape(-1, *entry["shape"][-2:])
        for tiles, matrix in zip(entry.get("experts") or [entry["tiles"]], matrices, strict=True):
            padded = np.pad(matrix, [(0, -shape[-2] % 512), (0, -shape[-1] % 256)])
            joined = np.full_like(padded, np.nan)
            for corner, offset in tiles.items():
                row, col = map(int, corner.split(","))
                tile = np.fromfile(path, "<f2", 512 * 256, offset=offset)
                joined[row : row + 512, col : col + 256] = tile.reshape(512, 256)
            np.testing.assert_array_equal(joined, padded)
    for name, (label, dtype) in {"norm.weight": ("f16", "<f2"), "ids": ("i64", "<i8")}.items():
        entry = index["tensors"][name]
        values = np.fromfile(path, dtype, len(others[name]), offset=entry["offset"])
        assert entry["dtype"] == label and np.array_equal(values, others[name].astype(dtype))


def test_hf_carries_strays_and_its_config_is_true(source, tmp_path):
    strays = {"ids": np.arange(3), "empty": gaussian(0, 4), "mask": np.float32([-np.inf, 0])}
    strays["scalar"] = np.array(1.5, ml_dtypes.bfloat16)
    write_weights(source, decoder.load_file(source / "model.safetensors") | strays)
    extra = '"ratio": 1.0, "\\"7": [-2.50, Infinity, {"a": 12345678901234567890}], '
    extra += '"quantization_config": {"quant_method": "fp8"},'
    text = (source / "config.json").read_text().replace("{", "{" + extra, 1)
    (source / "config.json").write_text(text)
    (source / "quantize_config.json").write_text("{}")

    out = tmp_path / "out"
    export(source, out, "hf", "--dtype", "f32")
    expected = json.loads(text) | {"dtype": "float32", "torch_dtype": "float32"}
    del expected["quantization_config"]
    assert json.dumps(read_json(out / "config.json"), sort_keys=True) == json.dumps(
        expected, sort_keys=True
    )
    written = decoder.load_file(out / "model.safetensors")
    np.testing.assert_equal({name: written[name] for name in strays}, strays)
    assert not (out / "quantize_config.json").exists()
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("target", ["gguf", "mlx", "hf"])
@pytest.mark.parametrize("same", [True, False])
def test_a_tied_head_is_stored_only_if_it_differs(tmp_path, target, same):
    source = write_portable(tmp_path / "source", "qwen2", tokenizer=False)
    tensors = decoder.load_file(source / "model.safetensors")
    write_weights(source, tensors | {HEAD: tensors[EMBEDDING][:: 1 if same else -1]})
    report = export(source, tmp_path / "out", target)
    assert report["tensors"][HEAD]["encoding"] == ("implied" if same else "bf16")
    assert (HEAD in library_values(tmp_path / "out")) != same
    assert all(tensor["exact"] for tensor in measured(tmp_path / "out", source).values())
    if target != "gguf":
        assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] == same


@pytest.mark.parametrize("target", ["gguf", *DIRECTORIES])
def test_force_replaces_only_what_we_wrote(converted, tmp_path, target):
    out = tmp_path / "new folder" / "out"
    export(converted, out, target, "--threads", 1)
    first = contents(out.parent)
    assert "--force" in tool("export", converted, out, "--to", target, code=3).stderr
    export(converted, out, target, "--force", "--threads", 3, env={"REQUANT_ISA": "scalar"})
    assert differing_files(first, contents(out.parent)) == []
    if target != "tiles":
        assert "source" in tool("export", out, out, "--to", target, "--force", code=3).stderr

    (out if target == "gguf" else out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    tool("export", converted, out, "--to", target, "--force", code=3)
    assert differing_files(before, contents(tmp_path)) == []


@pytest.mark.parametrize("target", ["gguf", "mlx", "compressed-tensors"])
def test_other_peoples_codes_carry_over(tmp_path, target):
    source = write_portable(tmp_path / "source", "qwen3", tokenizer=False)
    path = write_from_hf(source, tmp_path / "q4_0.gguf", kind="Q4_0")
    export(
        path,
        tmp_path / "between",
        "mlx" if target == "mlx" else "compressed-tensors",
        "--dtype=f32",
    )
    report = export(tmp_path / "between", tmp_path / "out", target)
    assert report["tensors"][UP]["encoding"].endswith(("Q4_0", ":4:g32"))
    assert all(tensor["exact"] for tensor in measured(tmp_path / "out", path).values())


def test_the_working_directory_is_filled_and_replaced(converted, tmp_path):
    (tmp_path / "here").mkdir()
    for target in ("mlx", "tiles"):
        export(converted, ".", target, "--force", cwd=tmp_path / "here")
        export(converted, tmp_path / target, target)
        assert differing_files(contents(tmp_path / target), contents(tmp_path / "here")) == []


@pytest.mark.parametrize("target", ["gguf", "hf"])
def test_an_export_that_dies_leaves_the_old_one(converted, tmp_path, target):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    out = tmp_path / "folder" / "out"
    export(converted, out, target)
    before = contents(out.parent)
    arguments = [converted, out, "--to", target, "--dtype", "f16", "--force"]
    result = tool("export", *arguments, code=None, preexec_fn=limit_file_size)
    assert result.returncode in (3, -signal.SIGXFSZ)
    changed = differing_files(before, contents(out.parent))
    assert all(Path(name).parts[0] == ".out.requant-partial" for name in changed)
    export(converted, out, target, "--force")
    assert differing_files(before, contents(out.parent)) == []


def test_names_that_transformers_would_pass_over_are_refused(tmp_path):
    source = write_tensors(tmp_path / "source", {"token_embd.weight": gaussian(4, 4)})
    assert "GGUF's names" in tool("export", source, tmp_path / "out", "--to", "hf", code=3).stderr


def test_a_damaged_source_is_refused(converted, tmp_path):
    with (converted / "layer00.safetensors").open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"damage")
    assert "layer00" in tool("export", converted, tmp_path / "out", "--to", "hf", code=3).stderr


@pytest.mark.parametrize(
    "options", [[], ["--to", "onnx"], ["--to=hf", "--dtype=int8"], ["--to=tiles", "--dtype=f32"]]
)
def test_wrong_usage(tmp_path, options):
    tool("export", tmp_path / "absent", tmp_path / "out", *options, code=2)
