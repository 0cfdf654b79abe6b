"""Trains a byte-level Llama in FP8 on several ranks with FSDP2: over NCCL on GPUs, or over gloo on CPUs.

    torchrun --standalone --nproc-per-node 8 recipes/train_fsdp.py --checkpoints runs/fsdp
    torchrun --standalone --nproc-per-node 2 recipes/train_fsdp.py --device cpu --steps 20

Run the same command again to go on from the last checkpoint, with any number of ranks.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import Refusal, read_texts, split, standard_library
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from training import (
    BETAS,
    HEAD_WIDTH,
    OPTIMIZERS,
    Batches,
    Size,
    build_llama,
    eight_bit_adamw,
    learning_rate,
    set_rate,
    windows,
)

import fp8autocast as fp8
from fp8autocast.cli.arguments import between, positive
from fp8autocast.distributed import ScalingState, enable_fp8_all_gather, precompute_fp8_scales_for_fsdp
from fp8autocast.recipe import RECIPES
from fp8autocast.text import printable

DEFAULTS = {
    "cpu": {"width": 128, "layers": 2, "context": 64, "batch": 4, "lr": 4e-3},
    "cuda": {"width": 2048, "layers": 8, "context": 1024, "batch": 8, "lr": 4e-4},
}
PER_TENSOR = ("delayed", "tensorwise")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, metavar="FILE", help="default: the sources of Python's standard library")
    add("--encoding", help="of those files (default: as found)")
    add("--device", choices=list(DEFAULTS), help="default: cuda if it has FP8 tensor cores")
    add("--recipe", default="delayed", choices=[*RECIPES, "none"], help="none trains in bf16, for comparison")
    add("--gather", choices=["fp8", "bf16"], help="how weights travel (default: fp8 where the recipe allows it)")
    add("--steps", type=positive, default=100)
    add("--width", type=between(int, HEAD_WIDTH, 16384), help=f"a multiple of {HEAD_WIDTH}")
    add("--layers", type=between(int, 1, 256))
    add("--context", type=between(int, 2, 1 << 17), help="bytes in a sequence")
    add("--batch", type=positive, help="sequences on each rank")
    add("--lr", type=between(float, 1e-9, 1), help="the peak learning rate")
    add("--optimizer", default="adamw", choices=OPTIMIZERS, help="adamw8bit keeps its moments in 8 bits")
    add("--seed", type=between(int, 0, 2**32), default=0)
    add("--compile", action="store_true", help="torch.compile each layer")
    add("--checkpoints", type=Path, metavar="DIR", help="save here, and resume from here; all ranks must see it")
    add("--save-every", type=positive, default=100, metavar="N")
    add("--stop-at", type=positive, metavar="STEP", help="pause after this step")
    add("--log-every", type=positive, default=10, metavar="N")
    args = parser.parse_args()
    args.device = args.device or ("cuda" if fp8.is_fp8_available()[0] else "cpu")
    vars(args).update({name: value for name, value in DEFAULTS[args.device].items() if getattr(args, name) is None})
    args.gather = args.gather or ("fp8" if args.recipe in PER_TENSOR else "bf16")
    if args.gather == "fp8" and args.recipe not in PER_TENSOR:
        parser.error(f"--gather fp8 needs --recipe {' or '.join(PER_TENSOR)}, not {args.recipe}")
    if args.width % HEAD_WIDTH:
        parser.error(f"--width {args.width} is not a multiple of {HEAD_WIDTH}, the width of a head")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun, as --help shows")
    return args


def join_ranks(kind: str) -> torch.device:
    if kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
        raise Refusal(f"{ranks} ranks need as many GPUs, and torch sees {gpus}; start fewer, or pass --device cpu.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(printable(text), flush=True)


def build_sharded(args: argparse.Namespace, device: torch.device) -> nn.Module:
    """The order matters: convert, then enable_fp8_all_gather, then fully_shard."""
    model = build_llama(Size(args.width, args.layers, args.context, args.batch), args.seed, device)
    if args.recipe != "none":
        fp8.convert(model)
    if args.gather == "fp8":
        enable_fp8_all_gather(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if args.compile:
            layer.compile()
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def read_batches(args: argparse.Namespace, device: torch.device) -> Batches:
    documents = read_texts(args.text, args.encoding) if args.text else standard_library()
    rows = windows(split(documents).train, args.context, device)
    if len(rows) < (needed := args.batch * dist.get_world_size()):
        raise Refusal(f"The text gives {len(rows)} sequences and a step takes {needed}; lower --batch or --context.")
    return Batches(rows, needed, args.seed)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, in_fp8: bool) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments} | ({"fp8": ScalingState(model)} if in_fp8 else {})


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, in_fp8: bool) -> int:
    """The step of the newest checkpoint that is complete: its .metadata is written last."""
    names = [path.parent.name.removeprefix("step-") for path in folder.glob("step-*/.metadata")]
    if not (step := max((int(name) for name in names if name.isdecimal()), default=0)):
        return 0
    state = state_of(model, optimizer, in_fp8)
    # Loading ignores what it is not asked for, such as a deeper model's last layers.
    saved = dcp.FileSystemReader(folder / f"step-{step}").read_metadata().state_dict_metadata
    if extra := {name for name in saved if name.startswith("model.")} - {f"model.{name}" for name in state["model"]}:
        raise Refusal(
            f"Cannot resume from {folder}, which has {min(extra)}; pass that run's options, or another folder."
        )
    try:
        dcp.load(state, checkpoint_id=folder / f"step-{step}")
    except dcp.CheckpointException as failure:
        cause = next(iter(failure.failures.values()))[0]
        raise Refusal(f"Cannot resume from {folder} ({cause}); pass that run's options, or another folder.") from None
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    say(f"Resuming after step {step}.")
    return step


def train_step(args: argparse.Namespace, model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor) -> Tensor:
    in_fp8, tokens = args.recipe != "none", rows.long()
    with fp8.fp8_autocast(args.recipe if in_fp8 else None, enabled=in_fp8, group=dist.group.WORLD):
        logits = model(tokens[:, :-1]).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if args.gather == "fp8":
        precompute_fp8_scales_for_fsdp(model)
    return loss.detach()


def train(args: argparse.Namespace, device: torch.device) -> None:
    batches, model, in_fp8 = read_batches(args, device), build_sharded(args, device), args.recipe != "none"
    if args.optimizer == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), args.lr, BETAS, fused=device.type == "cuda")
    else:
        optimizer = eight_bit_adamw(model.parameters(), args.lr)
    ranks, last = dist.get_world_size(), min(args.steps, args.stop_at or args.steps)
    say(f"{ranks} rank(s) over {dist.get_backend()}; recipe {args.recipe}; weights gathered in {args.gather}.")
    done = resume(args.checkpoints, model, optimizer, in_fp8) if args.checkpoints else 0
    logged, since = done, time.perf_counter()
    for step in range(done + 1, last + 1):
        set_rate(optimizer, learning_rate(step - 1, args.steps, args.lr))
        loss = train_step(args, model, optimizer, batches[step - 1].chunk(ranks)[dist.get_rank()])
        if step % args.log_every == 0 or step == last:
            dist.all_reduce(loss)
            mean, tokens = loss.item() / ranks, (step - logged) * batches.size * args.context
            say(f"step {step}  loss {mean:.6f}  {tokens / (time.perf_counter() - since):,.0f} tokens/s")
            logged, since = step, time.perf_counter()
        if args.checkpoints and (step % args.save_every == 0 or step == last):
            dcp.save(state_of(model, optimizer, in_fp8), checkpoint_id=args.checkpoints / f"step-{step}")


def main() -> None:
    args = parse()
    try:
        train(args, join_ranks(args.device))
    except (Refusal, fp8.FP8Error) as refusal:
        sys.exit(f"train_fsdp: {printable(str(refusal))}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
