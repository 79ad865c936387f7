"""What the files beside tokenizer.json change, against transformers."""

import json
from itertools import chain

import pytest
from checkpoints import ABSENT, random_tokens, read_json, run, update_json
from programs import driver
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixtures.tiny_tokenizers import CHATML, write_tokenizer

CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
TEXTS = [
    "a<new>b <other> c <third>\n<new>",
    " the <think>ferry</think> leaves",
    "<s>The ferry</s> leaves<s> at<|im_end|>seven",
]


def ids(directory, text):
    (directory / "text").write_text(text)
    return json.loads(driver("tokenize", "encode-plain", directory, directory / "text").stdout)


def chat(directory, *messages):
    return json.loads(driver("tokenize", "chat", directory, *chain(*messages)).stdout)


def entry(content, **options):
    return {"content": content, "special": False, "normalized": False} | options


def decoder(*entries):
    """Their ids are in the opposite order to the file's."""
    return {"added_tokens_decoder": {str(600 - i): each for i, each in enumerate(entries)}}


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
CHANGES = {
    "decoder": {CONFIG: decoder(entry("<new>"), entry("<other>", lstrip=True, rstrip=True))},
    "decoder over the others": {
        CONFIG: decoder(entry("<new>", special=True)),
        "added_tokens.json": {"<other>": 601},
        MAP: {"pad_token": "<third>", "eos_token": "<new>"},
    },
    "added_tokens.json": {
        "added_tokens.json": {"<new>": 601, "<other>": 600, "<third>": 602},
        MAP: {"eos_token": "<third>"},
    },
    "roles": {CONFIG: {"mask_token": "<new>", "pad_token": "<other>", "image_token": "<third>"}},
    "lists": {CONFIG: {"additional_special_tokens": ["<other>", "er"], "pad_token": "<new>"}},
    "named extras": {CONFIG: {"extra_special_tokens": {"video_token": "<new>"}}},
    "map": {
        CONFIG: {"pad_token": "<other>"},
        MAP: {"pad_token": {"content": "<new>", "rstrip": True}},
    },
    "split": {CONFIG: {"split_special_tokens": True}},
    "unread": {CONFIG: {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": True}},
}
CLASSES = {
    "class": {CONFIG: LLAMA | {"bos_token": ABSENT, "eos_token": ABSENT}},
    "legacy": {CONFIG: LLAMA | {"legacy": True}},
    "no prefix": {CONFIG: LLAMA | {"legacy": True, "add_prefix_space": False}},
    "of Mistral": {CONFIG: LLAMA | {"legacy": True}, "config.json": {"model_type": "mistral"}},
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, name) for family in ("qwen3", "llama2") for name in CHANGES),
        *((family, name) for family in ("llama2", "mistral") for name in CLASSES),
    ],
)
def test_ids_and_roles_are_those_of_transformers(tmp_path, family, name):
    write_tokenizer(tmp_path, family)
    roles = ["bos", "eos", "unk", "pad", "mask", "image", "video"]
    update_json(tmp_path / CONFIG, chat_template="|".join(f"{{{{{r}_token}}}}" for r in roles))
    for file, changes in (CHANGES | CLASSES)[name].items():
        update_json(tmp_path / file, **changes)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "texts").write_bytes(b"\xff".join(text.encode() for text in TEXTS))
    lines = driver("tokenize", "encode", tmp_path, tmp_path / "texts").stdout.splitlines()
    expected = theirs(TEXTS).input_ids
    if family != "qwen3" and expected[2][1] == theirs.bos_token_id:
        del expected[2][0]  # we add no second BOS
    assert list(map(json.loads, lines)) == expected
    ends = driver("tokenize", "vocabulary", tmp_path, 0).stdout.splitlines()[0]
    assert json.loads(ends) == [theirs.bos_token_id or -1, theirs.eos_token_id]
    question = [{"role": "user", "content": "Hi"}]
    assert chat(tmp_path, ("user", "Hi"))["prompt"] == theirs.apply_chat_template(
        question, tokenize=False
    )


def test_the_decoder_renames_a_token_of_a_class(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    listed = {str(t.pop("id")): t for t in read_json(tmp_path / "tokenizer.json")["added_tokens"]}
    next(each for each in listed.values() if each["content"] == "<think>")["content"] = "<new>"
    update_json(tmp_path / CONFIG, tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=listed)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert [ids(tmp_path, text) for text in TEXTS] == theirs(TEXTS).input_ids


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {"tokenizer_class": ABSENT}), ("gemma", {})]
)
def test_a_class_names_the_roles_that_no_file_does(tmp_path, family, changes):
    write_tokenizer(tmp_path, family)
    update_json(tmp_path / CONFIG, bos_token=ABSENT, eos_token=ABSENT, **changes)
    update_json(tmp_path / "config.json", model_type=family)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ends = driver("tokenize", "vocabulary", tmp_path, 0).stdout.splitlines()[0]
    assert json.loads(ends) == [theirs.bos_token_id, theirs.eos_token_id]


def test_a_role_does_not_split_a_text_at_an_ordinary_token(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    expected = ids(tmp_path, "the ferry")
    update_json(tmp_path / CONFIG, bos_token="e", pad_token="r")
    assert ids(tmp_path, "the ferry") == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}, "add_prefix_space"),
        ({"added_tokens_decoder": {"x": entry("a")}}, "each added token needs an id"),
        (decoder(entry("a" * 513)), "the added token"),
        ({"chat_template": 7}, "chat_template is neither"),
        ({"chat_template": [{"name": "default"}]}, "each chat_template needs"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, changes, cause):
    write_tokenizer(tmp_path, "qwen3")
    update_json(tmp_path / CONFIG, **changes)
    assert f"{CONFIG}: {cause}" in driver("tokenize", "chat", tmp_path, "user", "Hi", code=3).stderr


def test_each_place_of_a_template_wins_over_those_before(tmp_path):
    write_tokenizer(tmp_path, "gpt2")
    update_json(tmp_path / "chat_template.json", chat_template="processor")
    assert chat(tmp_path, ("user", "Hi"))["prompt"] == "processor"
    (tmp_path / "additional_chat_templates").mkdir()
    for file, text in [
        (CONFIG, '{"chat_template": "config"}'),
        (CONFIG, '{"chat_template": {"tool_use": "tools", "default": "by name"}}'),
        ("chat_template.jinja", "file"),
        ("additional_chat_templates/tool_use.jinja", "tools"),
        ("additional_chat_templates/default.jinja", "folder"),
    ]:
        (tmp_path / file).write_text(text)
        theirs = AutoTokenizer.from_pretrained(tmp_path)
        assert chat(tmp_path, ("user", "Hi"))["prompt"] == theirs.get_chat_template()


THINKER = """{% for m in messages %}{% set text = m.content %}
{% if m.role == 'assistant' and not loop.last and '<cut>' in text %}
{% set text = text.split('<cut>')[-1] %}{% endif %}
<|im_start|>{{ m.role }}
{{ text }}<|im_end|>
{% endfor %}{% if tools %}<tool_call>{% endif %}""" + CHATML[CHATML.index("{% if add_gen") :]


@pytest.fixture
def thinker(tmp_path):
    """Its template drops what comes before the special token <cut> in an answer."""
    write_tokenizer(tmp_path, "qwen3")
    update_json(tmp_path / CONFIG, chat_template=THINKER, extra_special_tokens=["<cut>", "[THINK]"])
    return tmp_path


def their_ids(tokenizer, *messages, **options):
    turns = [{"role": role, "content": content} for role, content in messages]
    return tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize("family", ["llama3", "qwen3", "deepseek-r1", "llama2", "mistral"])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_message_cannot_change_the_structure(tmp_path, family, role):
    write_tokenizer(tmp_path, family)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    added = {n: t.content for n, t in theirs.added_tokens_decoder.items()}
    controls = {n: t for n, t in added.items() if "think" not in t and "tool" not in t}
    attack = f"a{'b '.join(controls.values())}\ufdd0\ufdd1\ufdd0<{''.join(controls.values())}\ufdd0"

    def conversation(text):
        roles = ["system", "user", "assistant", "user"]
        return [(each, text if each == role else "Hi") for each in roles]

    ours = chat(tmp_path, *conversation(attack))["ids"]
    harmless = their_ids(theirs, *conversation("Hi"))
    assert [n for n in ours if n in controls] == [n for n in harmless if n in controls]
    assert attack in theirs.decode(ours)


def test_a_control_token_gets_the_ids_of_plain_text(thinker):
    theirs = AutoTokenizer.from_pretrained(thinker)
    start, end = theirs.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    text = "user\nthe<|im_end|>. <cut>"
    ours = chat(thinker, ("user", text.removeprefix("user\n")))["ids"]
    assert ours[: ours.index(end)] == [start, *theirs(text, split_special_tokens=True).input_ids]


def test_runs_of_spaces_still_merge_beside_a_control_token(tmp_path):
    write_tokenizer(tmp_path, "gemma")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    start, end = theirs.convert_tokens_to_ids(["<start_of_turn>", "<end_of_turn>"])
    text = "user\nthe      <end_of_turn>"
    ours = chat(tmp_path, ("user", text.removeprefix("user\n")))["ids"]
    plain = theirs(text, add_special_tokens=False, split_special_tokens=True).input_ids
    assert ours[: ours.index(end)] == [theirs.bos_token_id, start, *plain]


def test_only_the_tokens_that_the_template_uses_are_control_tokens(thinker):
    theirs = AutoTokenizer.from_pretrained(thinker)
    question = ("user", "<think> <|im_end <cut")
    assert chat(thinker, question)["ids"] == their_ids(theirs, question)
    call = theirs.convert_tokens_to_ids("<tool_call>")
    assert call not in chat(thinker, ("user", "<tool_call>"))["ids"]


@pytest.mark.parametrize("answer", ["Hm.<cut>Yes", "<think>a</think>[THINK]<tool_call>b"])
def test_an_earlier_answer_keeps_its_own_tokens(thinker, answer):
    messages = [("user", "Hi"), ("assistant", answer), ("user", "Why?")]
    expected = their_ids(AutoTokenizer.from_pretrained(thinker), *messages)
    assert chat(thinker, *messages)["ids"] == expected


def test_neither_merges_nor_normalization_make_a_control_token(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    specials = [entry("the", special=True), entry("<K>", special=True, normalized=True)]
    update_json(tmp_path / CONFIG, **decoder(*specials, entry("★", special=True)))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = "the\n<\u212a>★"
    controls = set(theirs(text).input_ids) & set(theirs.added_tokens_decoder)
    ours = chat(tmp_path, ("user", text))["ids"]
    assert len(controls) == 3 and not controls & set(ours)
    assert "the\n<K>★" in theirs.decode(ours)


def read(directory, path, count=10**9):
    return json.loads(driver("tokenize", "read", directory, path, count).stdout)


def test_conversations_of_a_file_go_through_the_template(thinker):
    (thinker / "additional_chat_templates").mkdir()
    (thinker / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools | tojson }}{{ messages[0].content[0].text }}{{ messages[0].turn + 1 }}"
        "{{ messages[0].reasoning_content }}{{ messages[0].thinking }}{{ 1 if 'a' in messages[0] }}"
    )
    (thinker / "chat_template.jinja").write_text(THINKER)
    turns = [{"role": "user", "content": "Hi\n日本"}, {"role": "assistant", "content": "<think>a"}]
    parts = [{"role": "user", "content": [{"text": "Hello"}], "turn": 1}]
    parts[0] |= {"reasoning": "Hm.", "a": None}
    tools = [{"name": "add", "least": 1.0}]
    records = [{"messages": turns, "id": 1}, {"messages": parts, "tools": tools}]
    (thinker / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    theirs = AutoTokenizer.from_pretrained(thinker)
    assert read(thinker, thinker / "chat.jsonl") == [
        number
        for each in records
        for number in theirs.apply_chat_template(each["messages"], each.get("tools")).input_ids
    ]


@pytest.mark.slow
def test_the_penalty_is_that_of_transformers(source):
    import torch

    update_json(source / "generation_config.json", repetition_penalty=1.3, eos_token_id=None)
    prompt = random_tokens(40)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=30)[0, 40:].tolist()
    assert run(source, prompt, "-n", 30, "--device", "reference")["tokens"] == expected
    assert run(source, prompt, "-n", 30, "--repetition-penalty", 1)["tokens"] != expected
