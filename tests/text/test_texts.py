"""Reading the text that a model is measured or calibrated on."""

import json
import random

import pytest
from programs import driver, tool_json
from tokenizers import Tokenizer

from fixtures.tiny_tokenizers import CORPUS, write_tokenizer

TEXTS = ["The ferry leaves.\n", "Паром уходит\u2028в семь.", "{}"]
RECORDS = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS]
QUESTION = '{"messages": [{"role": "user", "content": "a<|im_end|>b"}]}'


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    home = tmp_path_factory.mktemp("tokenizers")
    for family in ("llama3", "qwen2", "llama2", "gpt2"):
        write_tokenizer(home / family, family)
    return home


@pytest.fixture
def read(tokenizers, tmp_path):
    def run(family, content, name="text.jsonl", count=10**9, code=0):
        (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
        result = driver("tokenize", "read", tokenizers / family, tmp_path / name, count, code=code)
        return result.stderr if code else json.loads(result.stdout)

    return run


@pytest.fixture
def encode(tokenizers):
    return lambda family, text: (
        Tokenizer.from_file(str(tokenizers / family / "tokenizer.json")).encode(text).ids
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.json"])
@pytest.mark.parametrize(
    "content",
    ["\n".join(RECORDS), "\ufeff\r\n" + "\r\n \r\n".join(RECORDS) + '\r\n{"text": ""}\r\n'],
    ids=["clean", "untidy"],
)
def test_text_records_are_read_as_texts(read, encode, name, content):
    assert read("llama3", content, name) == [n for text in TEXTS for n in encode("llama3", text)]


def test_a_blank_line_parts_texts_that_get_no_bos(read, encode):
    first, gap, second = (encode("qwen2", text) for text in (TEXTS[0], "\n\n", TEXTS[1]))
    assert read("qwen2", "\n".join(RECORDS[:2])) == first + gap + second


@pytest.mark.parametrize("content", ['{ "text" is a word }\n', '{"a": "text"}\n', '["text"]'])
def test_other_text_that_looks_like_json_is_plain(read, encode, content):
    assert read("qwen2", content, "a.txt") == encode("qwen2", content)


def test_a_record_may_hold_a_zero(read, encode):
    assert read("qwen2", json.dumps({"text": "a\0b"})) == encode("qwen2", "a\0b")
    [zero] = encode("qwen2", "\0")
    assert zero in read("qwen2", QUESTION.replace("a<", "a\\u0000<"))


def test_a_control_token_in_a_conversation_stays_text(read, encode):
    [end] = encode("qwen2", "<|im_end|>")
    assert read("qwen2", QUESTION).count(end) == 2  # after the system prompt and the question


@pytest.mark.parametrize(
    ("family", "name", "content", "cause"),
    [
        ("qwen2", "a.jsonl", RECORDS[0] + "\n\n" + RECORDS[1][:-2], "line 3: not valid JSON"),
        ("qwen2", "a.JSONL", '{"prompt": "a"}', 'line 1: a record needs a "text"'),
        ("qwen2", "a.jsonl", '{"messages": [{"from": "human"}]}', "line 1: a message has no role"),
        ("qwen2", "a.jsonl", '{"text": "caf\udce9"}', "line 1: the text is not UTF-8"),
        ("qwen2", "a.json", f"[{QUESTION}]", "records must be JSONL"),
        ("gpt2", "a.jsonl", QUESTION, "line 1: a conversation needs a chat template"),
    ],
)
def test_a_refusal_names_the_line(read, family, name, content, cause):
    assert f"{name}: {cause}" in read(family, content, name, code=3)


def letters(alphabet, count):
    return "".join(random.Random(1).choices(alphabet, k=count))


LONG = {
    "prose": CORPUS.replace("\r", "") * 150,
    "one word": letters("theransé", 180_000),
    "one letter": "r" * 180_000,
    "wide characters": letters("渡船🙂", 60_000),
    "spaces": " " * 180_000 + "\n",
}


@pytest.mark.parametrize("family", ["llama3", "llama2"])
@pytest.mark.parametrize("kind", LONG)
def test_the_first_tokens_are_those_of_the_whole_text(read, encode, family, kind):
    expected = encode(family, LONG[kind])
    for count in (256, 5001):
        assert read(family, LONG[kind], "a.txt", count) == expected[:count]
    assert read(family, json.dumps({"text": LONG[kind]}), count=256) == expected[:256]


@pytest.mark.parametrize("piece", ["ferry", "the ferry ", RECORDS[0] + "\n"])
def test_only_a_prefix_is_read(read, tokenizers, tmp_path, piece):
    expected = read("qwen2", piece * 1000, "a.txt", 256)
    with (tmp_path / "huge.txt").open("w") as file:
        file.write(piece * ((2 << 20) // len(piece)))
        file.truncate(1 << 33)  # zeros, which would be refused
    result = driver("tokenize", "read", tokenizers / "qwen2", tmp_path / "huge.txt", 256)
    assert json.loads(result.stdout) == expected


@pytest.mark.parametrize("as_records", [False, True])
def test_a_text_of_several_reads(read, encode, as_records):
    line = "Паром 渡船 " * 40 + "\n"
    ids, count = encode("qwen2", line), (3 << 19) // len(line.encode())
    if as_records:
        content = (json.dumps({"text": line}, ensure_ascii=False) + "\r\n") * count
        expected = (ids + encode("qwen2", "\n\n")) * (count - 1) + ids
    else:
        content, expected = line.replace("\n", "\r\n") * count, ids * count
    assert read("qwen2", content, "a.txt") == expected
    assert read("qwen2", content, "a.txt", len(expected) // 2) == expected[: len(expected) // 2]


def test_the_tools_read_a_records_text(source, tmp_path):
    text = " ".join(TEXTS * 9)
    (tmp_path / "plain.txt").write_text(text)
    (tmp_path / "records.jsonl").write_text(json.dumps({"id": "a long name " * 9, "text": text}))

    def tokens(path):
        verified = tool_json("verify", source, "--source", source, "--text", path)
        tool_json("convert", source, out := path.with_suffix(""), "--calibrate", path)
        recipe = json.loads((out / "manifest.json").read_text())["recipe"]
        return [verified["model"]["text_tokens"], recipe["calibration"]["tokens"]]

    # A record may add a token that ends it.
    assert tokens(tmp_path / "records.jsonl") == pytest.approx(
        tokens(tmp_path / "plain.txt"), abs=1
    )


@pytest.mark.parametrize("indent", [None, 2])
def test_a_data_set_in_another_form_is_refused(read, indent):
    content = json.dumps([{"instruction": "Name a river.", "output": "The Nile."}], indent=indent)
    assert "must be JSONL" in read("gpt2", content, "alpaca.json", code=3)
