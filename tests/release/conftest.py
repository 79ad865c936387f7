import os

import pytest
from programs import ROOT, execute


@pytest.fixture
def clone(tmp_path):
    """What is committed, and nothing else."""
    execute(["git", "clone", ROOT, tmp_path / "requant"])
    return tmp_path / "requant"


@pytest.fixture
def as_root():
    if os.geteuid():
        pytest.skip("it needs root")
