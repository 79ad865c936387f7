"""Chat templates, rendered in Jinja's sandbox with what transformers gives them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from requant._errors import Error, InputError, UsageError

Message = Mapping[str, Any]
Escape = Callable[[str, str], str]  # takes a role and a text

MARK = "\ufdd0\ufdd1"  # the library's, which keeps a control token as text


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise UsageError(f"the chat template refuses these messages: {message}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own would escape for HTML, and sort."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _plain(value: Any) -> Any:
    """The sandbox would let a template call the methods of the caller's own objects."""

    def convert(other: object) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        raise UsageError(f"a chat template takes what JSON can hold, not {type(other).__name__}")

    return json.loads(json.dumps(value, default=convert))


def _tidy(message: Message) -> Message:
    """Templates ask whether a key is there, and know a model's reasoning by several names."""
    tidy = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in tidy:
            return {"thinking": tidy[key], **tidy, "reasoning_content": tidy[key]}
    return tidy


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    return value


def _escaped_message(message: Message, escape: Callable[[str], str]) -> Message:
    """A template joins the parts of a content, which must not make a control token either."""
    escaped: Message = _escaped(message, escape)
    content = escaped.get("content")
    if isinstance(content, list):
        parts = [p for p in content if isinstance(p, dict) and isinstance(p.get("text"), str)]
        joined = "".join(part["text"].strip() for part in parts).replace(MARK, " ")
        if escape(joined) != joined:
            for part in parts:
                part["text"] += MARK
    return escaped


class ChatTemplate:
    def __init__(self, where: str, sources: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        self._where, self._sources, self._tokens = where, sources, tokens
        self._environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals["raise_exception"] = _refuse
        self._environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], escape: Escape
    ) -> str:
        messages, variables = _plain(messages), _plain(variables)
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise UsageError('messages are a list such as [{"role": "user", "content": "Hello"}]')
        has_tools = variables.get("tools") is not None and "tool_use" in self._sources
        source = self._sources.get("tool_use" if has_tools else "default")
        if source is None:
            raise UsageError(f"{self._where} has no chat template; `generate` takes plain text")
        given = {
            name: value if name.endswith("_token") else _escaped(value, partial(escape, ""))
            for name, value in variables.items()
        }
        turns = [_escaped_message(m, partial(escape, str(m.get("role")))) for m in messages]
        text = self._run(source, {**given, "messages": list(map(_tidy, turns))})
        if (given, turns) == (variables, messages):
            return text
        return text.replace(ascii(MARK)[1:-1], MARK)  # as `tojson` and `string` may write it

    def _run(self, source: str, variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            template = self._environment.from_string(source)
            return template.render({**self._tokens, **defaults, **variables})
        except Error:
            raise
        except Exception as error:  # a template is a program, so it can raise anything
            raise InputError(f"{self._where}: the chat template fails: {error}") from error
