"""Finds a model's folder: on disk, or as a copy of the hub's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ..files import PathLike
from ..text import one_line
from .layout import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
FOR_LOADING = "*.json", "*.safetensors"
_NOT_LOADED = "*/*", "*.fp16*", "consolidated*"


def fetch(name: PathLike, patterns: Sequence[str] | None = FOR_LOADING, without: Sequence[str] = _NOT_LOADED) -> Path:
    """Only a string that names nothing on disk is looked up on the hub."""
    if Path(name).exists() or not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
        return Path(name)
    try:
        from huggingface_hub import snapshot_download

        wanted = None if patterns is None else list(patterns)
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=list(without)))
    except Exception as error:  # the hub's client has many
        raise CheckpointError(f"{name} is no folder, and the hub does not give it ({one_line(error)}).") from error
