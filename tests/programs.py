"""Runs the programs of the build that REQUANT_BUILD names."""

import json
import os
import platform
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = Path(os.environ.get("REQUANT_BUILD", "build")).resolve()
# `make stress` runs in full the campaigns that the tests otherwise sample.
STRESS = bool(os.environ.get("REQUANT_STRESS"))
SANITIZED = "REQUANT_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()
ISAS = ["scalar", "neon"] if platform.machine() == "aarch64" else ["scalar", "avx2", "avx512"]
HAS_BF16 = "REQUANT_ISA" not in os.environ and "avx512_bf16" in Path("/proc/cpuinfo").read_text()

# A sanitizer's own exit code would pass for "a check failed".
SANITIZERS = {"ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
# Tests run side by side, so an idle thread must not spin.
OPENMP = {"OMP_WAIT_POLICY": "passive"}
# Loading cuBLAS takes twenty times as long as running a tiny model, so tests ask for the plug-in.
NO_CUDA = {"REQUANT_CUDA_PLUGIN": str(BUILD / "no-cuda-unless-asked")}
REAL_CUDA = {"REQUANT_CUDA_PLUGIN": ""}


def execute(command, *, code=0, env=None, timeout=600, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | SANITIZERS | OPENMP | (env or {}),
        timeout=timeout,
        **options,
    )
    assert code is None or result.returncode == code, result.stdout + result.stderr
    return result


def start(command, env=None, **options):
    """Like execute, but returns the running process."""
    return subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | SANITIZERS | OPENMP | (env or {}),
        **options,
    )


def faulty_convert(fault, *arguments, **options):
    """Runs requant-convert with a fault that tests/faults.c describes."""
    return driver("faulty_convert", *arguments, env={"FAULT": fault}, **options)


def tool_path(name):
    return BUILD / "bin" / f"requant-{name}"


def tool(name, *arguments, env=None, **options):
    """Runs requant-NAME, and asserts its exit code."""
    return execute([tool_path(name), *arguments], env=NO_CUDA | (env or {}), **options)


def tool_json(name, *arguments, **options):
    return json.loads(tool(name, *arguments, "--json", **options).stdout)


def driver(name, *arguments, **options):
    """Runs the program built from tests/drivers/NAME.c."""
    return execute([BUILD / "tests" / name, *arguments], **options)


def emulated(**gpu):
    """The environment in which the tools find an emulated GPU of this description."""
    settings = {f"EMULATED_{key.upper()}": str(value) for key, value in gpu.items()}
    return settings | {"REQUANT_CUDA_PLUGIN": str(BUILD / "tests" / "librequant-cuda-emulated.so")}
