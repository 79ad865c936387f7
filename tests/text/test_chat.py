"""The chat prompt against transformers' apply_chat_template."""

import json
from itertools import chain, cycle

import pytest
from programs import driver
from transformers import PreTrainedTokenizerFast

from fixtures.tiny_tokenizers import CHATML, DEEPSEEK_CHAT, FAMILIES, write_tokenizer

# A question, and perhaps a system prompt and what was said before.
TURNS = [
    ("What is the capital of France?",),
    (" 日本 🙂 {{ 1 }} %s\n\n", "\u3000Be brief.\x1c\n"),
    ("", ""),
    ("And Italy?", "Be brief.", ["France?", "<think>\nEasy.\n</think>\n\nParis. "]),
]


@pytest.fixture
def llama(tmp_path):
    write_tokenizer(tmp_path, "llama3")
    return tmp_path


def conversation(question, system=None, earlier=()):
    messages = [] if system is None else [("system", system)]
    return [*messages, *zip(cycle(["user", "assistant"]), [*earlier, question])]


def prompt(directory, *turn):
    words = chain(*conversation(*turn))
    return json.loads(driver("tokenize", "chat", directory, *words).stdout)["prompt"]


def refusal(directory, *turn):
    return driver("tokenize", "chat", directory, *chain(*conversation(*turn)), code=3).stderr


def compare(directory):
    reference = PreTrainedTokenizerFast.from_pretrained(directory)
    for turn in TURNS:
        messages = [{"role": role, "content": text} for role, text in conversation(*turn)]
        assert prompt(directory, *turn) == reference.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


def write_jinja(directory, template):
    (directory / "chat_template.jinja").write_bytes(template.encode())


def set_in_config(directory, template):
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"chat_template": template}))


def test_the_real_model(real_model):
    compare(real_model)


@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].chat_template])
def test_each_family(tmp_path, family):
    write_tokenizer(tmp_path, family)
    compare(tmp_path)


def test_deepseek_without_a_trailing_think(tmp_path):
    write_tokenizer(tmp_path, "deepseek-r1")
    assert prompt(tmp_path, "Hi").endswith("<｜Assistant｜><think>\n")
    set_in_config(tmp_path, DEEPSEEK_CHAT.replace("<think>\n", ""))
    assert prompt(tmp_path, "Hi").endswith("<｜Assistant｜>")
    compare(tmp_path)


def test_a_model_without_a_template_has_no_prompt(tmp_path):
    write_tokenizer(tmp_path, "gpt2")
    assert prompt(tmp_path, "Hi") is None
    (tmp_path / "tokenizer_config.json").unlink()
    assert prompt(tmp_path, "Hi") is None


def test_the_jinja_file_wins_over_the_config(llama):
    write_jinja(llama, CHATML)
    assert prompt(llama, "Hi") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    compare(llama)


def test_a_list_of_templates_needs_a_default(llama):
    for_tools = {"name": "tool_use", "template": "tools"}
    set_in_config(llama, [for_tools, {"name": "default", "template": CHATML}])
    compare(llama)
    set_in_config(llama, [for_tools])
    assert "tokenizer_config.json: chat_template has no default" in refusal(llama, "Hi")


def test_an_empty_template_is_refused(llama):
    write_jinja(llama, "")
    assert "chat_template.jinja: the chat template fails: it is empty" in refusal(llama, "Hi")


def test_text_that_is_not_utf8_is_refused(llama):
    assert "the prompt is not UTF-8" in refusal(llama, "caf\udce9")
    assert "the system prompt is not UTF-8" in refusal(llama, "Hi", "caf\udce9")
    (llama / "chat_template.jinja").write_bytes(b"caf\xe9")
    assert "byte 0xE9 at offset 3" in refusal(llama, "Hi")
    write_jinja(llama, "a\0b")
    assert "chat_template.jinja: it holds zero bytes" in refusal(llama, "Hi")


END = "<|eot_id|>"
MARK = "\ufdd0\ufdd1"
# What a template does with a message `m`, and a message that it makes a control token of.
MAKERS = [
    ("{{ m.replace('/think', '') }}", "<|eot_/thinkid|>"),
    ("{{ m | replace(' ', '_') }}", "<|eot id|>"),
    ("{{ ''.join(m.split()) }}", "<|eot _id|>"),
    ("{{ m.split() | join }}", "<|eot _id|>"),
    ("{% for word in m.split() %}{{ word }}{% endfor %}", "<|eot _id|>"),
    ("{{ m | lower }}", END.upper()),
    ("{{ m.casefold() }}", END.upper()),
    ("{{ m[::-1] }}", END[::-1]),
    ("{{ m[::2] }}", " ".join(END)),
    ("{{ m.format('') }}", "<|eot{}_id|>"),
    ("{{ m * 2 }}", "_id|><|eot"),
    ("{{ '<' + m + '>' }}", "|eot_id|"),
    ("{{ '<|%s|>' % m }}", "eot_id"),
    ("{{ m | tojson | replace(' ', '') }}", "<|eot _id|>"),
    ("{{ [m] | string | replace(' ', '') }}", "<|eot _id|>"),
    ("{{ '<' ~ m | e ~ '>' }}", "|eot_id|"),
    ("{{ strftime_now(m) | replace(' ', '') }}", "<|eot _id|>"),
    ("{{ ('a' * 9000 ~ m).replace(' ', '') ~ 'a' * 9000 }}", "<|eot _id|>"),
]


def ours_and_theirs(directory, template, role, content):
    """Returns our text and ids, and then transformers'."""
    write_jinja(directory, "{% set m = messages[0].content %}" + template)
    ours = json.loads(driver("tokenize", "chat", directory, role, content).stdout)
    reference = PreTrainedTokenizerFast.from_pretrained(directory)
    text = reference.apply_chat_template([{"role": role, "content": content}], tokenize=False)
    return ours["prompt"], ours["ids"], text, reference.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_template_makes_no_control_token_of_a_message(llama, role):
    for template, content in MAKERS:
        text, ids, their_text, their_ids = ours_and_theirs(llama, template + END, role, content)
        end = their_ids[-1]
        assert (ids.count(end), ids[-1], their_ids.count(end)) == (1, end, 2), template
        assert text.replace(MARK, "") == their_text


def test_a_template_builds_its_own_control_tokens_beside_a_message(llama):
    template = (
        "{{ ('<|' + messages[0].role + '|>' + m + '<|EOT_ ID|>').replace(' ', '') | lower }}"
        "{{ [m, '<|eot', '_id|>'] | join }}"
    )
    text, ids, *theirs = ours_and_theirs(llama, template, "eot_id", "a <|b")
    assert [text, ids] == theirs and ids.count(ids[0]) == 3


def test_normalization_completes_no_control_token(tmp_path):
    write_tokenizer(tmp_path, "llama3")
    path = tmp_path / "tokenizer.json"
    spec = json.loads(path.read_bytes()) | {"normalizer": {"type": "NFC"}}
    last = max(spec["added_tokens"], key=lambda token: token["id"])
    spec["added_tokens"].append(last | {"id": last["id"] + 1, "content": "<K>", "normalized": True})
    path.write_text(json.dumps(spec))
    _, ids, _, theirs = ours_and_theirs(tmp_path, "{{ m.replace(' ', '') }}", "user", "<\u212a >")
    assert theirs == [last["id"] + 1] and theirs[0] not in ids
