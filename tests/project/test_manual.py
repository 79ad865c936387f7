"""Runs the manual's samples as they are written: on a tiny model, or under stress the real one."""

import os
import re
import shutil
import sys
from pathlib import Path

import hub
import pytest
from checkpoints import REAL_MODEL
from manual import sample_with, samples
from package import ENVIRONMENT
from programs import NO_CUDA, ROOT, STRESS, driver, execute

pytestmark = pytest.mark.slow

# What each page leaves behind, so that a page whose samples went unseen fails.
PAGES = {
    "README.md": ["report.html", "model.gguf"],
    "docs/guide.md": ["report.html", "verdict.json", "for-vllm/config.json", "rows.npy"],
    "docs/python.md": ["small.gguf"],
    "docs/c.md": ["small/manifest.json"],
}


@pytest.fixture
def run(prefix, pristine, tmp_path, request):
    """Runs a command as a user who has installed requant, and has two texts."""
    source = request.getfixturevalue("real_model") if STRESS else pristine / "source"
    model = shutil.copytree(source, tmp_path / "hub" / Path(REAL_MODEL).name)
    if not STRESS:
        (model / "generation_config.json").write_text("{}")
    shutil.copy(ROOT / "fixtures/demo.txt", tmp_path / "sample.txt")
    shutil.copy(ROOT / "docs/accuracy.md", tmp_path / "calibration.txt")
    installed = {
        "PATH": f"{prefix}/bin:{sys.prefix}/bin:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "MAKEFLAGS": "",
    }
    with hub.serving(tmp_path / "hub") as stand_in:
        env = installed | ENVIRONMENT | NO_CUDA | stand_in
        yield lambda *command: execute(
            command, env=env, cwd=tmp_path, timeout=3600, errors="replace"
        )


@pytest.mark.parametrize("page", PAGES)
def test_every_sample_runs(run, tmp_path, page):
    texts = {"sh": "", "python": "", "c": "", "console": ""}  # the last need a second terminal
    for language, text in samples(page):
        # `make test` is what runs this, and `make demo` has the next test.
        texts[language] += re.sub(r"(?m)^make (test|demo) .*\n", "", text)
    if texts["c"]:
        (tmp_path / "main.c").write_text(texts["c"])
        run("bash", "-ec", sample_with("docs/guide.md", "hf download"))
    run("bash", "-e", "-o", "pipefail", "-c", texts["sh"])
    run(sys.executable, "-c", texts["python"])
    assert [name for name in PAGES[page] if not (tmp_path / name).exists()] == []


def test_the_demo_runs_once_it_is_built(run, prefix, tmp_path):
    (tmp_path / "bin").symlink_to(prefix / "bin")
    run("make", "-C", ROOT, "demo", "INSTALL=true", f"BUILD={tmp_path}", f"VENV={sys.prefix}")
    assert list(tmp_path.glob("demo/*.html"))


def test_the_table_of_families_is_the_one_that_their_files_give():
    assert f"\n\n{driver('families').stdout}\n" in (ROOT / "docs/families.md").read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
