"""Checks that no include runs upward, and that only model/families/ names a family.

The C, C++ and CUDA sources are given by their paths from the top of the repository.
"""

import argparse
import fnmatch
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# A folder includes only from itself and from those before it.
LAYERS = [
    "include",
    "base",
    "quant",
    "model",
    "formats",
    "text",
    "runtime",
    "verify",
    "convert",
    "serve",
    "api",
    "tools",
]
# These may include and name anything, and no layer includes them.
OUTSIDE = ["bench", "fixtures", "tests"]

FAMILIES = Path("model/families")
# The strings, by file, that are spelt like a family and mean something else.
EXCEPTIONS = {
    # GGUF calls each kind of tokenizer after a model that had it, whichever family uses it now.
    "formats/gguf/pre_tokenizers.c": r".*",
    "formats/gguf/tokenizer.c": r"gpt2|llama",
    "formats/gguf/vocabulary.c": r"gpt2|llama",
    "convert/export/gguf_tokenizer.c": r"gpt2|llama",
}

# Comments and characters are matched only so that a quote in them starts no string.
LEXEME = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | '(?:\\.|[^'\\\n])*'
    | \#[ \t]*include[ \t]*["<](?P<header>[^">\n]*)[">]
    | "(?P<string>(?:\\.|[^"\\\n])*)" """,
    re.DOTALL | re.VERBOSE,
)
MODEL_CLASS = re.compile(r"[A-Z].*(ForCausalLM|ForConditionalGeneration|LMHeadModel)")
GLOB_WITH_A_STEM = re.compile(r"[a-z]{3}.*[*?[].*")

Faults = Iterator[tuple[int, str]]


def lexemes(path: Path, kind: str) -> Iterator[tuple[int, str]]:
    """The line and text of each header or string."""
    source = path.read_text(encoding="utf-8")
    for match in LEXEME.finditer(source):
        if match[kind]:
            yield source.count("\n", 0, match.start()) + 1, match[kind]


def upward_includes(path: Path) -> Faults:
    own = path.parts[0]
    if own not in LAYERS:
        yield 1, f"{own} has no place among the layers"
        return
    later = LAYERS[LAYERS.index(own) + 1 :] + OUTSIDE
    for line, header in lexemes(path, "header"):
        target = os.path.normpath(path.parent / header) if header.startswith(".") else header
        folder = Path(target).parts[0]
        if folder in later:
            yield line, f"{own}/ may not include from {folder}/"


@cache
def model_types() -> list[str]:
    # Imported here, since it takes seconds and a source may have no string.
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return list(CONFIG_MAPPING_NAMES)


def names_a_family(text: str) -> bool:
    """A model type, a glob over some, or a model's class. "llama3", a kind of rope, is none."""
    if GLOB_WITH_A_STEM.fullmatch(text) and fnmatch.filter(model_types(), text):
        return True
    return text in model_types() or bool(MODEL_CLASS.fullmatch(text))


def family_names(path: Path) -> Faults:
    if path.is_relative_to(FAMILIES):
        return
    allowed = EXCEPTIONS.get(path.as_posix(), "")
    for line, text in lexemes(path, "string"):
        if names_a_family(text) and not re.fullmatch(allowed, text):
            yield line, f'"{text}" names a family outside {FAMILIES}/'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    faults = [
        f"{path}:{line}: {message}"
        for path in parser.parse_args().sources
        if path.parts[0] not in OUTSIDE
        for check in (upward_includes, family_names)
        for line, message in check(path)
    ]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
