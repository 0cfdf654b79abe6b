"""The page's heat maps, as PNG, and its curves, as SVG."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from .advice import figure
from .records import Record

Palette = Sequence[tuple[int, int, int]]
DIVERGING: Palette = ((24, 70, 140), (112, 164, 210), (243, 241, 236), (238, 146, 84), (165, 24, 32))
SEQUENTIAL: Palette = ((252, 246, 205), (150, 212, 170), (52, 160, 180), (38, 88, 160), (24, 22, 78))
MAX_COLUMNS = 256  # no wider than the page draws a map, so that no spike falls between two pixels
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 150, 48, 8, 8, 20


def binned(history: np.ndarray, steps: int) -> np.ndarray:
    """[columns, steps in each], aligned at the newest of `steps`; NaN before the history begins."""
    size = math.ceil(steps / MAX_COLUMNS)
    padded = np.full(math.ceil(steps / size) * size, np.nan)
    padded[len(padded) - len(history) :] = history
    return padded.reshape(-1, size)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def heat_map(shares: np.ndarray, palette: Palette) -> str:
    """A data URL with a pixel for each value from 0 to 1. NaN is transparent."""
    colours = np.stack([np.interp(np.linspace(0, len(palette) - 1, 65), range(len(palette)), channel)
                        for channel in zip(*palette, strict=True)], 1)  # fmt: skip
    pixels = np.where(np.isnan(shares), 0, 1 + np.rint(shares.clip(0, 1) * 64)).astype(np.uint8)
    chunks = (
        (b"IHDR", struct.pack(">IIBBBBB", *pixels.shape[::-1], 8, 3, 0, 0, 0)),
        (b"PLTE", bytes(3) + colours.round().astype(np.uint8).tobytes()),
        (b"tRNS", b"\0"),
        (b"IDAT", zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())),  # each line starts with its filter, 0
        (b"IEND", b""),
    )
    return (
        "data:image/png;base64,"
        + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(*chunk) for chunk in chunks)).decode()
    )


def gradient(palette: Palette) -> str:
    return f"linear-gradient(90deg,{','.join(f'rgb{colour}' for colour in palette)})"


def _ticks(low: float, high: float) -> list[float]:
    """Up to five round values between two base-10 logarithms."""
    decades = range(math.floor(low), math.ceil(high) + 1)
    for digits in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 4, 6, 8)):
        ticks = [
            digit * 10.0**power for power in decades for digit in digits if low <= math.log10(digit) + power <= high
        ]
        if len(ticks) >= 3:
            break
    return ticks[:: math.ceil(len(ticks) / 5)]


def curve(record: Record) -> str:
    """The amax by step on a logarithmic axis, with the amax that the present scale was chosen for."""
    steps = len(record.history)
    logs = np.log10([*record.history, record.covered or record.amax])
    margin = max(0.06 * np.ptp(logs), (0.5 - np.ptp(logs)) / 2)
    low, high, right = logs.min() - margin, logs.max() + margin, _WIDTH - _RIGHT

    def height(value: float) -> float:
        return round(_TOP + (high - math.log10(value)) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def level(value: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {height(value)}H{right}"/>'

    parts = []
    for tick in _ticks(low, high):
        parts += [
            level(tick, "grid"),
            f'<text x="{_LEFT - 6}" y="{height(tick) + 3.5}" class="end">{figure(tick)}</text>',
        ]
    if record.covered:
        parts.append(level(record.covered, "covered"))
    bins = binned(record.history, steps).repeat(2 if steps == 1 else 1, axis=0)
    extremes = zip(np.linspace(_LEFT, right, len(bins)), np.fmin.reduce(bins, 1), np.fmax.reduce(bins, 1), strict=True)
    points = dict.fromkeys(f"{x:.1f},{height(value)}" for x, *values in extremes for value in values)
    parts.append(f'<polyline points="{" ".join(points)}"/>')
    parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">{steps_ago(steps)}</text>')
    parts.append(f'<text x="{right}" y="{_HEIGHT - 4}" class="end">newest</text>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="amax by step">{"".join(parts)}</svg>'


def steps_ago(steps: int) -> str:
    return f"{steps - 1:,} step{'s' * (steps != 2)} earlier" if steps > 1 else ""
