"""Fits the constants of fp8autocast/conversion/cost.py to this GPU, and compares the present ones with it.

python benchmarks/cost_model.py
"""

from __future__ import annotations

import itertools

import numpy as np
import torch
from kernel_times import device_seconds, random

import fp8autocast as fp8
from fp8autocast.conversion import cost
from fp8autocast.text import table

WIDTHS = (256, 576, 1024, 1536, 2048, 4096)


def seconds(outputs: int, inputs: int, in_fp8: bool) -> float:
    layer = fp8.Linear(inputs, outputs, False, "cuda", torch.bfloat16)
    x, grad = random(cost.TOKENS, inputs).requires_grad_(), random(cost.TOKENS, outputs)

    def step() -> None:
        torch.autograd.grad(layer(x), (x, layer.weight), grad)

    for _ in range(2):  # sets the scales, so that no cast is repaired
        with fp8.fp8_autocast(enabled=in_fp8):
            step()
    with fp8.fp8_autocast(enabled=in_fp8):
        return device_seconds(step, 5)


def fit(terms: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Least relative error."""
    weighted = terms / times[:, None]
    return np.linalg.lstsq(weighted / weighted.max(0), np.ones_like(times))[0] / weighted.max(0)


def main() -> None:
    shapes = list(itertools.combinations_with_replacement(WIDTHS, 2))
    plain, ours = (np.array([seconds(*shape, in_fp8) for shape in shapes]) for in_fp8 in (False, True))
    terms = np.array([(*cost.work(*shape), 1) for shape in shapes], dtype=float)
    per_flop, overhead = fit(terms[:, ::2], plain)
    print(f"bf16: {1 / per_flop:.3g} FLOP/s, overhead {overhead:.3g} s")
    per_flop, per_byte, overhead = fit(terms, ours)
    print(f"FP8: {1 / per_flop:.3g} FLOP/s, {1 / per_byte:.3g} bytes/s, overhead {overhead:.3g} s")
    rows = [
        (shape, f"{a / b:.2f}", f"{cost.expected_speedup(*shape):.2f}")
        for shape, a, b in zip(shapes, plain, ours, strict=True)
    ]
    print(table(("weight", "measured speed-up", "expected"), rows, (1, 2)))


if __name__ == "__main__":
    available, reason = fp8.is_fp8_available()
    if not available:
        raise SystemExit(f"This benchmark needs an FP8 GPU: {reason}.")
    main()
