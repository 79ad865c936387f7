"""What requant fetches through huggingface_hub, from a local stand-in for the Hub."""

import json
import shutil
import sys

import hub
import pytest
from checkpoints import contents, convert, differing_files, gaussian, write_tensors
from package import ENVIRONMENT, python
from programs import execute, tool, tool_json

from fixtures.side_files import write_side_files
from fixtures.tiny_gguf import write_gguf, write_shards
from fixtures.tiny_models import write_model


@pytest.fixture
def client(tmp_path):
    """Runs Python with an empty cache, and with tmp_path as a mirror's repositories."""
    with hub.serving(tmp_path, lists_commits=False) as settings:
        yield lambda code, fails=False, **env: python(
            f"import requant\n{code}", env=settings | env, cwd=tmp_path, code=int(fails)
        )


def fetched(tmp_path):
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


def test_only_what_is_read_is_fetched_and_then_it_works_offline(client, tmp_path):
    write_model(repository := tmp_path / "tiny", "llama", tokenizer=True, shards=2)
    (repository / "LICENSE").write_text("Free")
    needed = {path.name for path in repository.iterdir()}
    (repository / "onnx").mkdir()
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "a.gguf", "onnx/config.json"):
        (repository / extra).write_text("unwanted")
    client("requant.convert('org/tiny', 'out')")
    assert fetched(tmp_path) == needed
    shutil.rmtree(repository)
    client("assert requant.verify('out', source='org/tiny')['tensors']", HF_HUB_OFFLINE="1")


def test_the_command_fetches_all_that_a_conversion_carries(source, tmp_path):
    expected = contents(convert(write_side_files(source), tmp_path / "local"))
    with hub.serving(tmp_path, lists_commits=False) as settings:
        command = [sys.executable, "-m", "requant", "fetch"]
        execute([*command, "org/source"], env=ENVIRONMENT | settings)
        absent = execute([*command, "org/absent"], env=ENVIRONMENT | settings, code=3)
    assert "org/absent: no such file" in absent.stderr
    out = convert("org/source", tmp_path / "out", env=settings)
    assert differing_files(expected, contents(out)) == []
    unwanted = {"pytorch_model.bin", "2_Dense/pytorch_model.bin", "onnx/config.json"}
    assert not fetched(tmp_path) & unwanted and "README.md" in fetched(tmp_path)


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapter_comes_with_its_base(client, source, tmp_path, beside):
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    width = json.loads((source / "config.json").read_text())["hidden_size"]
    rows = {t["name"]: t["shape"] for t in tool_json("inspect", source)["tensors"]}[
        "model.layers.0.self_attn.q_proj.weight"
    ][0]
    factors = {
        f"{stem}.lora_A.weight": gaussian(2, width),
        f"{stem}.lora_B.weight": gaussian(rows, 2),
    }
    adapter = write_tensors(tmp_path / "adapter", factors)
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    config |= {"base_model_name_or_path": "org/source", "revision": "v1"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merged = convert(source, tmp_path / "merged", "--lora", adapter)
    if beside:
        shutil.copytree(source, adapter, dirs_exist_ok=True)
    client("requant.convert('org/adapter', 'out')")
    layer = "layer00.safetensors"
    assert (tmp_path / "out" / layer).read_bytes() == (merged / layer).read_bytes()
    assert (tmp_path / "cache/models--org--source").exists() != beside


def test_one_of_several_ggufs(client, tmp_path):
    (repository := tmp_path / "tiny").mkdir()
    write_gguf(repository / "small.gguf", {"a": gaussian(2)})
    parts = write_shards(repository / "large", [{"a": gaussian(2)}, {"b": gaussian(2)}])
    errors = client("requant.open('org/tiny')", fails=True).stderr
    assert f"`file`: {parts[0].name}, small.gguf" in errors
    code = f"print(*requant.open(requant.fetch('org/tiny', file='{parts[0].name}')).tensors)"
    assert client(code).stdout == "a b\n"
    assert fetched(tmp_path) == {part.name for part in parts}
    absent = "requant.fetch('org/tiny', file='small.gguf')"
    assert "is not in the cache" in client(absent, fails=True, HF_HUB_OFFLINE="1").stderr


def test_a_tokenizer_by_name(client, source, tmp_path):
    write_model(tmp_path / "bare", "llama")
    client("assert requant.Model('bare', tokenizer='org/source').chat('Hi', length=2).read()")
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    tool("run", tmp_path / "bare", "--tokenizer", "org/source", "-p", "Hi", "-n", 2, env=cache)


def test_a_name_that_is_nowhere(client):
    errors = client("requant.open('org/absent')", fails=True).stderr
    assert "InputError: org/absent: no such file or directory" in errors
