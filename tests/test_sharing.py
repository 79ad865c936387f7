"""What requant takes of a machine that it shares. bench/sharing.py has the timings."""

import os
import sysconfig
from pathlib import Path

import pytest
from package import python
from programs import driver

V1 = "4:memory:/job\n3:cpuset:/\n2:cpuacct,cpu:/job\n0::/\n"
GROUPS = {
    "no control groups": ("", {}, (-1, -1)),
    "v2, unlimited": ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, (-1, -1)),
    "v2, a container": ("0::/\n", {"cpu.max": "150000 100000", "memory.max": 4096}, (2, 4096)),
    "v2, a part of a processor": ("0::/\n", {"cpu.max": "5000 100000"}, (1, -1)),
    "v2, limited above": (
        "0::/pod/a:b/job\n",
        {"pod/cpu.max": "150000 50000", "pod/a:b/job/cpu.max": "800000 100000"}
        | {"pod/memory.max": 8192, "pod/a:b/memory.max": 4096, "other/cpu.max": "1000 100000"},
        (3, 4096),
    ),
    "v1, unlimited": (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, (-1, -1)),
    "v1, a job": (
        V1,
        {"cpu/job/cpu.cfs_quota_us": 400000, "cpu/job/cpu.cfs_period_us": 100000}
        | {"memory/job/memory.limit_in_bytes": 4096, "memory/memory.limit_in_bytes": 2**63 - 4096},
        (4, 4096),
    ),
    "v1, a container that sees its group at the top": (
        V1,
        {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
        (2, -1),
    ),
}


@pytest.mark.parametrize("case", GROUPS)
def test_limits_of_control_groups(tmp_path, case):
    membership, files, expected = GROUPS[case]
    texts = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert tuple(map(int, driver("limits", tmp_path).stdout.split())) == expected


# OpenBLAS's own thread sleeps through the jobs: the kernel counts no switch to it.
JOBS_BESIDE_BLAS = """import ctypes, os, pathlib, sys, time, requant
blas, (source, text, out) = ctypes.CDLL("libopenblas.so.0"), sys.argv[1:]
assert blas.openblas_get_parallel() == 1
blas.openblas_set_num_threads(2)
tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
def switches():
    while any("State:\\tS" not in (task / "status").read_text() for task in tasks):
        time.sleep(0.01)
    return [(task / "status").read_text().split("\\nvoluntary")[1] for task in tasks]
before = switches()
requant.convert(source, out, calibrate=text, max_tokens=512, threads=1)
requant.verify(out, source=source, text=text, max_tokens=512, kernels=True, device="reference", threads=3)
assert before and switches() == before
assert blas.openblas_get_num_threads() == 2
"""


def test_the_pthread_build_of_openblas_gets_no_work_and_keeps_its_setting(source, tmp_path):
    library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "openblas-pthread")
    (tmp_path / "text").write_text("Some words, and then some others. " * 200)
    preload = {"LD_PRELOAD": str(library / "libopenblas.so.0"), "OPENBLAS_NUM_THREADS": "1"}
    python(JOBS_BESIDE_BLAS, source, tmp_path / "text", tmp_path / "out", env=preload)


BOUND_JOB = """import os, sys, requant
requant.convert(*sys.argv[1:], threads=2)
print(len(set().union(*(os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")))))
"""


def test_helpers_are_not_bound_to_the_first_threads_processor(source, tmp_path):
    result = python(BOUND_JOB, source, tmp_path / "out", env={"OMP_PROC_BIND": "true"})
    assert int(result.stdout) == len(os.sched_getaffinity(0))
