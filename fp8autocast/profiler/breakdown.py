"""From a trace to the time of each kernel and category. On the CPU, an op stands for a kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .tracing import Event, Trace
from .work import OURS, TORCH_GEMMS, Work, work_of

GEMM, OVERHEAD, OTHER = CATEGORIES = "product", "fp8_overhead", "other"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_ATTENTION = re.compile(r"sdpa|fmha|flash", re.IGNORECASE)
_GEMM = re.compile(r"gemm|gemv|nvjet|xmma|^triton_tem", re.IGNORECASE)
_GEMM_HELPER = re.compile(r"splitKreduce|^Memset", re.IGNORECASE)
# The peers' casts are known only by name: Inductor's by the ops fused into them, then Transformer Engine's.
_PEER_CAST = re.compile(
    r"^triton_.*(_scaled_mm|_abs_.*max|_clamp_.*reciprocal)|transformer_engine.*(cast|quantize|amax|transpose|scal)"
    r"|cast_transpose|transpose_optimized"
)
_OURS_WITH_WORK = re.compile(r"fp8_(\w+_cast|transpose|norm_forward|norm_backward|rotary|log_probs|softmax_grad)\b")
# Our ops and kernels for work that is not FP8's doing.
_ALSO_IN_BF16 = "norm", "rotary", "log_probs", "softmax_grad", "count_slots", "place_slots", "combine", "take"
_COMPILED_CALL = "## Call CompiledFxGraph"


class Launch(NamedTuple):
    name: str
    category: str
    us: float
    label: str = ""
    bytes: int = 0
    flops: int = 0


def short_name(name: str) -> str:
    """Without the return type, namespaces' noise and parameters. Ours keep their producer."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    if ours := re.match(r"fp8::(fp8_\w+)(?:<(?:fp8::)?([A-Z]\w+))?", name):
        return f"{ours[1]}<{ours[2]}>" if ours[2] else ours[1]
    return re.sub(r"(?<=[\w>])\(.*", "", name).replace("at::native::", "")[:200]


def _category(name: str, op: str) -> str:
    if name.startswith("fp8_") and not _GEMM.search(name):
        own_names = name.removeprefix("fp8_"), op.removeprefix(OURS)
        return OTHER if any(own_name.startswith(_ALSO_IN_BF16) for own_name in own_names) else OVERHEAD
    if not name.startswith("triton_") and (_ATTENTION.search(name) or "attention" in op):
        return OTHER
    if _GEMM.search(name) or "splitKreduce" in name or op in TORCH_GEMMS or op in (OURS + "gemm", OURS + "add_gemm"):
        return GEMM
    return OVERHEAD if op.startswith(OURS) or _PEER_CAST.search(name) else OTHER


def _passes(works: list[Work]) -> list[tuple[str, int]]:
    """The label and bytes of each launch that moves data."""
    return [
        {
            "cast": (work.label, work.read + work.written),
            "measure": (f"amax for {work.label}", work.read),
            "guard": ("guard", 0),
        }[launch]
        for work in works
        if not work.flops
        for launch in work.launches
    ]


def _launches_of(op: Event | None, kernels: list[Event], element: int | None) -> list[Launch]:
    """Pairs an op's kernels with its work, in order. Where their numbers disagree, no rate is given."""
    op_name, works = ("", []) if op is None else (op["name"], work_of(op, element))
    names = [short_name(kernel["name"]) for kernel in kernels]
    found = [Launch(name, _category(name, op_name), kernel["dur"]) for name, kernel in zip(names, kernels, strict=True)]
    gemms = [work for work in works if work.flops]
    multiplying = [
        i for i, launch in enumerate(found) if launch.category == GEMM and not _GEMM_HELPER.search(launch.name)
    ]
    for index, work in zip(multiplying, gemms, strict=True) if len(multiplying) == len(gemms) else ():
        found[index] = found[index]._replace(label=work.label, flops=work.flops)
    passes = _passes(works)
    moving = [i for i, name in enumerate(names) if _OURS_WITH_WORK.match(name) or not op_name.startswith(OURS)]
    for index, (label, size) in zip(moving, passes, strict=True) if len(moving) == len(passes) else ():
        found[index] = found[index]._replace(label=label, bytes=size)
    return found


def _without_overlap(kernels: list[Event]) -> Iterator[Event]:
    """In order. One that starts early to wait for its stream's previous kernel, as the guard does, counts from then."""
    busy_until: dict[Any, float] = {}
    for kernel in sorted(kernels, key=lambda event: event["ts"]):
        stream = kernel.get("pid"), kernel.get("tid")
        start = max(kernel["ts"], busy_until.get(stream, 0))
        duration = max(kernel["dur"] - (start - kernel["ts"]), 0)
        busy_until[stream] = start + duration
        yield kernel | {"dur": duration}


def _device_launches(events: list[Event], element: int | None) -> Iterator[Launch]:
    ops = {event.get("args", {}).get("External id"): event for event in events if event.get("cat") == "cpu_op"}
    by_op: dict[Any, list[Event]] = {}
    for kernel in _without_overlap([event for event in events if event.get("cat") in _ON_DEVICE]):
        by_op.setdefault(kernel.get("args", {}).get("External id"), []).append(kernel)
    for key, kernels in by_op.items():
        yield from _launches_of(None if key is None else ops.get(key), kernels, element)


def _outermost(ops: list[Event]) -> list[tuple[Event, list[Event]]]:
    """Each op that no other of these encloses, with those that it does."""
    found: list[tuple[Event, list[Event]]] = []
    for op in sorted(ops, key=lambda event: (str(event["tid"]), event["ts"], -event["dur"])):
        last = found[-1][0] if found else None
        if last is not None and last["tid"] == op["tid"] and op["ts"] + op["dur"] / 2 < last["ts"] + last["dur"]:
            found[-1][1].append(op)
        else:
            found.append((op, []))
    return found


def _host_launches(ops: list[Event], element: int | None) -> Iterator[Launch]:
    for op, inner in _outermost(ops):
        name, works = op["name"], work_of(op, element)
        if name.startswith(_COMPILED_CALL):
            yield from _host_launches(inner, element)
            yield Launch("Inductor's code", OTHER, op["dur"] - sum(event["dur"] for event, _ in _outermost(inner)))
        elif len(works) == 1 and works[0].flops:
            yield Launch(name, GEMM, op["dur"], works[0].label, flops=works[0].flops)
        else:
            gemms = (
                [] if "attention" in name else _outermost([event for event in inner if event["name"] in TORCH_GEMMS])
            )
            yield from _host_launches([event for event, _ in gemms], element)
            moving = [work for work in works if not work.flops]
            label, size = "; ".join(work.label for work in moving), sum(work.read + work.written for work in moving)
            yield Launch(name, _category(name, name), op["dur"] - sum(event["dur"] for event, _ in gemms), label, size)


def _rows(launches: Iterable[Launch], steps: int) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str, str], list[Launch]] = {}
    for launch in launches:
        groups.setdefault((launch.name, launch.category, launch.label), []).append(launch)
    rows: list[dict[str, Any]] = []
    for (name, category, label), group in groups.items():
        us, size, flops = (sum(getattr(launch, field) for launch in group) for field in ("us", "bytes", "flops"))
        rates = {
            "gb_s": size / us / 1e3 if size and us else None,
            "tflop_s": flops / us / 1e6 if flops and us else None,
        }
        counts = {"calls": len(group) / steps, "us": us / steps, "bytes": size // steps, "flops": flops // steps}
        rows.append({"name": name, "category": category, "work": label, **counts, **rates})
    return sorted(rows, key=lambda row: -row["us"])


def breakdown(trace: Trace, steps: int, on_gpu: bool, element: int | None) -> dict[str, Any]:
    """`kernels`, longest first, and `categories_ms`; both per step."""
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    if on_gpu:
        rows = _rows(_device_launches(events, element), steps)
    else:
        ops = [event for event in events if event["name"].startswith(("aten::", OURS, _COMPILED_CALL))]
        rows = _rows(_host_launches(ops, element), steps)
    totals = {name: sum(row["us"] for row in rows if row["category"] == name) / 1e3 for name in CATEGORIES}
    return {"categories_ms": totals, "kernels": rows}
