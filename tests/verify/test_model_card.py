"""--model-card says only what the file records and what was measured."""

import shlex

import gguf
import pytest
import yaml
from programs import ROOT, tool, tool_json

from fixtures.portable_models import write_portable

TEXT, OTHER_TEXT = ROOT / "fixtures/demo.txt", ROOT / "docs/format.md"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    source = write_portable(home / "models--org--Tiny-Chat" / "snapshots" / ("0" * 40), "qwen2")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: 'a \"b\": [c]'\n---\n")
    options = ["--preset", "Q4_0", "--rule", "*[vw]_proj*=gguf:Q8_0", "--calibrate", OTHER_TEXT]
    tool("convert", source, home / "it's | mine.gguf", *options, "--max-tokens", 256)
    return home / "it's | mine.gguf", source


def write_card(model, source, card, *options, text=TEXT, **settings):
    options = ["--text", text, "--max-tokens", 128, "--no-ranking", *options]
    return tool_json(
        "verify", model, "--source", source, "--model-card", card, *options, **settings
    )


def test_the_card_has_the_facts_and_its_command_makes_the_file(made, tmp_path):
    model, source = made
    report = write_card(model, source, tmp_path / "README.md")
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1]) == {
        "base_model": "org/Tiny-Chat",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": 'a "b": [c]',
        "tags": ["gguf", "requant"],
    }
    measured = report["model"]
    assert f"| demo.txt | {measured['tokens']} | {measured['kl_mean']:.4g} ± " in card
    assert f"| it's \\| mine.gguf | {model.stat().st_size} |" in card
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(model).tensors]
    assert all(f"| {kind} | {types.count(kind)} |" in card for kind in types)
    assert str(model.parent) not in card and str(ROOT) not in card

    (command,) = [line for line in card.splitlines() if line.startswith("    requant-convert")]
    files = {"org/Tiny-Chat": source, "TEXT": OTHER_TEXT}
    tool("convert", *(files.get(word, word) for word in shlex.split(command)[1:]), cwd=tmp_path)
    assert (tmp_path / model.name).read_bytes() == model.read_bytes()


@pytest.mark.parametrize("how", ["bits", "saved", "dtype"])
def test_the_command_gives_the_same_tensors(made, tmp_path, how):
    source, model, recipe = made[1], tmp_path / "model.gguf", tmp_path / "recipe.json"
    if how == "dtype":
        tool("export", source, model, "--dtype", "f32")
    elif how == "bits":
        tool("convert", source, model, "--target-bits", 7, "--rule", "*.v_proj*=gguf:Q4_0")
    else:
        tool("convert", source, model, "--target-size", "420KB", "--save-recipe", recipe)
        tool("convert", source, model, "--recipe", recipe, "--force")
    write_card(model, source, tmp_path / "card.md")
    lines = (tmp_path / "card.md").read_text().splitlines()
    name, _, _, *options = shlex.split(next(line for line in lines if line.startswith("    req")))
    tool(name.removeprefix("requant-"), source, "again.gguf", *options, cwd=tmp_path)
    first, second = (
        [(tensor.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors]
        for path in (model, tmp_path / "again.gguf")
    )
    assert first == second


def test_a_licence_with_controls_leaves_the_front_matter_readable(tmp_path):
    source = write_portable(tmp_path / "source", "qwen2")
    (source / "README.md").write_bytes('---\nlicense: "é\x90b\u2028--- c\ufffe"\n---\n'.encode())
    tool("export", source, tmp_path / "model.gguf")
    write_card(tmp_path / "model.gguf", source, tmp_path / "card.md")
    card = (tmp_path / "card.md").read_text(encoding="utf-8")
    assert yaml.safe_load(card.split("---\n")[1])["license"] == "é?b?--- c?"


def test_a_missing_licence_is_said(source, tmp_path):
    tool("export", source, tmp_path / "model.gguf")
    write_card(tmp_path / "model.gguf", source, tmp_path / "card.md")
    card = (tmp_path / "card.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1]).keys() == {"tags"}
    assert "No licence was found" in card and "requant-export source model.gguf" in card


def test_the_calibration_text_is_refused_under_any_name(made, tmp_path):
    text = tmp_path / "test.txt"
    text.write_text("A new first line.\n" + OTHER_TEXT.read_text()[40:])
    result = write_card(*made, tmp_path / "card.md", text=text, code=2)
    assert "calibrated on passages of this text" in result["error"]
    assert not (tmp_path / "card.md").exists()
    report = tool_json("verify", made[0], "--source", made[1], "--text", text, "--max-tokens", 128)
    assert any("unseen text in test.txt" in gap for gap in report["not_measured"])


def test_no_card_is_written_over_a_file_or_without_a_measurement(made, converted, tmp_path):
    model, source = made
    card = tmp_path / "card.md"
    assert "needs --source" in tool("verify", model, "--model-card", card, code=2).stderr
    assert "has none" in write_card(converted, source, card, code=3)["error"]
    write_card(model, source, card, "--max-kl", 1e-12, code=1)
    assert not card.exists()

    card.write_text("mine")
    assert "--force" in write_card(model, source, card, code=3)["error"]
    assert card.read_text() == "mine"
    assert "is a GGUF" in write_card(model, source, model, "--force", code=3)["error"]
    write_card(model, source, card, "--force")
    assert card.read_text().startswith("---\n")
