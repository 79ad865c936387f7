"""What is carried, as the models' own loaders see it."""

import hub
import numpy as np
import pytest
from checkpoints import convert, export, update_json
from programs import tool_json

from fixtures.side_files import write_files

pytestmark = pytest.mark.slow

SENTENCES = ["A man is eating food.", "A man is eating a piece of bread.", "It rains."]


def there_and_back(source, tmp_path, *options):
    export(convert(source, tmp_path / "small", *options), tmp_path / "hf", "hf")
    return tmp_path / "hf"


@pytest.fixture(scope="module")
def minilm():
    return hub.download("sentence-transformers/all-MiniLM-L6-v2", "*.json", "*.txt", "model.s*")


def test_minilm_gives_the_same_similarities(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer

    theirs, ours = (
        SentenceTransformer(str(model), device="cpu").encode(SENTENCES)
        for model in (minilm, there_and_back(minilm, tmp_path))
    )
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=0.01)


def test_minilm_saved_again_has_the_same_settings(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(minilm), device="cpu")
    model.save(str(tmp_path / "same"), create_model_card=False)
    assert tool_json("verify", tmp_path / "same", "--source", minilm)["ok"]
    model.max_seq_length = 100
    model.save(str(tmp_path / "shorter"), create_model_card=False)
    (failure,) = tool_json("verify", tmp_path / "shorter", "--source", minilm, code=1)["failures"]
    assert "max_seq_length" in failure["message"]


def test_a_dense_module_and_a_prompt_come_back(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(str(minilm), device="cpu", **prompts)
    model.append(Dense(384, 16))
    model.save(str(tmp_path / "source"), create_model_card=False)
    back = there_and_back(tmp_path / "source", tmp_path, "--rule", "*=keep")
    ours = SentenceTransformer(str(back), device="cpu").encode(SENTENCES)
    np.testing.assert_allclose(ours, model.encode(SENTENCES), atol=1e-6)


def test_transformers_finds_the_models_code_and_templates(source, tmp_path, monkeypatch):
    import transformers

    modules = tmp_path / "modules"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    update_json(source / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    files = {
        "modeling_own.py": "from .parts import Base\nclass Own(Base): pass\n",
        "parts.py": "from transformers import LlamaForCausalLM as Base\n",
        "additional_chat_templates/tool_use.jinja": "With tools",
    }
    back = there_and_back(write_files(source, files), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(back, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert (
        transformers.AutoTokenizer.from_pretrained(back).chat_template["tool_use"] == "With tools"
    )
