"""The tokens of a user's file, by the rules of text/reading.c, with any tokenizer."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import transformers

from requant._errors import InputError
from requant._hf_view import HfView
from requant._transformers.guards import blaming

MAX_CHARACTERS = 256 << 20
MARGIN = 1 << 16  # characters past the last wanted token, so that the cut changes none
TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".spm", ".codes", ".tiktoken")
RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+={0,2}[ \t]+\d+\s")


class Passage(NamedTuple):
    tokens: list[int]
    is_chat: bool = False
    target: list[int] | None = None  # what an encoder-decoder should make of it
    record: dict[str, Any] | None = None


def _refuse_rank_files(view: HfView, folder: Path) -> None:
    """transformers would split the text by one pattern, whatever the model's own code does."""
    for path in sorted(folder.iterdir()):
        if path.suffix in (".model", ".tiktoken") and RANK_LINE.match(path.read_bytes()):
            raise InputError(
                f"{view.path}: {path.name} is a rank file, which does not tell transformers how "
                "text is split; add a tokenizer.json"
            )


def _load_tokenizer(view: HfView, config: Any) -> Any:
    names = [name for name in view.side_files if name.endswith(TOKENIZER_SUFFIXES)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if Path(name).parent in (Path(), Path("additional_chat_templates")):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(view.read_file(name) or b"")
        # A family's own class may rebuild the tokenizer, and then splits text otherwise.
        if "tokenizer.json" in names:
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        _refuse_rank_files(view, Path(folder))
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    # Without its files, a class makes a vocabulary of its special tokens alone.
    needed = set(tokenizer.vocab_files_names.values())
    if needed and not needed.intersection(names):
        raise InputError(f"{view.path}: a text needs a tokenizer, and it has none")
    return tokenizer


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and (
        isinstance(record.get("messages"), list) or isinstance(record.get("text"), str)
    )


def _holds_records(path: str, file: TextIO) -> bool:
    suffix = Path(path).suffix.lower()
    while (first := file.readline(MAX_CHARACTERS)).isspace():
        pass
    file.seek(0)
    if suffix in (".jsonl", ".ndjson") or _is_record(first):
        return True
    if suffix == ".json" and first.lstrip().startswith(("{", "[")):
        raise InputError(
            f'{path}: records must be JSONL, each on a line of its own with a "text" or '
            '"messages"; to score the JSON itself, name it .txt'
        )
    return False


class Tokenizer:
    def __init__(self, view: HfView, config: Any) -> None:
        with blaming(view.path, "transformers cannot load its tokenizer"):
            self._tokenizer = _load_tokenizer(view, config)
            marked = self._tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = marked["input_ids"], marked["special_tokens_mask"]
        own = [i for i, added in enumerate(is_added) if not added] or [len(ids)]
        # What it puts around a text.
        self.prefix: list[int] = ids[: own[0]]
        self.suffix: list[int] = ids[own[-1] + 1 :]
        self.bos = self.prefix[:1] if self.prefix[:1] == [self._tokenizer.bos_token_id] else []

    def sentinels(self) -> list[int]:
        """The tokens that stand for the gaps in a text, in a model that learnt to fill them."""
        vocabulary = self._tokenizer.get_vocab()
        names = (f"<extra_id_{i}>" for i in itertools.count())
        return [vocabulary[name] for name in itertools.takewhile(vocabulary.__contains__, names)]

    def decode(self, tokens: list[int]) -> str:
        known = [token for token in tokens if token < len(self._tokenizer)]
        return str(self._tokenizer.decode(known))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def passages(self, path: str, max_tokens: int) -> Iterator[Passage]:
        """Each record, or the start of a plain text."""
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                if _holds_records(path, file):
                    yield from self._records(path, file)
                else:
                    yield Passage(self._start(path, file, max_tokens))
        except OSError as cause:
            raise InputError(f"{path}: cannot read it: {cause.strerror}") from cause
        except UnicodeDecodeError as cause:
            raise InputError(f"{path}: the text is not UTF-8") from cause

    def _start(self, path: str, file: TextIO, max_tokens: int) -> list[int]:
        text, tokens, size = "", list[int](), 5 * max_tokens + MARGIN
        while more := file.read(min(size, MAX_CHARACTERS + 1) - len(text)):
            text += more
            if len(text) > MAX_CHARACTERS:
                raise InputError(f"{path}: past the limit of 256 MiB that is read of a text")
            shorter, tokens = tokens, self.encode(text)
            if len(shorter) > max_tokens and shorter[:max_tokens] == tokens[:max_tokens]:
                break
            size = size + MARGIN if len(tokens) > max_tokens else 2 * size
        return tokens

    def _records(self, path: str, file: TextIO) -> Iterator[Passage]:
        for number, line in enumerate(file, 1):
            place = f"{path}: line {number}"
            if line.isspace():
                continue
            if not _is_record(line):
                raise InputError(f'{place}: it is not JSON with a "text", or a list of "messages"')
            record = json.loads(line)
            is_chat = isinstance(record.get("messages"), list)
            if record["messages" if is_chat else "text"]:
                with blaming(place, "transformers cannot tokenize it"):
                    tokens = self.encode(self.render(record) if is_chat else record["text"])
                    target = record.get("target")
                    answer = self.encode(target) if isinstance(target, str) else None
                yield Passage(tokens, is_chat, answer, record)

    def render(self, record: dict[str, Any], asks_for_reply: bool = False) -> str:
        extras = {key: record[key] for key in ("tools", "documents") if key in record}
        return str(
            self._tokenizer.apply_chat_template(
                record["messages"], tokenize=False, add_generation_prompt=asks_for_reply, **extras
            )
        )
