"""Ten times the input takes about ten times the work. Instructions are counted, not seconds."""

import re

import pytest
from checkpoints import gaussian, write_tensors
from programs import execute, tool_path

pytestmark = pytest.mark.slow

COUNTER = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]


def budget(names):
    return ["--target-size", 22 * len(names)]


def rules(names):
    return [f"--rule={name.removesuffix('weight')}*=int4" for name in names]


@pytest.mark.parametrize("options", [budget, rules])
def test_planning_grows_with_the_layers(tmp_path, options):
    def instructions(count):
        names = [f"model.layers.{i // 4}.part{i}.weight" for i in range(count)]
        source = write_tensors(tmp_path / str(count), dict.fromkeys(names, gaussian(1, 32)))
        words = [tool_path("convert"), source, tmp_path / "out", "--dry-run", "--threads=1"]
        result = execute([*COUNTER, *words, *options(names)], env={"OPENBLAS_NUM_THREADS": "1"})
        return int(re.search(r"refs: +([\d,]+)", result.stderr)[1].replace(",", ""))

    assert instructions(800) < 12 * instructions(80)
