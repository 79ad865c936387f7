"""The keys that name a model, against what the gguf package makes of the same files."""

import gguf
import pytest
from llama_tools import fields, needs_llama_cpp
from programs import ROOT, execute, tool

from fixtures.portable_models import write_portable

NAMES = [
    *("SmolLM2-200K-Instruct", "Meta-Llama-3.1-0.2M-Instruct", "Mixtral-8x7B-Instruct-v0.1"),
    *("gemma-2-0_2m-it", "bloom-0m2-petals", "Phi-4-mini-4b-instruct", "Qwen3-200k-A3B-2507-bf16"),
    *("gpt2", "gpt2-medium", "my model", "tiny--chat-Q4_K_M", "7B-v2", "stablelm-2-zephyr-iter3"),
]

CARD = """\
---
# made by a trainer
library_name: transformers
license: "other"  # see below
license_name: 'it''s-mine'
license_link: https://example.org/terms#top
base_model:
  - HuggingFaceTB/SmolLM2-135M
  - https://huggingface.co/mistralai/Mistral-7B-v0.1
model-index:
- name: nested
  license: mit
language: [en, "de",
  no]
tags:
- onnx
- "c#"
pipeline_tag: text-generation
---
license: gpl
"""


def exported(source, tmp_path):
    path = tmp_path / "out.gguf"
    tool("export", source, path, "--force")
    assert str(tmp_path).encode() not in path.read_bytes()
    return fields(path)


def parameters(tmp_path):
    return sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors)


def test_a_name_is_taken_apart_as_llama_cpp_does(tmp_path):
    source = write_portable(tmp_path / "source", "llama", tokenizer=False, hidden_size=64)
    for name in NAMES:
        source = source.rename(tmp_path / name)
        ours, count = exported(source, tmp_path), parameters(tmp_path)
        theirs = gguf.Metadata.load(model_path=source, total_params=count)
        theirs.size_label = theirs.size_label or gguf.size_label(count, 0, 0, 0)
        for key in ("name", "basename", "size_label", "finetune", "version"):
            assert ours.get(f"general.{key}") == getattr(theirs, key), (name, key)


def test_a_mixture_is_sized_by_one_expert(tmp_path):
    ours = exported(write_portable(tmp_path / "source", "qwen3_moe", tokenizer=False), tmp_path)
    tensors, experts = gguf.GGUFReader(tmp_path / "out.gguf").tensors, ours["qwen3moe.expert_count"]
    stacked = sum(int(tensor.n_elements) for tensor in tensors if "_exps" in tensor.name)
    shared = parameters(tmp_path) - stacked
    assert ours["general.size_label"] == gguf.size_label(0, shared, stacked // experts, experts)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_model_card_is_read_as_llama_cpp_does(source, tmp_path, newline):
    (source / "README.md").write_text(CARD, newline=newline)
    ours, theirs = exported(source, tmp_path), gguf.Metadata.load(model_path=source)
    assert ours["general.license"] == theirs.license == "other"
    assert ours["general.license.name"] == theirs.license_name
    assert ours["general.license.link"] == theirs.license_link
    assert ours["general.tags"] == theirs.tags
    assert ours["general.languages"] == ["en", "de", "no"]  # which YAML would make false
    assert ours["general.base_model.count"] == 2
    for index, base in enumerate(theirs.base_models):
        assert {key: ours[f"general.base_model.{index}.{key}"] for key in base} == base


def test_a_local_base_model_is_left_out(source, tmp_path):
    paths = f"[{tmp_path}/base, ./out/final, ../base, ~/base, 'C:\\models\\base']"
    (source / "README.md").write_text(f"---\nbase_model: {paths}\nlicense_link: {tmp_path}\n---\n")
    assert not [key for key in exported(source, tmp_path) if "base_model" in key or "licen" in key]


def test_the_repository_is_known_from_the_cache_and_kept_from_a_gguf(source, tmp_path):
    snapshot = tmp_path / "models--some-org--Tiny-Chat" / "snapshots" / ("0" * 40)
    snapshot.parent.mkdir(parents=True)
    (source.rename(snapshot) / "README.md").write_text(CARD)
    first = {key: value for key, value in exported(snapshot, tmp_path).items() if "general." in key}
    assert first["general.source.repo_url"] == "https://huggingface.co/some-org/Tiny-Chat"
    assert (first["general.organization"], first["general.name"]) == ("Some Org", "Tiny Chat")
    second = exported((tmp_path / "out.gguf").rename(tmp_path / "other-Q8_0.gguf"), tmp_path)
    assert {key: second.get(key) for key in first} == first


@needs_llama_cpp
@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_an_importance_matrix_is_named_as_by_llama_quantize_but_for_its_path(tmp_path, form):
    floats, matrix = tmp_path / "floats.gguf", tmp_path / f"matrix.{form}"
    tool("export", write_portable(tmp_path / "source", "qwen2"), floats, "--dtype", "f16")
    options = ["-f", ROOT / "fixtures/demo.txt", "-c", 32, "--chunks", 3, "-t", 1, "--no-ppl"]
    options += ["-o", matrix, "--output-format", form]
    execute(["llama-imatrix", "-m", floats, *options], errors="replace")
    command = ["llama-quantize", "--imatrix", matrix, floats, tmp_path / "theirs.gguf", "Q4_0", 1]
    execute(command, errors="replace")
    tool("convert", floats, tmp_path / "ours.gguf", "--preset", "Q4_0", "--imatrix", matrix)
    ours, theirs = (
        {
            key: value
            for key, value in fields(tmp_path / name).items()
            if key.startswith("quantize.")
        }
        for name in ("ours.gguf", "theirs.gguf")
    )
    names = {"quantize.imatrix.file": matrix.name, "quantize.imatrix.dataset": "demo.txt"}
    assert len(ours) == 4 and ours == theirs | names

    tool("convert", tmp_path / "theirs.gguf", tmp_path / "again.gguf", "--preset", "Q8_0")
    assert not [key for key in fields(tmp_path / "again.gguf") if key.startswith("quantize.")]
