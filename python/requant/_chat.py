"""Chat templates, rendered in Jinja's sandbox with what transformers gives them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from requant._errors import Error, InputError, UsageError

Message = Mapping[str, Any]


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


class ChatTemplate:
    def __init__(self, where: str, read_file: Callable[[str], bytes | None]) -> None:
        self._where = where
        self._environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals["raise_exception"] = _refuse
        self._environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._read(read_file)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{where}: cannot read the chat template: {error!r}") from error

    def _read(self, read_file: Callable[[str], bytes | None]) -> None:
        config = json.loads(read_file("tokenizer_config.json") or "{}")
        if "added_tokens_decoder" not in config:  # it is from before the two files became one
            config |= json.loads(read_file("special_tokens_map.json") or "{}")
        if isinstance(extra := config.get("extra_special_tokens"), dict):
            config |= extra
        self._tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        file = read_file("chat_template.jinja")
        found = file.decode() if file else config.get("chat_template") or {}
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
        self._sources: dict[str, str] = {"default": found} if isinstance(found, str) else {**found}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        messages, variables = _plain(messages), _plain(variables)
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise UsageError('messages are a list such as [{"role": "user", "content": "Hello"}]')
        has_tools = variables.get("tools") is not None and "tool_use" in self._sources
        source = self._sources.get("tool_use" if has_tools else "default")
        if source is None:
            raise UsageError(f"{self._where} has no chat template; `generate` takes plain text")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._environment.from_string(source).render(
                {**self._tokens, **defaults, **variables, "messages": list(map(_tidy, messages))}
            )
        except Error:
            raise
        except Exception as error:  # a template is a program, so it can raise anything
            raise InputError(f"{self._where}: the chat template fails: {error}") from error
