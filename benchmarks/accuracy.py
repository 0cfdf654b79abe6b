"""Each recipe's error on data with outliers, and what low_memory adds to a feed-forward block's. Needs no GPU.

python benchmarks/accuracy.py
"""

from __future__ import annotations

import copy
import warnings

import torch
from torch import Tensor, nn

import fp8autocast as fp8
from fp8autocast.recipe import RECIPES
from fp8autocast.text import table

TOKENS, WIDTH = 512, 1024


def results(model: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]


def errors(model: nn.Module, x: Tensor, dy: Tensor, recipe: str) -> list[str]:
    """The median row's relative error against float64, for the output, the input's gradient and each weight's."""
    exact = results(copy.deepcopy(model).double(), x.double(), dy.double())
    with fp8.fp8_autocast(recipe):
        got = results(model, x, dy)
    return [f"{((a - b).norm(dim=1) / b.norm(dim=1)).median():.3f}" for a, b in zip(got, exact, strict=True)]


def with_outliers(size: float) -> Tensor:
    """One value in each of four tokens is `size` times as large."""
    data = torch.randn(TOKENS, WIDTH)
    data[torch.randperm(TOKENS)[:4], torch.randperm(WIDTH)[:4]] = size
    return data


def main() -> None:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", fp8.FP8Warning)
    layer, sizes = fp8.Linear(WIDTH, WIDTH, bias=False), (1.0, 1e4, 1e5, 1e6)
    data = [(with_outliers(size), with_outliers(size)) for size in sizes]
    rows = [[name, *(" / ".join(errors(copy.deepcopy(layer), *pair, name)) for pair in data)] for name in RECIPES]
    print("Output / input gradient / weight gradient")
    print(table(["recipe", *(f"outliers of {size:g}" for size in sizes)], rows), end="\n\n")

    rows = []
    for low_memory in (False, True):
        torch.manual_seed(1)
        block = fp8.MLP(WIDTH, 3 * WIDTH, low_memory=low_memory)
        rows.append([str(low_memory), *errors(block, *data[0], "delayed")])
    print(table(["low_memory", "output", "input gradient", "gate's", "up's", "down's"], rows))


if __name__ == "__main__":
    main()
