"""lm-evaluation-harness, by the guide's recipe, beside its own back end for transformers."""

import json
import os
import sys

import numpy as np
import pytest
from manual import sample_with
from programs import ROOT, STRESS, execute
from serving import serving

pytestmark = pytest.mark.skipif(not STRESS, reason="it needs lm-eval; make stress runs it")

QUESTIONS = [
    ("The capital of France is", "Paris", "Rome", "a large dog"),
    ("Water freezes at zero degrees", "Celsius", "of freedom", "north"),
    ("A week has", "seven days", "twelve months", "four legs"),
    ("She poured the tea into a", "cup", "sentence", "Tuesday"),
    ("def add(a, b):\n    return", "a + b", "a - b", "the ferry"),
    ("Die Hauptstadt von Deutschland ist", "Berlin", "München", "Käse"),
    ("The opposite of hot is", "cold", "warm", "🙂"),
    ("Two times three is", "six", "five", "twenty-three"),
    ("<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes", "indeed.", ".", "no"),
    ((ROOT / "fixtures/demo.txt").read_text()[:1500] + "\nThat is the", "end.", "ferry.", "of"),
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{ text }}"
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def scores(folder):
    """Each choice's log-likelihood, and whether greedy sampling would give it."""
    (path,) = folder.glob("*/samples_local_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    pairs = [pair for sample in samples for pair in sample["filtered_resps"]]
    return np.array([float(pair[0]) for pair in pairs]), [str(pair[1]) for pair in pairs]


def test_the_log_likelihoods_are_those_of_transformers(real_model, tmp_path):
    lines = [json.dumps({"text": text, "choices": choices}) for text, *choices in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    (tmp_path / "local.yaml").write_text(TASK)
    env = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "MODEL": str(real_model)}
    env |= {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    task = "local --include_path . --log_samples --output_path"

    def run(command):
        execute(["bash", "-ec", command], env=env, cwd=tmp_path, timeout=3600)

    own = "--model hf --model_args pretrained=$MODEL,dtype=float32 --device cpu"
    run(f"lm_eval {own} --tasks {task} hf")
    recipe = sample_with("docs/guide.md", "local-completions")
    recipe = recipe[recipe.index("lm_eval") :].replace("hellaswag", f"{task} served")
    with serving(real_model, "--name", "small") as server:
        run(recipe.replace("http://127.0.0.1:8000", server.url))

    (expected, greedy), (served, served_greedy) = (scores(tmp_path / n) for n in ("hf", "served"))
    print(f"\n{len(served)} scores differ by at most {np.abs(served / expected - 1).max():.3%}")
    np.testing.assert_allclose(served, expected, rtol=0.01)
    assert len(served) == 3 * len(QUESTIONS) and served_greedy == greedy
