"""Threads, in a process that has others' settings for them. bench/sharing.py has the timings."""

import os
import sysconfig
from pathlib import Path

from package import python

# OpenBLAS's own thread sleeps through the jobs: the kernel counts no switch to it.
JOBS_BESIDE_BLAS = """import ctypes, os, pathlib, sys, time, requant
blas, (source, text, out) = ctypes.CDLL("libopenblas.so.0"), sys.argv[1:]
assert blas.openblas_get_parallel() == 1
blas.openblas_set_num_threads(2)
tasks = [t for t in pathlib.Path("/proc/self/task").iterdir() if int(t.name) != os.getpid()]
def switches():
    while any("State:\\tS" not in (task / "status").read_text() for task in tasks):
        time.sleep(0.01)
    return [(task / "status").read_text().split("\\nvoluntary")[1] for task in tasks]
before = switches()
requant.convert(source, out, calibrate=text, max_tokens=512, threads=1)
requant.verify(out, source=source, text=text, max_tokens=512, device="reference", threads=3)
requant.verify(out, kernels=True, device="cpu", threads=1)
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
tasks = map(int, os.listdir("/proc/self/task"))
print(len(set().union(*map(os.sched_getaffinity, tasks))))
"""


def test_helpers_are_not_bound_to_the_first_threads_processor(source, tmp_path):
    result = python(BOUND_JOB, source, tmp_path / "out", env={"OMP_PROC_BIND": "true"})
    assert int(result.stdout) == len(os.sched_getaffinity(0))
