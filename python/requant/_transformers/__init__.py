"""Runs models in transformers. Only the modules in this folder import torch."""

import importlib

from requant._errors import InputError


def require_torch(path: str) -> None:
    advice = f"{path}: running it in transformers needs the extra: pip install 'requant[torch]'"
    try:
        importlib.import_module("torch")
        version = importlib.import_module("transformers").__version__
    except ImportError as cause:
        raise InputError(f"{advice} ({cause})") from cause
    if int(version.split(".")[0]) < 5:
        raise InputError(f"{advice} (transformers is {version}, and must be 5 or later)")
