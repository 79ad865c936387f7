"""The Python package of this checkout, over the library of the build under test."""

import os
import sys
from pathlib import Path

import pytest
from programs import BUILD, SANITIZED, execute, start

if SANITIZED:
    pytest.skip("Python cannot load a library with AddressSanitizer", allow_module_level=True)

os.environ["REQUANT_LIBRARY"] = str(BUILD / "lib" / "librequant.so")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import requant

__all__ = ["ENVIRONMENT", "python", "requant", "start_python"]

ENVIRONMENT = {"PYTHONPATH": str(Path(requant.__file__).parent.parent)}


def python(code, /, *arguments, env=None, **options):
    return execute(
        [sys.executable, "-c", code, *arguments], env=ENVIRONMENT | (env or {}), **options
    )


def start_python(code, *arguments):
    return start([sys.executable, "-c", code, *arguments], env=ENVIRONMENT)
