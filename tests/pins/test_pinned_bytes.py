"""The tensors that a plain conversion writes. Headers, and the split into files, are free."""

import hashlib
import shutil

import gguf
import pytest
import safetensors
from checkpoints import LATER_ENCODINGS, convert
from pinned_models import MODELS, write_pinned

from fixtures.quantized_models import to_block_fp8
from fixtures.tiny_gguf import write_from_hf

pytestmark = pytest.mark.slow

PRESETS = ["int8", "int4", "mixed", "fp8", "unary"]
ENCODINGS = [
    *(f"int{bits}:g{group}" for bits in (3, 4, 5, 6, 8) for group in (32, 64, 128)),
    *(f"int4:g{group}:sym" for group in (32, 64, 128)),
    *(f"unary:{largest}" for largest in (1, 15, 255)),
    *("fp8", "f32", "f16", "bf16", "keep"),
]


def tensors_in(path):
    """The name, type, shape and bytes of each."""
    if path.is_file():
        for tensor in gguf.GGUFReader(path).tensors:
            yield tensor.name, tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes()
    for file in path.glob("*.safetensors"):
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            yield name, tensor["dtype"], tensor["shape"], tensor["data"]


def digest(path):
    total = hashlib.sha256()
    for name, kind, shape, data in sorted(tensors_in(path)):
        total.update(f"{name} {kind} {shape}".encode() + data)
    return total.hexdigest()[:16]


@pytest.fixture(scope="module", params=[*MODELS, "gguf", "fp8"])
def source(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    if request.param == "gguf":
        write_pinned(home / "plain", "dense", hidden_size=160, intermediate_size=224, head_dim=32)
        return write_from_hf(home / "plain", home / "source.gguf", kind="Q8_0")
    if request.param == "fp8":
        write_pinned(home / "plain", "mixture")
        to_block_fp8(home / "plain", home / "source")
    else:
        write_pinned(home / "source", request.param)
    return home / "source"


@pytest.fixture
def digest_with(source, tmp_path):
    def digest_with(*options):
        result = digest(convert(source, tmp_path / "out", *options))
        shutil.rmtree(tmp_path / "out")
        return result

    return digest_with


def test_source(source, pin):
    """If this fails, the fixtures have moved, and the other failures say nothing."""
    pin({"tensors": digest(source)})


def test_presets(digest_with, pin):
    pin({preset: digest_with("--preset", preset) for preset in PRESETS})


@pytest.mark.parametrize(
    ("source", "method"),
    [
        *((name, "search") for name in ("dense", "mixture", "hybrid", "gguf", "fp8")),
        ("dense", "rtn"),
    ],
    indirect=["source"],
    scope="module",
)
def test_encodings(digest_with, method, pin):
    pin({each: digest_with(f"--rule=*proj*={each}", "--method", method) for each in ENCODINGS})


@pytest.mark.parametrize("source", ["gguf"], indirect=True, scope="module")
@pytest.mark.parametrize("method", ["search", "rtn"])
def test_later_encodings(source, tmp_path, method, pin):
    """This source has widths that are whole blocks. As floats, it has no codes to carry over."""
    floats = convert(source, tmp_path / "floats", "--rule=*proj*=f32")
    options = ["--method", method, "--force"]
    pin(
        {
            each: digest(convert(floats, tmp_path / "out", f"--rule=*proj*={each}", *options))
            for each in LATER_ENCODINGS
        }
    )


def test_budgets_without_a_text(digest_with, pin):
    pin({f"{bits} bits": digest_with("--target-bits", bits) for bits in (4.5, 6)})
