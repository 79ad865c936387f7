from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def real_model():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=patterns))
