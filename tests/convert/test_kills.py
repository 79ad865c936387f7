"""kill -9 at random moments. test_interruptions.py does it at chosen system calls."""

import collections
import random
import shutil
import time

import pytest
from checkpoints import contents, convert, writings
from programs import STRESS, start, tool_path

from fixtures.tiny_models import write_model

KILLS = 100 if STRESS else 6


@pytest.mark.slow
def test_random_kills(tmp_path):
    source, parent = tmp_path / "source", tmp_path / "parent"
    model, partial = parent / "model", parent / ".model.requant-partial"
    write_model(source, "llama", tokenizer=True, num_hidden_layers=8, intermediate_size=600)
    old = convert(source, tmp_path / "old", "--preset", "fp8")
    states = {"old": contents(old), "none": None}
    began = time.monotonic()
    states["new"] = contents(convert(source, tmp_path / "new", "--preset", "int4"))
    duration = time.monotonic() - began

    generator, outcomes = random.Random(0), collections.Counter()
    while outcomes.total() < KILLS:
        force = ["--force"] * (outcomes.total() % 2)
        shutil.rmtree(parent, ignore_errors=True)
        if force:
            shutil.copytree(old, model)
        old_files = writings(model)
        process = start([tool_path("convert"), source, model, "--preset", "int4", *force])
        time.sleep(generator.uniform(0, duration))
        process.kill()
        process.communicate()
        if process.returncode == 0:
            duration *= 0.95
            continue
        assert process.returncode == -9

        found = contents(model) if model.exists() else None
        state = next((name for name, files in states.items() if files == found), "broken")
        assert state in ("old" if force else "none", "new")
        begun = writings(model, partial) - old_files
        over = state == "new" and not (parent / ".model.requant-journal").exists()
        convert(source, model, "--preset", "int4", *([] if over else force))
        assert contents(model) == states["new"]
        assert list(parent.iterdir()) == [model]
        redone = len(begun - writings(model))
        assert redone <= 1
        outcomes[f"{state}, {'some' if len(begun) > redone else 'no'} files reused"] += 1
    print(dict(outcomes))
