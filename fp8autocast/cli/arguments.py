"""argparse types for numbers with limits, which the recipes and benchmarks use too."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any


def between(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return kind(text)

    return number


positive = between(int, 1, 10**9)
