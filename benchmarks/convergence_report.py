"""The table and the chart, from the results of convergence.py."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import fmean
from typing import Any

VARIANTS = {
    "bf16": "bf16",
    "delayed": "FP8",
    "unguarded": "FP8, guard=False",
    "low_memory": "FP8, low_memory",
    "fuse_loss": "FP8 with the fused loss",
    "tensorwise": "FP8, tensorwise",
}
COLOURS = dict(zip(VARIANTS, ("#222222", "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7"), strict=True))
Run = dict[str, Any]


def grouped(results: dict[str, Any], shocks: bool) -> dict[str, dict[int, Run]]:
    """By variant, then seed."""
    groups: dict[str, dict[int, Run]] = {}
    for run in results["runs"]:
        if run["shocks"] == shocks:
            groups.setdefault(run["variant"], {})[run["seed"]] = run
    return groups


def gap(runs: dict[int, Run], baseline: dict[int, Run], field: str) -> str:
    """Of the means, over the seeds that both finished."""
    seeds = [seed for seed in runs if seed in baseline and runs[seed][field] is not None]
    if not seeds or runs is baseline:
        return ""
    return f"{sum(runs[seed][field] for seed in seeds) / sum(baseline[seed]['loss'] for seed in seeds) - 1:+.2%}"


def stale_share(runs: dict[int, Run]) -> str:
    counts = [one for run in runs.values() for one in run["after_warm_up"].values()]
    casts = sum(one["casts"] for one in counts)
    return f"{sum(one['overflows'] + one['underflows'] for one in counts) / casts:.2%}" if casts else ""


def spread(losses: list[float]) -> str:
    if len(losses) < 2:
        return ""
    mean = fmean(losses)
    return f"{math.sqrt(sum((loss - mean) ** 2 for loss in losses) / (len(losses) - 1)) / mean:.2%}"


def markdown(results: dict[str, Any]) -> str:
    header = "Held-out loss", "By seed", "Spread (s.d.)", "Against bf16", "Evaluated in FP8", "Stale casts"
    rows = [("Variant", *header), ("---",) * 7]
    for shocks in (False, True):
        groups = grouped(results, shocks)
        for variant, runs in groups.items():
            losses = [run["loss"] for run in runs.values()]
            gaps = [gap(runs, groups.get("bf16", {}), field) for field in ("loss", "loss_in_fp8")]
            name, each = VARIANTS[variant] + ", with shocks" * shocks, ", ".join(f"{loss:.4f}" for loss in losses)
            rows.append((name, f"{fmean(losses):.4f}", each, spread(losses), *gaps, stale_share(runs)))
    command = f"`{results['machine']['command']}`: " if results["runs"] else ""
    lines = [command + caption(results), "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    for one in results["missing"]:
        lines.append(f"Missing: {one['variant']}, seed {one['seed']}{', shocks' * one['shocks']}: {one['reason']}")
    return "\n".join(lines).rstrip()


def caption(results: dict[str, Any]) -> str:
    if not results["runs"]:
        return "No run finished."
    settings, machine = results["settings"], results["machine"]
    tokens = settings["steps"] * settings["batch"] * settings["context"]
    kind = f"Mixture of {settings['experts']} experts and" if settings.get("experts") else "Llama of"
    return (
        f"{kind} {results['runs'][0]['weights'] / 1e6:.1f}M weights, {settings['steps']:,} steps, "
        f"{tokens / 1e6:.1f}M tokens a run; {machine['device']}, torch {machine['torch']}, "
        f"{machine['backend']} back end."
    )


def _draw_curves(axes: Any, groups: dict[str, dict[int, Run]]) -> None:
    for variant, runs in groups.items():
        steps, *_ = zip(*next(iter(runs.values()))["held_out_curve"], strict=True)
        points = zip(*(run["held_out_curve"] for run in runs.values()), strict=True)
        means = [fmean(loss for _, loss in point) for point in points]
        axes.plot(steps, means, color=COLOURS[variant], label=VARIANTS[variant], linewidth=1.2)
    axes.set(title="Loss on an eighth of the held-out text, mean of seeds", xlabel="step", ylabel="nats per byte")


def _draw_shocks(axes: Any, groups: dict[str, dict[int, Run]], steps: int) -> None:
    events = {}
    for variant, runs in groups.items():
        curve = [point for point in runs[0]["training_curve"] if point[0] >= steps / 4]
        axes.plot(*zip(*curve, strict=True), color=COLOURS[variant], label=VARIANTS[variant], linewidth=0.9)
        events = runs[0]["events"]
    for name, share in events.items():
        axes.axvline(share * steps, color="#999999", linestyle=":", linewidth=1)
        axes.text(share * steps, 0.98, f"{name} ", transform=axes.get_xaxis_transform(), ha="right", va="top")
    axes.set(title="Training loss under shocks", xlabel="step", ylabel="nats per byte")


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    shocked = grouped(results, True)
    figure = Figure((12 if shocked else 9, 3.8), layout="constrained")
    curves, *shocks = figure.subplots(1, 2 if shocked else 1, squeeze=False)[0]
    _draw_curves(curves, grouped(results, False))
    for axes in shocks:
        _draw_shocks(axes, shocked, results["settings"]["steps"])
    curves.legend(frameon=False)
    for axes in (curves, *shocks):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(caption(results), fontsize=10)
    figure.savefig(path, dpi=130)
