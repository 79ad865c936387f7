"""A failure at any call of our own gives exit 3 and the reason, and loses nothing.

The sanitizer pass also shows that nothing leaks.
"""

import random
import re
import shutil

import pytest
from checkpoints import contents, convert, export, gaussian, update_json, write_tensors, writings
from programs import ROOT, STRESS, faulty_convert

from fixtures.side_files import write_files
from fixtures.tiny_models import write_model

REASONS = {
    "allocation": "out of memory",
    "write": "No space left on device",
    "sync": "Input/output error",
    "rename": "Input/output error",
    "folder": "Input/output error",
}
SCENARIOS = ["force", "resume", "gguf", "compressed", "calibrated", "budget", "folders"]
SCENARIOS += ["fresh"] * STRESS
FOLDERS = {
    "modules.json": '[{"path": "1_Dense", "type": "own.Dense"}]',
    "1_Dense/model.safetensors": "weights",
    "processor_config.json": '{"auto_map": {"AutoProcessor": "own.Processor"}}',
    "own.py": "from .parts import load; load('filters.npz')",
    "filters.npz": "filters",
    "README.md": "left out",
}


def prepare(directory, scenario):
    """Gives the source and the options."""
    source = directory / "source"
    if scenario in ("force", "resume", "fresh", "compressed", "folders"):
        names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)]
        write_tensors(source, dict.fromkeys(names, gaussian(3, 40)))
        update_json(source / "config.json", model_type="llama")
    else:
        write_model(source, "llama", tokenizer=True, hidden_size=40, intermediate_size=40)

    if scenario == "folders":
        write_files(source, FOLDERS)
    if scenario == "gguf":
        export(source, directory / "source.gguf", "gguf")
        return directory / "source.gguf", []
    if scenario == "compressed":
        return convert(source, directory / "compressed", "--preset", "unary", "--compress"), []
    text = ["--calibrate", ROOT / "fixtures" / "demo.txt", "--context", 16, "--max-tokens", 32]
    options = {
        "force": ["--compress", "--force"],
        "folders": ["--force"],
        "calibrated": text,
        "budget": [*text, "--target-bits", 5],
    }
    return source, options.get(scenario, [])


@pytest.mark.parametrize("kind", REASONS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_call_fails_in_turn(tmp_path, scenario, kind):
    source, options = prepare(tmp_path, scenario)
    options += ["--threads", 1]
    start, parent = tmp_path / "start", tmp_path / "parent"
    model, partial = parent / "model", parent / ".model.requant-partial"
    new = contents(convert(source, tmp_path / "new", *options))

    start.mkdir()
    old = None
    if scenario in ("force", "folders"):
        old = contents(convert(source, start / "model", "--preset", "fp8"))
    if scenario == "resume":
        faulty_convert("sync 2 9", source, start / "model", code=-9)

    def run(call):
        shutil.rmtree(parent, ignore_errors=True)
        shutil.copytree(start, parent)
        earlier = writings(model), writings(partial)
        return faulty_convert(f"{kind} {call}", source, model, *options, code=None), *earlier

    count = int(re.search(r"\((\d+) calls\)", run(0)[0].stderr)[1])
    calls = range(1, count + 1)
    if not STRESS:
        calls = random.Random(0).sample(calls, min(count, 8 if kind == "allocation" else 1))
    assert calls
    seen = []
    for call in calls:
        result, old_files, finished = run(call)
        context = call, result.stderr
        assert "(injected)" in result.stderr, context
        assert result.returncode == 3, context
        assert REASONS[kind] in result.stderr, context
        found = contents(model) if model.exists() else None
        assert found in (old, new), context
        # Only the file whose sync failed is given up.
        begun = writings(model, partial) - old_files
        assert len(finished - begun) <= (kind == "sync"), context
        if contents(parent) in seen:
            continue
        seen.append(contents(parent))
        over = found == new and len(list(parent.iterdir())) == 1
        convert(source, model, *options)
        assert contents(model) == new, context
        assert over or len(begun - writings(model)) <= 1, context
        assert list(parent.iterdir()) == [model], context
    print(f"{scenario}: {len(calls)} of {count} calls of the kind {kind}")
