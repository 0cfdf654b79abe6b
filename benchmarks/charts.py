"""The docs' bar charts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tables import Report, Rows


class Series(NamedTuple):
    label: str
    contenders: Sequence[str]
    colour: str


class Bar(NamedTuple):
    length: float
    text: str


Panel = Callable[[Rows, Series], Bar | None]


def bar_chart(
    report: Report,
    path: Path,
    title: str,
    labels: Mapping[str, str],
    series: Sequence[Series],
    panels: Mapping[str, Panel],
) -> None:
    """A group of bars for each workload, in each panel. The first panel says which series a workload has."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    workloads, first = report["workloads"], next(iter(panels.values()))
    groups = {name: [one for one in series if first(rows, one)] for name, rows in workloads.items()}
    places = [place for name, group in groups.items() for place in (*((name, one) for one in group), None)]
    middles = [places.index((name, group[0])) + (len(group) - 1) / 2 for name, group in groups.items() if group]
    figure = Figure(figsize=(10, 1.5 + 0.17 * len(places)), layout="constrained")
    for axes, (heading, panel) in zip(
        figure.subplots(1, len(panels), sharex=True, sharey=True), panels.items(), strict=True
    ):
        for at, place in enumerate(places):
            if place and (bar := panel(workloads[place[0]], place[1])):
                axes.bar_label(axes.barh(at, bar.length, 0.9, color=place[1].colour), [bar.text], padding=3, fontsize=8)
        axes.set(xticks=[], ylim=(len(places) - 1, -1))
        axes.set_yticks(middles, [labels.get(name, name) for name, group in groups.items() if group], fontsize=9)
        axes.margins(x=0.15)
        axes.tick_params(axis="y", length=0)
        axes.set_title(heading, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    keys = [Patch(color=one.colour, label=one.label) for one in series]
    figure.legend(handles=keys, loc="outside lower center", ncols=(len(keys) + 1) // 2, frameon=False, fontsize=9)
    figure.suptitle(f"{title} on {report['device']}", x=0.01, ha="left", fontweight="bold")
    figure.savefig(path, dpi=120)
