"""The kit for a GPU machine, packed from the emulated build and unpacked somewhere else."""

import json
import re
import signal
import time

import pytest
from checkpoints import read_json
from programs import BUILD, ROOT, emulated, execute, start

pytestmark = pytest.mark.slow

SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so")
# Nothing may lead back to the build.
BARE = ["env", "--ignore-environment", "PATH=/usr/bin:/bin"]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    home = tmp_path_factory.mktemp("another machine")
    execute([ROOT / "bench/gpu/kit/pack.sh", BUILD, home / "kit.tar.gz", "emulated"])
    assert (home / "kit.tar.gz").stat().st_size < 50 << 20
    execute(["tar", "-xf", "kit.tar.gz"], cwd=home)
    return home / "gpu-kit"


def test_it_brings_its_own_libraries(kit):
    programs = [*kit.glob("bin/*"), kit / "lib/librequant-cuda.so"]
    listing = execute([*BARE, f"LD_LIBRARY_PATH={kit}/lib", "ldd", *programs]).stdout
    found = [path for path in re.findall(r"=> (.*) \(", listing) if not SYSTEM.search(path)]
    assert any("cjson" in path for path in found)
    assert [path for path in found if not path.startswith(str(kit))] == []


def test_every_part_passes_and_leaves_its_report(kit, tmp_path):
    parts = ["quick", "model", "benchmark", "sanitizer"]
    output = execute([*BARE, kit / "run.sh", "--small", *parts], cwd=tmp_path).stdout
    assert re.findall(r"== (\w+): passed", output) == parts
    reports = tmp_path / "reports"
    assert "the plug-in" in [check["name"] for check in read_json(reports / "quick.json")["checks"]]
    assert read_json(reports / "benchmark.json")["benchmarks"][0]["decode_tok_s"] > 0
    converted, verified, ran, *_, blocks, _ = map(json.loads, (reports / "model.jsonl").open())
    assert 8 < converted["bits_per_weight"] < 9
    assert (verified["model"]["device"], ran["device"]) == ("cuda-emulated",) * 2
    assert 0 < verified["model"]["kl_mean"] < 0.002
    assert len(ran["tokens"]) == 8
    assert "matvec gguf:Q4_K" in [kernel["name"] for kernel in blocks["kernels"]]


def test_a_part_that_fails_fails_the_kit(kit, tmp_path):
    command = [*BARE, "EMULATED_DRIVER=0", kit / "run.sh", "--small", "quick", "model"]
    output = execute(command, cwd=tmp_path, code=1).stdout
    assert re.findall(r"== (\w+): FAILED", output) == ["quick", "model"]
    assert "there is no GPU" in read_json(tmp_path / "reports/quick.json")["error"]


def test_a_check_that_is_cut_short_leaves_its_findings(tmp_path):
    report = tmp_path / "report.json"
    check = start([BUILD / "tests/gpu-check-emulated", "--report", report], env=emulated())
    while not report.exists() and check.poll() is None:
        time.sleep(0.01)
    check.kill()
    check.communicate()
    assert check.returncode == -signal.SIGKILL
    assert read_json(report)["checks"][0]["ok"]
    assert "ok" not in read_json(report)
