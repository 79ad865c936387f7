"""The only skips that CI allows. Under --strict-skips any other fails, since a test that has lost
its outside reference would otherwise pass unseen."""

from fnmatch import fnmatchcase

import pytest

# The tests, the words with which they skip, and why CI does without them.
ALLOWED = [
    (
        "test_packed_oracles.py::*",
        "*too heavy for every run",
        "GPTQModel, AutoAWQ and ModelOpt compile kernels as they install, or pin another torch.",
    ),
    (
        "test_other_models.py::*",
        "*REQUANT_LARGE_MODELS=1",
        "Each model is a download of half a gigabyte.",
    ),
    (
        "*",
        "*make stress runs it",
        "It takes minutes or gigabytes.",
    ),
    (
        "*",
        "only root can give a file to another user",
        "CI may run as a plain user.",
    ),
    (
        "test_precision.py::*",
        "this processor has no units for bf16",
        "The path exists only on such a processor, and the test checks that this is not one.",
    ),
    (
        "test_cuda_emulated.py::test_the_emulator_catches*",
        "only the sanitized build sees this",
        "The sanitized pass runs it.",
    ),
    (
        "test_cuda_emulated.py::test_the_emulator_catches*",
        "only the plain build sees this",
        "The plain pass runs it.",
    ),
    (
        "*",
        "Python cannot load a library with AddressSanitizer",
        "The plain pass runs it.",
    ),
    (
        "test_cuda_build.py::*",
        "sanitizers run the emulated back end instead",
        "The plain pass runs it.",
    ),
]


def judge(report):
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    path, separator, test = report.nodeid.partition("::")
    name = path.rpartition("/")[2] + separator + test
    words = report.longrepr[2].removeprefix("Skipped: ")
    if not any(fnmatchcase(name, tests) and fnmatchcase(words, says) for tests, says, _ in ALLOWED):
        report.outcome = "failed"
        report.longrepr = f"tests/skips.py does not allow this skip: {words}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return judge((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return judge((yield))
