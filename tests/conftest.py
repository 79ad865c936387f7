import shutil
import signal

import pytest
import skips
from checkpoints import REAL_MODEL, contents, convert, differing_files
from hub import download
from programs import BUILD, execute, tool

from fixtures.tiny_models import write_model


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that skips, unless tests/skips.py allows it",
    )


def pytest_configure(config):
    if config.getoption("strict_skips"):
        config.pluginmanager.register(skips)
    # A shell's background job ignores Ctrl-C, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def real_model():
    return download(REAL_MODEL, "*.json", "*.txt", "model.safetensors")


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A directory with a tiny Llama in source/, and its default conversion in converted/."""
    directory = tmp_path_factory.mktemp("pristine")
    write_model(directory / "source", "llama", tokenizer=True)
    convert(directory / "source", directory / "converted")
    return directory


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installation that has been moved, so that no path in it can be absolute."""
    home = tmp_path_factory.mktemp("installation")
    execute(["cmake", "--install", BUILD, "--prefix", home / "first"])
    return (home / "first").rename(home / "second")


@pytest.fixture
def source(pristine, tmp_path):
    """A tiny Llama with a tokenizer, which the test may change."""
    return shutil.copytree(pristine / "source", tmp_path / "source")


@pytest.fixture
def converted(pristine, tmp_path):
    """The default conversion of `source`, which the test may change."""
    return shutil.copytree(pristine / "converted", tmp_path / "converted")


@pytest.fixture
def refuse(tmp_path):
    """Conversion fails with these words in its message, and writes nothing."""

    def refuse(source, *words, to=(tmp_path / "out",)):
        before = contents(tmp_path)
        result = tool("convert", source, *to, code=3)
        assert differing_files(before, contents(tmp_path)) == []
        assert result.stdout == ""
        # The directory is named after the test, and must not supply the words.
        message = result.stderr.replace(str(tmp_path), "").lower()
        for word in words:
            assert str(word).lower() in message

    return refuse
