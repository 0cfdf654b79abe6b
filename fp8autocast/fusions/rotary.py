"""Attention that calls a function for RoPE: that call, and the norms of queries and keys, become one kernel.

The module's own forward runs on its real globals, as a copy that looks the function up under another name. Each call of
ours is checked against a proof of the function; see rotary_form.py. A compiler does all this by itself.
"""

from __future__ import annotations

import dis
import functools
import inspect
import weakref
from collections.abc import Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..formats import HIGH_PRECISION
from ..frames import local
from ..functional.rotary import Rotation, rotate
from ..nn.base import weight_of
from ..nn.class_swap import original_class
from ..torch_private.dynamo import never_traced_code
from .base import Fusion, ModuleCall, child_at, dotted
from .deferred import value_of, with_values
from .norm import DeferredNorm
from .rotary_form import Arguments, RotaryForm, prove_rotary
from .tracing.graph import CALL, Node, NotFusable, Path, Trace, nodes_in
from .tracing.guards import Guard, hold, is_constant
from .tracing.objects import selected_function

# For planning, before any real call: a head's width and its tables', when all of it turns and when half does.
_LIKELY = [Arguments(torch.float32, 32, torch.float32, width, 3) for width in (32, 16)]
_proofs: weakref.WeakKeyDictionary[Any, dict[Arguments, tuple[RotaryForm | str, list[Guard]]]]
_proofs = weakref.WeakKeyDictionary()


class RotaryMatch(NamedTuple):
    function: str  # its name among forward's globals
    norms: tuple[Path, ...]  # of the queries and of the keys, if their outputs go nowhere else
    layers: tuple[Path, ...] = ()
    stacked: int = 0


def _form_of(function: Any, given: Arguments) -> RotaryForm | str:
    known = _proofs.setdefault(function, {})
    if given not in known or not hold(known[given][1], function):
        known[given] = prove_rotary(function, given)
    return known[given][0]


def _fused(function: Any, q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
    """The function's result, or None if the kernel cannot give it."""
    both = type(q) is type(k) is DeferredNorm and q.kind.one_plus == k.kind.one_plus
    both = both and q.can_join_reader() and k.can_join_reader()
    norms, (q, k) = ((q, k), (q.like, k.like)) if both else ((), (value_of(q), value_of(k)))
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == k.dim() == 4 and cos.dim()):
        return None
    alike = (q.dtype, q.shape[3], cos.dtype, cos.shape) == (k.dtype, k.shape[3], sin.dtype, sin.shape)
    usable = q.dtype in HIGH_PRECISION and q.device == k.device == cos.device == sin.device and not q.is_meta
    if not (alike and usable and is_constant((*args, *kwargs.values()))) or cos.requires_grad or sin.requires_grad:
        return None
    given = Arguments(q.dtype, q.shape[3], cos.dtype, cos.shape[-1], cos.dim(), args, tuple(kwargs.items()))
    if isinstance(form := _form_of(function, given), str):
        return None
    for dim in (*form.unsqueezed, *[0] * (4 - cos.dim() - len(form.unsqueezed))):
        cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim)
    if cos.dim() > 4 or not all(
        [n == 1 or n == a == b for n, a, b in zip(cos.shape[:3], q.shape, k.shape, strict=False)]
    ):
        return None
    if cos.dtype != form.arithmetic:
        cos, sin = cos.to(form.arithmetic), sin.to(form.arithmetic)
    eps, one_plus = tuple([one.kind.eps for one in norms]), any([one.kind.one_plus for one in norms])
    return rotate(q, k, [one.weight for one in norms], Rotation(cos, sin, form.rotary_dim, form.result, eps, one_plus))


def _substitute(space: dict[str, Any], name: str, *args: Any, **kwargs: Any) -> Any:
    original, attention = space[name], local.rotating
    function = None if attention is None or len(args) < 4 else selected_function(original, attention)
    return (function and _fused(function, *args, **kwargs)) or with_values(original, *args, **kwargs)


@functools.lru_cache(256)
def _renamed(code: CodeType, name: str, alias: str) -> CodeType | None:
    """The code with one global under another name. None if an attribute shares that name."""
    uses = {one.opname for one in dis.get_instructions(code) if one.opcode in dis.hasname and one.argval == name}
    constants = [_renamed(one, name, alias) or one if isinstance(one, CodeType) else one for one in code.co_consts]
    names = tuple(alias if one == name else one for one in code.co_names)
    # Dynamo keeps what it compiles on the code object, and must not compile this copy.
    return None if uses - {"LOAD_GLOBAL"} else never_traced_code(code.replace(co_names=names, co_consts=(*constants,)))


def _rebuilt(function: Any, name: str, module: nn.Module) -> FunctionType | None:
    """A copy of a forward, and of the decorators around it, that calls our function. None if that cannot be made."""
    if type(function) is not FunctionType:
        return None
    space, cells, alias = function.__globals__, function.__closure__, f"_fp8autocast_{name}"
    if (inner := vars(function).get("__wrapped__")) is not None:
        places = [at for at, cell in enumerate(cells or ()) if cell == CellType(inner)]
        if len(places) != 1 or cells is None or (copy := _rebuilt(inner, name, module)) is None:
            return None
        cells = (*cells[: places[0]], CellType(copy), *cells[places[0] + 1 :])
    elif selected_function(space.get(name), module) is None:
        return None
    elif alias not in space:
        space[alias] = functools.partial(_substitute, space, name)
    if (code := _renamed(function.__code__, name if inner is None else alias, alias)) is None:
        return None
    copy = FunctionType(code, space, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _likely_names(module: nn.Module) -> dict[str, Any]:
    forward = inspect.unwrap(original_class(module).forward)
    names = forward.__code__.co_names if type(forward) is FunctionType else ()
    likely = [name for name in names if "rot" in name.lower() or "rope" in name.lower()]
    return {name: one for name in likely if selected_function(one := forward.__globals__.get(name), module)}


def _norm_before(node: Node, call: Node, trace: Trace) -> Path | None:
    """The child that `node` comes from through transpositions alone, if nothing else reads or changes any of them."""
    chain = [node]
    while chain[-1].op == "transpose" and isinstance(chain[-1].args[0], Node) and not chain[-1].kwargs:
        chain.append(chain[-1].args[0])
    reads = [one for step in trace.steps for one in step.operands()] + nodes_in(trace.result) + [*trace.inspected]
    if chain[-1].op != CALL or len(chain[-1].args) != 1 or any(reads.count(one) != 1 for one in chain):
        return None
    between = trace.steps[trace.steps.index(chain[-1]) : trace.steps.index(call)]
    return None if any(step.in_place for step in between) else chain[-1].path


class Rotary(Fusion):
    name = "RoPE"
    inlines = False
    replaces_forward = False
    serves_frozen = False

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        widths = [weight_of(layer).shape[1] for layer in layers.values()]
        return max(widths, key=widths.count) if widths and _likely_names(module) else None

    def match_all(self, module: nn.Module, traces: Sequence[Trace]) -> RotaryMatch:
        reason = "its forward does not give queries, keys and two tables to a function"
        for name, callee in _likely_names(module).items():
            calls = [(step, trace) for trace in traces for step in trace.steps if step.callee is callee]
            if not any(len(call.operands()) >= 4 for call, _ in calls):
                continue
            forms = [_form_of(selected_function(callee, module), given) for given in _LIKELY]
            if all(isinstance(form, str) for form in forms):
                reason = str(forms[0])
                continue
            if _rebuilt(original_class(module).forward, name, module) is None:
                raise NotFusable("its forward has a decorator that cannot be followed")
            found = {tuple(_norm_before(one, call, trace) for one in call.operands()[:2]) for call, trace in calls}
            norms: Any = found.pop()
            # On every way through forward, each norm's one output must meet that end.
            counts = {sum(step.op == CALL and step.path in norms for step in trace.steps) for trace in traces}
            ways = len(calls) == len({id(trace) for _, trace in calls}) == sum(not one.raised for one in traces)
            if not found and all(norms) and ways and max(counts) == 2:
                return RotaryMatch(name, norms)
            for trace in traces:  # what follows the call cannot change it
                trace.guards_needed = max(call.guards_before for call, _ in calls)
            return RotaryMatch(name, ())
        raise NotFusable(reason)

    def can_run(self, module: nn.Module, match: RotaryMatch, x: Tensor) -> bool:
        return not is_dynamo_compiling() and local.frame.enabled and not local.frame.calibrating

    def forward(self, module: nn.Module, match: RotaryMatch, call: ModuleCall) -> Any:
        forward = _rebuilt(getattr(call.own_forward, "__func__", None), match.function, module)
        if forward is None:
            return call.own_forward(*call.args, **call.kwargs)
        before = local.rotating, local.rotated_norms
        local.rotating, local.rotated_norms = module, [child_at(module, path) for path in match.norms]
        try:
            return forward(module, *call.args, **call.kwargs)
        finally:
            local.rotating, local.rotated_norms = before

    def describe(self, module: nn.Module, match: RotaryMatch) -> str:
        norms = [child_at(module, path) for path in match.norms]
        fused = norms and all(getattr(vars(one).get("_fp8"), "is_norm", False) for one in norms)
        return f"RoPE with {dotted(match.norms)}" if fused else "RoPE"
