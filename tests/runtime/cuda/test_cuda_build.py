"""What nvcc built, and how the tools load it. None of it needs a GPU."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from programs import BUILD, REAL_CUDA, SANITIZED, execute, tool, tool_path

PLUGIN = BUILD / "lib" / "librequant-cuda.so"
CHIPS = {80, 86, 89, 90, 100, 120}
# Not every toolkit comes with it, so the test requirements bring one.
CUOBJDUMP = shutil.which("cuobjdump") or shutil.which(
    "cuobjdump", path=Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
)

needs_plugin = pytest.mark.skipif(
    not PLUGIN.exists(),
    reason="sanitizers run the emulated back end instead"
    if SANITIZED
    else "this build has no CUDA back end",
)
needs_cuobjdump = pytest.mark.skipif(not CUOBJDUMP, reason="cuobjdump is not installed")


@pytest.mark.parametrize("name", ["inspect", "convert", "verify", "run"])
def test_tools_link_no_cuda_library(name):
    needed = re.findall(r"NEEDED +(\S+)", execute(["objdump", "-p", tool_path(name)]).stdout)
    assert needed
    assert not [library for library in needed if library.startswith(("libcu", "libnv"))]


def test_tools_run_without_the_plugin(converted, tmp_path):
    (tmp_path / "bin").mkdir()
    command = [shutil.copy(tool_path("run"), tmp_path / "bin"), converted, "--tokens", 1, "-n", 1]
    assert "device: cpu (this build has no CUDA back end" in execute(command).stderr
    assert "no CUDA back end" in execute([*command, "--device", "cuda"], code=3).stderr


def build_plugin(directory, source, *options):
    (directory / "plugin.c").write_text(source)
    path = directory / "plugin.so"
    execute(["cc", "-shared", "-fPIC", directory / "plugin.c", "-o", path, *options])
    return {"REQUANT_CUDA_PLUGIN": str(path)}


def test_tools_run_without_the_libraries_of_the_plugin(converted, tmp_path):
    build_plugin(tmp_path, "int absent;", "-Wl,-soname,libcublas-absent.so")
    library = (tmp_path / "plugin.so").rename(tmp_path / "library.so")
    env = build_plugin(tmp_path, "int rq_cuda_plugin;", "-Wl,--no-as-needed", library)
    result = tool("run", converted, "--tokens", 1, "-n", 1, env=env)
    assert "device: cpu (the CUDA back end does not load: libcublas-absent.so" in result.stderr


def test_a_plugin_of_another_version_is_refused(converted, tmp_path):
    env = build_plugin(tmp_path, 'const char *rq_cuda_plugin[3] = {"0.0.1"};')
    result = tool("run", converted, "--tokens", 1, "--device", "cuda", code=3, env=env)
    assert "another build of requant (0.0.1" in result.stderr


@needs_plugin
def test_plugin_loads_and_looks_for_a_gpu(converted):
    env = REAL_CUDA | {"CUDA_VISIBLE_DEVICES": ""}
    result = tool("run", converted, "--tokens", 1, "-n", 1, env=env)
    assert re.search(r"device: cpu \(.*(NVIDIA driver|CUDA cannot find a GPU)", result.stderr)


@needs_plugin
def test_plugin_exports_one_symbol():
    symbols = execute(["nm", "--dynamic", "--defined-only", "--just-symbols", PLUGIN]).stdout
    assert symbols.split() == ["rq_cuda_plugin"]


@needs_plugin
@needs_cuobjdump
def test_every_chip_is_compiled_for():
    def chips(option):
        listing = execute([CUOBJDUMP, option, PLUGIN]).stdout
        return {int(chip) for chip in re.findall(r"\.sm_(\d+)\.", listing)}

    assert (chips("--list-elf"), chips("--list-ptx")) == (CHIPS, {90})


@needs_plugin
@needs_cuobjdump
def test_no_kernel_spills():
    usage = execute([CUOBJDUMP, "--dump-resource-usage", PLUGIN]).stdout
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert sum("matvec_kernel" in name for name, _ in stacks) >= 16 * len(CHIPS)
    assert sum("small_batch_kernel" in name for name, _ in stacks) >= 21 * len(CHIPS)
    for kernel in ("trellis_matvec_kernel", "round_streams_kernel"):
        assert sum(kernel in name for name, _ in stacks) == 5 * len(CHIPS)
    assert [name for name, size in stacks if int(size)] == []
