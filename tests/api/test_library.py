"""The shared library, as the dynamic linker sees it."""

import re
from pathlib import Path

import pytest
from programs import BUILD, execute

LIBRARY = BUILD / "lib" / "librequant.so"
HEADER = Path(__file__).parents[2] / "include" / "requant.h"


def symbols(path, kind):
    return execute(["nm", "--dynamic", kind, "--just-symbols", path]).stdout.split()


def test_it_exports_what_the_header_declares(tmp_path):
    # GCC lists the prototypes that it parsed.
    execute(["gcc", "-fsyntax-only", "-aux-info", tmp_path / "prototypes", "-x", "c", HEADER])
    declared = re.findall(r"requant\.h.*?extern .*?(\w+) \(", (tmp_path / "prototypes").read_text())
    assert "rq_version" in declared
    assert all(name.startswith("rq_") for name in declared)
    assert sorted(symbols(LIBRARY, "--defined-only")) == sorted(declared)


def test_its_name_has_a_version():
    assert re.search(r"SONAME +librequant\.so\.\d+\n", execute(["objdump", "-p", LIBRARY]).stdout)


@pytest.mark.parametrize("plugin", sorted(BUILD.glob("*/librequant-*.so")), ids=lambda p: p.name)
def test_a_plugin_needs_no_symbol_of_its_loader(plugin):
    assert not [name for name in symbols(plugin, "--undefined-only") if "rq_" in name]
