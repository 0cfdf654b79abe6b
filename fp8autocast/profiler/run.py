"""`profile`: checks the request, warms the contenders up, times them, and only then traces them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..conversion.convert import convert
from ..files import PathLike
from ..frames import FP8State
from ..kernels.extension import backend
from ..nn.layers import fp8_layers
from ..recipe import RECIPES, Recipe, as_recipe
from ..text import one_line
from . import memory, options, timing, tracing
from .breakdown import breakdown
from .contenders import BF16, FLOOR, OURS, TE_FUSED, TE_SWAP, TORCHAO, Contender
from .options import CAST_MODES, TRAIN, ProfileError, require
from .results import Profile, Row
from .steps import Case, FloorStep, Step

TRACED_STEPS = 3
# Each peer's nearest recipe to ours.
_TORCHAO_RECIPES = {"rowwise": "rowwise", "rowwise_with_gw_hp": "rowwise_with_gw_hp"}
_TE_RECIPES = {"delayed": "DelayedScaling", "blockwise": "Float8BlockScaling", "mxfp8": "MXFP8BlockScaling"}


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}"[:300]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def resources(step: Step, device: torch.device) -> Row:
    """Host time and memory. The GEMMs alone have no memory worth comparing."""
    used = {} if isinstance(step, FloorStep) else memory.footprint(step, device)
    return {"host_ms": timing.host_ms(step, device)} | used


def kernels(step: Step, case: Case) -> Row:
    """A graph's replay names no ops, so this traces the same kernels launched one by one."""
    trace = tracing.record(step.direct, case.device, TRACED_STEPS)
    element = 2 if case.is_bf16 or case.mode in CAST_MODES else None
    return breakdown(trace, TRACED_STEPS, case.device.type == "cuda", element)


def _recipe_name(recipe: Recipe) -> str:
    return next((name for name, known in RECIPES.items() if known == recipe), repr(recipe))


def _peers(case: Case, recipe: Recipe, graph: bool) -> dict[str, Contender]:
    name = "delayed" if recipe.delayed else _recipe_name(recipe)
    ao, te = _TORCHAO_RECIPES.get(name, "tensorwise"), _TE_RECIPES.get(name, "Float8CurrentScaling")
    found = {"torchao": Contender(TORCHAO, ao, compile=True, graph=graph), "te_swap": Contender(TE_SWAP, te)}
    if case.workload is not None:
        found["te_fused"] = Contender(TE_FUSED, te)
    if case.checkpoint:  # Transformer Engine needs its own checkpoint function
        found = {"torchao": found["torchao"]}
    return found | {"floor": Contender(FLOOR, graph=graph)}


def _check_case(case: Case, side: str, peers: bool) -> None:
    if FP8State().depth:
        raise ProfileError("profile() opens its own fp8_autocast blocks; call it outside any.")
    known = list(inspect.signature(convert).parameters)[1:]
    for name in case.convert_options:
        options.require_choice("convert_options", name, known)
    lazy = any(map(nn.parameter.is_lazy, case.tensors))
    require(not lazy, "module", type(case.model).__name__, "run it once first, so that its lazy layers have weights")
    devices = sorted({str(tensor.device) for tensor in case.tensors if tensor.device.type != "cpu"})
    usable = len(devices) <= 1 and case.device.type in ("cpu", "cuda")
    require(usable, "device", ", ".join(devices), "put the module and its inputs on the CPU or on one GPU")
    require(not case.checkpoint or case.mode == TRAIN, "checkpoint", True, f"it has no effect in mode {case.mode}")
    if case.mode in CAST_MODES:
        require(not peers, "peers", True, f"mode {case.mode} times only our cast")
        return
    if side != "bf16" and not (case.layers or case.experts):
        raise ProfileError("The module has no layer that convert() would take; see fp8autocast.summary(module).")
    if (peers or case.convert_options) and fp8_layers(case.model):
        raise ProfileError("The module is already converted; for peers or convert_options, pass it before convert().")


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """Restores the current GPU, the random state, and the pinning that a capture turns on."""
    on_gpu, was_pinned = device.type == "cuda", FP8State.is_cudagraph_enabled()
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext(), torch.random.fork_rng([device] * on_gpu):
        try:
            yield
        finally:
            if not was_pinned:
                FP8State.disable_cudagraph()


def _warm_up(case: Case, contenders: dict[str, Contender]) -> tuple[dict[str, Step], dict[str, Row]]:
    steps, failed = {}, {}
    for name, contender in contenders.items():
        if obstacle := contender.obstacle(case.device):
            failed[name] = {"error": obstacle}
            continue
        try:
            steps[name] = contender.finished(contender.warmed_up(case), case.device)
        except Exception as error:
            if contender.library in (BF16, OURS):
                raise
            failed[name] = {"error": describe_error(error)}
    return steps, failed


def _write_trace(step: Step, device: torch.device, path: Path, with_source: bool) -> None:
    # Under a graph no Python runs, and so no source could be attached.
    trace = tracing.record(step.direct if with_source else step, device, TRACED_STEPS, with_stack=with_source)
    if with_source:
        tracing.attach_source(trace)
    tracing.write_file(path, json.dumps(trace).encode())


def _measure(case: Case, steps: dict[str, Step], rounds: int, seconds: float) -> dict[str, Row]:
    timers = {name: functools.partial(timing.time_steps, step, case.device) for name, step in steps.items()}
    times = timing.race(timers, rounds, seconds)
    rows = {name: times[name] | resources(step, case.device) for name, step in steps.items()}
    # Last, because launches stay slower once the tracer has been attached.
    return {name: rows[name] | kernels(step, case) for name, step in steps.items()}


def profile(
    module: nn.Module,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    recipe: Any = "delayed",
    mode: str = TRAIN,
    side: str = "both",
    compile: bool = False,
    cuda_graph: bool = False,
    checkpoint: bool = False,
    peers: bool = False,
    convert_options: Mapping[str, Any] | None = None,
    rounds: int = options.ROUNDS,
    seconds: float = options.TURN_SECONDS,
    traces: PathLike | None = None,
    kernel_source: bool = False,
    snapshots: PathLike | None = None,
) -> Profile:
    """Times `module(*args, **kwargs)` in bf16 and in FP8, on copies; the module and its gradients stay as they are.

    `mode` is "train" (forward + backward), "forward", or a cast of the first input: "cast", "cast_both", "cast_mx".
    Contenders take turns of about `seconds` for `rounds` rounds. `traces` and `snapshots` name folders, which get a
    Chrome trace and a memory snapshot of each contender. `kernel_source` puts Inductor's code into the traces.
    """
    require(isinstance(module, nn.Module), "module", type(module).__name__, "pass a torch.nn.Module")
    for name, value in (("kwargs", kwargs), ("convert_options", convert_options)):
        require(value is None or isinstance(value, Mapping), name, value, "pass a dict")
    flags = {"compile": compile, "cuda_graph": cuda_graph, "checkpoint": checkpoint, "peers": peers}
    for name, flag in (flags | {"kernel_source": kernel_source}).items():
        require(isinstance(flag, bool), name, flag, "pass True or False")
    options.require_choice("mode", mode, options.MODES)
    options.require_choice("side", side, options.SIDES)
    options.require_timing(rounds, seconds)
    require(not (compile and mode in CAST_MODES), "compile", True, f"it has no effect in mode {mode}")
    has_source = traces is not None and (compile or peers)
    require(has_source or not kernel_source, "kernel_source", True, "it needs traces and compile")
    chosen = RECIPES["mxfp8"] if mode == "cast_mx" else as_recipe(recipe)

    case = Case(module, args, dict(kwargs or {}), mode, checkpoint, convert_options or {})
    _check_case(case, side, peers)
    device, workload = case.device, case.workload
    require(device.type == "cuda" or not cuda_graph, "cuda_graph", True, "it needs the module on a GPU")
    trace_folder = options.output_folder("traces", traces)
    snapshot_folder = options.output_folder("snapshots", snapshots)

    bf16 = Contender(BF16, compile=compile, graph=cuda_graph)
    sides = {"bf16": bf16, "fp8": dataclasses.replace(bf16, library=OURS, recipe=chosen)}
    contenders = {name: contender for name, contender in sides.items() if side in (name, "both")}
    contenders |= _peers(case, chosen, cuda_graph) if peers else {}
    with _leaving_no_trace(device), torch.inference_mode(False), torch.enable_grad():
        steps, failed = _warm_up(case, contenders)
        results = _measure(case, steps, rounds, seconds) | failed
        for name, step in steps.items():
            if trace_folder is not None:
                _write_trace(step, device, trace_folder / f"{name}.trace.json", kernel_source)
            if snapshot_folder is not None:
                tracing.write_file(snapshot_folder / f"{name}.snapshot.pickle", memory.snapshot(step, device))

    settings = {
        "workload": type(module).__name__ if workload is None else f"{workload.kind}: {workload}",
        "mode": mode,
        "recipe": _recipe_name(chosen),
        **flags,
        "convert_options": {name: repr(value) for name, value in case.convert_options.items()},
        "rounds": int(rounds),
        "seconds": float(seconds),
        "device": device_name(device),
        "backend": backend(device).name if side != "bf16" else "unused",
        "torch": str(torch.__version__),
    }
    return Profile(settings, {name: results[name] for name in contenders})
