"""Predicts whether FP8 pays for a layer, and whether its memory is worth saving."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ..nn.base import weight_shape
from ..nn.grouped import ExpertWeight

# Fitted on an H100 by benchmarks/cost_model.py, for forward and backward at this many tokens.
TOKENS = 8192
BF16_FLOPS, FP8_FLOPS = 7.78e14, 1.85e15
BYTES_PER_SECOND = 1.73e12
BF16_OVERHEAD, FP8_OVERHEAD = 1.9e-5, 3.25e-5

# The CPU's time for each GEMM of a block in eager mode, with all around it, on the hosts of our H100s and H200s. The
# whole block takes this many times as long as its GEMMs in bf16.
HOST_SECONDS, BLOCK_OVER_GEMMS = 4e-4, 1.5

# Below this many weights, holding their FP8 copies for backward costs less than casting them again.
RECOMPUTE_FROM_WEIGHTS = 2**29


def work(outputs: int, inputs: int) -> tuple[int, int]:
    """The GEMMs' operations, and the casts' bytes: each reads two a value, and writes one in each orientation."""
    return 6 * TOKENS * outputs * inputs, 4 * (TOKENS * (outputs + inputs) + outputs * inputs)


def expected_speedup(outputs: int, inputs: int) -> float:
    flops, cast_bytes = work(outputs, inputs)
    return (flops / BF16_FLOPS + BF16_OVERHEAD) / (flops / FP8_FLOPS + cast_bytes / BYTES_PER_SECOND + FP8_OVERHEAD)


def is_small(stack: Sequence[nn.Module]) -> bool:
    """Whether layers that share one input are expected to be slower in FP8."""
    shapes = [weight_shape(layer) for layer in stack]
    return expected_speedup(sum(outputs for outputs, _ in shapes), shapes[0][1]) < 1


def fewest_tokens(layers: int, weights: float) -> int:
    """From which bf16's kernels take longer than the CPU needs to launch ours. To two digits, which is generous."""
    tokens = layers * HOST_SECONDS * BF16_FLOPS / (2 * BLOCK_OVER_GEMMS * weights) if weights else 0
    return int(float(f"{tokens:.2g}"))


def should_recompute(layers: Iterable[Any]) -> bool:
    return sum(layer.weight.numel() for layer in layers) >= RECOMPUTE_FROM_WEIGHTS


def is_cheap_to_recast(layer: Any) -> bool:
    """Not float32 weights, which have twice the bytes to read.

    An expert serves few of the tokens, so its cast weighs more. Only the last projection, the smaller, is recast.
    """
    if layer.weight.itemsize >= 4:
        return False
    return not isinstance(layer, ExpertWeight) or layer.is_last_of_two()
