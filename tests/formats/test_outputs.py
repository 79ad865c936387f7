"""Every output replaces only what requant wrote, and leaves it as private as it was."""

import io
import json
import os
import shutil
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from checkpoints import UP, contents, convert, differing_files, export, read_json
from programs import NO_CUDA, execute, faulty_convert, tool, tool_json, tool_path
from users import COLLEAGUE, STRANGERS, TEAM, USER, Home, access, needs_root

from fixtures.side_files import write_files

FOLDER = "additional_chat_templates"


def with_a_folder(source):
    return write_files(source, {f"{FOLDER}/tool_use.jinja": "{{ tools }}"})


def saved_by_numpy():
    np.save(buffer := io.BytesIO(), np.ones((2, 3), np.float32))
    return buffer.getvalue()


@dataclass
class Output:
    """A command, in which MODEL and PATH stand for those, and a user's own file of its kind."""

    words: str
    users_own: bytes = b""

    def __call__(self, path, model="source", run=tool, **options):
        words = [{"MODEL": model, "PATH": path}.get(word, word) for word in self.words.split()]
        return run(*words, **options)


RESULTS = {
    "report": Output(
        "verify MODEL --report PATH", b"<!doctype html>\n<title>requant-verify</title>"
    ),
    "out": Output(f"inspect MODEL --tensor {UP} --out PATH", saved_by_numpy()),
    "logits": Output("run MODEL --tokens 1,2 -n 1 --logits PATH", saved_by_numpy()),
    "recipe": Output("convert MODEL none --dry-run --save-recipe PATH", b'{\n\t"preset":\t"a"}'),
}
FILES = RESULTS | {
    "gguf": Output("export MODEL PATH --to gguf --force", b"GGUF\3\0\0\0" + bytes(16)),
}
FOLDERS = {
    "conversion": Output("convert MODEL PATH --force"),
    "export": Output("export MODEL PATH --to hf --force"),
}


def for_each(outputs):
    return pytest.mark.parametrize("write", outputs.values(), ids=outputs)


@pytest.fixture
def path(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "result"


@pytest.fixture
def home(pristine):
    """It holds the tiny Llama as `source`. tmp_path would not do, since its parents are private."""
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(pristine / "source", Path(folder) / "source")
        execute(["chmod", "-R", "a+rX", source])
        yield Home(Path(folder))


def everything(path):
    return [path, *path.rglob("*")] if path.is_dir() else [path]


def inodes(path):
    return {each: each.stat().st_ino for each in everything(path)}


@for_each(FILES)
def test_a_users_file_of_the_same_kind_is_spared(write, path):
    path.write_bytes(write.users_own)
    (link := path.with_name("link")).symlink_to(path)
    before = contents(path.parent)
    for given in (path, link):
        assert str(given) in write(given, code=3).stderr
    assert differing_files(before, contents(path.parent)) == []


@for_each(FILES | FOLDERS)
def test_a_link_to_an_earlier_result_stays_a_link(write, path):
    write(path)
    before = inodes(path)
    (link := path.with_name("link")).symlink_to(path.name)
    write(link)
    assert link.is_symlink()
    assert inodes(path)[path] != before[path]
    assert sorted(each.name for each in path.parent.iterdir()) == ["link", "result", "source"]


@for_each(RESULTS)
def test_a_link_to_a_result_that_is_yet_to_be_made(write, path):
    (link := path.with_name("link")).symlink_to(path.name)
    write(link)
    assert link.is_symlink()
    assert path.stat().st_size


@for_each(FILES)
@pytest.mark.parametrize("linked", [False, True])
def test_a_run_that_fails_keeps_the_earlier_result(write, path, linked):
    write(path)
    (link := path.with_name("link")).symlink_to(path)
    before = contents(path.parent)

    def with_no_room(name, *arguments, **options):
        command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", tool_path(name), *arguments]
        return execute(command, env=NO_CUDA, **options)

    assert "File too large" in write(link if linked else path, run=with_no_room, code=3).stderr
    assert differing_files(before, contents(path.parent)) == []


def test_a_stream_is_written_to_and_loses_nothing(path):
    path.write_text("earlier lines\n")
    with path.open("a") as log:
        arguments = ["source", "none", "--dry-run", "--save-recipe", f"/dev/fd/{log.fileno()}"]
        tool("convert", *arguments, pass_fds=[log.fileno()])
    first, recipe = path.read_text().split("\n", 1)
    assert (first, json.loads(recipe)["rules"]) == ("earlier lines", [])
    assert "<!doctype html>" in RESULTS["report"]("/dev/stdout").stdout


def test_a_conversion_and_an_export_do_not_replace_each_other(path):
    for first, second in (FOLDERS.values(), reversed(FOLDERS.values())):
        first(path)
        before = contents(path.parent)
        assert "--force replaces only" in second(path, code=3).stderr
        assert differing_files(before, contents(path.parent)) == []
        shutil.rmtree(path)


@for_each(FILES | FOLDERS)
def test_the_mode_is_kept(write, path):
    write(path, with_a_folder(path.with_name("source")))
    for each in everything(path):
        each.chmod(0o2750 if each.is_dir() else 0o640)
    before = {each: access(each) for each in everything(path)}
    write(path)
    assert {each: access(each) for each in everything(path)} == before


@for_each(FOLDERS)
def test_an_empty_destination_stays_private(write, path):
    path.mkdir(0o700)
    write(path)
    assert access(path)[0] == 0o700


def test_new_files_are_as_private_as_the_old_ones(path):
    for each in convert("source", path).iterdir():
        each.chmod(0o600)
    convert(with_a_folder(path.with_name("source")), path, "--force")
    assert {access(each)[0] for each in path.rglob("*") if each.is_file()} == {0o600}


@for_each(FILES | FOLDERS)
def test_an_access_list_is_kept(write, path):
    """Without the list, its mask would give the file's group what only one user had."""
    owner, user, group, mask, others, anyone = 1, 2, 4, 16, 32, 2**32 - 1
    entries = [(owner, 7, anyone), (user, 5, os.getuid()), (group, 0, anyone), (mask, 5, anyone)]
    acl = struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", *entry) for entry in [*entries, (others, 0, anyone)]
    )
    write(path)
    os.setxattr(path, "system.posix_acl_access", acl)
    write(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


@needs_root
@for_each(FILES | FOLDERS)
def test_root_keeps_the_owner_and_the_group(write, path):
    write(path, with_a_folder(path.with_name("source")))
    execute(["chown", "-R", f"{COLLEAGUE}:{TEAM}", path])
    assert not write(path).stderr.count("one by one")
    assert {access(each)[1:] for each in everything(path)} == {(COLLEAGUE, TEAM)}


@needs_root
@for_each(FILES | FOLDERS)
def test_a_user_keeps_the_group(write, home):
    write(path := home.path / "result", run=home.tool)
    execute(["chgrp", "-R", TEAM, path])
    write(path, run=home.tool)
    assert {access(each)[1:] for each in everything(path)} == {(USER, TEAM)}


@needs_root
@for_each(FOLDERS)
@pytest.mark.parametrize("owners", [(COLLEAGUE, TEAM), (USER, STRANGERS)])
def test_a_folder_that_a_user_could_not_make_stays_itself(write, home, owners):
    (path := home.path / "result").mkdir()
    os.chown(path, *owners)
    path.chmod(0o2770)
    for _ in range(2):
        write(path, run=home.tool)
        assert access(path) == (0o2770, *owners)
        assert {access(each)[2] for each in path.iterdir()} == {owners[1]}


@needs_root
@for_each(FILES)
def test_a_user_does_not_take_over_a_colleagues_file(write, home):
    write(path := home.path / "result", run=home.tool)
    os.chown(path, COLLEAGUE, TEAM)
    path.chmod(0o660)
    before = inodes(home.path)
    assert "keep its owner" in write(path, run=home.tool, code=3).stderr
    assert inodes(home.path) == before


@for_each(FILES | FOLDERS)
@pytest.mark.parametrize("as_user", [False, True])
def test_what_is_write_protected_is_refused_first(write, home, as_user):
    run = home.tool if as_user else tool
    model = with_a_folder(home.path / "source")
    write(path := home.path / "result", model, run)
    before = inodes(home.path)
    for protected in [path, path / FOLDER, path / "config.json"][: 3 if path.is_dir() else 1]:
        protected.chmod((mode := access(protected)[0]) & ~0o222)
        assert "write-protected" in write(path, model, run, code=3).stderr
        assert inodes(home.path) == before
        protected.chmod(mode)
    write(path, model, run)


def killed_at_first_sync(name, *arguments):
    tracer = ["strace", "-f", "-o", "/dev/null", "-e", "inject=fsync:signal=KILL"]
    execute([*tracer, tool_path(name), *arguments], env=NO_CUDA, code=-9)


@for_each(FILES | FOLDERS)
def test_nothing_is_exposed_while_it_is_staged(write, path):
    write(path)
    path.chmod(0o700 if path.is_dir() else 0o600)
    write(path, run=killed_at_first_sync)
    staged = list(path.parent.glob(".result*"))
    assert staged
    assert {access(each)[0] & 0o077 for each in staged} == {0}
    write(path)


def test_a_stop_just_as_the_draft_is_made_leaves_none(path):
    """strace counts the calls in one run, and sends the signal with that call in the next."""
    command = [tool_path("inspect"), "source", "--tensor", UP, "--out", path]
    tracer, env = ["strace", "-e", "trace=openat"], {"LSAN_OPTIONS": "detect_leaks=0"}
    calls = execute([*tracer, *command], env=env).stderr.splitlines()
    number = next(n for n, call in enumerate(calls, 1) if "O_CREAT" in call)
    path.unlink()
    execute(
        [*tracer, "-e", f"inject=openat:signal=TERM:when={number}", *command], env=env, code=-15
    )
    assert [each.name for each in path.parent.iterdir()] == ["source"]


def test_a_resumed_conversion_takes_the_destinations_mode(path):
    faulty_convert("sync 6 9", "source", path, code=-9)
    path.mkdir(0o700)
    assert tool_json("convert", "source", path)["resumed_files"]
    assert access(path)[0] == 0o700


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_are_harmless(path, closed):
    def write_all(redirection, folder="written"):
        """Always to the same paths, since the report quotes its command."""
        shutil.rmtree(path.with_name(folder), ignore_errors=True)
        path.with_name(folder).mkdir()
        # The second conversion warns, since it rounds a quantized source again.
        for name, *arguments in (
            ["run", "source", "-p", "Hi there", "-n", 8, "--logits", f"{folder}/a.npy"],
            ["verify", "source", "--report", f"{folder}/b.html"],
            ["convert", "source", f"{folder}/c", "--rule", "*_proj.weight=fp8"],
            ["convert", f"{folder}/c", f"{folder}/d", "--preset", "int4"],
            ["export", f"{folder}/d", f"{folder}/e.gguf", "--to", "gguf"],
        ):
            script = f'exec "$@" {redirection}'
            execute(["sh", "-c", script, "sh", tool_path(name), *arguments], env=NO_CUDA)
        return contents(path.with_name(folder))

    assert differing_files(write_all(""), write_all(closed)) == []


@pytest.mark.parametrize("inside", [False, True])
def test_a_recipe_may_be_saved_in_the_destination(path, inside):
    recipe = path / "recipe.json"
    if inside:
        path.mkdir()
    options = {"cwd": path} if inside else {}
    command = ["convert", path.with_name("source"), path, "--preset", "int4"]
    tool(*command, "--save-recipe", recipe, **options)
    assert read_json(recipe)["preset"] == "int4"
    tool("verify", path)
    assert tool_json(*command, "--save-recipe", recipe, **options)["was_finished"]
    tool(*command, "--recipe", recipe, "--force", **options)
    assert read_json(recipe)["preset"] == "int4"
    assert export(path, path.with_name("hf"), "hf")["left_out_files"] == ["recipe.json"]


def test_a_dry_run_may_save_its_recipe_in_the_destination(path):
    tool("convert", "source", path, "--dry-run", "--save-recipe", path / "recipe.json")
    assert list(contents(path)) == ["recipe.json"]
    tool("convert", "source", path, "--recipe", path / "recipe.json")


def test_a_recipe_does_not_take_the_place_of_a_models_file(path):
    result = tool("convert", "source", path, "--save-recipe", path / "config.json", code=3)
    assert "the model has a file of this name" in result.stderr
    assert list(contents(path)) == ["config.json"]


def test_recovered_files_are_spared(path):
    (path / "lost+found").mkdir(parents=True)
    (path / "lost+found/#12").write_text("mine")
    convert("source", path)
    assert (path / "lost+found/#12").read_text() == "mine"
