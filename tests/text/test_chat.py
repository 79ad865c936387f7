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


def compare(directory, turns=TURNS):
    reference = PreTrainedTokenizerFast.from_pretrained(directory)
    for turn in turns:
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


SUPPORTED = {
    "white space": "  {% if true %}\n a \n\t{%+ if true +%}\n b {%- endif -%} \n c\n  {% endif %}\n"
    "  {# note #}\n  {{ 1 }} {{- 2 -}} \n {#- note -#} d\n\n",
    "line endings": "\ufeffa\r\n{% if true %}\r\nb\r{{ 'c\r\nd' }}{% endif %}\r\ne\r\n",
    "strings": r"""{{ 'a\n\t\\\'' + "\"}}" ~ 1 ~ missing }}{{ {'a': {'b': 'c'}}.a['b'] }}""",
    "numbers": "{{ 1 + 7 % 4 - -2 }} {{ -7 % 3 }} {{ 1 ~ 5 % 3 }} {{ true + 1 }}",
    "comparisons": "{% for x in [1 < 2, 2 <= 2, 1 > 2, 1 >= 2, 1 == true, 'a' != 'a', none == 0, "
    "'a' in 'cat', 2 not in [1], 'role' in messages[0], not 1 == 2] %}{{ x + 0 }}{% endfor %}",
    "short circuits": "{{ '' or 'a' }}{{ 0 and x.y }}{{ 'b' or x | odd }}{{ x.y if false }}",
    "branches": "{% for n in [0, 1, 2] %}{% if n == 0 %}a{% elif n == 1 %}b{% else %}c{% endif %}"
    "{% endfor %}{% for n in missing %}d{% endfor %}",
    "loops": "{% for a in [5, 6] %}{% for b in messages %}{{ loop.index }}{% endfor %}"
    "{{ loop.index0 }}{{ 'f' if loop.first }}{{ 'l' if loop.last }}{% endfor %}",
    "scopes": "{% set a = 1 %}{% set ns = namespace(a=1) %}{% for n in [1, 2] %}{% set a = a + n %}"
    "{% set ns.a = ns.a + n %}{{ a }}{% endfor %}{{ a }}{{ ns.a }}{{ n }}",
    "slices": "{% set a = [1, 2, 3, 4] %}{{ a[-1] }}{{ a[9] }}{% for b in [a[1:], a[:-1], a[::-1], "
    "a[-9:9:2], a[2:0:-1]] %}{% for n in b %}{{ n }}{% endfor %},{% endfor %}",
    "calls": "{% set m = messages[-1] %}{{ m.content.strip() }}{{ m.content | length }}"
    "{{ m.get('role') }}{{ x | default('a') }}{{ m.role.startswith('us') + 0 }}"
    "{{ m.role.endswith('us') + 0 }}{{ strftime_now('%%') }}{{ eos_token }}",
    "splitting": r"{% for s in 'a<>é\n<><>\nbéé'.split('<>') %}[{{ s.lstrip('\n') }}|"
    r"{{ s.rstrip('é\n') }}|{{ s.strip('\né') }}|{{ s.lstrip() }}|{{ s.rstrip() }}]{% endfor %}",
    "selecting": "{% for role in ['user', 'tool'] %}"
    "{% set found = messages | selectattr('role', 'equalto', role) %}{{ 'a' if found }}"
    "{% for m in found | list %}{{ m.content }}{% endfor %}{% endfor %}",
    "macros": "{% macro m(a, b=a + 1, c='c') %}{% set top = top + a %}{{ a }}{{ b }}{{ c }}"
    "{{ top }}{{ n }}{{ m(a - 1) if a > 1 }}{% endmacro %}{% set top = 10 %}{{ m(1) | length }}"
    "{% for n in [1, 3] %}{% set top = 20 %}{{ m(n, c='d') }},{{ m(n, 7) }},{% endfor %}{{ top }}",
    "a macro that is not needed": "{% macro m() %}{{ raise_exception('no') }}{% endmacro %}"
    "{{ 'a' or m() }}",
    "tests": "{% for x in [missing, tools, false, true, 0, 'a', [], {}] %}"
    "{% for answer in [x is defined, x is undefined, x is not none, x is string, x is mapping, "
    "x is iterable, x is true, x is false, not x] %}{{ answer + 0 }}{% endfor %}{% endfor %}",
    "code for tools": "{% macro show(x) %}{{ x | tojson }}{% endmacro %}{% if tools %}"
    "{% for k, v in tools.items() %}{{ show(v) * 1.5 }}{% else %}a{% endfor %}{% endif %}b",
}


@pytest.mark.parametrize("feature", SUPPORTED)
def test_a_feature_of_jinja(llama, feature):
    write_jinja(llama, SUPPORTED[feature])
    compare(llama, TURNS[1:2])


REFUSED = {
    "line 2: this use of the filter tojson": "a\n{{ messages | tojson }}",
    "the macro m: line 1: it does not take": "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "changing a namespace in a macro": "{% set ns = namespace() %}"
    "{% macro m() %}{% set ns.a = 1 %}{% endmacro %}{{ m() }}",
    "the macro m: line 1: the macro m": "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    'the template says "No system role"': "{{ raise_exception('No system role') }}",
    "printing a list": "{{ messages }}",
    "the attribute revindex": "{% for m in messages %}{{ loop.revindex }}{% endfor %}",
    "the attribute pop": "{{ {'pop': 1}.pop }}",
    "self is not supported": "{{ self }}",
    "setting eos_token": "{% for m in messages %}{{ eos_token }}{% endfor %}"
    "{% set eos_token = 'a' %}",
    "a loop over a string": "{% for c in 'ab' %}{{ c }}{% endfor %}",
    'not "<"': "{{ 'a' if 3 > 2 < 2 }}",
    '"include" is not supported': "{% include 'other' %}",
    r"""'\u00e9'" is not supported""": r"{{ '\u00e9' }}",
    "a number is too large": "{{ 99999999999999999999 }}",
    "expected {% endif %}": "{% if true %}a",
    "belongs to no block": "a{% endfor %}",
    "a tag is not closed": "{{ 1",
    "a string is not closed": "{{ 'a\\",
    "a comment is not closed": "{# a",
    "it is empty": "",
    "nested too deeply": "{{" + "(" * 10000 + "}}",
    "too much time or memory": "{% set a = 'a' %}" + "{% set a = a + a %}" * 64,
    "it takes too much time": "{% for a in [1, 2] %}" * 40 + "{% endfor %}" * 40,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_the_cause_and_a_way_out(llama, cause):
    write_jinja(llama, REFUSED[cause])
    message = refusal(llama, "Hi")
    assert "chat_template.jinja" in message and cause in message and "--raw" in message


def test_text_that_is_not_utf8_is_refused(llama):
    assert "the prompt is not UTF-8" in refusal(llama, "caf\udce9")
    assert "the system prompt is not UTF-8" in refusal(llama, "Hi", "caf\udce9")
    (llama / "chat_template.jinja").write_bytes(b"caf\xe9")
    assert "byte 0xE9 at offset 3" in refusal(llama, "Hi")
    write_jinja(llama, "a\0b")
    assert "chat_template.jinja: it holds zero bytes" in refusal(llama, "Hi")
