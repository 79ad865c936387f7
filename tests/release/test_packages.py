"""Each way to install, by the manual's own commands, and then the real model through it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from checkpoints import contents, convert, differing_files
from manual import sample_with
from programs import ROOT, execute

PAGE = "docs/install.md"


def shell(script, venv=None, **options):
    env = {"PATH": f"{venv}/bin:{os.environ['PATH']}"} if venv else {}
    return execute(["bash", "-ec", script], env=env | {"MAKEFLAGS": ""}, timeout=3600, **options)


def new_venv(path):
    execute([sys.executable, "-m", "venv", path])
    return path


@pytest.fixture
def check_tools(real_model, tmp_path):
    def check_tools(folder):
        out = tmp_path / "out"
        execute([folder / "requant-convert", real_model, out, "--preset", "int8"], cwd=tmp_path)
        execute([folder / "requant-verify", out, "--source", real_model, "--min-sqnr", 30])
        question = ["-p", "What is the capital of France?", "--temperature", 0, "-n", 24]
        assert "Paris" in execute([folder / "requant-run", out, *question]).stdout
        expected = convert(real_model, tmp_path / "expected", "--preset", "int8")
        assert differing_files(contents(expected), contents(out)) == []

    return check_tools


def check_package(venv, tmp_path):
    """Returns the libraries that it had loaded."""
    code = (
        "import requant\n"
        "answer = requant.Model('out').chat('What is the capital of France?', temperature=0)\n"
        "assert 'Paris' in answer.read()\n"
        "print(open('/proc/self/maps').read())"
    )
    return execute([venv / "bin/python", "-I", "-c", code], cwd=tmp_path).stdout.split()


def test_a_wheel_carries_all_that_it_needs(clone, check_tools, tmp_path):
    shell(sample_with(PAGE, "auditwheel"), new_venv(tmp_path / "builder"), cwd=clone)
    (wheel,) = clone.glob("build/wheelhouse/*manylinux*.whl")
    venv = new_venv(tmp_path / "user")
    execute([venv / "bin/pip", "install", wheel])
    shutil.rmtree(clone)
    check_tools(venv / "bin")
    loaded = check_package(venv, tmp_path)
    (program,) = venv.glob("lib/*/site-packages/requant/bin/requant-run")
    linked = [word for word in execute(["ldd", program]).stdout.split() if word[0] == "/"]
    for paths in loaded, linked:
        for name in "libcjson", "libxxhash", "libopenblas", "libpcre2", "libutf8proc", "libgomp":
            found = {path for path in paths if name in path}
            assert found and all(path.startswith(str(venv)) for path in found), name


def test_pip_installs_from_a_git_url(check_tools, tmp_path):
    venv = new_venv(tmp_path / "user")
    shell(f"pip install git+{ROOT.as_uri()}", venv, cwd=tmp_path)
    check_tools(venv / "bin")
    check_package(venv, tmp_path)


def test_the_debian_package(as_root, clone, check_tools, real_model, tmp_path):
    if execute(["dpkg", "--status", "requant"], code=None).returncode == 0:
        pytest.skip("it would replace the requant that is installed")
    try:
        script = sample_with(PAGE, "cpack").replace("sudo apt-get", "apt-get --yes")
        shell(script, cwd=clone)
        shutil.rmtree(clone)
        check_tools(Path("/usr/bin"))
        build = f"cc {ROOT}/tests/consumer/main.c $(pkg-config --cflags --libs requant)"
        assert "embed_tokens" in shell(f"{build}; ./a.out {real_model} c", cwd=tmp_path).stdout
    finally:
        execute(["dpkg", "--purge", "requant"])
