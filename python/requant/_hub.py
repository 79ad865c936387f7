"""Fetches from the Hugging Face Hub the files that requant would read."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from requant._errors import InputError
from requant._hub_files import ADAPTER, choose_gguf, choose_side_files, choose_weights
from requant._library import StrPath

DOWNLOADS = 8


def fetch(name: str, *, revision: str | None = None, file: str | None = None) -> Path:
    """Downloads "org/name" into the Hugging Face cache, and returns its path there.

    `file` chooses among a repository's GGUF files. An adapter's base is downloaded too. Without a
    network the cache answers alone.
    """
    path = _fetch_one(name, revision, file)
    _fetch_base(path)
    return path


def _fetch_one(name: str, revision: str | None = None, file: str | None = None) -> Path:
    import huggingface_hub as hub  # only when it is needed, since it is slow to load

    def read(small_file: str) -> bytes:
        return Path(hub.hf_hub_download(name, small_file, revision=revision)).read_bytes()

    try:
        listing = hub.list_repo_files(name, revision=revision)
    except Exception as error:  # the hub's own, and those of whichever HTTP client it has
        if not (path := _cached(name, revision, error) / (file or "")).exists():
            raise InputError(
                f"{name}: {file} is not in the cache, nor can it be fetched"
            ) from error
        return path
    try:
        if not file and (weights := choose_weights(listing, read)):
            files = {*choose_side_files(listing, read), *weights}
            return _download(name, revision, sorted(files, key=lambda each: each in weights))
        ggufs = choose_gguf(name, listing, file)
        return _download(name, revision, ggufs) / ggufs[0]
    except OSError as error:
        raise InputError(f"{name}: cannot fetch it: {error}") from error


def _fetch_base(folder: Path) -> None:
    """Of an adapter that has no model beside it."""
    if [path.name for path in folder.glob("*.safetensors")] != [ADAPTER]:
        return
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        base = config["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        return  # the library says what is wrong with it
    if _is_remote(base):
        _fetch_one(base, config.get("revision"))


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


def _is_remote(source: object) -> bool:
    return (
        isinstance(source, str)
        and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source, re.ASCII))
        and not os.path.lexists(source)
    )


def locate(source: StrPath, *, with_base: bool = True) -> StrPath:
    """Fetches a string of the form "org/name", unless there is such a path.

    An adapter's base is fetched too, unless the caller has one of its own.
    """
    path = _fetch_one(str(source)) if _is_remote(source) else source
    if with_base:
        _fetch_base(Path(path))
    return path
