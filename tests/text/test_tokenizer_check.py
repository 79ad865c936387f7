"""The check that a tokenizer's files are whole, which takes kinds that we cannot run."""

import io
import json

import pytest
import sentencepiece
from checkpoints import update_json
from programs import driver
from tokenizers import Tokenizer, models

from fixtures.tiny_tokenizers import CORPUS, write_tokenizer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def counts(directory):
    return json.loads(driver("tokenize", "check", directory).stdout)


def write_pieces(path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()), model_writer=model, vocab_size=200
    )
    path.write_bytes(model.getvalue())


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("a", -1.0), ("b", -2.0), ("\0", -3.0)]),
        models.WordPiece({"a": 0, "##b": 2, '"}': 1}),
        models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]),
    ],
)
def test_any_kind_is_counted(tmp_path, model):
    tokenizer = Tokenizer(model)
    tokenizer.add_tokens(["<x>", "<y>", "[PAD]"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert counts(tmp_path) == [3, 5]
    update_json(tmp_path / "added_tokens.json", z=6)
    assert counts(tmp_path) == [3, 7]
    decoder = {"8": {"content": "<z>"}, "9": {"content": "<pad>"}}
    update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=decoder, limit=1e999)
    assert counts(tmp_path) == [3, 9]


def test_only_the_vocabulary_that_transformers_reads_counts(tmp_path):
    assert counts(tmp_path) == [0, 0]
    update_json(tmp_path / "vocab.json", a=0, b=1)
    assert counts(tmp_path) == [2, 0]
    write_pieces(tmp_path / "tokenizer.model")
    assert counts(tmp_path) == [200, 0]
    (tmp_path / "tokenizer.model").write_bytes(POINTER)
    write_tokenizer(tmp_path, "mistral")
    assert counts(tmp_path)[0] == 512


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "tokenizer.model"])
def test_a_pointer_or_a_file_cut_short_is_named(tmp_path, name):
    write_pieces(tmp_path / name) if name.endswith("model") else write_tokenizer(tmp_path, "qwen3")
    whole = (tmp_path / name).read_bytes().rstrip()
    for content in (POINTER, *(whole[:size] for size in (0, 100, len(whole) // 2, -1))):
        (tmp_path / name).write_bytes(content)
        message = driver("tokenize", "check", tmp_path, code=3).stderr
        assert f"{name}: " in message and ("LFS pointer" in message) == (content == POINTER)
