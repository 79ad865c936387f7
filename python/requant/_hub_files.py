"""Which of a repository's files to fetch. The library chooses exactly, among a few more."""

import json
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from posixpath import dirname, normpath

from requant._errors import InputError, UsageError

Read = Callable[[str], bytes]

SIDE_FILES = [
    *("*.json", "*.txt", "*.jinja", "*.metadata", "tokenizer.*", "vocab.*", "chat_template.*"),
    "README.md",  # a GGUF takes the licence from it
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes"),
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "*NOTICE*", "[Nn]otice*", "*USE_POLICY*", "*COPYING*"),
    *("codec.safetensors", "attention_mask.safetensors", "adapter.*.safetensors", "adapter.*.bin"),
    *("codec.pth", "spk_dict.pt", "colbert_linear.pt", "sparse_linear.pt", "model_head.pkl"),
]
# Loaders enter these, and the folders that modules.json names.
FOLDERS = [
    *("additional_chat_templates/*", "custom_generate/*", "*_tokenizer/*"),
    *("language_model/*", "speaker_embeddings/*"),
]
# At the top, the model's weights in any format. Of these, only the chosen ones are fetched.
WEIGHTS = [
    *("*.index.json", "*.gguf", "model*.safetensors", "consolidated*", "adapter_model.*"),
    *("pytorch_model*", "tf_model*", "flax_model*"),
]
PACKED_PARTS = ["*.fp16", "*.mags", "*.signs", "*.scales", "*.rmm"]
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
ADAPTER = "adapter_model.safetensors"


def _matches(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    return [file for file in files if _matches(file, patterns)]


def _unsplit(file: str) -> str:
    """What the parts of a split GGUF have in common."""
    return re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "", file)


def choose_gguf(name: str, files: list[str], chosen: str | None) -> list[str]:
    ggufs = sorted(_matching(files, "*.gguf"))
    models = [file for file in ggufs if "mmproj" not in file.lower()] or ggufs
    first_parts = sorted({_unsplit(file): file for file in reversed(models)}.values())
    if not ggufs:
        raise InputError(f"{name}: it holds no safetensors or GGUF weights")
    if chosen not in ggufs and (chosen or len(first_parts) > 1):
        raise UsageError(f"{name}: give requant.fetch one as `file`: {', '.join(first_parts)}")
    return [file for file in ggufs if _unsplit(file) == _unsplit(chosen or first_parts[0])]


def _choose_base(files: list[str], read: Read) -> list[str]:
    """In the order in which the library looks for them."""
    if "manifest.json" in files or "drama.json" in files:
        return _matching(files, "*.safetensors", *PACKED_PARTS)
    if SINGLE in files:
        return [SINGLE]
    indexes = [INDEX] if INDEX in files else _matching(files, "*.safetensors.index.json")
    if len(indexes) != 1:
        return _matching(files, "*.safetensors")
    try:
        shards = json.loads(read(indexes[0]))["weight_map"].values()
        return [*indexes, *{shard.removeprefix("./") for shard in shards}.intersection(files)]
    except (ValueError, LookupError, TypeError, AttributeError):
        return indexes  # the library says what is wrong with it


def choose_weights(files: list[str], read: Read) -> list[str]:
    top = [file for file in files if "/" not in file and file != ADAPTER]
    return _choose_base(top, read) + _matching(files, ADAPTER)


def _module_folders(files: list[str], read: Read) -> tuple[str, ...]:
    try:
        modules = json.loads(read("modules.json")) if "modules.json" in files else []
        return tuple(normpath(module["path"]) + "/" for module in modules)
    except (ValueError, LookupError, TypeError):
        return ()  # the library says what is wrong with it


def _quoted_names(texts: Iterable[bytes]) -> set[str]:
    """Each word that a quote ends, as the library finds them."""
    words = (word for text in texts for word in re.findall(rb"""[\w./-]+["']?""", text))
    return {word[:-1].decode().lstrip("./") for word in words if word.endswith((b'"', b"'"))}


def choose_side_files(files: list[str], read: Read) -> list[str]:
    files = [file for file in files if "/." not in f"/{file}"]
    modules = _module_folders(files, read)
    code = _matching(files, "*.py")
    configs = [file for file in _matching(files, "*config.json") if code and "/" not in file]
    quoted = _quoted_names(map(read, code + configs))

    def is_needed(file: str) -> bool:
        if "/" not in file:
            return not _matches(file, WEIGHTS) and (file in quoted or _matches(file, SIDE_FILES))
        if file.endswith("/pytorch_model.bin") and f"{dirname(file)}/{SINGLE}" in files:
            return False
        return file in quoted or file.startswith(modules) or _matches(file, FOLDERS)

    return code + [file for file in files if is_needed(file)]
