"""Runs the samples of the manual and of --help as they are written.

All of them run on a tiny model, or under stress on the real one. The recipes that end in an answer
also run on the real one, which must give that answer.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import hub
import pytest
import servers
from checkpoints import REAL_MODEL
from manual import IN_A_SHELL, NOT_RUN, PAGES, samples, script
from package import ENVIRONMENT
from programs import NO_CUDA, ROOT, STRESS, driver, execute

from fixtures.tiny_models import write_model

pytestmark = pytest.mark.slow

RECIPES = {
    "docs/ollama.md": "From a model's name to an answer",
    "docs/gguf.md": "Run a model in llama.cpp",
    "docs/engines.md": "Run a model in MLX",
    "docs/serve.md": "From a model's name to an answer",
}
ASKS_AN_ENGINE = r"(?m)^(?:ollama run|llama-cli|mlx_lm.generate) .*"
# A sample that fails must not leave its server running.
PRELUDE = "set -eo pipefail; trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory, request):
    """The tiny one's widths are whole groups, so that every format quantizes it."""
    if STRESS:
        return request.getfixturevalue("real_model")
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
    write_model(folder, "llama", tokenizer=True, **sizes)
    (folder / "generation_config.json").write_text("{}")
    return folder


@pytest.fixture
def run(prefix, tmp_path):
    """Runs a script as a user who has requant and two texts, with `model` on a stand-in Hub."""
    shutil.copy(ROOT / "fixtures/demo.txt", tmp_path / "sample.txt")
    shutil.copy(ROOT / "docs/accuracy.md", tmp_path / "calibration.txt")
    installed = {
        "PATH": f"{prefix}/bin:{sys.prefix}/bin:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "MAKEFLAGS": "",
        "no_proxy": "127.0.0.1",
    }

    def run(text, model):
        programs = set(re.findall(r"(?m)^(ollama|llama-[a-z]+) ", text))
        for program in programs:
            if not shutil.which(program):
                pytest.skip(f"needs {program} on PATH")
        for port in "8000", "8080":
            text = re.sub(rf"(--port |127\.0\.0\.1:){port}", rf"\g<1>{servers.free_port()}", text)
        (tmp_path / "hub").mkdir()
        (tmp_path / "hub" / Path(REAL_MODEL).name).symlink_to(model)
        with contextlib.ExitStack() as stack:
            env = installed | ENVIRONMENT | NO_CUDA
            env |= stack.enter_context(hub.serving(tmp_path / "hub"))
            if "ollama" in programs:
                env |= stack.enter_context(servers.ollama(tmp_path)).env
            command = ["bash", "-c", PRELUDE + text]
            return execute(command, env=env, cwd=tmp_path, timeout=3600, errors="replace").stdout

    return run


@pytest.mark.parametrize("page", PAGES)
def test_no_sample_goes_unseen(page):
    languages = [language for language, _ in samples(page)]
    assert (ROOT / page).read_text().count("```") == 2 * len(languages)
    assert set(languages) <= {*IN_A_SHELL, *NOT_RUN}


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)])
def test_every_sample_runs(run, model, page):
    # `make test` is what runs this, and `make demo` has a test of its own.
    text = re.sub(r"(?m)^make (test|demo) .*\n", "", script(page))
    # Random weights never stop, and crash llama-cli with broken UTF-8. The next test asks engines.
    for question in re.findall(
        ASKS_AN_ENGINE, script(page, RECIPES[page]) if page in RECIPES else ""
    ):
        text = text.replace(question, "")
    run(text, model)


@pytest.mark.parametrize("page", RECIPES)
def test_a_recipe_ends_in_the_answer(run, real_model, page):
    # Ollama samples with a random seed unless the Modelfile says otherwise.
    greedy = "echo PARAMETER temperature 0 >> model.Modelfile\nollama create"
    text = script(page, RECIPES[page]).replace("ollama create", greedy)
    assert "Paris" not in text
    assert "Paris" in run(text, real_model)


def examples(*command):
    text = execute([*command, "--help"], env=ENVIRONMENT).stdout
    assert text.startswith("Examples:\n")
    found = re.findall(r"(?m)^  # .*\n  (.*)", text)
    assert found
    return found


def test_the_examples_in_help_run(run, model, prefix):
    commands = [f"ln -s {model} my-model"]
    for name in "convert", "inspect", "verify", "export":  # the first makes what the others take
        commands += examples(prefix / f"bin/requant-{name}")
    commands += examples(sys.executable, "-m", "requant")
    commands += [f"{each} <<< Hello" for each in examples(prefix / "bin/requant-run")]
    for server in examples(prefix / "bin/requant-serve"):
        commands += [f"read -r line < <(exec {server} --port 0 --json)", "kill $!"]
        commands += ["""[[ $line == *'"url"'* ]]"""]
    run("\n".join(commands), model)


def test_the_demo_runs_once_it_is_built(run, model, prefix, tmp_path):
    (tmp_path / "bin").symlink_to(prefix / "bin")
    run(f"make -C {ROOT} demo INSTALL=true BUILD={tmp_path} VENV={sys.prefix}", model)
    assert list(tmp_path.glob("demo/*.html"))


def test_the_table_of_families_is_the_one_that_their_files_give():
    assert f"\n\n{driver('families').stdout}\n" in (ROOT / "docs/families.md").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / page for page in [*PAGES, "CHANGELOG.md"]], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
