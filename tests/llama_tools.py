"""What llama.cpp's own programs make of a GGUF."""

import json
import shutil

import gguf
import numpy as np
import pytest
from programs import execute

TOOLS = ["bench", "debug", "imatrix", "perplexity", "quantize", "tokenize"]
PROGRAMS = [f"llama-{name}" for name in TOOLS]
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason=f"needs {', '.join(PROGRAMS)} on PATH"
)


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def llama_cpp_ids(path, text):
    (path.parent / "text").write_bytes(text.encode())
    options = ["-f", path.parent / "text", "--ids", "--no-escape", "--log-disable"]
    return json.loads(execute(["llama-tokenize", "-m", path, *options], errors="replace").stdout)


def llama_cpp_logits(path, text, *more_options):
    """The text's tokens, and the logits after the last."""
    out = path.parent / "logits"
    options = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-escape"]
    options += ["--save-logits", "--logits-output-dir", out, *more_options]
    execute(["llama-debug", "-m", path, "-p", text, *options], errors="replace")
    tokens = np.fromfile(out / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return tokens.tolist(), np.fromfile(out / f"llamacpp-{path.stem}.bin", np.float32)
