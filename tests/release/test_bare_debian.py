"""The README's two commands, on a Debian that has nothing but `make`."""

import os
import shutil

from manual import sample_with
from programs import execute

# How this machine reaches the network, which the new root must share.
NETWORK = ["/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf", "/usr/local/share/ca-certificates"]
ENTER = """for folder in proc dev sys; do mount --rbind /$folder "$0/$folder"; done
exec chroot "$0" bash -ec "cd /root/requant; $1"
"""


def test_the_two_commands_work_as_written(as_root, clone, tmp_path):
    root = tmp_path / "root"
    execute(["debootstrap", "--variant=minbase", "--include=make", "bookworm", root], timeout=3600)
    execute(["cp", "--parents", "-rL", *filter(os.path.exists, NETWORK), root])
    shutil.move(clone, root / "root")
    script = sample_with("README.md", "make demo")
    plain = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "MAKEFLAGS": "", "TMPDIR": "/tmp"}
    # In a namespace of its own, so that the mounts end with the commands.
    command = ["unshare", "--mount", "sh", "-ec", ENTER, root, script]
    result = execute(command, env=plain | {"REQUANT_BUILD": "build"}, timeout=7200)
    print(result.stdout)
    assert "Paris" in result.stdout
