"""Fetches from the Hugging Face Hub the files that requant would read."""

import json
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from requant._errors import InputError, UsageError
from requant._library import StrPath

# Those that a conversion copies, and the marks of the formats that are directories.
SIDE_FILES = [
    *("config.json", "*_config.json", "params.json", "manifest.json", "drama.json"),
    *("tokenizer.*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template.*"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "USE_POLICY*"),
]
PACKED_PARTS = ["*.fp16", "*.mags", "*.signs", "*.scales", "*.rmm"]
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DOWNLOADS = 8


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    return [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]


def _unsplit(file: str) -> str:
    """What the parts of a split GGUF have in common."""
    return re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "", file)


def _choose_gguf(name: str, files: list[str], chosen: str | None) -> list[str]:
    ggufs = sorted(_matching(files, "*.gguf"))
    models = [file for file in ggufs if "mmproj" not in file.lower()] or ggufs
    first_parts = sorted({_unsplit(file): file for file in reversed(models)}.values())
    if not ggufs:
        raise InputError(f"{name}: it holds no safetensors or GGUF weights")
    if chosen not in ggufs and (chosen or len(first_parts) > 1):
        raise UsageError(f"{name}: give requant.fetch one as `file`: {', '.join(first_parts)}")
    return [file for file in ggufs if _unsplit(file) == _unsplit(chosen or first_parts[0])]


def _choose_weights(files: list[str], download: Callable[[str], str]) -> list[str]:
    """In the order in which the library looks for them."""
    if "manifest.json" in files or "drama.json" in files:
        return _matching(files, "*.safetensors", *PACKED_PARTS)
    indexes = _matching(files, "*.safetensors.index.json")
    if INDEX not in files and (SINGLE in files or len(indexes) != 1):
        return [SINGLE] if SINGLE in files else _matching(files, "*.safetensors")
    index = INDEX if INDEX in files else indexes[0]
    try:
        shards = json.loads(Path(download(index)).read_bytes())["weight_map"].values()
        return [index, *{shard.removeprefix("./") for shard in shards}.intersection(files)]
    except (ValueError, LookupError, TypeError, AttributeError):
        return [index]  # the library says what is wrong with it


def fetch(name: str, *, revision: str | None = None, file: str | None = None) -> Path:
    """Downloads "org/name" into the Hugging Face cache, and returns its path there.

    `file` chooses among a repository's GGUF files. Without a network the cache answers alone.
    """
    import huggingface_hub as hub  # only when it is needed, since it is slow to load

    try:
        listing = hub.list_repo_files(name, revision=revision)
    except Exception as error:  # the hub's own, and those of whichever HTTP client it has
        if not (path := _cached(name, revision, error) / (file or "")).exists():
            raise InputError(
                f"{name}: {file} is not in the cache, nor can it be fetched"
            ) from error
        return path
    top = [each for each in listing if "/" not in each]
    try:
        weights = (
            []
            if file
            else _choose_weights(top, lambda f: hub.hf_hub_download(name, f, revision=revision))
        )
        ggufs = [] if weights else _choose_gguf(name, listing, file)
        snapshot = _download(name, revision, ggufs or _matching(top, *SIDE_FILES) + weights)
    except OSError as error:
        raise InputError(f"{name}: cannot fetch it: {error}") from error
    return snapshot / ggufs[0] if ggufs else snapshot


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    """File by file, since snapshot_download lists a commit, and some mirrors list only branches."""
    import huggingface_hub as hub

    first = Path(hub.hf_hub_download(name, files[0], revision=revision))
    snapshot = first.parents[files[0].count("/")]
    commit = snapshot.name  # the branch may move meanwhile
    with ThreadPoolExecutor(DOWNLOADS) as pool:
        list(pool.map(lambda file: hub.hf_hub_download(name, file, revision=commit), files[1:]))
    return snapshot


def _cached(name: str, revision: str | None, reason: Exception) -> Path:
    import huggingface_hub as hub

    try:
        # The library names any file that it misses.
        found = hub.snapshot_download(
            name, revision=revision, allow_patterns=[], local_files_only=True
        )
    except (OSError, ValueError):
        why = " ".join(str(reason).split())
        message = f"{name}: no such file or directory, and the Hub does not give it: {why}"
        raise InputError(message) from reason
    return Path(found)


def locate(source: StrPath) -> StrPath:
    """Fetches a string of the form "org/name", unless there is such a path."""
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source, re.ASCII):
        return source if os.path.lexists(source) else fetch(source)
    return source
