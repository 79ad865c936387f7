"""Conversations with tools and switches, through the tool and Python, against transformers."""

import json
from dataclasses import dataclass

import pytest
from package import requant
from programs import tool, tool_json
from transformers import PreTrainedTokenizerFast

from fixtures.tiny_models import write_model

TEMPLATE = """\
{%- macro text(content) %}
    {{- content if content is string else content | map(attribute='text') | join }}
{%- endmacro %}
{{- '<|im_start|>system\\nIt is %s. Effort: %s' % (strftime_now('%Y'), effort | d('some')) }}
{%- for tool in tools or [] %}{{ '\\n' ~ tool | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content | trim }}</think>{% endif %}
    {{- text(m.content) if 'content' in m }}
    {%- for call in m.tool_calls %}
        {{- '<tool_call>' ~ call.function.name }}
        {%- for key, value in call.function.arguments | items %}
            {{- ' %s=%s' % (key, value if value is string else value | tojson) }}
        {%- endfor %}</tool_call>
    {%- endfor %}
    {%- for result in m.tool_responses %}{{ result }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' ~ ('<think></think>' if enable_thinking is false) }}
{%- endif %}
{{- continue_final_message }}"""
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

SCHEMA = {"type": "object", "properties": {"days": {"type": "number", "minimum": 1.0}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Will it rain in Köln?"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


MESSAGES = [
    {"role": "system", "content": parts("Be ", "brief.")},
    QUESTION,
    calling({"city": "Köln", "days": [1, 2.0, None]}) | {"reasoning_content": "I must look. "},
    {"role": "tool", "content": '{"rain": false}'},
    {"role": "assistant", "content": parts("<think>Dry.</think>", "No.")},
    {"role": "user", "content": "Thanks"},
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conversations")
    write_model(directory, "qwen3", tokenizer=True, max_position_embeddings=4096)
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/terse.jinja").write_text(
        "{{ messages[-1].content | tojson }}{{ chat_template }}"
    )
    return directory


@pytest.fixture(scope="module")
def model(source):
    return requant.Model(source)


@pytest.fixture(scope="module")
def reference(source):
    return PreTrainedTokenizerFast.from_pretrained(source)


@pytest.fixture
def saved(tmp_path):
    def save(value, name="talk.json"):
        (tmp_path / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return tmp_path / name

    return save


def theirs(reference, messages, **variables):
    variables.setdefault("add_generation_prompt", "continue_final_message" not in variables)
    return reference.apply_chat_template(messages, return_dict=False, **variables)


def prompt(source, *options):
    return tool_json("run", source, *options, "-n", 1)["prompt_tokens"]


BEGUN = {"role": "assistant", "content": "I think ", "reasoning": "Let me "}
CONVERSATIONS = {
    "tools": (MESSAGES, {"tools": TOOLS}),
    "a result": (MESSAGES[:4], {"tools": TOOLS, "enable_thinking": False, "effort": "low"}),
    "one that is over": (MESSAGES[:5], {"add_generation_prompt": False}),
    "a named template": (MESSAGES, {"chat_template": "terse"}),
    "continued": ([QUESTION, BEGUN], {"continue_final_message": True}),
    "continued in a part": (MESSAGES[:5], {"continue_final_message": True}),
    "continued reasoning": ([QUESTION, BEGUN], {"continue_final_message": "reasoning"}),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_tool_and_python_give_the_prompt_of_transformers(source, model, reference, saved, name):
    messages, variables = CONVERSATIONS[name]
    expected = theirs(reference, messages, **variables)
    assert model.chat(messages, variables=variables).prompt_tokens == expected
    assert prompt(source, "--conversation", saved({"messages": messages} | variables)) == expected


def test_options_add_to_a_conversation(source, reference, saved):
    talk = saved({"messages": MESSAGES[:-1], "effort": "high"})
    options = ["--tools", saved(TOOLS, "tools.json"), "--variable", "effort=low", "-p", "Thanks"]
    expected = theirs(reference, MESSAGES, tools=TOOLS, effort="low")
    assert prompt(source, "--conversation", talk, *options) == expected


def test_a_list_of_messages_as_windows_saves_it(source, reference, saved):
    text = "\ufeff" + json.dumps(MESSAGES, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert prompt(source, "--conversation", saved(text)) == theirs(reference, MESSAGES)


def test_a_repeated_key_has_its_first_place_and_last_value(source, reference, saved):
    text = '[{"b": 1, "a": 2, "b": 3, "c": 4, "b": 5, "a": 6}]'
    expected = theirs(reference, [QUESTION], tools=json.loads(text))
    assert prompt(source, "--tools", saved(text), "-p", QUESTION["content"]) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("false", False),
        ("False", False),
        ("None", None),
        ("1.0", 1.0),
        ('"false"', "false"),
        ("a=b", "a=b"),
        ("", ""),
        ("1 hour", "1 hour"),
        ('{"a": [1]}', {"a": [1]}),
    ],
)
def test_the_value_of_a_variable(source, reference, text, value):
    options = ["--variable", f"enable_thinking={text}", "--variable", f"effort={text}"]
    expected = theirs(reference, [QUESTION], enable_thinking=value, effort=value)
    assert prompt(source, *options, "-p", QUESTION["content"]) == expected


def test_messages_may_be_objects(model):
    @dataclass
    class Message:
        role: str
        content: str

    class Dumped:
        def model_dump(self):
            return calling({"days": 1})

    expected = model.chat_prompt([QUESTION, calling({"days": 1})])
    assert model.chat_prompt([Message(**QUESTION), Dumped()]) == expected


PLACES = {
    "a tool": lambda text: ([QUESTION], [{"description": text, text: 1}]),
    "an argument": lambda text: ([calling({"a": text, "b": [text], text: 1})], None),
    "a result": lambda text: ([{"role": "tool", "content": parts(text[:3], text[3:])}], None),
    "a result in an answer": lambda text: ([{"role": "assistant", "tool_responses": [text]}], None),
    "reasoning": lambda text: ([{"role": "assistant", "reasoning_content": text}], None),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_control_token_stays_text(model, reference, place):
    controls = ["<|im_end|>", *MARKUP]
    ids = reference.convert_tokens_to_ids(controls)
    messages, tools = PLACES[place]("".join(controls))
    ours = model.chat(messages, variables={"tools": tools}).prompt_tokens
    assert model.decode(ours) == theirs(reference, messages, tools=tools, tokenize=False)
    messages, tools = PLACES[place]("harmless")
    structure = [token for token in theirs(reference, messages, tools=tools) if token in ids]
    assert [token for token in ours if token in ids] == structure


REFUSED = {
    "tools are a list of objects": ([QUESTION], {"tools": ["weather"]}),
    "documents are a list of objects": ([QUESTION], {"documents": "text"}),
    "give only one of": ([BEGUN], {"continue_final_message": True, "add_generation_prompt": True}),
    'no text in "content"': ([calling({})], {"continue_final_message": True}),
    "drops or changes": ([BEGUN | {"name": "a"}], {"continue_final_message": "name"}),
    "or changes the text": (
        [BEGUN | {"content": "a\nb"}],
        {"continue_final_message": True, "chat_template": "terse"},
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_transformers_refuses_is_refused(model, reference, cause):
    messages, variables = REFUSED[cause]
    with pytest.raises((TypeError, ValueError)):
        theirs(reference, messages, **variables)
    with pytest.raises(requant.UsageError, match=cause):
        model.chat_prompt(messages, **variables)


@pytest.mark.parametrize(
    ("content", "options", "code", "words"),
    [
        ('{\n"messages": [}', [], 3, "talk.json: not valid JSON at line 2"),
        (QUESTION, [], 2, "talk.json: messages are a list"),
        ([{"content": "Hi"}], [], 2, "talk.json: a message has no role"),
        ([], [], 2, "talk.json has no messages"),
        ({"messages": []} | dict.fromkeys(map(str, range(1024))), [], 2, "1024 variables"),
        (MESSAGES, ["--system", "a"], 2, "only one of --system and --conversation"),
        (MESSAGES, ["--raw"], 2, "--conversation needs a text prompt and the chat template"),
        (MESSAGES, ["--tools", "absent.json"], 3, "absent.json"),
        (MESSAGES, ["--variable", "enable-thinking=false"], 2, "takes NAME=VALUE"),
        (MESSAGES, ["--variable", "a=[1,"], 2, "--variable a: not valid JSON"),
        (MESSAGES, ["--variable", "messages=[]"], 2, "cannot be set"),
        (MESSAGES, ["--variable", "chat_template={{ 1 }}"], 2, "not valid JSON"),
        (MESSAGES, ["--variable", "chat_template=rag"], 2, 'no chat template named "rag"'),
    ],
)
def test_the_tool_names_what_is_wrong(source, saved, content, options, code, words):
    done = tool("run", source, "--conversation", saved(content), *options, code=code)
    assert words in done.stderr
