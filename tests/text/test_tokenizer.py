"""The tokenizer against the `tokenizers` library."""

import json
import unicodedata

import pytest
from programs import driver
from token_texts import TEXTS, mixtures, our_ids
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

from fixtures.tiny_tokenizers import CORPUS, FAMILIES, LLAMA3_PATTERN, write_tokenizer


@pytest.fixture(params=["real", *FAMILIES])
def directory(request, tmp_path):
    if request.param == "real":
        return request.getfixturevalue("real_model")
    write_tokenizer(tmp_path, request.param)
    return tmp_path


@pytest.fixture
def llama(tmp_path):
    write_tokenizer(tmp_path, "llama3")
    return tmp_path


@pytest.fixture
def encode():
    return lambda directory, texts, mode="encode": our_ids(directory, texts, mode)


@pytest.fixture
def compare(encode):
    def run(directory, texts):
        reference = library(directory)
        for text, ids in zip(texts, encode(directory, texts, "encode-plain"), strict=True):
            assert ids == reference.encode(text, add_special_tokens=False).ids, ascii(text)

    return run


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def library(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


def save(tokenizer, directory):
    tokenizer.save(str(directory / "tokenizer.json"))


def edit(path, keys, value):
    """Sets the member at `keys`, such as "model/merges/0", in a JSON file."""
    document = parent = json.loads(path.read_bytes())
    *outer, last = (int(key) if key.isdigit() else key for key in keys.split("/"))
    for key in outer:
        parent = parent[key]
    parent[last] = value
    path.write_text(json.dumps(document))


def bos_and_eos(directory):
    return json_lines(driver("tokenize", "vocabulary", directory, 0))[0]


def refusal(directory):
    return driver("tokenize", "vocabulary", directory, 0, code=3).stderr


def test_ids_equal_the_librarys(directory, compare):
    added = [token.content for token in library(directory).get_added_tokens_decoder().values()]
    # Characters as old as Unicode 3.2 are the same in every library's tables.
    old = [c for c in map(chr, range(0, 0xD800, 97)) if unicodedata.ucd_3_2_0.category(c) != "Cn"]
    characters = sorted(set("".join(TEXTS.values())))
    compare(
        directory,
        [
            *TEXTS.values(),
            *mixtures([*added, *(token[:-1] for token in added), " ", "\n", "a", "\u0338"], 200),
            *mixtures(characters + [" "] * 30 + old, 500),
        ],
    )


def test_special_tokens_are_added_as_the_library_adds_them(directory, encode):
    texts = ["", "The ferry leaves."]
    assert encode(directory, texts) == [library(directory).encode(text).ids for text in texts]


def test_a_text_that_starts_with_bos_gets_no_second_one(llama, encode):
    assert encode(llama, ["<|begin_of_text|>tea"]) == [library(llama).encode("tea").ids]


def test_a_post_processor_may_add_on_both_sides(llama, encode):
    tokenizer = library(llama)
    names = ["<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*names[:2], "$A", names[2]],
        special_tokens=[(name, tokenizer.token_to_id(name)) for name in names],
    )
    save(tokenizer, llama)
    assert encode(llama, ["tea"]) == [tokenizer.encode("tea").ids]


def test_each_id_decodes_as_in_the_library_and_padding_is_empty(directory):
    reference = library(directory)
    count = reference.get_vocab_size()
    _, below, *tokens, above = json_lines(driver("tokenize", "vocabulary", directory, count + 1))
    letter = reference.token_to_id("a")  # since a text may lose its first space
    assert below == above == ["", False]
    assert [bytes.fromhex(data).decode(errors="replace") for data, _ in tokens] == [
        reference.decode([letter, number], skip_special_tokens=False)[1:] for number in range(count)
    ]
    assert {number for number, (_, is_special) in enumerate(tokens) if is_special} == {
        number for number, token in reference.get_added_tokens_decoder().items() if token.special
    }


def test_tokens_that_split_a_character_join_up_again(llama, encode):
    text = TEXTS["CJK"] + TEXTS["emoji"] + TEXTS["controls"]
    tokens = json_lines(driver("tokenize", "vocabulary", llama, 512))[2:]
    [ids] = encode(llama, [text], "encode-plain")
    assert bytes.fromhex("".join(tokens[number][0] for number in ids)) == text.encode()


@pytest.mark.parametrize("family", ["qwen2", "llama2", "mistral"])
def test_options_of_added_tokens(tmp_path, compare, family):
    write_tokenizer(tmp_path, family)
    tokenizer = library(tmp_path)
    tokens = [
        AddedToken("<l>", lstrip=True),
        AddedToken("<r>", rstrip=True),
        AddedToken("<r><b>", lstrip=True, rstrip=True, normalized=False),
        AddedToken("word", single_word=True),
        AddedToken("o\u0308", normalized=True),
        AddedToken("u\u0308", normalized=False),
        AddedToken("the"),
    ]
    tokenizer.add_tokens(tokens)
    save(tokenizer, tmp_path)
    compare(tmp_path, mixtures([token.content for token in tokens] + list("  \n\xa0öü_1.a"), 1000))


@pytest.mark.parametrize(
    "step",
    [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.Digits(individual_digits=False),
        pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "removed", invert=True),
        pre_tokenizers.Split(Regex(r" ?\p{L}+"), "removed", invert=True),
        pre_tokenizers.Split(Regex(r"\s+$|\d{2}|\p{Lu}\p{Ll}*"), "isolated", invert=True),
        pre_tokenizers.Split(Regex(r"\p{Han}+"), "removed", invert=True),
        pre_tokenizers.Split(Regex(r"[\p{L}\p{Po}&&[^\p{Han}]]+"), "removed", invert=True),
        pre_tokenizers.Split(Regex(r"e*"), "isolated"),
    ],
)
def test_other_ways_to_split(llama, compare, step):
    tokenizer = library(llama)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step, byte_level])
    save(tokenizer, llama)
    compare(llama, list(TEXTS.values()))


def test_merges_may_be_strings(llama, compare):
    path = llama / "tokenizer.json"
    pairs = json.loads(path.read_bytes())["model"]["merges"]
    edit(path, "model/merges", [f"{left} {right}" for left, right in pairs])
    compare(llama, [CORPUS])


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_word_that_no_merge_makes(llama, compare, ignore_merges):
    edit(llama / "tokenizer.json", "model/merges", [])
    edit(llama / "tokenizer.json", "model/ignore_merges", ignore_merges)
    compare(llama, [CORPUS])


@pytest.fixture
def mistral(tmp_path):
    write_tokenizer(tmp_path, "mistral")
    return tmp_path


SPACED = [*TEXTS.values(), *mixtures(["<s>", "[INST]", "the", *"  ▁\na12猫🙂"], 300)]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_each_kind_of_metaspace(mistral, compare, scheme, split):
    tokenizer = library(mistral)
    steps = [pre_tokenizers.Metaspace("▁", scheme, split)] + [pre_tokenizers.Digits()] * split
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    save(tokenizer, mistral)
    compare(mistral, SPACED)


def test_a_piece_may_span_words(mistral, compare):
    model = json.loads((mistral / "tokenizer.json").read_bytes())["model"]
    edit(mistral / "tokenizer.json", "model/vocab/a▁", len(model["vocab"]))
    edit(mistral / "tokenizer.json", "model/merges", [["a", "▁"], *model["merges"]])
    compare(mistral, SPACED)


@pytest.mark.parametrize(("unknown", "fuse"), [("<unk>", True), ("<unk>", False), (None, True)])
def test_a_character_with_a_byte_that_has_no_token(mistral, compare, unknown, fuse):
    model = json.loads((mistral / "tokenizer.json").read_bytes())["model"]
    model["vocab"]["unused"] = model["vocab"].pop("<0xE7>")
    edit(mistral / "tokenizer.json", "model", model | {"unk_token": unknown, "fuse_unk": fuse})
    compare(mistral, SPACED)


@pytest.mark.parametrize("strips", [False, True])
def test_pieces_join_up_with_their_spaces(mistral, strips):
    edit(mistral / "tokenizer.json", "decoder/decoders/3/start", int(strips))
    tokenizer = library(mistral)
    for text in ("The ferry", "  two  spaces\n", TEXTS["CJK"] + TEXTS["emoji"]):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert driver("tokenize", "decode", mistral, *ids).stdout == tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ("pre_tokenizer/replacement", "_", "a replacement other than"),
        ("pre_tokenizer/prepend_scheme", "last", "prepend_scheme last is not supported"),
        ("normalizer", {"type": "Prepend", "prepend": "a"}, "Prepend is not supported"),
        ("decoder/decoders/0/content", "_", "decoder: Replace is not supported"),
        ("decoder/decoders/3/stop", 1, "Strip of more than the first space"),
    ],
)
def test_a_refusal_of_a_sentencepiece_step(mistral, keys, value, cause):
    edit(mistral / "tokenizer.json", keys, value)
    assert cause in refusal(mistral)


def test_bos_and_eos_come_from_either_side_file(llama):
    ids = library(llama).token_to_id
    assert bos_and_eos(llama) == [ids("<|begin_of_text|>"), ids("<|eot_id|>")]
    (llama / "tokenizer_config.json").unlink()
    assert bos_and_eos(llama) == [-1, -1]
    (llama / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|end_of_text|>"}}')
    assert bos_and_eos(llama) == [-1, ids("<|end_of_text|>")]


SPLIT = "pre_tokenizer/pretokenizers/0"
TEMPLATE = "post_processor/processors/1"


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ("model", None, "only BPE"),
        ("model/type", "Unigram", "Unigram is not supported"),
        ("model/byte_fallback", True, "either a ByteLevel pre_tokenizer or byte_fallback"),
        ("model/dropout", 0.1, "dropout is not supported"),
        ("model/end_of_word_suffix", "</w>", "end_of_word_suffix is not supported"),
        ("model/vocab", [], "no vocab"),
        ("model/vocab/a", -1, 'the id of "a"'),
        ("model/vocab/a", 2**40, 'the id of "a"'),
        ("model/vocab/a", 0, "two tokens have the id 0"),
        ("model/merges", 7, "no list of merges"),
        ("model/merges/0", ["a"], "merge 1 is not two tokens"),
        ("model/merges/1", "a missing", "merge 2 needs a token that is not in the vocab"),
        ("added_tokens", "a", "not a list"),
        ("added_tokens/0/content", "a" * 513, "1 to 512 bytes"),
        ("normalizer", {"type": "NFKC"}, "normalizer: NFKC is not supported"),
        ("normalizer", {}, "no type"),
        ("decoder", {"type": "Metaspace"}, "decoder: Metaspace is not supported"),
        ("pre_tokenizer", None, "either a ByteLevel"),
        ("pre_tokenizer/pretokenizers/1/add_prefix_space", True, "add_prefix_space"),
        (f"{SPLIT}/type", "Whitespace", "Whitespace is not supported"),
        (f"{SPLIT}/behavior", "Removed", "Removed is not supported"),
        (f"{SPLIT}/pattern/Regex", "(a", "missing closing parenthesis"),
        (f"{SPLIT}/pattern/Regex", r"\p{Thai}", r'"\p{Thai}" is not supported'),
        (f"{SPLIT}/pattern/Regex", "[a-z&&b]", '"&&b]" is not supported'),
        (f"{TEMPLATE}/type", "BertProcessing", "BertProcessing is not supported"),
        (f"{TEMPLATE}/single", [], "hold the text once"),
        (f"{TEMPLATE}/special_tokens/<|begin_of_text|>/ids", [9999], "not in the vocabulary"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(llama, keys, value, cause):
    edit(llama / "tokenizer.json", keys, value)
    message = refusal(llama)
    assert "tokenizer.json" in message and cause in message


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(llama, name):
    (llama / name).write_bytes((llama / name).read_bytes()[:100])
    assert name in refusal(llama)


def test_a_missing_file_is_named(tmp_path):
    assert "tokenizer.json" in refusal(tmp_path)


def test_an_eos_outside_the_vocabulary_is_refused(llama):
    edit(llama / "tokenizer_config.json", "eos_token", "</s>")
    assert 'tokenizer_config.json: the eos_token "</s>"' in refusal(llama)


@pytest.mark.parametrize(
    ("pattern", "text", "cause"),
    [
        (LLAMA3_PATTERN, b"caf\xe9 au lait", "not UTF-8: byte 0xE9 at offset 3"),
        (r"(?:a+)+\d", b"a" * 100, "cannot split the text"),
    ],
)
def test_a_text_is_refused_with_the_cause(llama, pattern, text, cause):
    edit(llama / "tokenizer.json", f"{SPLIT}/pattern/Regex", pattern)
    (llama / "text").write_bytes(text)
    assert cause in driver("tokenize", "encode", llama, llama / "text", code=3).stderr
