"""`cmake --install`, and what people then do with it."""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess

import pytest
from checkpoints import contents, differing_files
from programs import BUILD, ROOT, execute, tool, tool_json

pytestmark = pytest.mark.slow

CONSUMER = ROOT / "tests" / "consumer"
TOOLS = ["inspect", "convert", "verify", "run", "serve", "export"]


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def test_the_tools_convert_verify_and_run(prefix, source, tmp_path):
    out = tmp_path / "out"
    execute([prefix / "bin/requant-convert", source, out])
    execute([prefix / "bin/requant-verify", out, "--source", source, "--min-sqnr", 30])
    words = [out, "--tokens", "1,2", "-n", 4, "--temperature", 0]
    assert execute([prefix / "bin/requant-run", *words]).stdout == tool("run", *words).stdout


def test_the_plugins_come_along(prefix):
    built, installed = (sorted(root.glob("lib*/librequant-*")) for root in (BUILD, prefix))
    assert [path.name for path in installed] == [path.name for path in built]


def build_with_pkg_config(prefix, program):
    env = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = shlex.split(execute(["pkg-config", "--cflags", "--libs", "requant"], env=env).stdout)
    execute(["cc", CONSUMER / "main.c", "-o", program, *flags, f"-Wl,-rpath,{prefix}/lib"])


def build_with_cmake(prefix, program):
    execute(["cmake", "-S", CONSUMER, "-B", program.parent, f"-DCMAKE_PREFIX_PATH={prefix}"])
    execute(["cmake", "--build", program.parent])


@pytest.mark.parametrize("build", [build_with_pkg_config, build_with_cmake])
def test_a_c_program_builds_against_it(prefix, source, tmp_path, build):
    build(prefix, tmp_path / "consumer")
    names = execute([tmp_path / "consumer", source, tmp_path / "out"]).stdout.split()
    tensors = tool_json("convert", source, tmp_path / "tool", "--preset", "int4")["tensors"]
    assert sorted(names) == sorted(tensor["name"] for tensor in tensors)
    assert differing_files(contents(tmp_path / "tool"), contents(tmp_path / "out")) == []


@pytest.mark.parametrize("name", TOOLS)
def test_a_manual_page_says_all_that_help_does(prefix, name):
    need("mandoc")
    page = prefix / f"share/man/man1/requant-{name}.1"
    execute(["mandoc", "-T", "lint", "-W", "error", page])
    shown = " ".join(re.sub(".\b", "", execute(["mandoc", "-T", "ascii", page]).stdout).split())
    for line in tool(name, "--help").stdout.splitlines():
        assert " ".join(re.sub("^(Examples|usage|Exit codes):", "", line).split()) in shown


SHELLS = {
    "bash": ("--norc", "for f in {}/bash-completion/completions/*; do . $f; done"),
    "zsh": ("-f", "fpath+=({}/zsh/site-functions); autoload compinit; compinit -u -D"),
    "fish": ("-N", "for f in {}/fish/vendor_completions.d/*; source $f; end"),
}
COMPLETIONS = {
    "requant-convert a b --pres\tun\t": "a b --preset unary",
    "requant-convert a b --method=r\t": "a b --method rtn",
    "requant-convert a b --rule x --ru\ty": "a b --rule x --rule y",
    "requant-export wei\t--to compr\t": "weights.gguf --to compressed-tensors",
    "requant-verify a --text wei\t": "a --text weights.gguf",
    "requant-run a --device ref\t": "a --device reference",
    "requant-run a -n wei\t": "a -n wei",
    "requant-inspect a --ten\tx": "a --tensor x",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_options_choices_and_paths(prefix, tmp_path, shell):
    need(shell)
    (tmp_path / "weights.gguf").touch()
    stand_ins = tmp_path / "bin"
    stand_ins.mkdir()
    for name in TOOLS:
        (stand_ins / f"requant-{name}").write_text('#!/bin/sh\necho "got <$*>"\n')
        (stand_ins / f"requant-{name}").chmod(0o755)
    env = {"PATH": f"{stand_ins}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "vt100"}
    plain, setup = SHELLS[shell]
    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", shell, plain],
        env=env,
        cwd=tmp_path,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )

    def enter(line):
        os.write(keyboard, f"{line}\n".encode())
        screen = ""
        while not (got := re.search("got <(.*)>", screen)):
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096).decode(errors="replace")
        return got[1].replace("=", " ")

    try:
        enter(setup.format(prefix / "share") + "; requant-run")
        assert {line: enter(line) for line in COMPLETIONS} == COMPLETIONS
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("name", TOOLS)
def test_the_choices_offered_are_those_that_help_names(name):
    pattern = r"-a '(.*?)' -d '(.*)'"
    offers = re.findall(pattern, tool(name, "--help-as", "fish").stdout)
    assert offers
    for choices, explanation in offers:
        assert set(choices.split()) <= set(re.findall(r"[\w-]+", explanation))


def test_missing_libraries_are_named_with_the_command_that_installs_them(tmp_path):
    for module in ["libxxhash", "zlib", "openblas", "libpcre2-8", "libedit", "libmicrohttpd"]:
        (tmp_path / f"{module}.pc").write_text("Name: x\nDescription: x\nVersion: 1\n")
    env = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    result = execute(["cmake", "-S", ROOT, "-B", tmp_path / "build"], env=env, code=1)
    assert "sudo apt-get install libcjson-dev libutf8proc-dev\n" in result.stderr
