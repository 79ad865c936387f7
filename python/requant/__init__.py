"""Read, convert, verify, export and run model checkpoints."""

from requant._checkpoint import Checkpoint, TensorInfo, Tile, open
from requant._errors import CheckFailed, Error, InputError, RequantWarning, UsageError
from requant._hub import fetch
from requant._imatrix import imatrix
from requant._jobs import ConvertOptions, ExportOptions, VerifyOptions, convert, export, verify
from requant._library import library as _library
from requant._model import Generation, Model, ModelOptions, Sampling, Token
from requant._watch import Progress

__version__: str = _library.rq_version().decode()

__all__ = [
    "CheckFailed",
    "Checkpoint",
    "ConvertOptions",
    "Error",
    "ExportOptions",
    "Generation",
    "InputError",
    "Model",
    "ModelOptions",
    "Progress",
    "RequantWarning",
    "Sampling",
    "TensorInfo",
    "Tile",
    "Token",
    "UsageError",
    "VerifyOptions",
    "convert",
    "export",
    "fetch",
    "imatrix",
    "open",
    "verify",
]
