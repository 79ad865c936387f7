"""Published families' tokenizers in and out of GGUF, against `tokenizers` and llama.cpp."""

import gguf
import pytest
from checkpoints import ABSENT, convert, export, read_json, update_json
from llama_tools import fields, llama_cpp_ids, needs_llama_cpp
from programs import tool, tool_json
from token_texts import MIXED, TEXTS, mixtures, our_ids
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from fixtures.portable_models import write_portable
from fixtures.published_tokenizers import PUBLISHED, write_published
from fixtures.tiny_gguf import tokenizer_metadata, translate, write_gguf
from fixtures.tiny_tokenizers import CORPUS, write_tokenizer

KEY = "tokenizer.ggml."
NAMES = {
    "gemma4": ("gemma4", "gemma4"),
    "phi3": ("llama", "default"),
    "phi4": ("gpt2", "dbrx"),
    "phi4-mini": ("gpt2", "gpt-4o"),
    "gpt-oss": ("gpt2", "gpt-4o"),
    "glm4": ("gpt2", "glm4"),
    "olmo2": ("gpt2", "dbrx"),
    "kimi": ("gpt2", "kimi-k2"),
    "deepseek-r1": ("gpt2", "deepseek-v3"),
}


def carrier(directory, name):
    source = write_portable(directory, "llama")
    (write_published if name in PUBLISHED else write_tokenizer)(source, name)
    return source


def library(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


def assert_same_tokenizer(source, other):
    theirs = library(source)
    added = [token.content for token in theirs.get_added_tokens_decoder().values()]
    texts = [*TEXTS.values(), *MIXED, *mixtures([*added, *"a \n\n"], 200)]
    texts = ["a" + text for text in texts]  # which no BOS then starts
    expected = [theirs.encode(text).ids for text in texts]
    assert our_ids(other, texts, "encode") == expected
    mine = library(other)
    assert [mine.encode(text).ids for text in texts] == expected
    assert mine.decode_batch(expected) == theirs.decode_batch(expected)


@needs_llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_an_export_gives_the_same_ids_there_and_back(tmp_path, name):
    source, path = carrier(tmp_path / "source", name), tmp_path / "model.gguf"
    assert_same_tokenizer(source, source)
    export(source, path, "gguf")
    written, theirs = fields(path), library(source)
    assert (written[KEY + "model"], written[KEY + "pre"]) == NAMES[name]
    assert_same_tokenizer(source, convert(path, tmp_path / "back"))
    tool("verify", path, "--source", source)

    adds = name != "glm4"  # whose two tokens only its template writes there
    assert llama_cpp_ids(path, CORPUS) == theirs.encode(CORPUS, add_special_tokens=adds).ids
    if "tokenizer.chat_template" in written:
        question = [{"role": "user", "content": "When does the ferry leave?"}]
        settings = AutoTokenizer.from_pretrained(source)
        chat = settings.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        expected = theirs.encode(chat, add_special_tokens=False).ids
        assert llama_cpp_ids(path, chat)[written[KEY + "add_bos_token"] :] == expected
        ours = tool_json("run", path, "-p", question[0]["content"], "-n", 1)
        assert ours["prompt_tokens"] == expected


def written_by_the_package(source, changes):
    tensors, metadata, architecture = translate(source)
    metadata |= tokenizer_metadata(source, "default", len(tensors["token_embd.weight"])) | changes
    return write_gguf(source.parent / "theirs.gguf", tensors, metadata, architecture)


@needs_llama_cpp
@pytest.mark.parametrize(("model", "pre"), [("gemma4", "default"), ("gpt2", "gemma4")])
def test_gemma_4_as_llama_cpps_converter_writes_it(tmp_path, model, pre):
    source = carrier(tmp_path / "source", "gemma4")
    usual = tokenizer_metadata(source, pre, 523)
    tokens, types = usual[KEY + "tokens"], usual[KEY + "token_type"]
    for shown in ("<|channel>", "<|tool_response>"):
        types[tokens.index(shown)] = int(gguf.TokenType.USER_DEFINED)
    merges = [" ".join(pair) for pair in read_json(source / "tokenizer.json")["model"]["merges"]]
    keys = {"model": model, "pre": pre, "merges": merges, "token_type": types}
    path = written_by_the_package(source, {KEY + key: value for key, value in keys.items()})
    assert llama_cpp_ids(path, CORPUS) == library(source).encode(CORPUS).ids
    back = convert(path, tmp_path / "back")
    assert_same_tokenizer(source, back)
    stops = read_json(back / "generation_config.json")["eos_token_id"]
    assert [tokens[stop] for stop in stops] == ["<eos>", "<turn|>", "<|tool_response>"]
    export(source, tmp_path / "ours.gguf", "gguf")
    assert fields(tmp_path / "ours.gguf")[KEY + "token_type"] == types


@needs_llama_cpp
@pytest.mark.parametrize("title", ["Phi-3 Mini", "Other"])
def test_a_name_strips_white_space_as_in_llama_cpp(tmp_path, title):
    path = written_by_the_package(carrier(tmp_path / "source", "phi3"), {"general.name": title})
    text = "a<|user|>\n the</s> ferry<|endoftext|> leaves<|end|>\n"
    assert our_ids(convert(path, tmp_path / "back"), [text], "encode") == [
        llama_cpp_ids(path, text)
    ]


def test_a_text_that_starts_with_the_whole_prefix_gets_no_second_one(tmp_path):
    write_published(tmp_path, "glm4")
    expected = [library(tmp_path).encode(text).ids for text in ("tea", "[gMASK]tea")]
    assert our_ids(tmp_path, ["[gMASK]<sop>tea", "[gMASK]tea"], "encode") == expected


@pytest.mark.parametrize(
    ("name", "template", "words"),
    [
        ("glm4", ABSENT, "no chat template writes them"),
        ("phi4", "{{ messages[0].content }} <|im_end|>", "<|im_end|> strips it"),
        ("phi4-mini", "<|user|>{{ '\\n' ~ messages[0].content }}", "<|user|> strips it"),
    ],
)
def test_a_chat_that_llama_cpp_would_read_otherwise_is_refused(tmp_path, name, template, words):
    source = carrier(tmp_path / "source", name)
    update_json(source / "tokenizer_config.json", chat_template=template)
    assert words in tool("export", source, tmp_path / "a.gguf", code=3).stderr


@pytest.mark.parametrize(
    ("key", "ids"), [("rstrip_ids", [9999]), ("prefix_ids", [-1]), ("prefix_ids", [1] * 65)]
)
def test_a_bad_list_of_ids_is_named(tmp_path, key, ids):
    source = carrier(tmp_path / "source", "phi4")
    path = written_by_the_package(source, {f"requant.tokenizer.{key}": ids})
    assert key in tool("run", path, "-p", "Hi", code=3).stderr
