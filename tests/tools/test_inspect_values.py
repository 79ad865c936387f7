"""requant-inspect --tensor, and sources named as org/name."""

import numpy as np
import pytest
from programs import tool, tool_json
from safetensors.numpy import save_file

MATRIX = "model.layers.0.mlp.up_proj.weight"
STACK = "model.layers.0.mlp.experts.up_proj.weight"


@pytest.fixture(scope="module")
def values():
    generator = np.random.default_rng(0)
    return {
        MATRIX: generator.normal(3, 2, (700, 300)).astype(np.float32),
        STACK: generator.normal(0, 1, (3, 40, 70)).astype(np.float32),
        "conv": generator.normal(0, 1, (6, 4, 3, 3)).astype(np.float32),
        "bias": np.array([0, 1, -2], np.float32),
        "scalar": np.array(7, np.float32),
        "empty": np.zeros((0, 5), np.float32),
        "mask": np.array([1, -np.inf, 3], np.float32),
        "huge": np.array([1, 1e6], np.float32),
    }


@pytest.fixture(scope="module")
def source(values, tmp_path_factory):
    tensors = {name: value for name, value in values.items() if name != STACK}
    for number, expert in enumerate(values[STACK]):
        tensors[STACK.replace("experts.", f"experts.{number}.")] = expert
    path = tmp_path_factory.mktemp("source") / "model.safetensors"
    save_file(tensors, path)
    return path


@pytest.fixture
def read(tmp_path):
    def read(source, name, *options):
        out = tmp_path / "values.npy"
        result = tool_json("inspect", source, "--tensor", name, "--out", out, *options)
        assert result["shape"] == list(np.load(out).shape)
        return np.load(out), result

    return read


def test_whole_tensors(source, values, read):
    for name, expected in values.items():
        np.testing.assert_array_equal(read(source, name)[0], expected, strict=True)


def test_statistics(source, values, read):
    matrix = values[MATRIX].astype(np.float64)
    for options, part in [([], matrix), (["--tile", "512,256"], matrix[512:, 256:])]:
        result = read(source, MATRIX, *options)[1]
        found = [result[key] for key in ["count", "min", "max", "mean", "std"]]
        assert found == pytest.approx([part.size, part.min(), part.max(), part.mean(), part.std()])
    result = read(source, "mask")[1]
    assert (result["not_finite"], result["min"], result["mean"]) == (1, 1, 2)
    assert read(source, "bias")[1]["zeros"] == 1
    assert read(source, "empty")[1]["mean"] is None


@pytest.mark.parametrize("encoding", ["keep", "int8", "int4", "fp8", "unary"])
def test_parts_agree_with_the_whole(source, tmp_path, read, encoding):
    model = tmp_path / "model"
    tool("convert", source, model, "--rule", f"*proj*={encoding}")
    for path in [source, model]:
        matrix, stack = read(path, MATRIX)[0], read(path, STACK)[0]
        tile = np.zeros((512, 256), np.float32)
        tile[:188, :44] = matrix[512:, 256:]
        expert_tile = np.pad(stack[1], [(0, 472), (0, 186)])
        for name, options, expected in [
            (MATRIX, ["--rows", "699,0,126-129,0"], matrix[[699, 0, 126, 127, 128, 129, 0]]),
            (MATRIX, ["--tile", "0,0"], matrix[:512, :256]),
            (MATRIX, ["--tile", "512,256", "--dtype", "f16"], tile.astype(np.float16)),
            (STACK, ["--expert", 2], stack[2]),
            (STACK, ["--expert", 1, "--rows", "3-4"], stack[1, 3:5]),
            (STACK, ["--expert", 1, "--tile", "0,0"], expert_tile),
            (STACK, ["--rows", "39-40"], stack.reshape(-1, 70)[39:41]),
        ]:
            np.testing.assert_array_equal(read(path, name, *options)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rows", "1"], "needs --tensor"),
        (["--tensor", MATRIX, "--rows", "700"], "700 rows"),
        (["--tensor", MATRIX, "--rows", "5-2"], "0,5,9-12"),
        (["--tensor", MATRIX, "--rows", "1,"], "0,5,9-12"),
        (["--tensor", MATRIX, "--rows", ""], "0,5,9-12"),
        (["--tensor", MATRIX, "--tile", "1,1"], "multiple of 512"),
        (["--tensor", MATRIX, "--tile", "1024,0"], "no tile"),
        (["--tensor", MATRIX, "--expert", "0"], "no expert"),
        (["--tensor", STACK, "--expert", "3"], "no expert"),
        (["--tensor", STACK, "--tile", "0,0"], "needs --expert"),
        (["--tensor", MATRIX, "--dtype", "bf16"], "f32 or f16"),
        (["--tensor", "model.layer.0.mlp.up_prj.weight"], f"nearest are {MATRIX}"),
        (["--tensor", "experts.up_proj"], f"nearest are {STACK}"),
    ],
)
def test_wrong_usage(source, options, message):
    assert message in tool("inspect", source, *options, code=2).stderr


def test_f16_overflow_leaves_an_earlier_file(source, tmp_path):
    out = tmp_path / "values.npy"
    tool("inspect", source, "--tensor", "huge", "--out", out)
    earlier = out.read_bytes()
    result = tool("inspect", source, "--tensor", "huge", "--dtype", "f16", "--out", out, code=3)
    assert "huge: 1e+06 is too large for f16" in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", "."),
        ("HUGGINGFACE_HUB_CACHE", "."),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_name_in_the_cache(source, tmp_path, variable, below):
    unset = dict.fromkeys(
        ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"], ""
    )
    env = unset | {variable: str(tmp_path)}
    assert "hf download org/tiny" in tool("inspect", "org/tiny", env=env, code=3).stderr

    repository = tmp_path / below / "models--org--tiny"
    (repository / "snapshots" / "new").mkdir(parents=True)
    (repository / "snapshots" / "new" / "model.safetensors").symlink_to(source)
    expected = tool_json("inspect", source)
    assert tool_json("inspect", "org/tiny", env=env) == expected

    (repository / "snapshots" / "an older one").mkdir()
    assert "2 snapshots" in tool("inspect", "org/tiny", env=env, code=3).stderr
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("new")
    tool("convert", "org/tiny", tmp_path / "model", env=env)
    tool("verify", tmp_path / "model", "--source", "org/tiny", env=env)


def test_name_that_the_client_downloaded(real_model):
    by_name = tool_json("inspect", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert by_name == tool_json("inspect", real_model)
