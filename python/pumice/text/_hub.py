"""Finds a model on this machine, or fetches the files that it needs from the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from pumice._errors import Error, InputError, ModelError, UnsupportedError
from pumice._loading import load
from pumice.text import _folder
from pumice.text._extra import needing_the_extra

# The repository, and then perhaps which of its GGUF files.
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+)|/(.+\.gguf))?", re.ASCII)
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_USUAL_TYPE = "Q4_K_M"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SECONDS_TO_ANSWER = 10


def _choose_gguf(owner: str, files: Collection[str], wanted: str | None) -> list[str]:
    """The files of one model: by its file's name, or by the type that the name ends in."""
    # A model that sees images has its encoder in a file beside it.
    models = {
        _SHARD.sub(".gguf", name): name
        for name in sorted(files, reverse=True)
        if name.endswith(".gguf") and "mmproj" not in name.lower()
    }
    if not models:
        raise UnsupportedError(
            f"{owner} has no GGUF file" + ("" if wanted else ", and no config.json with safetensors")
        )
    if wanted is None and len(models) == 1:
        matches = [*models]
    else:
        ending = re.escape(_SHARD.sub("", wanted or _USUAL_TYPE).removesuffix(".gguf"))
        named = [name for name in models if re.fullmatch(rf"(.*/)?{ending}\.gguf", name, re.IGNORECASE)]
        matches = named or [name for name in models if re.search(rf"[-._]{ending}\.gguf$", name, re.IGNORECASE)]
    if len(matches) != 1:
        choices = ", ".join(sorted(matches or models))
        raise ModelError(f"{owner} has {len(matches)} files for {wanted or _USUAL_TYPE}; name one of these: {choices}")
    first = models[matches[0]]
    if shard := _SHARD.search(first):
        return [f"{first[: shard.start()]}-{index + 1:05}-of-{shard[2]}.gguf" for index in range(int(shard[2]) or 1)]
    return [first]


def _gather(owner: str, files: Collection[str], wanted: str | None, fetch: Callable[[str], Path]) -> Path:
    """Fetches those of `files` that one model needs, and gives the path to load."""
    if wanted or "config.json" not in files or not (_WEIGHTS in files or _INDEX in files):
        first, *_ = map(fetch, _choose_gguf(owner, files, wanted))
        return first
    # The weights come last, so that a download that was interrupted is never taken for a whole one.
    folder, *_ = (fetch(name).parent for name in _folder.FILES if name in files)
    if not ((folder / _WEIGHTS).exists() or (folder / _INDEX).exists()):
        # An UnsupportedError comes before the complaint that there are no weights, and saves their download.
        with contextlib.suppress(ModelError):
            load(folder, "cpu")
    shards = [_WEIGHTS] if _WEIGHTS in files else _folder.read_json(fetch(_INDEX)).get("weight_map", {}).values()
    for name in sorted(set(shards)):
        fetch(name)
    return folder


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _explanation(repository: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return f"{repository} is gated: accept its terms on the Hugging Face Hub, and log in with `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"{repository} is neither a file or folder here nor a model on the Hugging Face Hub "
            "(for a private one, log in with `hf auth login`)"
        )
    return f"{repository} is no file or folder here, and cannot be downloaded from the Hugging Face Hub: {error}"


def _download(repository: str, wanted: str | None) -> Path:
    with needing_the_extra():
        import huggingface_hub as hub  # slow to import, and a local model does without it

    try:
        cached = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        cached = None

    def from_cache(name: str) -> Path:
        if cached is None or not (cached / name).exists():
            raise ModelError(f"{name} is not in the cache")
        return cached / name

    def from_hub(name: str) -> Path:
        if name not in files:
            raise ModelError(f"{repository} needs the file {name!r}, but does not have it")
        if cached is not None and cached.name == info.sha and (cached / name).exists():
            return cached / name
        return Path(hub.hf_hub_download(repository, name))

    # Each version of the client has its own HTTP library, with exceptions of its own.
    try:
        info = hub.model_info(repository, timeout=_SECONDS_TO_ANSWER)
        files = {file.rfilename for file in info.siblings or ()}
        return _gather(repository, files, wanted, from_hub)
    except Error:
        raise
    except Exception as error:
        try:
            return _gather(repository, _files_in(cached) if cached else [], wanted, from_cache)
        except Error:
            raise ModelError(_explanation(repository, error)) from error


def locate(source: str | os.PathLike[str]) -> Path:
    """The GGUF file or the folder that `source` stands for."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a language model is loaded from a path or a name, not from a {type(source).__name__}")
    text = os.path.expanduser(source)
    path = Path(text)
    if text and os.path.exists(text):
        is_only_gguf = path.is_dir() and not (path / "config.json").exists() and any(path.glob("*.gguf"))
        return path / _choose_gguf(text, os.listdir(path), None)[0] if is_only_gguf else path
    name = _NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or name[1].endswith(".gguf"):
        raise ModelError(f"there is no file or folder {text!r}; a model on the Hugging Face Hub is named as owner/name")
    return _download(name[1], name[2] or name[3])
