"""Finds the forms of inline_steps.py among a transcript's statements. Each function changes the block in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..kernels.enums import MAX_PARTS
from ..kernels.producers import Activation
from . import decoder_steps as steps
from . import inline_steps
from .activations import name_of
from .base import dotted
from .modulation import ADD, MUL, TO
from .tracing.graph import Path
from .tracing.regions import Region, between, cut_out, escapes, proved, replace
from .tracing.statements import UNPACK, Block, Kind, Statement, Variable, has_effect, only_reader, readers, source_of
from .tracing.transcriber import MODULE

_SIZES = {"shape", "size", "dtype", "getitem", UNPACK, "add", "sub", "mul", "floor_divide"}
_CASTS = {"float", "to", "type", "type_as"}
_ARITHMETIC = {*_SIZES, *_CASTS, "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "contiguous"}
_REDUCTIONS, _NORMS = {"mean", "sum", "var"}, {"rms_norm", "layer_norm"}
_SPLITS = {"getitem", UNPACK, "narrow", "select"}
_VIEWS = {"view", "reshape", "unflatten", "permute", "transpose", "movedim", "unbind", "chunk", "split", "tensor_split"}
_VIEWS |= {"split_with_sizes"}
_ACTIVATIONS = {*_ARITHMETIC, "relu", "clamp", "clamp_min", "gelu", "silu", "sigmoid", "tanh", "erf", "dropout"}
_ACTIVATIONS |= {"chunk", "split"}


class KnownLayer(NamedTuple):
    """Of a `decoder_steps.linear`."""

    path: Path
    width: int  # of its output
    trains: bool


def _having(block: Block, function: Any) -> Iterator[Statement]:
    """Those that are still there when their turn comes."""
    return (statement for statement in list(block) if statement.function is function and statement in block)


def _widening(value: Any, block: Block) -> Statement | None:
    """The `x.float()` that made the value."""
    cast = source_of(value, block)
    is_to = cast is not None and cast.op == "to" and cast.args[1:] == (torch.float32,)
    is_float = cast is not None and cast.op == "float" and len(cast.args) == 1
    return cast if cast is not None and (is_to or is_float) and cast.kind is Kind.PURE and not cast.kwargs else None


def _binary(statement: Statement | None, op: str) -> bool:
    is_op = statement is not None and statement.op == op and statement.kind is Kind.PURE and not statement.kwargs
    return is_op and [type(argument) for argument in statement.args] == [Variable, Variable]  # type: ignore[union-attr]


def _norm_ends(statement: Statement, block: Block) -> Iterator[tuple[Variable, Variable]]:
    """The input and the result of a norm that ends in the statement, as far as its ops suggest."""
    if statement.op in _NORMS and statement.args:
        yield statement.args[0], statement.targets[0]
    if _binary(statement, "mul") or _binary(statement, "div"):
        for x, factor in (statement.args, statement.args[::-1]):
            x = centering.args[0] if _binary(centering := source_of(x, block), "sub") and centering else x
            root = source_of(factor, block)
            if root is not None and root.op in ("rsqrt", "sqrt", "pow"):
                yield x, statement.targets[0]


def find_function_norms(block: Block) -> None:
    for last in list(block):
        for x, y in _norm_ends(last, block) if last in block else ():
            found = type(x) is Variable and between(x, [y], block, {*_ARITHMETIC, *_REDUCTIONS, *_NORMS})
            if found and (ops := [inner.op for inner in found if inner.op in _REDUCTIONS | _NORMS]):
                region, inputs = cut_out(found, x, y)
                site = inline_steps.FunctionNorm(region, (f"F.{ops[0]}" if ops[0] in _NORMS else "a spelled-out norm",))
                targets = y, Variable(f"{y.name}_producer"), Variable(f"{y.name}_input")
                if replace(found, Statement(targets, steps.norm, (site, inputs, (x,), False)), block):
                    break


def _tail_op(statement: Statement | None, y: Variable, x: Variable, may_add: bool) -> tuple[str, Any] | None:
    if statement is None or statement.kind is not Kind.PURE or statement.kwargs or statement.args.count(y) != 1:
        return None
    if _binary(statement, MUL) or (may_add and _binary(statement, ADD)):
        (operand,) = [argument for argument in statement.args if argument != y]
        return None if operand == x else (statement.op or "", operand)
    if statement.op in ("to", "type_as") and len(statement.args) == 2 and statement.args[0] == y:
        target = statement.args[1]
        return (TO, None if target == x else target) if type(target) in (Variable, torch.dtype) else None
    return (TO, torch.float32) if statement.op == "float" and len(statement.args) == 1 else None


def find_tails(block: Block) -> Iterator[str]:
    """Casts around a norm, and the scale and the shift after it, become part of its step."""
    for norm in _having(block, steps.norm):
        (site, module, (x,), _), y = norm.args, norm.targets[0]
        cast = _widening(x, block)
        widens = cast is not None and only_reader(x, block) is norm
        x, old, tail = cast.args[0] if cast and widens else x, [cast, norm] if cast and widens else [norm], list[Any]()
        while op := _tail_op(following := only_reader(y, block), y, x, MUL in dict(tail)):
            known = getattr(source_of(op[1], block), "known", None)
            if following is None or type(known) in (int, float) or has_effect(block, norm, following):
                break
            old, tail, y = [*old, following], [*tail, op], following.targets[0]
        new = Statement((y, *norm.targets[1:]), steps.norm, (site, module, (x,), False))
        new.kwargs = {"widens": widens, "tail": tuple(tail)}
        if tail and replace(old, new, block) and ADD in dict(tail):
            yield f"a scale and a shift in {dotted([site.path])}"


def find_gated_sums(block: Block) -> Iterator[str]:
    for cast in [
        statement
        for statement in block
        if statement.op == "type_as" and len(statement.args) == 2 and not statement.kwargs
    ]:
        if not _binary(total := source_of(cast.args[0], block), "add") or total is None:
            continue
        for stream, term in (total.args, total.args[::-1]):
            widened, product = _widening(stream, block), source_of(term, block)
            if widened is None or widened.args[0] != cast.args[1] or product is None or not _binary(product, "mul"):
                continue
            casts = [_widening(factor, block) for factor in product.args]
            factors = [factor if own is None else own.args[0] for factor, own in zip(product.args, casts, strict=True)]
            old = [statement for statement in block if statement in (widened, *casts, product, total, cast)]
            region, inputs = cut_out(old, x := widened.args[0], cast.targets[0])
            new = Statement(cast.targets, inline_steps.gated_sum, (region, x, *factors, *inputs))
            if not escapes(old, cast.targets, block) and replace(old, new, block):
                yield "gated residual additions"
                break


class _Activation(NamedTuple):
    layer: Statement
    statements: Block
    region: Region
    inputs: tuple[Variable, ...]
    name: str


def _layers_behind(value: Variable, block: Block) -> Iterator[Statement]:
    """Those that lead to the value through nothing but an activation's ops."""
    wanted = {value}
    for statement in reversed(block):
        if wanted.isdisjoint(statement.targets):
            continue
        if statement.function is steps.linear:
            yield statement
        elif statement.op in _ACTIVATIONS:
            wanted.update(statement.operands())


def _activation_before(reader: Statement, hidden: Any, block: Block) -> _Activation | None:
    """The layer and the activation that make `hidden`, if nothing but the reader sees any of their values."""
    if type(hidden) is not Variable or only_reader(hidden, block) is not reader:
        return None
    for layer in _layers_behind(hidden, block):
        found = between(pre := layer.targets[0], [hidden], block, _ACTIVATIONS)
        if found and not escapes([layer, *found], [hidden], block) and not has_effect(block, layer, found[-1]):
            region, inputs = cut_out(found, pre, hidden)
            numbers = [getattr(source_of(value, block), "known", None) for value in inputs]
            proof = proved(inline_steps.prove_activation, region, (None, torch.float32, layer.known.width, *numbers))
            return proof and _Activation(layer, found, region, inputs, name_of(Activation(*proof[0])))
    return None


def find_feed_forwards(block: Block) -> Iterator[str]:
    for down in _having(block, steps.linear):
        if found := _activation_before(down, down.args[1], block):
            up = found.layer
            operands = found.region, MODULE, up.args[0], down.args[0], up.args[1], None, *found.inputs
            if replace(
                [up, *found.statements, down], Statement(down.targets, inline_steps.feed_forward, operands), block
            ):
                yield f"{found.name} feed-forward of {dotted([up.known.path, down.known.path])}"


def find_concatenations(block: Block) -> Iterator[str]:
    for layer in _having(block, steps.linear):
        cat = source_of(layer.args[1], block)
        if cat is None or cat.op not in ("cat", "concat") or only_reader(cat.targets[0], block) is not layer:
            continue
        parts, *dims = *cat.args, *cat.kwargs.values()
        if type(parts) not in (list, tuple) or len(parts) != 2 or len(dims) != 1 or parts[0] == parts[1]:
            continue
        # Nothing else can reach the activation's input, so it may wait until after attention.
        found = cat.kind is Kind.PURE and not has_effect(block, cat, layer) and _activation_before(cat, parts[1], block)
        if found and not found.inputs:
            operands = found.region, layer.args[0], parts[0], found.layer.targets[0], dims[0]
            new = Statement(layer.targets, inline_steps.after_concatenation, operands)
            if replace([*found.statements, cat, layer], new, block, past_effects=True):
                yield f"{found.name} and concatenation in the cast for {dotted([layer.known.path])}"


def _parts(whole: Variable, block: Block) -> list[Variable]:
    """The first values that are parts of the whole, if all its readers lead to such."""
    found: list[Variable] = []
    for reader in [reader for reader in readers(whole, block) if reader.op not in ("shape", "size", "dtype")]:
        further = (
            reader.op in _VIEWS and reader in block and reader.args[0] == whole and _parts(reader.targets[0], block)
        )
        if not (further or (reader.op in _SPLITS and reader.args[0] == whole)):
            return []
        found += further or reader.targets
    return found


def find_splits(block: Block) -> Iterator[str]:
    for layer in _having(block, steps.linear):
        parts = _parts(whole := layer.targets[0], block)
        found = (
            layer.known.trains
            and 1 < len(parts) <= MAX_PARTS
            and between(whole, parts, block, {*_SIZES, *_SPLITS, *_VIEWS})
        )
        if found and not escapes([layer, *found], parts, block):
            region, inputs = cut_out(found, whole, tuple(parts))
            if replace(
                [layer, *found], Statement(tuple(parts), inline_steps.split, (region, *layer.args, *inputs)), block
            ):
                yield f"{dotted([layer.known.path])} in {len(parts)} parts, if tokens are many"
