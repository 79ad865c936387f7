"""Runs the tools as someone whom permissions bind, though the tests may run as root."""

import os
import shutil

import pytest
from programs import NO_CUDA, execute, tool_path

IS_ROOT = os.geteuid() == 0
USER, COLLEAGUE, TEAM, STRANGERS = 61001, 61002, 61003, 61004

needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can give a file to another user")


class Home:
    """A folder of USER's, who is also in the group TEAM. Without root, it is our own."""

    def __init__(self, path):
        self.path = path
        self.identity = {"user": USER, "group": USER, "extra_groups": [TEAM]} if IS_ROOT else {}
        if IS_ROOT:
            os.chown(path, USER, USER)

    def tool(self, name, *arguments, **options):
        program = self.path / f"requant-{name}"
        if not program.exists():
            shutil.copy(tool_path(name), program)  # the build may lie where USER cannot look
        options = {"cwd": self.path, "env": NO_CUDA, "umask": 0o022} | self.identity | options
        return execute([program, *arguments], **options)


def access(path):
    status = path.stat()
    return status.st_mode & 0o7777, status.st_uid, status.st_gid
