"""The report as one HTML page. It has no script, and its policy forbids loading anything."""

from __future__ import annotations

import math
from html import escape

import numpy as np

from . import advice, pictures
from .advice import counted, figure, percent
from .pictures import DIVERGING, SEQUENTIAL, Palette
from .records import GRAD_OUTPUT, INPUT, OUTPUT, WEIGHT, WEIGHTED_GRAD, Record, repair_rate, totals, worst_first
from .style import STYLE

CURVES, BARS = 6, 12
_MAP_HEIGHT, _LABEL_HEIGHT, _LABEL_LENGTH = 960, 16, 44
_OCTAVES = 3  # on each side of a layer's median, before the colours saturate
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _name(record: Record, length: int) -> str:
    """Cut at the front, where names are most alike."""
    short = record.name if len(record.name) <= length else "…" + record.name[1 - length :]
    return f'<code title="{escape(record.name)}">{escape(short)}</code>'


def _tiles(records: list[Record]) -> str:
    sums = totals(records)
    tiles = (
        ("layers", f"{len({record.layer for record in records}):,}", ""),
        ("casts", f"{sums['casts']:,}", ""),
        ("overflows", f"{sums['overflows']:,}", ""),
        ("underflows", f"{sums['underflows']:,}", ""),
        ("stale scales", percent(repair_rate(records)), ""),
        ("non-finite", f"{sums['nonfinite']:,}", advice.BAD if sums["nonfinite"] else ""),
    )
    items = "".join(f'<div class="{level}"><b>{escape(value)}</b>{title}</div>' for title, value, level in tiles)
    return f'<div class="tiles">{items}</div>'


def _findings(records: list[Record]) -> str:
    items = (
        f'<li class="{finding.level}"><b>{escape(finding.fact)}</b> {escape(finding.remedy)}</li>'
        for finding in advice.findings(records)
    )
    return f'<ul class="findings">{"".join(items)}</ul>'


def _legend(kind: str, palette: Palette, *labels: str) -> str:
    bar = f'<i style="background:{pictures.gradient(palette)}"></i>'
    return f'<div class="legend {kind}">{bar}{"".join(f"<span>{label}</span>" for label in labels)}</div>'


def _mark(record: Record) -> str:
    return advice.BAD if record.nonfinite else advice.WARN if record.is_repaired_often else ""


def _map(tensor: str, records: list[Record], steps: int) -> str:
    logs = np.log2([np.fmax.reduce(pictures.binned(record.history, steps), 1) for record in records])
    known = logs[~np.isnan(logs)]
    low, high = (known.min(), max(known.max(), known.min() + 1)) if known.size else (0, 1)
    medians = np.ma.median(np.ma.masked_invalid(logs), axis=1, keepdims=True).filled(0)
    views = (
        ("relative", 0.5 + (logs - medians) / (2 * _OCTAVES), DIVERGING),
        ("absolute", (logs - low) / (high - low), SEQUENTIAL),
    )
    images = "".join(
        f'<img class="{kind}" alt="{kind} amax of each {tensor} by step" src="{pictures.heat_map(shares, palette)}">'
        for kind, shares, palette in views
    )

    def hover(record: Record) -> str:
        facts = f"amax {figure(record.amax)}, {counted(record.repairs, 'repair')}" if record.has_run else "no record"
        return f'<div class="{_mark(record)}" title="{escape(record.name)}&#10;{facts}"></div>'

    legends = _legend("relative", DIVERGING, f"1/{2**_OCTAVES}", "median", f"{2**_OCTAVES}x")
    legends += _legend("absolute", SEQUENTIAL, *(figure(2.0**value) for value in (low, (low + high) / 2, high)))
    axis = f'<div class="axis"><span>{pictures.steps_ago(steps)}</span><span>newest</span></div>'
    return f'<div><h3>{tensor}</h3>{legends}<div class="map">{images}{"".join(map(hover, records))}</div>{axis}</div>'


def _maps(tensors: tuple[str, ...], records: list[Record], steps: int) -> str:
    """Side by side, for tensors that the same layers have."""
    columns = {tensor: [record for record in records if record.tensor == tensor] for tensor in tensors}
    if not (layers := columns[tensors[0]]):
        return ""
    height = min(max(_MAP_HEIGHT // len(layers), 2), 20)
    every = math.ceil(_LABEL_HEIGHT / height)
    labels = "".join(
        f'<div style="top:{(index + 0.5) * height:g}px">{_name(layers[index], _LABEL_LENGTH)}</div>'
        for index in range(0, len(layers), every)
    )
    maps = "".join(_map(tensor, column, steps) for tensor, column in columns.items())
    letters = min(max(len(record.name) for record in records), _LABEL_LENGTH)
    grid = (
        f'<div class="maps" style="--row:{height}px;--letters:{letters}"><div class="names">{labels}</div>{maps}</div>'
    )
    return grid + f"<p>One name in {every} is shown.</p>" * (every > 1)


def _history(records: list[Record]) -> str:
    steps = max(len(record.history) for record in records)
    if not steps:
        return ""
    merged = pictures.binned(records[0].history, steps).shape[1]
    notes = "A row is a layer, in the model's order; point at it for its figures."
    if merged > 1:
        notes += f" A column is the largest of {merged} steps."
    notes += ' Hatching means no record.<br><i class="key warn"></i>frequent repairs <i class="key bad"></i>non-finite'
    switch = (
        '<input type="radio" name="view" id="relative" checked>'
        '<label for="relative">Against each layer\'s median</label>'
        '<input type="radio" name="view" id="absolute"><label for="absolute">Absolute</label>'
    )
    grids = "".join(
        _maps(tensors, records, steps) for tensors in ((INPUT, WEIGHT, GRAD_OUTPUT), (OUTPUT,), (WEIGHTED_GRAD,))
    )
    return f'<section><h2>Amax history</h2><p>{notes}</p>{switch}<div class="wide">{grids}</div></section>'


def _events(record: Record) -> str:
    parts = [
        counted(count, noun)
        for count, noun in ((record.overflows, "overflow"), (record.underflows, "underflow"))
        if count
    ]
    if record.nonfinite:
        parts.append(f"{record.nonfinite:,} non-finite")
    return f"{', '.join(parts) or 'no repair'} in {counted(record.casts, 'cast')}"


def _telling(worst: list[Record]) -> list[Record]:
    """Siblings that share a cast have one curve, and one NaN reaches many tensors; neither may fill every place."""
    distinct: dict[bytes, Record] = {}
    for record in worst:
        if len(record.history):
            distinct.setdefault(record.history.tobytes(), record)
    struck = [record for record in distinct.values() if record.nonfinite]
    others = [record for record in distinct.values() if not record.nonfinite]
    return (struck[: max(2, CURVES - len(others))] + others)[:CURVES]


def _curves(worst: list[Record]) -> str:
    figures = [
        f"<figure><figcaption>{_name(record, _LABEL_LENGTH)}"
        f"<span><b>{record.tensor}</b>: {_events(record)}</span></figcaption>{pictures.curve(record)}</figure>"
        for record in _telling(worst)
    ]
    if not figures:
        return ""
    note = "Amax by step, on a logarithmic axis. The dashed line is the amax that the present scale was chosen for."
    return f'<section><h2>Worst tensors</h2><p>{note}</p><div class="curves">{"".join(figures)}</div></section>'


def _repairs(worst: list[Record]) -> str:
    repaired = sorted((record for record in worst if record.repairs), key=lambda record: -record.repair_rate)
    if not repaired:
        return "<section><h2>Repairs</h2><p>No cast has overflowed or underflowed.</p></section>"

    def line(record: Record) -> str:
        unit = 100 * record.repair_rate / repaired[0].repair_rate / record.repairs
        shares = (("over", record.overflows), ("under", record.underflows))
        bar = "".join(f'<i class="{kind}" style="width:{count * unit:.1f}%"></i>' for kind, count in shares)
        cells = f'<td class="bar"><div>{bar}</div></td><td>{escape(percent(record.repair_rate))}</td>'
        cells += f'<td class="said">{_events(record)}</td>'
        return f"<tr><td>{_name(record, 60)}</td><td>{record.tensor}</td>{cells}</tr>"

    note = 'Casts whose scale was stale: <i class="key over"></i>overflow, <i class="key under"></i>underflow.'
    if len(repaired) > BARS:
        note += f" The worst {BARS} of {len(repaired):,} tensors are shown."
    lines = "".join(map(line, repaired[:BARS]))
    return f'<section><h2>Repairs</h2><p>{note}</p><div class="wide"><table>{lines}</table></div></section>'


def _everything(worst: list[Record]) -> str:
    head = "".join(f"<th>{title}</th>" for title in advice.HEADER)
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in advice.cells(record))}</tr>" for record in worst
    )
    return (
        f"<details><summary>All {counted(len(worst), 'tensor')}, worst first</summary>"
        "<p>Amax is the newest. Swing is the largest amax on record over the median one.</p>"
        f'<div class="wide"><table class="all"><tr>{head}</tr>{body}</table></div></details>'
    )


def page(records: list[Record]) -> str:
    worst = worst_first(records)
    body = _tiles(records), _findings(records), _history(records), _curves(worst), _repairs(worst), _everything(worst)
    return "\n".join([
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f"<title>FP8 health</title><style>{STYLE}</style></head><body><h1>FP8 health</h1>",
        *body,
        "</body></html>\n",
    ])  # fmt: skip
