"""The profiler's choices, and their checks."""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection
from pathlib import Path

from ..errors import FP8Error
from ..files import PathLike

SIDES = ("bf16", "fp8", "both")
TRAIN, FORWARD = "train", "forward"
CAST_MODES = ("cast", "cast_both", "cast_mx")
MODES = (TRAIN, FORWARD, *CAST_MODES)
ROUNDS, TURN_SECONDS = 5, 0.3
MAX_ROUNDS, MAX_TURN_SECONDS = 1000, 60


class ProfileError(FP8Error, ValueError):
    """The profiler cannot measure what it was asked to."""


def require(holds: object, name: str, value: object, remedy: str) -> None:
    if not holds:
        raise ProfileError(f"{name}={value!r} is not valid; {remedy}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(isinstance(value, str) and value in choices, name, value, f"pass one of {', '.join(choices)}")


def require_count(name: str, value: object, most: int) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(whole and 1 <= int(value) <= most, name, value, f"pass an integer from 1 to {most}")  # type: ignore[call-overload]


def require_timing(rounds: int, seconds: float) -> None:
    require_count("rounds", rounds, MAX_ROUNDS)
    in_range = isinstance(seconds, numbers.Real) and 0 <= seconds <= MAX_TURN_SECONDS
    require(in_range, "seconds", seconds, f"pass a number from 0 to {MAX_TURN_SECONDS}")


def output_folder(name: str, path: PathLike | None) -> Path | None:
    """Creates the folder now, so that a bad path fails before the measuring and not after."""
    if path is None:
        return None
    require(isinstance(path, (str, os.PathLike)), name, path, "pass the name of a folder")
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ProfileError(f"Cannot create the folder {path}: {error.strerror}. Pass another path.") from error
    require(os.access(path, os.W_OK), name, os.fspath(path), "pass a folder that can be written to")
    return Path(path)
