"""The process that trains one variant for convergence.py, which calls the functions at the end."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from harness import header
from training import STEPS_BEFORE_CAPTURE, WARM_UP_SHARE, Batches, Size, Trainer, build_llama, learning_rate, windows

import fp8autocast as fp8
from fp8autocast.kernels.extension import backend
from fp8autocast.profiler.run import device_name
from fp8autocast.profiler.timing import time_steps

RECIPES = {
    "bf16": None,
    "delayed": fp8.DelayedScaling(),
    "unguarded": fp8.DelayedScaling(guard=False),
    "low_memory": fp8.DelayedScaling(),
    "fuse_loss": fp8.DelayedScaling(),
    "tensorwise": fp8.TensorwiseScaling(),
}
# As shares of the run: the learning rate is multiplied for a while, and later the text turns from code to prose.
JUMP_FROM, JUMP_TO, JUMP_FACTOR, SWITCH_AT = 0.4, 0.45, 20, 0.7
EVALUATIONS = 10  # along the way, each on one of PARTS parts of the held-out text
PARTS = 8
CURVE_POINTS = 400
EVALUATION_TOKENS = 1 << 16  # in one forward pass


def count_casts(model: torch.nn.Module) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for row in fp8.health(model).rows() if fp8.summary(model).coverage else ():
        for counter in ("casts", "overflows", "underflows", "nonfinite"):
            counts[row["tensor"], counter] += row[counter]
    return counts


def fingerprint(tensors: list[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


class Bench:
    """What all runs of a variant share."""

    def __init__(self, folder: Path, settings: dict[str, Any], variant: str) -> None:
        self.variant, self.device, self.peak_rate = variant, torch.device(settings["device"]), settings["lr"]
        self.compile = settings["compile"]
        self.size = Size(*(settings[name] for name in ("width", "layers", "context", "batch", "experts")))
        self.text = {path.name: windows(path.read_bytes(), self.size.context, self.device) for path in folder.iterdir()}
        wanted = max(1, settings["held_out_tokens"] // self.size.context)
        for name, rows in self.text.items():
            if name.endswith("held_out"):
                self.text[name] = Batches(rows, min(wanted, len(rows)), 0)[0]


class Run:
    def __init__(self, bench: Bench, seed: int, shocks: bool, steps: int) -> None:
        self.bench, self.seed, self.shocks, self.steps = bench, seed, shocks, steps
        options = {name: bench.variant == name for name in ("low_memory", "fuse_loss")}
        options |= {"cuda_graph": bench.device.type == "cuda", "compile": bench.compile}
        self.trainer = Trainer(build_llama(bench.size, seed, bench.device), RECIPES[bench.variant], **options)
        # Every seed sees the same rows, in its own order, which takes the choice of text out of the spread.
        code = bench.text["code.train"]
        code = Batches(code, min(len(code), steps * bench.size.batch), 0)[0]
        self.code, self.prose = (Batches(rows, bench.size.batch, seed) for rows in (code, bench.text["prose.train"]))
        self.start = fingerprint([*self.trainer.masters, self.code[0], self.code[steps - 1]])
        self.losses: list[torch.Tensor] = []
        self.advance(STEPS_BEFORE_CAPTURE + 1)

    def advance(self, until: int) -> None:
        for step in range(len(self.losses), until):
            share = step / self.steps if self.shocks else 0
            rate = learning_rate(step, self.steps, self.bench.peak_rate)
            batch = (self.prose if share >= SWITCH_AT else self.code)[step]
            self.losses.append(self.trainer.step(batch, rate * JUMP_FACTOR if JUMP_FROM <= share < JUMP_TO else rate))

    def held_out_loss(self, part: int = 1, in_fp8: bool = False) -> float:
        rows = self.bench.text["prose.held_out" if self.shocks else "code.held_out"]
        batch = max(1, EVALUATION_TOKENS // self.bench.size.context)
        return self.trainer.evaluate(rows[: max(1, len(rows) // part)], batch, in_fp8)

    def finish(self) -> dict[str, Any]:
        began = time.perf_counter()
        self.advance(round(self.steps * WARM_UP_SHARE))
        in_warm_up, held_out = count_casts(self.trainer.model), []
        for number in range(1, EVALUATIONS + 1):
            self.advance(self.steps * number // EVALUATIONS)
            held_out.append((len(self.losses), self.held_out_loss(PARTS)))
        counts: dict[str, dict[str, int]] = {}
        for (tensor, counter), count in count_casts(self.trainer.model).items():
            counts.setdefault(tensor, {})[counter] = count - in_warm_up[tensor, counter]
        stride = -(-self.steps // CURVE_POINTS)
        parts = torch.stack(self.losses).cpu().split(stride)
        return {
            "variant": self.bench.variant,
            "seed": self.seed,
            "shocks": self.shocks,
            "start": self.start,
            "weights": self.trainer.model.num_parameters(),
            "loss": self.held_out_loss(),
            "loss_in_fp8": None if self.trainer.recipe is None else self.held_out_loss(in_fp8=True),
            "held_out_curve": held_out,
            "training_curve": [(number * stride, round(part.mean().item(), 4)) for number, part in enumerate(parts)],
            "after_warm_up": counts,
            "events": {f"rate x{JUMP_FACTOR}": JUMP_FROM, "prose": SWITCH_AT} if self.shocks else {},
            "seconds": time.perf_counter() - began,
        }


_bench: Bench
_run: Run


def describe(command: str, device_type: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    device = torch.empty(0, device=device_type).device
    return header(command, device_name(device)) | {"backend": backend(device).name}


def start(folder: Path, settings: dict[str, Any], variant: str) -> None:
    """With a run to throw away, which loads the kernels and serves `time_parts`."""
    global _bench
    _bench = Bench(folder, settings, variant)
    prepare(0, False, 1000)
    _run.held_out_loss(PARTS, in_fp8=variant != "bf16")
    _run.held_out_loss(PARTS)


def time_parts() -> tuple[float, float]:
    """The seconds of one step, and of all the evaluations in a run."""
    device = _bench.device
    step_ms = time_steps(lambda: _run.advance(len(_run.losses) + 1), device, 60 if device.type == "cuda" else 2)
    evaluation_ms = time_steps(lambda: _run.held_out_loss(PARTS), device, 1)
    return step_ms / 1e3, evaluation_ms / 1e3 * (EVALUATIONS + 2 * PARTS)


def prepare(seed: int, shocks: bool, steps: int) -> None:
    global _run
    _run = Run(_bench, seed, shocks, steps)


def finish() -> dict[str, Any]:
    return _run.finish()
