"""tiktoken's rank files, against tiktoken and llama.cpp."""

import base64
import itertools
import json
import random

import pytest
import tiktoken
from checkpoints import ABSENT, convert, export, read_json, update_json
from llama_tools import fields, llama_cpp_ids, needs_llama_cpp
from programs import driver, tool, tool_json
from token_texts import MIXED, TEXTS, our_ids

from fixtures.portable_models import write_portable
from fixtures.published_tokenizers import RANKED, write_ranked, write_ranks
from fixtures.tiny_tokenizers import CORPUS

BYTES = [bytes([byte]) for byte in range(256)]
CONFIG = "tokenizer_config.json"


def read_tokens(path):
    return [base64.b64decode(line.split()[0]) for line in path.read_bytes().splitlines()]


def reference(path, name):
    ranks = {token: rank for rank, token in enumerate(read_tokens(path))}
    named = read_json(path.parent / CONFIG)["added_tokens_decoder"]
    specials = {
        named.get(str(number), {}).get("content", f"<|reserved_token_{number}|>"): number
        for number in range(len(ranks), max(map(int, named)) + 1)
    }
    pattern = RANKED[name].patterns[0]
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)


def compare(path, name, texts):
    theirs = reference(path, name).encode_batch(texts, allowed_special="all", num_threads=1)
    for text, ours, expected in zip(texts, our_ids(path.parent, texts), theirs, strict=True):
        assert ours == expected, ascii(text[:200])


def replace_tokens(path, tokens):
    write_ranks(path, tokens)
    specials = {len(tokens) + i: {"content": name} for i, name in enumerate(["[BOS]", "[EOS]"])}
    update_json(path.parent / CONFIG, added_tokens_decoder=specials)


def write_ranked_model(directory, name):
    write_portable(directory, "llama")
    return write_ranked(directory, name)


def refusal(path):
    message = driver("tokenize", "vocabulary", path.parent, 0, code=3).stderr
    assert f"{path.name}: " in message
    return message


@pytest.fixture
def kimi(tmp_path):
    return write_ranked(tmp_path, "kimi")


@pytest.mark.parametrize("name", RANKED)
def test_ids_and_bytes_equal_tiktokens(tmp_path, name):
    path = write_ranked_model(tmp_path, name)
    theirs = reference(path, name)
    compare(path, name, [*TEXTS.values(), *MIXED, " a ".join(sorted(theirs.special_tokens_set))])
    lines = driver("tokenize", "vocabulary", tmp_path, theirs.n_vocab).stdout.splitlines()
    tokens = [json.loads(line) for line in lines[2:]]
    assert [bytes.fromhex(data) for data, _ in tokens] == theirs.decode_tokens_bytes(range(512))
    assert sum(special for _, special in tokens) == len(theirs.special_tokens_set) - len(
        RANKED[name].ordinary_added
    )


@pytest.mark.parametrize("seed", range(3))
def test_ranks_in_any_order(kimi, seed):
    """Tokens then have several pairs of parts, parts of a later rank, or none."""
    generator = random.Random(seed)
    words = [bytes(word) for size in range(2, 7) for word in itertools.product(b"ab", repeat=size)]
    tokens = BYTES + generator.sample(words, 70)
    generator.shuffle(tokens)
    replace_tokens(kimi, tokens)
    texts = ["".join(generator.choices("ab", k=generator.randrange(40))) for _ in range(1000)]
    compare(kimi, "kimi", texts)


def test_every_cut_of_kimis_pattern_shows(kimi):
    """With a token for any two characters, and each start of one, only the pattern parts them."""
    characters = "aAǅʰあー々〆、。〇⺀猫𠮷\u0301\u3099\U00016ff0 1's/\n"
    pairs = [(a + b).encode() for a in characters for b in characters]
    starts = {pair[:size] for pair in pairs for size in range(2, len(pair) + 1)}
    replace_tokens(kimi, BYTES + sorted(starts, key=lambda token: (len(token), token)))
    triples = ["".join(triple) for triple in itertools.product(characters, repeat=3)]
    compare(kimi, "kimi", [*triples, "A" * 200_000, "あ" * 100_000])


def test_a_file_as_an_editor_saves_it(kimi):
    expected = our_ids(kimi.parent, [CORPUS])
    lines = kimi.read_bytes().replace(b" ", b"\t ").splitlines()
    kimi.write_bytes(b"\xef\xbb\xbf\r\n" + b" \r\n".join(lines))
    assert our_ids(kimi.parent, [CORPUS]) == expected
    assert json.loads(driver("tokenize", "check", kimi.parent).stdout)[0] == len(lines)


def test_llama_3s_file_needs_only_the_models_config(tmp_path):
    path = write_ranked_model(tmp_path, "llama3")
    first, [tea] = len(read_tokens(path)), our_ids(tmp_path, ["tea"])
    (tmp_path / CONFIG).unlink()
    update_json(tmp_path / "config.json", bos_token_id=first)
    assert our_ids(tmp_path, ["tea<|eot_id|>"], "encode") == [[first, *tea, first + 9]]
    update_json(tmp_path / "config.json", bos_token_id=1)
    assert "no added_tokens_decoder" in refusal(path)


@needs_llama_cpp
@pytest.mark.parametrize(("name", "pre"), [("kimi", "kimi-k2"), ("llama3", "llama-bpe")])
def test_it_converts_runs_and_exports(tmp_path, name, pre):
    path = write_ranked_model(tmp_path / "source", name)
    theirs, source = reference(path, name), path.parent
    text = CORPUS + RANKED[name].eos + "<|reserved_token_510|> tea"
    expected = theirs.encode(RANKED[name].bos * (name == "llama3") + text, allowed_special="all")
    model, gguf = convert(source, tmp_path / "model"), tmp_path / "model.gguf"
    assert (model / path.name).read_bytes() == path.read_bytes()
    export(model, gguf, "gguf")
    assert fields(gguf)["tokenizer.ggml.pre"] == pre
    assert llama_cpp_ids(gguf, text) == expected
    assert our_ids(convert(gguf, tmp_path / "back"), [text], "encode") == [expected]

    (tmp_path / "text.txt").write_text(CORPUS)
    tool("verify", model, "--source", source, "--text", tmp_path / "text.txt", "--max-tokens", 32)
    tool("verify", gguf, "--source", source)
    question = ["-p", "Hi", "-n", 1]
    prompt = tool_json("run", gguf, *question)["prompt_tokens"]
    assert tool_json("run", model, *question)["prompt_tokens"] == prompt
    (source / "model.safetensors").unlink()
    assert tool_json("run", gguf, "--tokenizer", source, *question)["prompt_tokens"] == prompt


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"YQ== 64\n", b"YQ==\n", "line 65: it is cut short, or is not a token"),
        (b"YQ== 64\n", b"YQ= 64\n", "line 65: it is cut short, or is not a token"),
        (b"YQ== 64\n", b"Y!== 64\n", "line 65: it is cut short, or is not a token"),
        (b"YQ== 64\n", b"YQ== -64\n", "line 65: it is cut short, or is not a token"),
        (b"YQ== 64\n", b"YQ== 64\0\n", "it is cut short, or is not a token"),
        (b"YQ== 64\n", b"YQ== 99999999999999999999\n", "line 65: a rank must be below"),
        (b"YQ== 64\n", b"YWFh" * 1400 + b" 64\n", "line 65: a token may have at most 4096"),
        (b"YQ== 64\n", b"YQ== 65\n", "two tokens have the id 65"),
        (b"YQ== 64\n", b"Yg== 64\n", 'the token "b" is listed twice'),
        (b"YQ== 64\n", b"", "no token has the rank 64"),
        (b"YQ== 64\n", b"YWFh 64\n", "the byte 0x61 has no token"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named(kimi, old, new, cause):
    kimi.write_bytes(kimi.read_bytes().replace(b"\n" + old, b"\n" + new))
    assert cause in refusal(kimi)


def test_a_pointer_or_a_file_cut_short_is_named(kimi):
    whole = kimi.read_bytes()
    for content in (b"", whole[:-2], whole[:-6], b"version https://git-lfs.github.com/spec/v1\n"):
        kimi.write_bytes(content)
        message = driver("tokenize", "check", kimi.parent, code=3).stderr
        assert "tiktoken.model: " in message and ("LFS" in message) == (b"git-lfs" in content)
    kimi.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    assert "cut short" in refusal(kimi)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}, "class 'own.Tokenizer'"),
        ({"auto_map": ABSENT}, "class 'TikTokenTokenizer' with the model_type ''"),
        ({"added_tokens_decoder": ABSENT}, "no added_tokens_decoder"),
        ({"added_tokens_decoder": {"7": {"content": "<a>"}}}, "the id 7 in"),
        ({"added_tokens_decoder": {"99999999": {"content": "<a>"}}}, "the id 99999999 in"),
        ({"added_tokens_decoder": {"502": {"content": "a"}}}, '"a" has the ids 64 and 502'),
    ],
)
def test_what_the_checkpoint_does_not_say_is_refused(kimi, changes, cause):
    update_json(kimi.parent / CONFIG, **changes)
    assert cause in refusal(kimi)


def test_an_unknown_pattern_converts_but_does_not_export(tmp_path):
    source = write_portable(tmp_path / "source", "qwen3")
    write_ranked(source, "llama3")
    model = convert(source, tmp_path / "model")
    assert "model_type 'qwen3'" in tool("export", model, tmp_path / "a.gguf", code=3).stderr
