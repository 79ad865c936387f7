"""Quantizes a model with one of mlx-lm's calibrated methods, for bench.accuracy.

MLX is many times faster in f32 on a CPU. So the source is in f32, and the result's floats become
f16 afterwards, which gives it the size that a user's has."""

import argparse
import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file


def _halve(out: Path) -> None:
    for path in out.glob("*.safetensors"):
        tensors = load_file(path)
        halved = {k: v.astype(np.float16) for k, v in tensors.items() if v.dtype == np.float32}
        save_file(tensors | halved, path, {"format": "mlx"})
    config = json.loads((out / "config.json").read_bytes())
    config |= {key: "float16" for key in ("dtype", "torch_dtype") if key in config}
    (out / "config.json").write_text(json.dumps(config, indent=4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "out", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--method", choices=["gptq", "awq", "dynamic_quant"], required=True)
    settings, its_own = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as home:
        # It would download another text, unless its cache has one.
        cache = Path(home) / ".cache" / "mlx-lm"
        cache.mkdir(parents=True)
        shutil.copy(settings.text, cache / "calibration_v5.txt")
        sys.argv[1:] = ["--model", str(settings.source.resolve()), *its_own]
        sys.argv += ["--mlx-path", str(out := settings.out.resolve())]
        os.environ["HOME"] = home
        os.chdir(home)
        importlib.import_module(f"mlx_lm.quant.{settings.method}").main()
    _halve(out)


if __name__ == "__main__":
    main()
