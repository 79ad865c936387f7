"""CI tests with the packages that are pinned, and no test leaves it unseen."""

import re
import sys
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from programs import ROOT, execute


def requirements(path):
    lines = [re.sub(r"#.*|^-r .*", "", line).strip() for line in path.read_text().splitlines()]
    parsed = [Requirement(line) for line in lines if line]
    return {
        canonicalize_name(each.name): each.specifier
        for each in parsed
        if not each.marker or each.marker.evaluate()
    }


LOCK = ROOT / "requirements/lock.txt"
PINNED = {name: str(pin).removeprefix("==") for name, pin in requirements(LOCK).items()}


def test_the_lock_meets_every_requirement():
    for path in set(LOCK.parent.glob("*.txt")) - {LOCK}:
        for name, allowed in requirements(path).items():
            assert PINNED[name] in allowed, f"{name} of {path.name}: run make lock"


def test_the_tests_run_on_the_pinned_versions():
    names = requirements(ROOT / "requirements/test.txt")
    assert {name: version(name) for name in names} == {name: PINNED[name] for name in names}


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ("def test_it(): pytest.skip('llama.cpp is missing')", False),
        ("@pytest.mark.skipif(True, reason='no browser')\ndef test_it(): ...", False),
        ("pytest.importorskip('an_absent_oracle')", False),
        ("def test_it(): pytest.skip('it is long; make stress runs it')", True),
    ],
)
def test_only_a_listed_skip_passes(tmp_path, body, allowed):
    (tmp_path / "test_sample.py").write_text(f"import pytest\n{body}\ndef test_other(): ...\n")
    command = [sys.executable, "-m", "pytest", "-p", "skips", "test_sample.py"]
    env = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = execute(command, cwd=tmp_path, env=env, code=None)
    assert (result.returncode == 0) == allowed
    assert ("does not allow this skip" in result.stdout) != allowed
