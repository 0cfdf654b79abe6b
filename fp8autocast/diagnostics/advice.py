"""The report's words, which the terminal and the page share."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from .records import FREQUENT_RATE, GRAD_OUTPUT, INPUT, WEIGHTED_GRAD, Record, repair_rate, totals, worst_first

BAD, WARN, NOTE, GOOD = "bad", "warn", "note", "good"
OUTLIER_FACTOR, SPIKE_FACTOR = 100, 1000
HEADER = "layer", "tensor", "amax", "scale", "swing", "casts", "overflows", "underflows", "non-finite", "stale"


class Finding(NamedTuple):
    level: str
    fact: str
    remedy: str


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.3g}"


def cells(record: Record) -> tuple[str, ...]:
    if not record.has_run:
        return record.name, record.tensor, "-", "-", "-", "0", "0", "0", "0", "-"
    counts = (f"{count:,}" for count in (record.casts, record.overflows, record.underflows, record.nonfinite))
    sizes = figure(record.amax), figure(record.scale), f"{figure(record.swing)}x"
    return record.name, record.tensor, *sizes, *counts, percent(record.repair_rate)


def headline(records: list[Record]) -> str:
    sums, layers = totals(records), len({record.layer for record in records})
    return (
        f"{counted(layers, 'layer')}, {counted(sums['casts'], 'cast')}: {counted(sums['overflows'], 'overflow')} and "
        f"{counted(sums['underflows'], 'underflow')} ({percent(repair_rate(records))}), "
        f"{sums['nonfinite']:,} non-finite."
    )


def _where(record: Record) -> str:
    return f"the {record.tensor} of {record.name}"


def _nonfinite(records: list[Record]) -> Finding | None:
    struck = [record for record in records if record.nonfinite]
    if not struck:
        return None
    fact = f"NaN or infinity reached {counted(len(struck), 'tensor')}"
    if forward := [record for record in struck if record.tensor not in (GRAD_OUTPUT, WEIGHTED_GRAD)]:
        remedy = (
            "It was there before the cast, and was passed on so that loss checks see it. "
            "Look at the data and the ops ahead of that layer, and at the learning rate."
        )
        return Finding(BAD, f"{fact}; the first in the model's order is {_where(forward[0])}.", remedy)
    remedy = (
        "With float16 and GradScaler a few are expected, and those steps were skipped. "
        "Otherwise look at the loss and the ops after that layer."
    )
    return Finding(BAD, f"{fact}, all gradients; the nearest to the loss is {_where(struck[-1])}.", remedy)


def _frequent(records: list[Record], overflowing: bool) -> Finding | None:
    often = [
        record
        for record in records
        if record.is_repaired_often and (record.overflows >= record.underflows) == overflowing
    ]
    if not often:
        return None
    worst = worst_first(often)[0]
    fault = "outgrew the scale" if overflowing else "fell far below the scale"
    fact = (
        f"{counted(len(often), 'tensor')} {fault} in over {FREQUENT_RATE:.0%} of casts; "
        f"the worst is {_where(worst)}, at {percent(worst.repair_rate)}."
    )
    if overflowing:
        remedy = (
            'If it goes on after warm-up, try DelayedScaling(margin=1), or a longer history with the "max" algorithm.'
        )
    else:
        remedy = (
            "An earlier, larger amax or a margin holds the scale down. Try a shorter amax_history_len, "
            'or set_recipe(model, LAYER, "tensorwise") for the worst layers.'
        )
    return Finding(WARN, fact, remedy)


def _repairs(records: list[Record]) -> Finding | None:
    if not any(record.repairs for record in records):
        return None
    remedy = "That costs one more cast, and loses nothing. Only under guard=False would values be clipped or lost."
    return Finding(NOTE, "The guard repairs each overflow and underflow.", remedy)


def _outliers(records: list[Record]) -> Finding | None:
    inputs = [record for record in records if record.tensor == INPUT and record.median]
    typical = statistics.median_low([record.median for record in inputs] or [0])
    large = [record for record in inputs if record.median > OUTLIER_FACTOR * typical]
    if not large:
        return None
    worst = max(large, key=lambda record: record.median)
    fact = (
        f"The input of {counted(len(large), 'layer')} is over {OUTLIER_FACTOR}x the typical amax of {figure(typical)}; "
        f"the largest is that of {worst.name}, at {figure(worst.median)}."
    )
    remedy = 'Beside outliers, small values lose precision; set_recipe(model, LAYER, "rowwise") scales each token.'
    return Finding(NOTE, fact, remedy)


def _spikes(records: list[Record]) -> Finding | None:
    spiked = [record for record in records if record.swing > SPIKE_FACTOR]
    if not spiked:
        return None
    worst = max(spiked, key=lambda record: record.swing)
    fact = (
        f"The amax of {counted(len(spiked), 'tensor')} has been over {SPIKE_FACTOR:,}x its median; "
        f"the largest swing is that of {_where(worst)}, at {figure(worst.swing)}x."
    )
    remedy = (
        "Look at the batch and the loss of that step. "
        "The scale stays low until that amax leaves the history, which a shorter amax_history_len hastens."
    )
    return Finding(NOTE, fact, remedy)


def _idle(records: list[Record]) -> Finding | None:
    ran = {record.layer for record in records if record.has_run}
    idle = [record for record in records if record.tensor == INPUT and record.layer not in ran]
    if not idle:
        return None
    remedy = (
        "A layer records when it runs inside fp8_autocast under DelayedScaling with gradients on, or while calibrating."
    )
    if not ran:
        return Finding(NOTE, "Nothing has been recorded, so there is nothing to judge.", remedy)
    return Finding(NOTE, f"{counted(len(idle), 'layer')} recorded nothing; the first is {idle[0].name}.", remedy)


def findings(records: list[Record]) -> list[Finding]:
    """Gravest first."""
    faults = [
        finding for finding in (_nonfinite(records), _frequent(records, True), _frequent(records, False)) if finding
    ]
    if not faults and any(record.casts for record in records):
        faults = [Finding(GOOD, "Healthy: no NaN or infinity, and no tensor's scale was often stale.", "")]
    return faults + [
        finding for finding in (_repairs(records), _outliers(records), _spikes(records), _idle(records)) if finding
    ]
