"""Notes what a traced forward computes and reads. tracer.py adds how it calls functions and modules."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from . import objects, torch_ops
from .graph import CALL, INPUT, TENSOR, Node, Path, Trace
from .guards import ABSENT, ATTRIBUTE, ITEM, KEYS, PARTS, Guard, Guards, Reader, is_constant
from .stand_ins import Computed, Real, StandIn, Stop, behind, is_stand_in
from .torch_ops import CAST, COLUMNS, METADATA


class Recorder:
    """Guards last for all of a forward's traces; `begin` starts the next trace."""

    def __init__(self, module: Any, autocast: torch.dtype | None) -> None:
        self.module, self.autocast = module, autocast
        self.guards: list[Guard] = []
        self._places: dict[tuple[int, Reader, object], tuple[int, Any]] = {}

    def begin(self, trace: Trace, choices: list[bool]) -> StandIn:
        self.trace, self.choices, self._branches = trace, choices, 0
        self.has_effects, self._guards_used = False, 0
        self._stand_ins: dict[tuple[str, int], StandIn] = {}
        return self._wrap(self.module, 0, ())

    # Reads of real objects.

    def _wrap(self, value: Any, place: int, path: Path | None) -> Any:
        if value is ABSENT or is_constant(value):
            return value
        # A guard knows a tensor only by its type and shape, so each place counts as another tensor.
        key = ("place", place) if isinstance(value, Tensor) else ("id", id(value))
        if key not in self._stand_ins:
            what: Computed | Real = Real(value, place, path)
            if isinstance(value, Tensor):
                width = value.shape[-1] if value.dim() else None
                what = Computed(Node(TENSOR, (value.shape,), dtype=value.dtype, width=width, path=path), True)
            self._stand_ins[key] = StandIn(self, what)  # type: ignore[arg-type]
        return self._stand_ins[key]

    def _guard(self, place: int, owner: Any, reader: Reader, key: Any) -> tuple[int, Any]:
        if (place, reader, key) not in self._places:
            value = reader.read(owner, key)
            self.guards.append(Guard.on(place, reader, key, value))
            self._places[place, reader, key] = len(self.guards), value
        return self._places[place, reader, key]

    def read(self, owner: Real, reader: Reader, key: Any, path: Path | None = None) -> Any:
        """Reads a value now, and guards on it."""
        place, value = self._guard(owner.place, owner.value, reader, key)
        self._guards_used = max(self._guards_used, place)
        return self._wrap(value, place, path)

    def adopt(self, guards: Guards, owner: Real) -> None:
        """Adds the guards of a proof about that object, which must hold now."""
        found = [(owner.place, owner.value)]
        for guard in guards.all:
            found.append(self._guard(*found[guard.owner], guard.reader, guard.key))

    def read_attribute(self, owner: Real, name: str) -> Any:
        if not isinstance(owner.value, nn.Module):
            return self.read(owner, ATTRIBUTE, name)
        reader = next((reader for table, reader in PARTS.items() if name in vars(owner.value)[table]), ATTRIBUTE)
        return self.read(owner, reader, name, None if owner.path is None else (*owner.path, name))

    def _keys(self, owner: Real) -> tuple[Any, ...]:
        if objects.holds_children_in_order(owner.value):
            owner = behind(self.read(owner, ATTRIBUTE, "_modules"))  # type: ignore[assignment]
        elif type(owner.value) not in objects.CONTAINERS:
            raise Stop(f"looks into a {type(owner.value).__name__}")
        keys = self.read(owner, KEYS, None)
        if is_stand_in(keys):
            raise Stop("looks into a dictionary whose keys are objects")
        return keys

    def _element(self, owner: Real, key: Any) -> Any:
        return self.read_attribute(owner, key) if isinstance(owner.value, nn.Module) else self.read(owner, ITEM, key)

    def elements(self, owner: StandIn, count: int | None = None) -> list[Any]:
        what = behind(owner)
        if isinstance(what, Real):
            keys = self._keys(what)
            return list(keys) if isinstance(what.value, dict) else [self._element(what, key) for key in keys]
        if count is None:
            raise Stop("loops over something that is only known when it runs")
        count = what.length or count if count < 0 else count
        if count < 0:  # `*shape`: one stand-in for however many there are
            return [self.apply("getitem", (owner, slice(None)), {})]
        return [self.apply("getitem", (owner, index - count), {}) for index in range(count)]

    def item(self, owner: StandIn, key: Any) -> Any:
        what = behind(owner)
        if isinstance(what, Computed):
            return self.apply("getitem", (owner, key), {})
        if type(what.value) in objects.MAPPINGS and is_constant(key):
            if (found := self.read(what, ITEM, key)) is ABSENT:
                raise KeyError(key)
            return found
        if type(key) is int and (type(what.value) in (list, tuple) or objects.holds_children_in_order(what.value)):
            return self._element(what, self._keys(what)[key])
        return self.effect(f"indexes a {type(what.value).__name__}", owner, key)

    def truth(self, value: StandIn) -> bool:
        what = behind(value)
        if isinstance(what, Real):
            return objects.is_always_true(what.value) or bool(self._keys(what))
        return self.next_choice()

    def next_choice(self) -> bool:
        """Which way this trace takes at a branch on data."""
        if self._branches == len(self.choices):
            self.choices.append(False)
        self._branches += 1
        return self.choices[self._branches - 1]

    # Steps.

    def as_nodes(self, value: Any) -> Any:
        """What a node holds for a value of the traced code."""
        if is_stand_in(value):
            what = behind(value)
            return what.node if isinstance(what, Computed) else what
        if type(value) is dict:
            return [self.as_nodes(entry) for entry in value.values()]
        return type(value)(map(self.as_nodes, value)) if type(value) in (list, tuple) else value

    def add(self, node: Node, trusted: bool = True) -> Any:
        node.guards_before = self._guards_used
        self.has_effects |= node.effect is not None
        self.trace.steps.append(node)
        return StandIn(self, Computed(node, trusted))  # type: ignore[arg-type]

    def effect(self, what: str, *operands: Any, callee: object = None) -> Any:
        return self.add(Node(CALL, self.as_nodes(operands), effect=what, callee=callee), trusted=False)

    def operator(self, name: str, *operands: Any) -> Any:
        reals = [what for operand in operands if is_stand_in(operand) and isinstance(what := behind(operand), Real)]
        if name == "contains" and reals and behind(operands[0]) is reals[0]:
            return operands[1] in self.elements(operands[0])
        known = all(is_constant(operand) or (is_stand_in(operand) and behind(operand) in reals) for operand in operands)
        if name in ("eq", "ne") and known and all(objects.is_safe_to_compare(real.value) for real in reals):
            a, b = (behind(operand).value if is_stand_in(operand) else operand for operand in operands)  # type: ignore[union-attr]
            return (a == b) == (name == "eq")
        return self.apply(name, operands, {})

    def apply(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of torch's functions."""
        in_place, op = op.endswith("_"), op.rstrip("_")
        args, kwargs = torch_ops.named(op, args, kwargs)
        in_place |= kwargs.pop("inplace", False) is not False
        node = Node(
            op,
            self.as_nodes(args),
            {name: self.as_nodes(argument) for name, argument in kwargs.items()},
            in_place=in_place,
        )
        parts = [behind(argument) for argument in _flattened([args, list(kwargs.values())]) if is_stand_in(argument)]
        if "out" in kwargs or not all(isinstance(part, Computed) and part.trusted for part in parts):
            node.effect = f"applies {op} to something other than tensors and numbers"
        elif not in_place and (simpler := self._simplified(node, args)) is not None:
            return simpler
        if op == "dropout" and (kwargs.get("training", True) is False or node.kwargs.get("p") == 0):
            return args[0]
        torch_ops.infer(node, self.autocast is not None)
        result = self.add(node, node.effect is None)
        if not in_place or not is_stand_in(args[0]) or not isinstance(target := behind(args[0]), Computed):
            return result
        target.node = node
        return args[0]

    def _simplified(self, node: Node, args: tuple[Any, ...]) -> Any:
        """Casts, sizes and parts of the last dimension, each in one form."""
        x, op = node.args[0] if node.args else None, node.op
        if not isinstance(x, Node):
            return None
        if (dtype := torch_ops.cast_target(op, node.args, node.kwargs)) is not None:
            return args[0] if dtype == x.dtype else self.add(Node(CAST, (x,), dtype=dtype, width=x.width, rank=x.rank))
        if op in ("ndim", "dim") and x.op == INPUT and x.rank is not None:
            return x.rank
        last = node.args[1:] == (-1,) and (op == "size" or (op == "getitem" and x.op == METADATA and x.width))
        if last and x.width is not None:
            return x.width
        if op == "getitem" and x.op == METADATA and x.width and node.args[1] == slice(-1, None):
            return (x.width,)
        if torch_ops.is_metadata(node):
            is_shape = op in ("shape", "size") and len(node.args) == 1 and not node.kwargs
            return self.add(Node(METADATA, width=x.width if is_shape else None))
        ranges = torch_ops.column_ranges(node)
        if ranges is None:
            return None
        parts = [self.add(Node(COLUMNS, (x, a, b), dtype=x.dtype, width=b - a, rank=x.rank)) for a, b in ranges]
        return parts[0] if op == "getitem" else tuple(parts)

    def tensor_attribute(self, owner: StandIn, what: Computed, name: str) -> Any:
        if name == "dtype" and what.node.dtype is not None:
            return what.node.dtype
        if name == "shape" and (shape := torch_ops.known_shape(what.node)) is not None:
            return shape
        is_method = callable(getattr(Tensor, name, None))
        if torch_ops.is_pure(name) and is_method:
            return MethodType(lambda x, *args, **kwargs: self.apply(name, (x, *args), kwargs), owner)
        if what.trusted and (what.node.op == METADATA or (torch_ops.is_pure(name) and hasattr(Tensor, name))):
            return self.add(Node(METADATA)) if what.node.op == METADATA else self.apply(name, (owner,), {})
        return self.effect(f"uses .{name}", owner)


def _flattened(value: Any) -> list[Any]:
    if type(value) is slice:
        return _flattened([value.start, value.stop, value.step])
    return [leaf for part in value for leaf in _flattened(part)] if type(value) in (list, tuple) else [value]
