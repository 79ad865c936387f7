"""Release 0.1.0, built from this repository's history, names the features that it lacks."""

import os

import pytest
from programs import ROOT, execute

FIRST_RELEASE = "abd2e50"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    home = tmp_path_factory.mktemp("first-release")
    execute(["git", "archive", "--output", home / "source.tar", FIRST_RELEASE], cwd=ROOT)
    execute(["tar", "--extract", "--file", "source.tar"], cwd=home)
    options = ["-DREQUANT_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Debug"]
    execute(["cmake", "-B", "build", *options], cwd=home)
    targets = ["--target", "requant-inspect", "requant-run"]
    execute(["cmake", "--build", "build", "--parallel", os.cpu_count(), *targets], cwd=home)
    return home / "build" / "bin"


@pytest.mark.parametrize("feature", ["encodings-2", "trellis"])
def test_it_refuses_a_later_encoding_by_its_feature(programs, feature):
    model = ROOT / "fixtures" / "version1" / feature
    for command in (["requant-inspect"], ["requant-run", "--tokens", 1]):
        result = execute([programs / command[0], model, *command[1:]], code=3)
        assert f"the feature '{feature}' needs a newer requant" in result.stderr
