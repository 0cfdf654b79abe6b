"""Where does the guard help? Each step's gradient error against bf16, through events that real runs have.

    python benchmarks/guard.py --out benchmarks/results/guard.json
    python benchmarks/guard.py --render benchmarks/results/guard.json    # the tables in docs/results.md

One model trains in bf16. Every recipe has a copy that shares its weights and keeps its own scaling state, so all
gradients of a step are taken at the same weights, and training's chaos does not enter.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pretrained
import tables
import torch
from torch import Tensor, nn
from tqdm import tqdm

import fp8autocast as fp8
from fp8autocast.cli.arguments import positive

RECIPES = {
    "guarded": fp8.DelayedScaling(),
    "unguarded": fp8.DelayedScaling(guard=False),
    "current": fp8.TensorwiseScaling(),
    "guarded, E4M3": fp8.DelayedScaling(fp8_format=fp8.Format.E4M3),
}
RATE = 5e-5
IGNORED = -100


class Event(NamedTuple):
    name: str
    text: str = "prose"
    fresh_state: bool = False
    supervised: int | None = None  # tokens at the end of each sequence; by default all
    rate: float = RATE


EVENTS = (
    Event("the first steps", fresh_state=True),
    Event("steady training"),
    Event("a resume without scaling state", fresh_state=True),
    Event("a switch from prose to code", "code"),
    Event("4 supervised tokens a sequence", "code", supervised=4),
    Event("all tokens supervised again", "code"),
    Event("a learning rate 20 times as high", "code", rate=20 * RATE),
)


def sharing_weights(model: nn.Module) -> nn.Module:
    return fp8.convert(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    squares = [((one - other).square().sum(), other.square().sum()) for one, other in zip(found, expected, strict=True)]
    error, size = torch.tensor(squares, dtype=torch.float64).sum(0)
    return round(float(error / size) ** 0.5, 4)


def cast_counts(model: nn.Module) -> Tensor:
    """Of all casts, and of those whose scale was stale."""
    totals = fp8.health(model).scalars()
    return torch.tensor([totals["fp8/casts"], totals["fp8/overflows"] + totals["fp8/underflows"]]).long()


def steps_of(
    event: Event, batches: Iterator[Tensor], optimizer: torch.optim.Optimizer, model: Any, copies: dict[str, nn.Module]
) -> Iterator[dict[str, float]]:
    """Trains the model, and gives each recipe's error over the gradients of the layers that run in FP8."""
    layers = [one.name for one in fp8.summary(copies["guarded"]).layers if one.fp8]
    weights = [model.get_submodule(name).weight for name in layers]
    optimizer.param_groups[0]["lr"] = event.rate
    for tokens in batches:
        labels, errors = tokens.clone(), {}
        if event.supervised:
            labels[:, : -event.supervised] = IGNORED
        pretrained.loss_in_bf16(model, tokens, labels).backward()
        for name, recipe in RECIPES.items():
            with fp8.fp8_autocast(recipe):
                loss = pretrained.loss_in_bf16(copies[name], tokens, labels)
            errors[name] = relative_error(torch.autograd.grad(loss, weights), [one.grad for one in weights])
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield errors


def study(args: argparse.Namespace) -> dict[str, Any]:
    texts = {"prose": pretrained.prose(), "code": inspect.getsource(argparse) + inspect.getsource(inspect)}
    batches = {
        name: itertools.cycle(pretrained.sequences(text, args).split(args.batch)) for name, text in texts.items()
    }
    model, events = pretrained.load_model(args), {}
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    for event in tqdm(EVENTS, unit="event"):
        if event.fresh_state:
            copies = {name: sharing_weights(model) for name in RECIPES}
        before = cast_counts(copies["guarded"])
        steps = list(steps_of(event, itertools.islice(batches[event.text], args.steps), optimizer, model, copies))
        casts, stale = (cast_counts(copies["guarded"]) - before).tolist()
        errors = {name: [step[name] for step in steps] for name in RECIPES}
        events[event.name] = {"errors": errors, "casts": casts, "stale": stale}
    return {"events": events}


def against(name: str, other: str, events: dict[str, Any]) -> list[str]:
    """The geometric mean of the steps' ratios, since a few steps have far larger errors than the rest."""
    ours, theirs = (torch.tensor([e["errors"][one] for e in events.values()]).flatten() for one in (name, other))
    logs = (ours / theirs).log()
    return [f"{name} / {other}", f"{logs.mean().exp():.3f} ± {logs.std() / len(logs) ** 0.5:.3f}"]


def markdown(report: tables.Report) -> str:
    events, body = report["events"], []
    for name, event in events.items():
        errors = [torch.tensor(event["errors"][recipe]) for recipe in RECIPES]
        cells = [f"{steps[0]:.2f}; {steps.mean():.2f}" for steps in errors]
        body.append([name, *cells, f"{event['stale'] / event['casts']:.1%}"])
    pairs = ("guarded", "current"), ("unguarded", "guarded"), ("guarded, E4M3", "guarded")
    return "\n\n".join(
        [
            f"{pretrained.provenance(report)} Each event lasts {report['settings']['steps']} steps.",
            tables.table(["Error in the first step; mean", *RECIPES, "Casts repaired"], body),
            tables.table(["Over all steps", "Ratio of errors"], [against(*pair, events) for pair in pairs]),
        ]
    )


def main(argv: Sequence[str]) -> None:
    parser = pretrained.parser_for(__doc__, length=256, batch=1)
    parser.add_argument("--steps", type=positive, default=12, help="in each event")
    pretrained.run(parser, study, markdown, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
