"""Trains a byte-level Hugging Face Llama from scratch, in FP8 or bf16.

With no arguments it picks a size for the machine and trains on the sources of Python's standard library.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

try:
    import torch
    from corpus import Corpus, Refusal, read_texts, split, standard_library
    from tqdm import tqdm
    from training import (
        HEAD_WIDTH,
        OPTIMIZERS,
        STEPS_BEFORE_CAPTURE,
        Batches,
        Size,
        Trainer,
        build_llama,
        eight_bit_adamw,
        learning_rate,
        windows,
    )

    import fp8autocast as fp8
    from fp8autocast.cli.arguments import between, positive
    from fp8autocast.files import replacing
    from fp8autocast.kernels.extension import backend
    from fp8autocast.text import printable
except ModuleNotFoundError as missing:
    sys.exit(f'train_llama: {missing.name} is not installed; run `pip install ".[hf]"` in the source.')

COMMON = {"precision": "fp8", "recipe": "delayed", "accumulate": 1, "seed": 0, "experts": 0, "optimizer": "adamw"}
DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"width": 128, "layers": 2, "context": 64, "batch": 8, "steps": 250, "lr": 4e-3, **COMMON},
    "cuda": {"width": 2048, "layers": 8, "context": 1024, "batch": 16, "steps": 200, "lr": 4e-4, **COMMON},
}
SMALL_GPU = 40 << 30  # below this much memory, the default batch is a quarter
UNTIMED_STEPS = STEPS_BEFORE_CAPTURE + 2
HELD_OUT_BATCHES = 16
CHECKPOINT = "checkpoint.pt"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, metavar="FILE", help="text to train on, up to 1 GiB; 5%% is held out")
    add("--encoding", help="of those files (default: as found)")
    add("--precision", choices=["fp8", "bf16"], help="default: fp8")
    add("--recipe", help="the FP8 recipe's name (default: delayed)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if it has FP8 tensor cores")
    add("--steps", type=positive, help="optimizer steps")
    add("--width", type=between(int, HEAD_WIDTH, 16384), help=f"a multiple of {HEAD_WIDTH}")
    add("--layers", type=between(int, 1, 256))
    add("--experts", type=between(int, 2, 1024), metavar="N", help="a mixture of so many experts, as in Mixtral")
    add("--context", type=between(int, 2, 1 << 17), help="bytes in a sequence")
    add("--batch", type=positive, help="sequences in a forward pass")
    add("--lr", type=between(float, 1e-9, 1), help="the peak learning rate")
    add("--optimizer", choices=OPTIMIZERS, help="adamw8bit takes 6 bytes for each weight, and adamw, the default, 20")
    add("--seed", type=between(int, 0, 2**32))
    add("--accumulate", type=positive, metavar="N", help="forward passes in a step, which share the weights' casts")
    add("--checkpointing", action="store_true", help="recompute each layer in backward")
    add("--compile", action="store_true", help="torch.compile each layer")
    add("--cuda-graph", action="store_true", help="replay the whole step as one CUDA graph")
    add("--save", type=Path, metavar="DIR", help="save here at the end, and on Ctrl-C")
    add("--save-every", type=positive, metavar="N", help="and every N steps")
    add("--stop-at", type=positive, metavar="STEP", help="pause after this step")
    add("--resume", type=Path, metavar="DIR", help="go on from a saved run, with its settings")
    return parser.parse_args(argv)


def choose_device(args: argparse.Namespace) -> torch.device:
    available, reason = fp8.is_fp8_available()
    if args.device is None and not available:
        print(f"Training a small model on the CPU: {reason}.")
    device = torch.device(args.device or ("cuda" if available else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Refusal("--device cuda needs a GPU, and torch sees none; drop it.")
    if args.cuda_graph and device.type != "cuda":
        raise Refusal("--cuda-graph needs a GPU, and this run is on the CPU; drop it.")
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device


def settle(args: argparse.Namespace, device: torch.device, saved: dict[str, Any] | None) -> None:
    """Fills in what was not given, from the saved run or for the machine, and checks the whole."""
    defaults = dict(DEFAULTS[device.type])
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < SMALL_GPU:
        defaults["batch"] //= 4
    defaults |= saved["settings"] if saved else {}
    if args.recipe and (args.precision or defaults["precision"]) == "bf16":
        raise Refusal("--recipe has no effect in bf16; drop it, or pass --precision fp8.")
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
        elif saved and name in ("width", "layers", "experts", "optimizer") and getattr(args, name) != value:
            raise Refusal(f"--{name} is {getattr(args, name)}, but the saved model has {value}; drop it.")
    args.text = args.text or (saved and [Path(name) for name in saved["text"]]) or []
    args.encoding = args.encoding or (saved and saved["encoding"])
    args.save = args.save or args.resume
    if args.width % HEAD_WIDTH:
        raise Refusal(f"--width {args.width} is not a multiple of {HEAD_WIDTH}, the width of a head.")
    if args.cuda_graph and args.optimizer != "adamw":
        raise Refusal(f"--cuda-graph cannot capture {args.optimizer}, which counts its steps on the host; drop one.")
    if args.save_every and not args.save:
        raise Refusal("--save-every needs --save DIR.")
    if args.save and (args.save / CHECKPOINT).exists() and not (args.resume and args.save.samefile(args.resume)):
        raise Refusal(f"{args.save} already holds a run; pass --resume {args.save}, or another folder.")


def read_corpus(args: argparse.Namespace) -> Corpus:
    corpus = split(read_texts(args.text, args.encoding) if args.text else standard_library())
    row = args.context + 1
    if len(corpus.train) < row * args.batch * args.accumulate or len(corpus.held_out) < row:
        raise Refusal(
            f"The text gives {len(corpus.train):,} bytes to train on and {len(corpus.held_out):,} to hold out; a step "
            f"needs {row * args.batch * args.accumulate:,} and {row:,}. Pass more, or lower --context or --batch."
        )
    return corpus


def meta_path(folder: Path, step: int) -> Path:
    return folder / f"fp8_meta_{step}.npz"


def save(args: argparse.Namespace, trainer: Trainer, step: int) -> None:
    """The checkpoint is replaced last and names its own scaling state, so a kill at any point leaves a whole run."""
    if not all(master.isfinite().all() for master in trainer.masters):
        raise Refusal(f"The weights are not finite at step {step}, so they were not saved; lower --lr.")
    has_meta = trainer.recipe is not None
    if has_meta:
        fp8.save_meta(trainer.model, meta_path(args.save, step))
    state = {"step": step, "has_meta": has_meta, "settings": {name: getattr(args, name) for name in DEFAULTS["cpu"]}}
    state |= {"text": [str(path.absolute()) for path in args.text], "encoding": args.encoding}
    with replacing(args.save / CHECKPOINT) as file:
        torch.save(state | trainer.state_dict(), file)
    for path in set(args.save.glob("fp8_meta_[0-9]*.npz")) - {meta_path(args.save, step)}:
        path.unlink()


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT
    try:
        if any(name.startswith("torchao.") for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            eight_bit_adamw([torch.zeros(1)], 0.0)  # importing it lets torch load its state
        saved = torch.load(path, "cpu", weights_only=True)
    except FileNotFoundError as error:
        raise Refusal(f"There is no {path}; pass a folder that --save wrote.") from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise Refusal(f"{path} is damaged ({type(error).__name__}); pass a folder that --save wrote.") from error
    if not isinstance(saved, dict) or not {"step", "has_meta", "settings", "model", "optimizer"} <= saved.keys():
        raise Refusal(f"{path} was written by another program; pass a folder that --save wrote.")
    return saved


def build_trainer(args: argparse.Namespace, device: torch.device, saved: dict[str, Any] | None) -> Trainer:
    recipe = fp8.recipe_from_name(args.recipe) if args.precision == "fp8" else None
    model = build_llama(Size(args.width, args.layers, args.context, args.batch, args.experts), args.seed, device)
    options = {
        name: getattr(args, name) for name in ("accumulate", "checkpointing", "compile", "cuda_graph", "optimizer")
    }
    trainer = Trainer(model, recipe, **options)
    if saved:
        trainer.load_state_dict(saved)
        if recipe and saved["has_meta"]:
            fp8.load_meta(model, meta_path(args.resume, saved["step"]))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    kind = f"Mixture of {args.experts} experts" if args.experts else "Llama"
    print(f"{kind} of {model.num_parameters() / 1e6:.1f}M weights, {args.layers} x {args.width}, on {where}.")
    if recipe:
        name, reason = backend(device)
        print(f"FP8 ({args.recipe}) for {fp8.summary(model).coverage:.1%} of matrix weights.")
        print(f"Back end: {name} ({reason}).")
    return trainer


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the step finish; a second one does not."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def train(args: argparse.Namespace, trainer: Trainer, batches: Batches, start: int) -> tuple[int, float | None]:
    """Returns the step reached, and the tokens per second apart from warm-up and saving."""
    step, last = start, min(args.steps, args.stop_at or args.steps)
    seconds, timed, mark = 0.0, 0, time.perf_counter()
    with deferred_interrupt() as interrupted, tqdm(total=args.steps, initial=start, unit="step", disable=None) as bar:
        while step < last and not interrupted.is_set():
            if args.optimizer == "adamw8bit":
                torch.manual_seed(args.seed + step)  # so that a resumed run rounds the same way
            loss = trainer.step(batches[step], learning_rate(step, args.steps, args.lr))
            step += 1
            saving = args.save_every and step % args.save_every == 0 and step < last
            # Reading the loss waits for the device, so only then is the clock right.
            if saving or step % 10 == 0 or step in (start + UNTIMED_STEPS, last) or interrupted.is_set():
                if not math.isfinite(value := loss.item()):
                    raise Refusal(f"The loss is {value} at step {step}; lower --lr.")
                if step > start + UNTIMED_STEPS:
                    seconds, timed = seconds + time.perf_counter() - mark, step - start - UNTIMED_STEPS
                bar.set_postfix_str(f"loss {value:.3f}", refresh=False)
                if step % 50 == 0:
                    bar.write(f"step {step}: loss {value:.4f}")
                if saving:
                    save(args, trainer, step)
                mark = time.perf_counter()
            bar.update()
    return step, timed * batches.size * args.context / seconds if timed else None


def run(args: argparse.Namespace) -> int:
    device = choose_device(args)
    saved = read_checkpoint(args.resume) if args.resume else None
    settle(args, device, saved)
    corpus, start = read_corpus(args), saved["step"] if saved else 0
    trainer = build_trainer(args, device, saved)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    batches = Batches(windows(corpus.train, args.context, device), args.batch * args.accumulate, args.seed)
    held_out = windows(corpus.held_out, args.context, device)
    held_out = held_out[:: math.ceil(len(held_out) / (HELD_OUT_BATCHES * args.batch))]
    print(f"{len(corpus.train):,} bytes of text; {batches.size * args.context:,} tokens a step, in {args.precision}.")
    print(f"Held-out loss at step {start}: {trainer.evaluate(held_out, args.batch):.4f} nats per byte")
    step, speed = train(args, trainer, batches, start)
    if args.save and step > start:
        save(args, trainer, step)
        print(printable(f"Saved step {step}; go on with --resume {args.save}"))
    print(f"Held-out loss at step {step}: {trainer.evaluate(held_out, args.batch):.4f} nats per byte")
    if speed:
        print(f"{speed:,.0f} tokens/s after the first {UNTIMED_STEPS} steps")
    if device.type == "cuda":
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    return 130 if step < min(args.steps, args.stop_at or args.steps) else 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return run(parse(argv))
    except (Refusal, fp8.FP8Error, OSError) as error:
        print(f"train_llama: {printable(str(error))}", file=sys.stderr)
    except torch.OutOfMemoryError:
        print("train_llama: out of GPU memory; lower --batch or --layers, or pass --checkpointing.", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


if __name__ == "__main__":
    sys.exit(main())
