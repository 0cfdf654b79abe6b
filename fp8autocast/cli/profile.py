"""`fp8autocast profile WORKLOAD`, and `fp8autocast profile MODEL`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from pathlib import Path

import torch

from ..profiler import options, profile
from ..profiler.options import ProfileError, require
from ..profiler.results import SHOWN_KERNELS
from ..profiler.tracing import write_file
from ..profiler.workloads import CPU_SHRINK, SIZES, WORKLOADS, Workload, workload_from_name
from ..recipe import RECIPES
from ..text import library

# Options that `profile` takes under the same name.
_PASSED_ON = (
    *("recipe", "mode", "side", "compile", "cuda_graph", "checkpoint", "peers", "rounds", "seconds"),
    *("traces", "kernel_source", "snapshots"),
)
_SIZE_HELP = {
    "batch": "sequences",
    "tokens": "tokens in each sequence",
    "width": "the input's width",
    "hidden": "a linear layer's output width, or a feed-forward block's inner width",
    "heads": "attention heads (Llama)",
    "kv_heads": "key and value heads (Llama)",
    "layers": "decoder layers (Llama)",
}


_FOR_MODELS = "lora", "accumulate", "uneven"
_SHARED = "batch", "tokens", "checkpoint", "recipe", "device", "json"
_MOST = {"batch": 4096, "tokens": 2**20, "accumulate": 256, "lora": 1024}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = f"a model's folder or hub name, {', '.join(WORKLOADS)}, or one linear layer as TOKENSxINPUTSxOUTPUTS"
    parser.add_argument("workload", help=kinds)

    job = parser.add_argument_group("a model's job, which also takes " + ", ".join(map(_flag, _SHARED)))
    job.add_argument("--lora", type=int, nargs="?", const=16, metavar="RANK", help="train adapters (default rank: 16)")
    job.add_argument("--accumulate", type=int, metavar="N", help="micro-batches in a step")
    job.add_argument("--uneven", action="store_true", help="chats of uneven length, up to --tokens")

    sizes = parser.add_argument_group("sizes, which replace the workload's own")
    for name in SIZES:
        sizes.add_argument(_flag(name), type=int, metavar="N", help=_SIZE_HELP[name])
    shrink = f"divide tokens and widths by N (default: {CPU_SHRINK} for a named workload on the CPU, else 1)"
    sizes.add_argument("--shrink", type=int, metavar="N", help=shrink)

    what = parser.add_argument_group("what to run")
    what.add_argument("--recipe", choices=RECIPES, default="delayed", help="default: delayed")
    modes = "forward + backward (default), forward, or a cast of the input: plain, in both orientations, with MX scales"
    what.add_argument("--mode", choices=options.MODES, default=options.TRAIN, help=modes)
    what.add_argument("--side", choices=options.SIDES, default="both", help="default: both")
    what.add_argument("--compile", action="store_true", help="use torch.compile")
    what.add_argument("--cuda-graph", action="store_true", help="replay the whole step as one CUDA graph")
    what.add_argument("--checkpoint", action="store_true", help="recompute activations in backward")
    what.add_argument("--low-memory", action="store_true", help="convert with low_memory=True")
    what.add_argument("--skip-small", action="store_true", help="convert with skip_small=True")
    what.add_argument("--no-fuse", action="store_true", help="convert with fuse=False")
    what.add_argument("--peers", action="store_true", help="add torchao, Transformer Engine and the GEMMs alone")
    what.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    what.add_argument("--rounds", type=int, default=options.ROUNDS, metavar="N", help="default: %(default)s")
    turn = "length of a contender's turn in a round (default: %(default)s)"
    what.add_argument("--seconds", type=float, default=options.TURN_SECONDS, metavar="S", help=turn)

    out = parser.add_argument_group("output")
    out.add_argument("--top", type=int, default=SHOWN_KERNELS, metavar="N", help="kernels shown (default: %(default)s)")
    out.add_argument("--json", type=Path, metavar="FILE", help="write every figure, with all kernels")
    out.add_argument("--traces", type=Path, metavar="FOLDER", help="write a Chrome trace of each contender")
    out.add_argument("--kernel-source", action="store_true", help="attach Inductor's code to the traces")
    out.add_argument("--snapshots", type=Path, metavar="FOLDER", help="write a memory snapshot of each contender")


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = ("cuda" if gpus else "cpu") if name is None else name
    gpu_names = ["cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else []
    options.require_choice("device", name, ["cpu", *gpu_names])
    return torch.device(name)


def _workload(args: argparse.Namespace, device: torch.device) -> Workload:
    workload = workload_from_name(args.workload)
    sizes = {name: getattr(args, name) for name in SIZES if getattr(args, name) is not None}
    if args.shrink is not None:
        workload = workload.shrunk(args.shrink)
    elif device.type == "cpu" and args.workload in WORKLOADS:
        workload = workload.shrunk(CPU_SHRINK)
        if not {"tokens", "width", "hidden"} <= sizes.keys():
            print(
                f"On the CPU, tokens and widths that were not given are 1/{CPU_SHRINK}; --shrink 1 keeps them whole.\n"
            )
    return dataclasses.replace(workload, **sizes)


def _refuse_unused(args: argparse.Namespace, is_model: bool) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([args.workload])).items():
        if getattr(args, name) != default and name not in _SHARED and (name in _FOR_MODELS) != is_model:
            kind = "a built-in workload" if is_model else "a model's folder or hub name"
            raise ProfileError(f"{_flag(name)} is only for {kind}, which {args.workload} is not; leave it out.")


def _profile_model(args: argparse.Namespace, device: torch.device) -> None:
    for name, most in _MOST.items():
        if getattr(args, name) is not None:
            options.require_count(name, getattr(args, name), most)
    require(device.index in (None, 0), "device", str(device), "choose the GPU with CUDA_VISIBLE_DEVICES")
    for package in ("transformers", "accelerate", *["peft"] * bool(args.lora)):
        library(package, f"profile {args.workload}", ProfileError)
    from ..profiler import jobs, verdict

    batch, tokens = (4, 2048) if device.type == "cuda" else (2, 64)
    batch, tokens = args.batch or batch, args.tokens or tokens
    median = max(int(tokens * 0.3), 1) if args.uneven else None
    job = jobs.Job(batch, tokens, median, args.accumulate or 1, args.lora or 0, args.checkpoint)
    report = verdict.compare(args.workload, job, device, args.recipe)
    print(verdict.text(report))
    if args.json is not None:
        write_file(args.json, json.dumps(report, indent=1).encode())


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the tracer would log each start and stop
    device = _device(args.device)
    require(args.top >= 0, "top", args.top, "pass 0 or more")
    if args.json is not None:
        require(not args.json.is_dir(), "json", str(args.json), "pass a file name, not a folder")
        options.output_folder("json", args.json.parent)
    is_model = args.workload not in WORKLOADS and ("/" in args.workload or os.path.isdir(args.workload))
    _refuse_unused(args, is_model)
    if is_model:
        _profile_model(args, device)
        return 0
    workload = _workload(args, device)
    changed = {name: True for name in ("low_memory", "skip_small") if getattr(args, name)}
    if args.no_fuse:
        changed["fuse"] = False
    try:
        torch.manual_seed(0)
        model, x = workload.build(device)
        result = profile(model, x, convert_options=changed, **{name: getattr(args, name) for name in _PASSED_ON})
    except torch.OutOfMemoryError as error:
        raise ProfileError(f"A workload of {workload} does not fit on {device}; pass smaller sizes.") from error
    print(result.text(args.top))
    if args.json is not None:
        result.save_json(args.json)
    return 0
