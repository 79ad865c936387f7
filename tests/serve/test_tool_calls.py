"""Reasoning and calls in each syntax, from a scripted model to the official client."""

import json
from dataclasses import dataclass

import openai
import pytest
from serving import CHAT, COMPLETIONS, serving, write_scripted
from tokenizers import Tokenizer

PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "more": {"type": "object"},
}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now"}},
]
MORE = {"list": [1.5, "}", True, None]}
SKY = {"city": 'Köln, "Dom"\n🙂', "code": "123", "days": -3, "more": MORE}
BOTH = [("sky", SKY), ("now", {})]

ARGUMENTS = json.dumps(SKY, ensure_ascii=False)
FIRST, SECOND = (json.dumps({"name": name, "arguments": each}) for name, each in BOTH)
PLAIN = SKY | {"more": json.dumps(MORE)}
ELEMENTS = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in PLAIN.items())
PAIRS = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in PLAIN.items())
KEYWORDS = ", ".join(f"{key}={value!r}" for key, value in SKY.items())
UNQUOTED = 'city:«Köln, "Dom"\n🙂«,code:«123«,days:-3,more:{list:[1.5,«}«,true,null]}'
WIDE = ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"]
CALLS, CALL, SEP, CALL_END, CALLS_END = WIDE = [f"<｜tool▁{name}｜>" for name in WIDE]
KIMI = ["calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end"]
SECTION, BEGIN, ARGUE, END, SECTION_END = KIMI = [f"<|tool_{name}|>" for name in KIMI]
THINK, TAGS = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
CHANNELS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"]
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"


def template_with(words, opening=""):
    return (
        f"{{# {' '.join(words)} #}}{{{{ tools | tojson if tools }}}}"
        f"{{% for each in messages %}}{{{{ each.content }}}}{{% endfor %}}:{opening}"
    )


@dataclass
class Case:
    tokens: list
    reply: str
    calls: list
    content: str | None = None
    reasoning: str | None = None
    words: tuple = ()  # in the template, besides the tokens
    opening: str = ""


CASES = {
    "hermes": Case(
        TAGS + THINK,
        f"<think>\nHm, so.\n</think>\n\nI look.\n<tool_call>\n{FIRST}\n</tool_call>\n"
        f"<tool_call>\n{SECOND}\n</tool_call>",
        BOTH,
        "I look.",
        "Hm, so.",
        words=("arguments",),
    ),
    "hermes in plain letters": Case(
        [],
        f"<think>Hm, so.</think>a < b <tool_call>{FIRST}</tool_call><tool_call>{SECOND}",
        BOTH,
        "a < b",
        "Hm, so.",
        words=("arguments", *TAGS, *THINK),
    ),
    "qwen3.5": Case(
        TAGS + THINK,
        f"Hm, so.\n</think>\n\n<tool_call>\n<function=sky>\n{ELEMENTS}</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        BOTH,
        reasoning="Hm, so.",
        words=("<parameter=",),
        opening="<think>\n\n",
    ),
    "qwen3-coder with no outer tag": Case(
        TAGS,
        f"I look.\n\n<function=sky>\n{ELEMENTS}</function>\n</tool_call>",
        BOTH[:1],
        "I look.",
        words=("<parameter=",),
    ),
    "llama 3": Case(
        ["<|start_header_id|>"],
        f'{{"name": "sky", "parameters": {ARGUMENTS}}}',
        BOTH[:1],
        words=("ipython",),
    ),
    "llama 3 with its tag": Case(
        ["<|start_header_id|>", "<|python_tag|>", "<|eom_id|>"],
        f"<|python_tag|>{FIRST}; {SECOND}<|eom_id|>unsaid",
        BOTH,
        words=("ipython",),
    ),
    "mistral nemo": Case(["[TOOL_CALLS]"], f"[TOOL_CALLS] [{FIRST}, {SECOND}]", BOTH),
    "mistral small 3.2": Case(
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        f"[TOOL_CALLS]sky[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]f5[ARGS]{{}}",
        BOTH,
    ),
    "ministral 3": Case(
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        f"[THINK]Hm, so.[/THINK][TOOL_CALLS]sky[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        BOTH,
        reasoning="Hm, so.",
    ),
    "deepseek-v3": Case(
        WIDE,
        f"{CALLS}{CALL}function{SEP}sky\n```json\n{ARGUMENTS}\n```{CALL_END}\n"
        f"{CALL}function{SEP}now\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
        BOTH,
    ),
    "deepseek-v3.1": Case(
        WIDE + THINK,
        f"I look.{CALLS}{CALL}sky{SEP}{ARGUMENTS}{CALL_END}{CALL}now{SEP}{{}}{CALL_END}{CALLS_END}",
        BOTH,
        "I look.",
        opening="<think></think>",
    ),
    "kimi k2": Case(
        KIMI,
        f"{SECTION}{BEGIN}functions.sky:0{ARGUE}{ARGUMENTS}{END}"
        f"{BEGIN}functions.now:1{ARGUE}{{}}{END}{SECTION_END}",
        BOTH,
    ),
    "glm-4.5": Case(
        [
            *TAGS,
            *THINK,
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
            "<|observation|>",
        ],
        f"\n<think>Hm, so.</think>\n<tool_call>sky\n{PAIRS}</tool_call>\n"
        "<tool_call>now\n</tool_call><|observation|>unsaid",
        BOTH,
        reasoning="Hm, so.",
    ),
    "gpt-oss": Case(
        CHANNELS,
        f"{ANALYSIS}<|channel|>commentary<|message|>I look.<|end|><|start|>assistant<|channel|>"
        f"commentary to=functions.sky <|constrain|>json<|message|>{ARGUMENTS}<|call|>unsaid",
        BOTH[:1],
        "I look.",
        "Hm, so.",
    ),
    "gpt-oss with the recipient first": Case(
        CHANNELS,
        f"{ANALYSIS} to=functions.sky<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        BOTH[:1],
        reasoning="Hm, so.",
    ),
    "gpt-oss with no call": Case(
        CHANNELS, f"{ANALYSIS}<|channel|>final<|message|>Blue.", [], "Blue.", "Hm, so."
    ),
    "gemma 4": Case(
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
        f"<|channel>thought\nHm, so.\n<channel|><|tool_call>call:sky{{{UNQUOTED}}}<tool_call|>"
        "<|tool_call>call:now{}<tool_call|><|tool_response>unsaid".replace("«", '<|"|>'),
        BOTH,
        reasoning="Hm, so.",
    ),
    "granite 3": Case(["<|tool_call|>"], f"<|tool_call|>[{FIRST}, {SECOND}]", BOTH),
    "granite 3.3 with no call": Case(
        ["<|tool_call|>"],
        "<think>Hm, so.</think><response>Blue.</response>",
        [],
        "Blue.",
        "Hm, so.",
        words=("<think></think>", "<response></response>"),
    ),
    "phi-4-mini": Case(
        ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
        f"<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>",
        BOTH,
    ),
    "phi-4-mini with functools": Case(
        ["<|tool|>", "<|/tool|>"], f"functools[{FIRST}, {SECOND}]", BOTH
    ),
    "olmo 3": Case(
        ["<functions>", "<function_calls>", "</function_calls>"],
        f"<function_calls>sky({KEYWORDS})\nnow()</function_calls>",
        BOTH,
    ),
}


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
    scripts = dict(zip(REPLIES, write_scripted(model, template, TAGS, REPLIES.values())))
    with serving(model) as server:
        yield lambda name, **body: parts(ask(server, scripts[name], **body))


def test_a_call_that_is_not_well_formed_stays_content(hermes):
    assert hermes("broken")[:2] == (BOTH[1:], REPLIES["broken"].split("\n")[0])
    calls, content, _, reason = hermes("two", max_tokens=8)
    assert (calls, reason) == ([], "length") and TAGGED.startswith(content) and len(content) > 11


def test_a_marker_that_is_only_spelt_out_is_text(hermes):
    assert hermes("quoted") == ([], "The page says " + TAGGED, None, "stop")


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


HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "Sky?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "now", "arguments": '{"n":1.0}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Noon."},
]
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
