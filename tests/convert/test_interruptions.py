"""However a conversion ends, the destination is the old model or the new one.

strace kills the converter, or fails its call, at each system call that changes a file.
"""

import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from checkpoints import UP, contents, convert, differing_files, gaussian, write_tensors, writings
from programs import execute, tool, tool_path

from fixtures.tiny_models import write_model

WRITES = ["pwrite64", "pwritev", "write", "ftruncate"]
SYNCS = ["fsync", "fdatasync"]
MOVES = ["mkdir", "mkdirat", "rename", "renameat", "renameat2", "unlink", "unlinkat", "rmdir"]
OCCURRENCES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 18, 27, 40, 60, 90, 135, 200]
NO_EXCHANGE = "renameat2:error=EINVAL"


def require(*command):
    if not shutil.which(command[0]) or execute(command, code=None).returncode:
        pytest.skip(f"'{' '.join(command)}' does not work here")


@dataclass
class Conversion:
    source: Path
    destination: Path
    old: Path | None
    new: Path
    from_inside: bool = False

    @property
    def arguments(self):
        force = ["--force"] if self.old else []
        return [self.source, self.destination, "--preset", "int4", "--quiet", *force]

    @property
    def cwd(self):
        return self.destination if self.from_inside else None

    def reset(self):
        shutil.rmtree(self.destination.parent, ignore_errors=True)
        self.destination.parent.mkdir()
        if self.old:
            shutil.copytree(self.old, self.destination)
        elif self.from_inside:
            self.destination.mkdir()
        self.old_files = writings(self.destination)

    def run_with(self, *injections):
        """Returns the result, and whether the first injection took place."""
        self.reset()
        log = self.destination.parent.with_name("strace.log")
        calls = ",".join("?" + injection.partition(":")[0] for injection in injections)
        strace = ["strace", "-f", "-o", log, "-e", f"trace={calls}"]
        strace += [word for injection in injections for word in ("-e", f"inject=?{injection}")]
        # LeakSanitizer cannot work under another tracer.
        env = {"LSAN_OPTIONS": "detect_leaks=0"}
        command = [*strace, tool_path("convert"), *self.arguments]
        result = execute(command, code=None, env=env, cwd=self.cwd)
        return result, result.returncode == -signal.SIGKILL or "(INJECTED)" in log.read_text()

    def each_fault(self, calls, fault, *others):
        require("strace", "-o", "/dev/null", "-e", "inject=fsync:error=EIO", "true")
        for call in calls:
            for occurrence in OCCURRENCES:
                point = f"{call}:{fault}:when={occurrence}"
                result, injected = self.run_with(point, *others)
                if not injected or (others and result.returncode == 0):
                    assert result.returncode == 0, result.stderr
                    break
                yield point, result

    def state(self, directory=None):
        directory = directory or self.destination
        if not (directory / "manifest.json").exists():
            return "no model"
        found = {name: data for name, data in contents(directory).items() if name[0] != "."}
        if found == contents(self.new):
            return "new"
        return "old" if self.old and found == contents(self.old) else "broken"

    @property
    def first_state(self):
        return "old" if self.old else "no model"

    def assert_no_litter(self):
        assert {path.name for path in self.destination.parent.iterdir()} <= {self.destination.name}
        assert not list(self.destination.glob(".*"))

    def assert_rerun_recovers(self, point):
        for manifest in self.destination.parent.rglob("manifest.json"):
            assert self.state(manifest.parent) != "broken", (point, manifest)
        folders = [path for path in self.destination.parent.rglob("*") if path.is_dir()]
        begun = writings(*folders) - self.old_files
        # Once its journal is gone a run is over, and --force then means to convert again.
        over = not any("journal" in path.name for path in folders)
        tool("convert", *self.arguments, cwd=self.cwd)
        assert self.state() == "new", point
        assert (over and self.old) or len(begun - writings(self.destination)) <= 1, point
        self.assert_no_litter()


@pytest.fixture
def replacing(source, converted, tmp_path):
    new = convert(source, tmp_path / "new", "--preset", "int4")
    return Conversion(source, tmp_path / "parent" / "model", converted, new)


@pytest.fixture(params=["fresh", "force"])
def conversion(request, replacing):
    if request.param == "fresh":
        replacing.old = None
    return replacing


def test_kill(conversion):
    states = set()
    for point, _ in conversion.each_fault([*WRITES, "fallocate", *SYNCS, *MOVES], "signal=KILL"):
        states.add(conversion.state())
        assert conversion.state() in (conversion.first_state, "new"), point
        assert conversion.destination.exists() == (conversion.state() != "no model"), point
        conversion.assert_rerun_recovers(point)
    assert states == {conversion.first_state, "new"}


def test_kill_where_the_directory_cannot_be_renamed(conversion):
    conversion.from_inside = True
    states = set()
    for point, _ in conversion.each_fault(SYNCS + MOVES, "signal=KILL"):
        states.add(conversion.state())
        conversion.assert_rerun_recovers(point)
    assert states == {conversion.first_state, "no model", "new"}


def test_kill_where_directories_cannot_be_exchanged(replacing):
    states = set()
    moves = [call for call in MOVES if call != "renameat2"]
    for point, _ in replacing.each_fault(moves, "signal=KILL", NO_EXCHANGE):
        states.add(replacing.state())
        survivors = {replacing.state(path) for path in replacing.destination.parent.iterdir()}
        assert survivors & {"old", "new"}, point
        replacing.assert_rerun_recovers(point)
    assert states == {"old", "no model", "new"}

    result, _ = replacing.run_with(NO_EXCHANGE)
    assert (result.returncode, replacing.state()) == (0, "new")
    assert "aside" in result.stderr
    replacing.assert_no_litter()


def test_disk_fills_up(conversion):
    failed = 0
    for point, result in conversion.each_fault(WRITES + SYNCS, "error=ENOSPC"):
        failed += 1
        assert result.returncode == 3, point
        # Only the last sync and the summary follow the rename.
        late = "sync" in point or "standard output" in result.stderr
        allowed = [conversion.first_state] + ["new"] * late
        assert conversion.state() in allowed, point
        conversion.assert_rerun_recovers(point)
    assert failed > 10


def test_blocks_need_not_be_reserved(conversion):
    result, injected = conversion.run_with("fallocate:error=ENOSPC")
    assert injected and result.returncode == 0, result.stderr
    assert conversion.state() == "new"


def test_failed_rename(conversion):
    outcomes = set()
    for point, result in conversion.each_fault(["rename", "renameat", "renameat2"], "error=EIO"):
        outcomes.add((result.returncode, conversion.state()))
        conversion.assert_rerun_recovers(point)
    assert outcomes == {(3, conversion.first_state)}


@pytest.mark.parametrize("preset", ["int8", "int4", "fp8", "unary"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weight_that_is_not_finite(converted, tmp_path, preset, value):
    weights = gaussian(700, 1000)
    weights[613, 997] = value
    broken = write_tensors(tmp_path / "broken", {UP: weights})
    before = contents(tmp_path)
    for destination in ([tmp_path / "out"], [converted, "--force"]):
        message = tool("convert", broken, *destination, "--preset", preset, code=3).stderr
        assert all(word in message for word in (UP, "613", "997"))
        assert differing_files(before, contents(tmp_path)) == []


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.k_proj.bias"])
def test_nan_in_a_tensor_that_is_kept(tmp_path, name):
    tensors = write_model(tmp_path / "source", "qwen2")
    tensors[name][41] = np.nan
    write_tensors(tmp_path / "source", tensors)
    message = tool("convert", tmp_path / "source", tmp_path / "out", code=3).stderr
    assert name in message
    assert "41" in message
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def on_tmpfs(mount_point, size, script, *arguments, **options):
    """Runs a shell script, which sees a file system of that size at the mount point."""
    mount_point.mkdir()
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(*unshare, "mount", "-t", "tmpfs", "none", str(mount_point))
    script = f'mount -t tmpfs -o size={size} none "$0" && {script}'
    return execute([*unshare, "sh", "-c", script, mount_point, *arguments], **options)


def test_too_little_disk_is_refused_with_both_figures(source, converted, tmp_path):
    script = 'cp -r "$3" "$0/model" && ! "$1" "$2" "$0/model" --force && diff -r "$3" "$0/model"'
    arguments = [tool_path("convert"), source, converted]
    result = on_tmpfs(tmp_path / "disk", "800k", script + ' && ls -A "$0"', *arguments)
    assert "bytes needed" in result.stderr
    assert "free" in result.stderr
    assert result.stdout.split() == ["model"]


def test_mount_point_as_destination(source, converted, tmp_path):
    script = '"$1" "$2" "$0" --preset int4 && "$1" "$2" "$0" --force && cp -r "$0" "$3"'
    on_tmpfs(tmp_path / "disk", "4m", script, tool_path("convert"), source, tmp_path / "copy")
    assert differing_files(contents(converted), contents(tmp_path / "copy")) == []
