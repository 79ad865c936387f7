"""SentencePiece in and out of GGUF, against sentencepiece itself, llama.cpp and `tokenizers`."""

import io
import json
import random

import gguf
import pytest
import sentencepiece
from checkpoints import convert
from llama_tools import fields, llama_cpp_ids, needs_llama_cpp
from programs import driver, tool
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from fixtures.portable_models import write_portable
from fixtures.tiny_gguf import tokenizer_metadata, translate, write_gguf
from fixtures.tiny_tokenizers import CORPUS, write_tokenizer

KEY = "tokenizer.ggml."
PARTS = [*CORPUS.split(), *"etaoins" * 20, *(" " * count for count in range(12)), *" " * 150]
TEXT = CORPUS + "".join(random.Random(1).choices(PARTS, k=5000)) + "𠮷"
WITH_SPECIALS = TEXT + "</s><s>[INST] the</s> ferry"


@pytest.fixture(scope="module")
def trained():
    """With Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def metadata(trained):
    ids = range(len(trained))
    return {
        KEY + "model": "llama",
        KEY + "tokens": [trained.id_to_piece(number) for number in ids],
        KEY + "scores": [trained.get_score(number) for number in ids],
        KEY + "token_type": [2, 3, 3] + [6 if trained.is_byte(n) else 1 for n in ids[3:]],
    }


def write_with(metadata, directory):
    source = write_portable(directory / "source", "llama", vocab_size=len(metadata[KEY + "tokens"]))
    tensors, settings, _ = translate(source)
    return write_gguf(directory / "model.gguf", tensors, settings | metadata, "llama")


def library_ids(directory, text):
    return Tokenizer.from_file(str(directory / "tokenizer.json")).encode(text).ids


def our_ids(path, text):
    """Also checks that the library reads the tokenizer.json that we make in the same way."""
    out = convert(path, path.with_suffix(".out"))
    (path.parent / "text").write_bytes(text.encode())
    ids = json.loads(driver("tokenize", "encode", out, path.parent / "text").stdout)
    assert ids == library_ids(out, text)
    return ids


def test_ids_equal_sentencepieces(trained, metadata, tmp_path):
    assert our_ids(write_with(metadata, tmp_path), TEXT) == trained.encode(TEXT, add_bos=True)


@needs_llama_cpp
@pytest.mark.parametrize("prefix", [False, True])
def test_ids_equal_llama_cpps_where_runs_of_spaces_tie(metadata, tmp_path, prefix):
    tokens, scores = metadata[KEY + "tokens"], metadata[KEY + "scores"]
    for run in ("▁" * count for count in (2, 4, 8, 5, 3, 6, 7)):
        if run not in tokens:
            tokens.append(run)
            scores.append(0.0)
            metadata[KEY + "token_type"].append(1)
        scores[tokens.index(run)] = -1e9
    path = write_with(metadata | {KEY + "add_space_prefix": prefix}, tmp_path)
    assert our_ids(path, WITH_SPECIALS) == llama_cpp_ids(path, WITH_SPECIALS)


def test_ids_stand_in_for_scores_that_are_all_alike(trained, metadata, tmp_path):
    path = write_with(metadata | {KEY + "scores": [-1000.0] * len(trained)}, tmp_path)
    assert our_ids(path, TEXT) == trained.encode(TEXT, add_bos=True)


def test_bad_pieces_are_refused_with_the_cause(metadata, tmp_path):
    path = write_with(metadata | {KEY + "scores": [0.0]}, tmp_path)
    assert "scores differ in length" in tool("run", path, "-p", "Hi", code=3).stderr
    metadata[KEY + "tokens"][-1] = "a" * 129
    path = write_with(metadata, tmp_path)
    assert "more than 128 bytes" in tool("run", path, "-p", "Hi", code=3).stderr


@needs_llama_cpp
def test_an_export_gives_the_same_ids(tmp_path):
    source, path = write_portable(tmp_path / "source", "llama"), tmp_path / "model.gguf"
    write_tokenizer(source, "llama2")
    assert tool("export", source, path, "--to", "gguf", "--quiet").stderr == ""
    expected_ids = library_ids(source, WITH_SPECIALS)
    assert llama_cpp_ids(path, WITH_SPECIALS) == our_ids(path, WITH_SPECIALS) == expected_ids
    written, expected = fields(path), tokenizer_metadata(source, "default", 523)
    for key in expected.keys() - {KEY + "scores"}:
        assert written[key] == expected[key], key


GEMMA_TEXT = TEXT + "<start_of_turn>user\n\n\n\n\n<table>\t\t\t a<end_of_turn>\n" + " " * 11


@pytest.fixture
def gemma(tmp_path):
    source = write_portable(tmp_path / "source", "llama")
    write_tokenizer(source, "gemma")
    assert tool("export", source, tmp_path / "model.gguf", "--to", "gguf", "--quiet").stderr == ""
    return source, tmp_path / "model.gguf"


@needs_llama_cpp
def test_gemmas_ids_survive_an_export(gemma):
    source, path = gemma
    expected = AutoTokenizer.from_pretrained(source)(GEMMA_TEXT)["input_ids"]
    assert llama_cpp_ids(path, GEMMA_TEXT) == our_ids(path, GEMMA_TEXT) == expected
    tool("verify", path, "--source", source)


def test_gemmas_runs_of_spaces_are_plain_in_the_file_and_marks_again_after(gemma):
    source, path = gemma
    written = fields(path)
    run = written[KEY + "tokens"].index("   ")
    assert written[KEY + "token_type"][run] == gguf.TokenType.USER_DEFINED
    assert (written[KEY + "add_space_prefix"], written[KEY + "add_bos_token"]) == (False, True)
    before, after = (
        Tokenizer.from_file(str(directory / "tokenizer.json")).get_vocab()
        for directory in (source, convert(path, path.with_suffix(".out")))
    )
    assert before["▁▁▁"] == run and after == before
