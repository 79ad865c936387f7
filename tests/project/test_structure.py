"""What `make lint` says of sources that break the structure."""

import sys

import pytest
from programs import ROOT, execute

pytestmark = pytest.mark.slow


@pytest.fixture
def lint(tmp_path):
    def lint(sources):
        for name, text in sources.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, ROOT / "lint/structure.py", *sources]
        result = execute(command, cwd=tmp_path, code=None)
        assert result.returncode == bool(result.stdout), result.stderr
        return result.stdout.splitlines()

    return lint


def test_includes_that_run_downward_pass(lint):
    sources = {
        "runtime/cpu/a.c": '#include "runtime/a.h"\n#include "base/a.h"\n#include <sys/mman.h>\n',
        "base/a.c": '#include "requant.h"\n/* #include "tools/a.h" */\n',
        "tests/a.c": '#include "tools/a.h"\n',
    }
    assert lint(sources) == []


def test_includes_that_run_upward_fail(lint):
    sources = {
        "quant/a.c": '#include "base/a.h"\n#include "model/a.h"\n',
        "include/a.h": "#  include <base/a.h>\n",
        "runtime/cuda/a.cu": '#include "../../verify/a.h"\n',
        "tools/a.c": '#include "tests/a.h"\n',
        "extras/a.c": "",
    }
    assert lint(sources) == [
        "quant/a.c:2: quant/ may not include from model/",
        "include/a.h:1: include/ may not include from base/",
        "runtime/cuda/a.cu:1: runtime/ may not include from verify/",
        "tools/a.c:1: tools/ may not include from tests/",
        "extras/a.c:1: extras has no place among the layers",
    ]


def test_make_lint_fails_on_an_upward_include(tmp_path):
    for name in ("Makefile", "Makefile.inc", "lint"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.c").write_text('#include "quant/a.h"\n')
    command = ["make", "--no-print-directory", "lint", "INSTALL=true", f"VENV={sys.prefix}"]
    result = execute(command, cwd=tmp_path, env={"MAKEFLAGS": ""}, code=2)
    assert result.stdout.endswith("base/a.c:1: base/ may not include from quant/\n")


def test_families_are_named_only_in_their_folder(lint):
    sources = {
        "runtime/a.c": 'is(\'"\', "qwen3_moe");\nmatch("gemma[23]*");\nis("LlamaForCausalLM");\n',
        "model/a.c": '/* "llama" */ is("llama3"); fail("not a llama"); match("*"); // "gpt2"\n',
        "model/families/others/a.c": 'is("llama");\n',
        "formats/gguf/tokenizer.c": 'is("gpt2");\nis("mistral");\n',
    }
    assert lint(sources) == [
        'runtime/a.c:1: "qwen3_moe" names a family outside model/families/',
        'runtime/a.c:2: "gemma[23]*" names a family outside model/families/',
        'runtime/a.c:3: "LlamaForCausalLM" names a family outside model/families/',
        'formats/gguf/tokenizer.c:2: "mistral" names a family outside model/families/',
    ]
