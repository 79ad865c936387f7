"""The aarch64 build, under qemu-user, against this machine's. It says nothing of speed."""

import os

import numpy as np
import pytest
from checkpoints import (
    ENCODINGS,
    TRELLISES,
    contents,
    convert,
    differing_files,
    logits,
    random_tokens,
)
from programs import ROOT, execute

from fixtures.quantized_models import to_block_fp8, to_mlx
from fixtures.tiny_gguf import write_from_hf
from fixtures.tiny_models import FAMILIES, write_model

# qemu's processor and REQUANT_ISA, for plain C, NEON, and NEON with SDOT.
PROCESSORS = [("cortex-a72", "scalar"), ("cortex-a72", "neon"), ("neoverse-n1", "neon")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    build = tmp_path_factory.mktemp("aarch64")
    execute([ROOT / "requirements/arm64.sh", build / "sysroot"])
    options = [f"-DCMAKE_SYSROOT={build}/sysroot", "-DREQUANT_TESTS=ON", "-DREQUANT_WERROR=ON"]
    execute(["cmake", "-B", build, "--toolchain", "cmake/aarch64.cmake", *options], cwd=ROOT)
    execute(["cmake", "--build", build, "--parallel", os.cpu_count()], timeout=3600)
    return build


@pytest.fixture(params=PROCESSORS, ids="-".join)
def arm(request, build):
    cpu, isa = request.param
    qemu = ["qemu-aarch64", "-cpu", cpu, "-L", build / "sysroot"]
    return lambda name, *words: execute(
        [*qemu, build / f"bin/requant-{name}", *words], env={"REQUANT_ISA": isa}
    )


def assert_same_conversion(arm, source, out, *options):
    arm("convert", source, out / "arm", *options, "--force")
    convert(source, out / "host", *options, "--force")
    assert differing_files(contents(out / "host"), contents(out / "arm")) == [], options


def test_the_unit_tests_pass(build):
    result = execute(["ctest", "--test-dir", build, "--verbose", "--no-tests=error"])
    assert "SKIPPED" not in result.stdout


@pytest.mark.parametrize("encoding", ENCODINGS + TRELLISES)
def test_every_encoding_has_the_same_bytes_and_runs(arm, source, tmp_path, encoding):
    for method in "rtn", "search":
        options = ["--method", method, "--rule", f"*_proj.weight={encoding}"]
        assert_same_conversion(arm, source, tmp_path, *options)
    arm("verify", tmp_path / "arm", "--kernels", "--device", "cpu")


def test_quantized_sources_give_the_same_bytes(arm, tmp_path):
    source = tmp_path / "source"
    write_model(source, "qwen2", hidden_size=128, intermediate_size=192, head_dim=32)
    to_mlx(source, tmp_path / "mlx")
    to_block_fp8(source, tmp_path / "fp8")
    write_from_hf(source, tmp_path / "model.gguf", kind="Q4_0")
    for name in "mlx", "fp8", "model.gguf":
        assert_same_conversion(arm, tmp_path / name, tmp_path, "--preset", "unary")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_reference_logits(arm, tmp_path, family):
    write_model(tmp_path / "model", family)
    tokens, saved = random_tokens(20), tmp_path / "logits.npy"
    prompt = ["--tokens", ",".join(map(str, tokens)), "-n", 2]
    arm("run", tmp_path / "model", *prompt, "--device", "cpu", "--logits", saved)
    expected = logits(tmp_path / "model", tokens, "reference")
    assert np.sum((np.load(saved) - expected) ** 2) < 1e-5 * np.sum(expected**2)


@pytest.mark.parametrize("arm", PROCESSORS[-1:], indirect=True)
def test_the_real_model_has_the_same_bytes(arm, real_model, tmp_path):
    assert_same_conversion(arm, real_model, tmp_path, "--preset", "int4")
