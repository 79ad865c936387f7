"""The limits of containers, from files as the kernel writes them."""

import pytest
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
