"""Brings traced arithmetic to one normal form, so that two ways of writing a formula compare equal.

A formula is a sum of terms, each a coefficient times powers of atoms. An atom is a node that the caller treats as
given, or a function of another formula. Nothing may cancel: `x + big - big` rounds, and `0 * gain` has a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from .graph import INPUT, LAYER, TENSOR, Node, NotFusable
from .torch_ops import CAST, COLUMNS, METADATA, may_share_memory

MAX_TERMS = 64
Term = frozenset[tuple[Hashable, float]]  # atoms with their exponents
_ONE: Term = frozenset()


def _not_fusable(what: str) -> NotFusable:
    return NotFusable(f"its forward {what}")


def _merged(pairs: list[tuple[Any, float]]) -> dict[Any, float]:
    total: dict[Any, float] = {}
    for key, number in pairs:
        if not 0 < abs(number) < math.inf or total.get(key, 0) * number < 0:
            raise _not_fusable("has terms that cancel")
        total[key] = total.get(key, 0) + number
    if len(total) > MAX_TERMS:
        raise _not_fusable("has too long a formula")
    return total


@dataclass(frozen=True, eq=False)
class Formula:
    terms: dict[Term, float]

    @staticmethod
    def of(value: Formula | float) -> Formula:
        return value if isinstance(value, Formula) else Formula({_ONE: float(value)} if value else {})

    @staticmethod
    def atom(atom: Hashable, exponent: float = 1) -> Formula:
        return Formula({frozenset({(atom, exponent)}): 1.0})

    def key(self) -> frozenset[tuple[Term, float]]:
        """Equal for formulas whose constants agree to six digits."""
        return frozenset((term, float(f"{number:.6g}")) for term, number in self.terms.items())

    def through(self, function: str) -> Formula:
        return Formula.atom((function, self.key()))

    def __add__(self, other: Formula | float) -> Formula:
        return Formula(_merged([*self.terms.items(), *Formula.of(other).terms.items()]))

    def __sub__(self, other: Formula | float) -> Formula:
        return self + Formula.of(other) * -1 if isinstance(other, Formula) else self + -other

    def __mul__(self, other: Formula | float) -> Formula:
        if not self.terms or not (theirs := Formula.of(other).terms):
            raise _not_fusable("multiplies by zero")
        pairs = [([*a, *b], m * n) for a, m in self.terms.items() for b, n in theirs.items()]
        return Formula(_merged([(frozenset(_merged(atoms).items()), number) for atoms, number in pairs]))

    def __pow__(self, exponent: float) -> Formula:
        if exponent in (1, 2, 3, 4):
            return math.prod([self] * int(exponent - 1), start=self)  # type: ignore[call-overload]
        if len(self.terms) == 1 and exponent == -1:
            ((term, number),) = self.terms.items()
            return Formula({frozenset((atom, -power) for atom, power in term): 1 / number})
        return Formula.atom(("base", self.key()), exponent)


def silu(x: Formula) -> Formula:
    return x * x.through("sigmoid")


def gelu(x: Formula, approximate: object = "none") -> Formula:
    if approximate == "tanh":
        return x * 0.5 * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).through("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).through("erf") + 1)


def standardized(x: Formula, eps: float, centered: bool) -> Formula:
    x = x - x.through("mean") if centered else x
    return x * ((x**2).through("mean") + eps) ** -0.5


_BINARY: dict[str, Callable[[Formula, Formula], Formula]] = {
    "add": Formula.__add__,
    "sub": Formula.__sub__,
    "mul": Formula.__mul__,
    "div": lambda a, b: a * b**-1,
}
_NORM_OPTIONS = {"normalized_shape", "weight", "bias", "eps"}
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}


class Algebra:
    """The formulas of one trace's values. The input, tensor attributes and layers' outputs are atoms."""

    def __init__(self, steps: list[Node], narrowest: torch.dtype | None) -> None:
        """Raises unless every step is arithmetic on single tokens, in `narrowest` or in a wider type."""
        self._formulas: dict[Node, Formula] = {}
        self._dtypes = narrowest, torch.float32, torch.float64
        aliased = {node for step in steps if may_share_memory(step) for node in (step, step.args[0])}
        for step in steps:
            if step.in_place and (step.args[0] in aliased or getattr(step.args[0], "op", INPUT) in (INPUT, TENSOR)):
                raise _not_fusable(f"changes a tensor in place with {step.op}")
            if step.op != METADATA:
                self._formulas[step] = self._formula(step)

    def __getitem__(self, value: object) -> Formula:
        if isinstance(value, Node) and value.op != METADATA:
            return self._formulas.get(value) or Formula.atom(value)
        if type(value) not in (int, float):
            raise _not_fusable("computes with something other than tensors and plain numbers")
        return Formula.of(value)  # type: ignore[arg-type]

    def _formula(self, step: Node) -> Formula:
        op, options = step.op, dict(step.kwargs)
        if op == LAYER:
            return Formula.atom(step)
        x, *others = step.args or (None,)
        if op == COLUMNS:
            return Formula.atom((COLUMNS, self[x].key(), *others))
        if op in ("layer_norm", "rms_norm") and isinstance(x, Node) and not others and set(options) <= _NORM_OPTIONS:
            return self._norm(x, op == "layer_norm", **options)
        if op in ("mean", "sum", "var") and isinstance(x, Node) and x.width and step.width == 1:
            return self._reduction(op, self[x], x.width, options)
        if op == "gelu" and not others and set(options) <= {"approximate"}:
            return gelu(self[x], options.get("approximate", "none"))
        if op in ("clamp", "clamp_min") and not others and options == {"min": 0}:
            return self[x].through("clamp")  # unlike ReLU, it passes a gradient on at zero
        if not options and op in _BINARY and len(others) == 1:
            return _BINARY[op](self[x], self[others[0]])
        if not options and op == "pow" and len(others) == 1 and type(others[0]) in (int, float):
            return self[x] ** others[0]  # type: ignore[operator]
        if not options and not others:
            if op in ("sigmoid", "tanh", "erf", "relu"):
                return self[x].through(op)
            if op in _POWERS or op in ("silu", "neg"):
                return self[x] ** _POWERS[op] if op in _POWERS else silu(self[x]) if op == "silu" else self[x] * -1
            if op in ("contiguous", "clone") or (op == CAST and step.dtype in self._dtypes):
                return self[x]
        raise _not_fusable(f"casts to {step.dtype}" if op == CAST else f"uses {'an index' if op == 'getitem' else op}")

    def _reduction(self, op: str, x: Formula, width: int, options: dict[str, object]) -> Formula:
        others = {name: value for name, value in options.items() if name not in ("dim", "keepdim")}
        if op == "var" and others in ({"unbiased": False}, {"correction": 0}):
            return ((x - x.through("mean")) ** 2).through("mean")
        if op == "var" or others:
            raise _not_fusable(f"uses {op} with other options than a norm's")
        return x.through("mean") * (width if op == "sum" else 1)

    def _norm(
        self,
        x: Node,
        centered: bool,
        normalized_shape: Any = None,
        weight: Any = None,
        bias: Any = None,
        eps: Any = None,
    ) -> Formula:
        if normalized_shape not in (x.width, (x.width,), [x.width]) or type(eps) not in (float, int, type(None)):
            raise _not_fusable("normalises over more than the last dimension")
        eps = eps if eps is not None else 1e-5 if centered else torch.finfo(torch.float32).eps
        y = standardized(self[x], eps, centered)
        y = y if weight is None else y * self[weight]
        return y if bias is None else y + self[bias]
