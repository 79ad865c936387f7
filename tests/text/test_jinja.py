"""Our Jinja against the one that transformers sets up, and its bounds."""

import json

import pytest
from jinja_samples import EXPRESSIONS, MESSAGES, STATEMENTS, TOOLS
from programs import driver
from transformers.utils.chat_template_utils import render_jinja_template

from fixtures.tiny_tokenizers import write_tokenizer


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """Returns the status, and the text or the error."""
    directory = tmp_path_factory.mktemp("jinja")
    write_tokenizer(directory, "llama3")

    def run(template, messages=MESSAGES):
        (directory / "chat_template.jinja").write_bytes(template.encode())
        conversation = {"messages": messages, "tools": TOOLS, "mood": "calm"}
        (directory / "conversation").write_text(json.dumps(conversation) + "\n")
        done = driver("tokenize", "render", directory, directory / "conversation")
        status, text = json.loads(done.stdout)
        return status, bytes.fromhex(text).decode(errors="replace" if status else "strict")

    return run


def theirs(template, messages=MESSAGES):
    given = [{key: value for key, value in m.items() if value is not None} for m in messages]
    options = {"chat_template": template, "add_generation_prompt": True, "mood": "calm"}
    return render_jinja_template([given], tools=TOOLS, **options)[0][0]


@pytest.mark.parametrize("feature", STATEMENTS)
def test_a_statement(render, feature):
    assert render(STATEMENTS[feature]) == (0, theirs(STATEMENTS[feature]))


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("line", range(len(EXPRESSIONS)))
def test_expressions(render, line):
    template = "{{ [" + EXPRESSIONS[line] + "] }}"
    assert render(template) == (0, theirs(template))


WRONG = {
    "line 2: missing is undefined": "a\n{{ missing.a }}",
    "+ does not take a string and none": "{{ 'a' + none }}",
    "a loop does not take none": "{% for a in none %}{% endfor %}",
    "tojson does not take a generator": "{{ [] | select | tojson }}",
    "length does not take an integer": "{{ 1 | length }}",
    "a division by zero": "{{ 1 // 0 }}",
    "not a real number": "{{ 0 ** -1 }}",
    "needs the old text": "{{ 'a' | replace('a') }}",
    "needs an attribute": "{{ [1] | selectattr | list }}",
    "the macro m does not take": "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "indent does not take these": "{{ 'a' | indent(size=1) }}",
    "is unsafe": "{{ messages.pop() }}",
    "mood is not a namespace": "{% set mood.a = 1 %}",
    "too many for the names": "{% set a, b = 'abc' %}",
    "more fields than values": "{{ '%s%s' % 1 }}",
    "the filter odd is not supported": "{{ 1 | odd }}",
    "past the limit of 100000": "{{ range(100001) }}",
    '"include" is not supported': "{% include 'other' %}",
    '"break" is not supported': "{% break %}",
    "expected {% endif %}": "{% if true %}a",
    "expected {% endraw %}": "{% raw %}a",
    "belongs to no block": "a{% endfor %}",
    "a tag is not closed": "{{ 1",
    "a string is not closed": "{{ 'a\\",
    "a comment is not closed": "{# a",
    "names no character": r"{{ '\x4' }}",
}


@pytest.mark.parametrize("cause", WRONG)
def test_what_jinja_refuses_is_refused_with_its_cause(render, cause):
    with pytest.raises(Exception):  # noqa: B017, since a template can raise anything
        theirs(WRONG[cause])
    status, message = render(WRONG[cause])
    assert status == 3 and "chat_template.jinja" in message and cause in message


UNSUPPORTED = {
    "groupby": "{{ messages | groupby('role') }}",
    "wordwrap": "{{ 'a' | wordwrap }}",
    "urlencode": "{{ 'a' | urlencode }}",
    "cycler": "{{ cycler(1, 2).next() }}",
    "swapcase": "{{ 'a'.swapcase() }}",
    '"recursive"': "{% for a in [] recursive %}{% endfor %}",
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_only_jinja_has_is_called_unsupported(render, name):
    theirs(UNSUPPORTED[name])
    status, message = render(UNSUPPORTED[name])
    assert status == 3 and f"{name} is not supported" in message


def test_a_template_refuses_a_conversation(render):
    status, message = render("{{ raise_exception('Roles must ' + 'alternate') }}")
    assert status == 2 and "refuses these messages: Roles must alternate" in message


def repeated(start, step, use, times=1000):
    return (
        f"{{% set ns = namespace(a={start}) %}}{{% for n in range({times}) %}}"
        f"{{% set ns.a = {step} %}}{{% endfor %}}{{{{ {use} }}}}"
    )


BOUNDED = {
    "loops": (
        "too much time",
        "{% set r = range(99999) %}" + "{% for a in r %}" * 3 + "{% endfor %}" * 3,
    ),
    "comparing": ("too much time", repeated("[]", "[ns.a, ns.a]", "ns.a == ns.a", 99)),
    "searching": ("too much time", repeated("'a' * 999999", "ns.a if 'b' not in ns.a", 1, 99999)),
    "doubling": ("too much memory", repeated("'a'", "ns.a + ns.a", 1)),
    "a long list": ("too much memory", "{{ [1, 2] * 9223372036854775807 }}"),
    "parentheses": ("nested too deeply", "{{" + "(" * 10000 + "}}"),
    "negations": ("nested too deeply", "{{" + "not " * 10000 + "1 }}"),
    "a chain": ("nested too deeply", "{{ 1" + " + 1" * 10000 + " }}"),
    "blocks": ("nested too deeply", "{% if 1 %}" * 10000),
    "targets": ("nested too deeply", "{% set " + "(" * 10000 + " %}"),
    "recursion": ("nested too deeply", "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
    "printing": ("nested too deeply", repeated("[]", "[ns.a]", "ns.a")),
    "json": ("nested too deeply", repeated("[]", "[ns.a]", "ns.a | tojson")),
    "ordering": ("nested too deeply", repeated("[]", "[ns.a]", "ns.a < [ns.a]")),
    "filters": ("nested too deeply", "{{ 'a' | map(" + "'map', " * 1000 + "'trim') }}"),
    "a power": ("too large", "{{ 9 ** 999999999999 }}"),
    "a quotient": ("too large", "{{ (-9223372036854775807 - 1) // -1 }}"),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_template_is_bounded(render, name):
    cause, template = BOUNDED[name]
    status, message = render(template)
    assert status == 3 and cause in message


def test_a_large_object_is_read_and_sorted_within_the_bounds(render):
    keys = {str(n * 7919 % 100003): n for n in range(100000)}
    messages = [{"role": "tool", "content": keys}]
    template = "{{ messages[0].content | dictsort | tojson }}"
    assert render(template, messages) == (0, theirs(template, messages))


def test_no_conversation_lifts_the_limit_on_memory(render):
    """At 4 KiB each, these values would make room for the list's 2.3 GB."""
    messages = [{"role": "user", "content": [0] * 600000}]
    status, message = render("{{ ([0] * 72000000) | length }}", messages)
    assert status == 3 and "too much memory" in message


def test_a_long_conversation_is_within_the_bounds(render):
    template = """{% set ns = namespace(text='') %}{% for m in messages %}
    {% for later in messages[loop.index:] if later.role == 'tool' %}!{% endfor %}
    {% set ns.text = ns.text + '<' ~ m.role + m.content | trim %}{% endfor %}{{ ns.text }}"""
    messages = [{"role": "user", "content": f"{n} " * 500} for n in range(700)]
    assert render(template, messages) == (0, theirs(template, messages))
