"""A model on a device, and the text that it generates."""

from __future__ import annotations

import codecs
import ctypes
import dataclasses
import json
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_int32, c_size_t
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from requant._checkpoint import Checkpoint
from requant._errors import UsageError
from requant._hub import locate
from requant._jobs import Device, Size
from requant._library import Handle, StrPath, c_options, call, library, take, take_json
from requant._watch import Progress, watch

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Message = Mapping[str, Any]
End = Literal["text", "length", "context"]
ENDS: dict[int, End] = {-1: "text", -2: "context"}
DEFAULT_LENGTH = 256


class ModelOptions(TypedDict, total=False):
    context: int
    int8_cache: bool
    experts_from: StrPath
    ram: Size
    vram: Size
    tokenizer: StrPath
    device: Device
    threads: int


class Sampling(TypedDict, total=False):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    no_model_sampling: bool
    seed: int


class Token(NamedTuple):
    id: int
    text: str
    """The characters that it completes. Empty where the model has no tokenizer."""


def _checked(tokens: Iterable[int]) -> list[int]:
    if isinstance(tokens, bytes | bytearray):
        raise UsageError("bytes are neither text nor token ids; decode them first")
    ids = list(map(operator.index, tokens))
    for token in ids:
        if not 0 <= token < 2**31:
            raise UsageError(f"{token} is no token id")
    return ids


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if dump := getattr(value, "model_dump", None):  # pydantic's, as OpenAI's messages are
        return dict(dump())
    raise UsageError(f"a chat template takes what JSON can hold, not {type(value).__name__}")


class Model:
    """Loads a checkpoint, converted or not, onto a device. Keywords are requant-run's options.

    A model works on one text at a time, so each `generate` ends the one before it.
    """

    def __init__(
        self, source: StrPath, *, progress: Progress | None = None, **options: Unpack[ModelOptions]
    ) -> None:
        self._checkpoint = Checkpoint(source)
        if experts := options.get("experts_from"):
            options["experts_from"] = Path(locate(experts)).absolute()
        if tokenizer := options.get("tokenizer"):
            options["tokenizer"] = Path(locate(tokenizer)).absolute()
        weights, words = self._checkpoint._open_handle(), c_options(options)

        def load(callback: object) -> Handle:
            pointer = call(library.rq_runner_open, weights, words, callback, None)
            return Handle(pointer, library.rq_runner_close, needs=weights)

        self._handle: Handle | None = watch(load, progress)
        self._lock = threading.Lock()  # over the runner's text, and whose turn that is
        self._turn = 0
        facts = take_json(call(library.rq_runner_describe, self._handle))
        self.device: str = facts["device"]
        self.context: int = facts["context"]
        self._has_tokenizer: bool = facts["tokenizer"]

    def tokenize(self, text: str, *, add_specials: bool = True) -> list[int]:
        """`add_specials` adds what the tokenizer puts around a text, such as a BOS."""
        data = text.encode(errors="surrogatepass")  # which the library refuses, with the place
        runner, count = self._open_handle(), c_size_t()
        ids = call(library.rq_runner_tokenize, runner, data, len(data), add_specials, count)
        return memoryview(take(ids, count.value * ctypes.sizeof(c_int32))).cast("i").tolist()

    def decode(self, tokens: Iterable[int]) -> str:
        self._open_handle()
        pieces = [self._bytes(token, first=not i) for i, token in enumerate(_checked(tokens))]
        return b"".join(pieces).decode(errors="replace")

    def chat_prompt(self, messages: Sequence[Message], **variables: Any) -> str:
        """Renders the chat template, with variables such as `tools` or `enable_thinking`.

        A control token in a message or a variable is marked, so that `tokenize` keeps it as text.
        """
        conversation = json.dumps(
            {**variables, "messages": messages}, ensure_ascii=False, default=_as_dict
        ).encode(errors="surrogatepass")
        runner, size = self._open_handle(), c_size_t()
        text = call(library.rq_runner_chat_prompt_json, runner, conversation, size)
        return take(text, size.value).decode()

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        length: int = DEFAULT_LENGTH,
        **sampling: Unpack[Sampling],
    ) -> Generation:
        """Continues a text or token ids as they are. Sampling defaults to the model's own."""
        ids = self.tokenize(prompt) if isinstance(prompt, str) else _checked(prompt)
        return self._start(ids, length, sampling, continues=True)

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        variables: dict[str, Any] | None = None,
        length: int = DEFAULT_LENGTH,
        **sampling: Unpack[Sampling],
    ) -> Generation:
        """Answers a question, or a conversation, through the chat template."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        variables = variables or {}
        ids = self.tokenize(self.chat_prompt(turns, **variables), add_specials=False)
        return self._start(ids, length, sampling, bool(variables.get("continue_final_message")))

    def close(self) -> None:
        self._handle = None
        self._checkpoint.close()

    def _open_handle(self) -> Handle:
        if (handle := self._handle) is None:
            raise UsageError(f"{self._checkpoint.path}: the model is closed")
        return handle

    def _bytes(self, token: int, first: bool) -> bytes:
        runner, size = self._open_handle(), c_size_t()
        data = call(library.rq_runner_token_bytes, runner, token, first, size)
        return ctypes.string_at(data, size.value)

    def _start(
        self, ids: list[int], length: int, sampling: Sampling, continues: bool
    ) -> Generation:
        if operator.index(length) < 0:
            raise UsageError(f"a length cannot be {length}")
        runner, words = self._open_handle(), c_options(sampling)
        prompt = (c_int32 * len(ids))(*ids)

        def prefill(callback: object) -> int:
            with self._lock:
                self._turn += 1
                call(library.rq_runner_start, runner, prompt, len(ids), words, callback, None)
                return self._turn

        return Generation(self, watch(prefill, None, depth=2), ids, length, continues)

    def _next(self, turn: int) -> int:
        token = c_int32()
        with self._lock:
            if turn != self._turn:
                raise UsageError("this text was interrupted, or the model has gone on to another")
            call(library.rq_runner_next, self._open_handle(), token)
        return token.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Generation(Iterator[Token]):
    """Tokens, each of which is computed when it is asked for."""

    def __init__(
        self, model: Model, turn: int, prompt_tokens: list[int], length: int, continues: bool
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.end: End | None = None
        """What ran out: the text, the `length` or the context. None until then."""
        self._model, self._turn, self._length, self._continues = model, turn, length, continues
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pieces: list[str] = []

    def __next__(self) -> Token:
        if self.end:
            raise StopIteration
        model = self._model
        try:
            token = model._next(self._turn) if len(self.tokens) < self._length else None
            if token is None or token < 0:
                self.end = "length" if token is None else ENDS[token]
                self._pieces.append(self._decoder.decode(b"", final=True))
                raise StopIteration
            first = not (self.tokens or self._continues)
            text = self._decoder.decode(model._bytes(token, first)) if model._has_tokenizer else ""
            self.tokens.append(token)
            self._pieces.append(text)
        except KeyboardInterrupt:
            self._turn = -1  # a token may have been dropped, so the text must not go on
            raise
        return Token(token, text)

    def read(self) -> str:
        """Generates the rest, and returns the whole text."""
        for _ in self:
            pass
        return "".join(self._pieces)
