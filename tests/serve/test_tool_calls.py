"""Reasoning and calls in each syntax, from a scripted model to the official client."""

import json

import openai
import pytest
from replies import BOTH, CALLS, CASES, FIRST, HISTORY, SECOND, TAGS, TOOLS
from serving import CHAT, COMPLETIONS, serving, write_scripted
from tokenizers import Tokenizer


def template_with(words, opening=""):
    return (
        f"{{# {' '.join(words)} #}}{{{{ tools | tojson if tools }}}}"
        f"{{% for each in messages %}}{{{{ each.content }}}}{{% endfor %}}:{opening}"
    )


def parts(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    return calls, message.content or None, reasoning, choice.finish_reason


def ask(server, script, **body):
    """The client's own helper puts the stream together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    request = script.request(server, **{"tools": TOOLS} | body)
    create = server.client().chat.completions.create
    whole, stream = create(**request).choices[0], ChatCompletionStreamState()
    for chunk in create(**request, stream=True):
        stream.handle_chunk(chunk)
    assert parts(stream.current_completion_snapshot.choices[0]) == parts(whole)
    return whole


@pytest.mark.parametrize("name", CASES)
def test_each_syntax_whole_and_streamed(tmp_path, name):
    case = CASES[name]
    template = template_with([*case.tokens, *case.words], case.opening)
    (script,) = write_scripted(tmp_path, template, case.tokens, [case.reply])
    with serving(tmp_path) as server:
        choice = ask(server, script)
    reason = "tool_calls" if case.calls else "stop"
    assert parts(choice) == (case.calls, case.content, case.reasoning, reason)
    ids = [call.id for call in choice.message.tool_calls or []]
    if name == "kimi k2":
        assert ids == ["functions.sky:0", "functions.now:1"]
    else:
        assert len({each for each in ids if each.isalnum() and len(each) == 9}) == len(ids)


TAGGED = f"<tool_call>{SECOND}</tool_call>"
ODD = {"a": "\0</tool_call>", "big": 2**70 + 1}
REPLIES = {
    "two": TAGGED + f"<tool_call>{FIRST}</tool_call>",
    "broken": '<tool_call>{"name": "now", "arguments": {oops}}</tool_call>\n' + TAGGED,
    "quoted": ["The page says ", TAGGED.encode()],
    "odd": ["<tool_call>", json.dumps({"name": "now", "arguments": ODD}).encode(), "</tool_call>"],
    "plain": "  Blue, \n",
}


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    model = tmp_path_factory.mktemp("hermes")
    template = template_with([*TAGS, "arguments"])
    scripts = dict(
        zip(REPLIES, write_scripted(model, template, TAGS, REPLIES.values()), strict=True)
    )
    with serving(model) as server:
        yield lambda name, **body: parts(ask(server, scripts[name], **body))


def test_a_call_that_is_not_well_formed_stays_content(hermes):
    assert hermes("broken")[:2] == (BOTH[1:], REPLIES["broken"].split("\n")[0])
    calls, content, _, reason = hermes("two", max_tokens=8)
    assert (calls, reason) == ([], "length") and TAGGED.startswith(content) and len(content) > 11


def test_a_marker_that_is_only_spelt_out_is_text(hermes):
    assert hermes("quoted") == ([], "The page says " + TAGGED, None, "stop")


QUOTE = '<|"|>'
PAIR = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


@pytest.mark.parametrize(
    ("tokens", "before", "quoted", "after"),
    [
        (
            ["<|tool_call>", "<tool_call|>", QUOTE],
            f"<|tool_call>call:now{{a:{QUOTE}",
            f"x{QUOTE},b:{QUOTE}y",
            f"{QUOTE}}}<tool_call|>",
        ),
        (
            [*TAGS, *PAIR],
            "<tool_call>now<arg_key>a</arg_key><arg_value>",
            "x</arg_value><arg_key>b</arg_key><arg_value>y",
            "</arg_value></tool_call>",
        ),
    ],
)
def test_quoted_text_cannot_add_an_argument(tmp_path, tokens, before, quoted, after):
    reply = [before, quoted.encode(), after]
    (script,) = write_scripted(tmp_path, template_with(tokens), tokens, [reply])
    with serving(tmp_path) as server:
        assert parts(ask(server, script))[0] == [("now", {"a": quoted})]


def test_arguments_keep_their_values(hermes):
    assert hermes("odd")[0] == [("now", ODD)]


def test_plain_text_keeps_its_spaces(hermes):
    assert hermes("plain")[1] == REPLIES["plain"]


def test_the_request_limits_the_calls(hermes):
    assert hermes("two", parallel_tool_calls=False)[0] == BOTH[1:]
    assert hermes("two", tool_choice="none")[:2] == ([], REPLIES["two"])
    assert hermes("two", tools=None)[:2] == ([], REPLIES["two"])
    with pytest.raises(AssertionError, match="no call can be forced"):
        hermes("two", tool_choice="required")


@pytest.mark.parametrize("reply", ['{"name": "Ann", "age": 3}', f"{SECOND} is a call", "[1, 2]"])
def test_json_that_calls_no_tool_is_content(tmp_path, reply):
    template = template_with(["<|start_header_id|>", "ipython"])
    (script,) = write_scripted(tmp_path, template, [], [reply])
    with serving(tmp_path) as server:
        assert parts(ask(server, script)) == ([], reply, None, "stop")


TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
NOW, OFFER = '{"name": "now", "arguments": {"n": 1.0}}', '[{"name": "now"}]'
# What a template has, what it prints after a message, and the system's and assistant's turns.
PROMPTS = {
    "arguments as an object": (
        "<tool_call> tools",
        "{% for c in m.tool_calls %}{{ c.function.arguments.n }}{% endfor %}",
        ("", "1.0"),
    ),
    "arguments as text, and no tools": (
        CALLS,
        "{% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}",
        (f"\n\n## Tools\nYou can call these tools:\n{OFFER}", '={"n":1.0}'),
    ),
    "no calls": ("<tool_call> arguments tools", "", ("", f"<tool_call>\n{NOW}\n</tool_call>")),
    "tools in a message": ("<|tool|> <|/tool|>", "{{ m.tools }}", (OFFER, f"[{NOW}]")),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_the_model_hears_of_its_tools_and_its_calls(tmp_path, name):
    """The cache shows the prompt: a completion of the expected one finds all of it there."""
    words, printed, (system, assistant) = PROMPTS[name]
    write_scripted(tmp_path, f"{{# {words} #}}" + TURNS.replace("CALLS", printed), [], [])
    expected = f"[system]Be brief.{system}[user]Sky?[assistant]{assistant}[tool]Noon."
    count = len(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(expected).ids)
    with serving(tmp_path) as server:
        chat = server.post(CHAT, messages=HISTORY, tools=TOOLS[1:], max_tokens=1)["usage"]
        usage = server.post(COMPLETIONS, prompt=expected, max_tokens=1)["usage"]
    assert (chat["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (
        count,
        count - 1,
    )


def test_tools_that_the_model_cannot_call_are_refused(pristine):
    with serving(pristine / "source") as server:
        create = server.client().chat.completions.create
        with pytest.raises(openai.BadRequestError, match="no known syntax"):
            create(model=server.name, messages=HISTORY[:2], tools=TOOLS)
        with pytest.raises(openai.BadRequestError, match="no place for tool calls"):
            create(model=server.name, messages=HISTORY)
