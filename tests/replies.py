"""Replies with reasoning and tool calls, in the syntax of each family."""

import json
from dataclasses import dataclass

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
