"""A decoder layer, or any pre-norm block, as one function that is generated from the layer's own forward.

The forward is transcribed, with that of its attention. Each call of a fused child becomes a step that needs no further
proof, since the child's guards join the layer's. decoder_merging.py then merges neighbouring steps. All else, attention
itself included, runs as the model wrote it.

Children and helpers that hold layers, norms or activations are transcribed too. A child with hooks is called as a
module, and is then fused by itself. Compiled code uses a transcript only for what Inductor cannot do around a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..frames import gradients_on
from ..nn.base import LinearLayer, TakesOutput, weight_of
from ..nn.class_swap import Mixin, original_class
from ..nn.forwards import takes_norm, written_at
from ..nn.linear import FP8Layer
from ..nn.lora_params import base_of
from ..torch_private import COMPILED_CALL
from . import decoder_steps as steps
from .base import Fusion, ModuleCall, Proof, dotted, holders_of
from .decoder_merging import Merged, merge
from .fused import Fused, remembered_proof
from .inline_merging import KnownLayer
from .rotary import rotary_functions, why_not_rotary
from .shared_input import SharedInput
from .tracing.graph import NotFusable, Path
from .tracing.guards import ATTRIBUTE, Guards
from .tracing.stand_ins import Real, StandIn, Stop, behind, is_stand_in
from .tracing.statements import Kind, Variable, as_function
from .tracing.tracer import ANY_OBJECT, PLAIN_VALUE, THE_INPUT, USUAL_RANK, Settings, Signature, mark_of
from .tracing.transcriber import Held, Transcriber, held


class DecoderLayerMatch(NamedTuple):
    forward: Callable[..., Any]  # of the module, a function that calls its own forward, and the arguments
    description: str
    helps_compiler: bool
    layers: tuple[Path, ...] = ()
    stacked: int = 0


def _holds_free_layers(module: nn.Module) -> bool:
    """Whether a transcript would get to FP8 layers within it. Other fusions keep theirs, and blocks of a stack too."""
    if isinstance(module, Fused) and not isinstance(module._fp8.candidates[0].fusion, DecoderLayer):
        return False
    return isinstance(module, TakesOutput) or any(map(_holds_free_layers, module.children()))


def holds_blocks(module: nn.Module) -> bool:
    """Whether it has numbered parts with several FP8 layers each, such as a model's blocks, or experts."""
    parts = [child for name, child in module.named_modules() if name.rpartition(".")[2].isdigit()]
    return any(sum(isinstance(child, LinearLayer) for child in part.modules()) > 1 for part in parts)


def _is_worth_following(child: nn.Module) -> bool:
    """An activation, dropout or a norm without weights; or a part of a block that calls layers."""
    if not (child._modules or child._parameters or child._buffers):
        return True
    is_torchs = written_at(original_class(child).forward).startswith("torch.") and not isinstance(child, nn.Sequential)
    return not is_torchs and _holds_free_layers(child) and not holds_blocks(child)


def _shares_its_input(module: nn.Module) -> bool:
    return isinstance(module, Fused) and any(
        isinstance(candidate.fusion, SharedInput) for candidate in module._fp8.candidates
    )


class _LayerTranscriber(Transcriber):
    def begin(self, *args: Any) -> StandIn:
        self.ready: dict[tuple[int, Variable], Any] = {}  # the outputs of stacked layers, by layer and input
        self.inside = [Real(self.module, 0, ())]
        return super().begin(*args)

    def _step(
        self, function: Any, args: tuple[Any, ...], kind: Kind, rank: int | None, count: int = 1, known: Any = None
    ) -> list[Any]:
        results = [Held(target) for target in self.emit(function, args, kind, count, known=known).targets]
        for result in results:
            result.rank = rank
        return [StandIn(self, result) for result in results]

    def _site(self, child: Real, index: int, signature: Signature, rank: int | None) -> steps.Site | None:
        """Proves one of the child's fusions, and takes over its guards. It assumes the input's rank if it has to."""
        for ranks in (), (rank or USUAL_RANK,) * (len(signature.args) + len(signature.kwargs)):
            signature = signature._replace(ranks=ranks)
            if (proof := remembered_proof(child.value, (index, *signature))) is None:
                return None
            self.adopt(proof.guards, child)
            if proof.match is not None:
                fusion, path = child.value._fp8.candidates[index].fusion, child.path or ()
                return steps.Site(fusion, proof.match, signature.dtype, signature.width, path, signature.input_rank)
        return None

    def _signature_for(self, child: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
        """The input's type is a guess, which the step checks."""

        def mark(value: Any) -> object:
            if not is_stand_in(value):
                return mark_of(value)
            argument = self.marks.get(what.variable) if (what := held(value)) else None
            return THE_INPUT if value is x else PLAIN_VALUE if argument == THE_INPUT else argument or ANY_OBJECT

        weight = next(child.parameters(), None) if child._fp8.is_norm else None
        named = tuple((name, mark(argument)) for name, argument in kwargs.items())
        dtype = getattr(held(x), "dtype", None) or (self.signature.dtype if weight is None else weight.dtype)
        return Signature(tuple(map(mark, args)), named, dtype, child._fp8.width, self.autocast)

    def _call_module(self, module: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = self._real(module)
        child, is_fused = what.value, isinstance(what.value, Fused)
        given = args[0] if args else kwargs.get(child._fp8.input_name) if is_fused else None
        x, alone = held(given), len(args) == 1 and not kwargs
        if x and alone and (id(child), x.variable) in self.ready:
            return self.ready.pop((id(child), x.variable))
        is_promising = (
            not isinstance(child, Mixin) and id(child) not in self.not_followed and _is_worth_following(child)
        )
        if is_promising and self._is_only_its_forward(what):
            return self._follow_child(module, args, kwargs, optional=True)
        is_ours = is_fused or (alone and isinstance(child, TakesOutput))
        if x is None or not (is_ours and self._is_only_its_forward(what) and takes_norm(type(child))):
            return super()._call_module(module, args, kwargs)
        if not is_fused:
            # A fusion around this one may have computed the layer's output for the input, which `__call__` looks for.
            if self.marks.get(x.variable) == THE_INPUT and _shares_its_input(self.module):
                return self._step(self.variable_for(what), (x.variable,), Kind.PURE, x.rank)[0]
            known = KnownLayer(what.path or (), weight_of(base_of(child)).shape[0], isinstance(child, FP8Layer))
            return self._step(
                steps.linear, (self.variable_for(what), x.variable, None), Kind.PURE, x.rank, known=known
            )[0]

        self.read(self._real(self.read_attribute(what, "_fp8")), ATTRIBUTE, "candidates")
        signature, stack = self._signature_for(child, given, args, kwargs), None
        for index, (fusion, *_) in enumerate(child._fp8.candidates):
            replaces_call = alone and fusion.replaces_forward and not isinstance(fusion, DecoderLayer)
            serves = replaces_call or isinstance(fusion, SharedInput)
            site = self._site(what, index, signature, x.rank) if serves else None
            if site and fusion.is_norm:
                operands: Any = site, self.variable_for(what), (x.variable,), False
                return self._step(steps.norm, operands, Kind.PURE, x.rank, 3)[0]
            if site and replaces_call:
                return self._step(steps.fused, (site, self.variable_for(what), x.variable, None), Kind.PURE, None)[0]
            stack = site or stack
        is_attention = bool(stack or rotary_functions(child))
        if id(child) in self.not_followed or not (is_attention or _is_worth_following(child)):
            self.touch(child)
            return self.call_as_it_is(module, args, kwargs, (steps.child, x.variable, None))
        if stack:
            holders, operands = holders_of(child, stack.match), (stack, self.variable_for(what), x.variable, None)
            outputs = self._step(steps.stacked, operands, Kind.PURE, x.rank, len(holders))
            self.ready |= {(id(holder), x.variable): y for holder, y in zip(holders, outputs, strict=True)}
        result = self._follow_child(module, args, kwargs, optional=not is_attention)
        if stack and self.ready:  # a call that is not followed has computed them again
            self.failed_in = id(child)
            raise Stop("calls its layers in a function that cannot be followed")
        return result

    def _follow_child(self, module: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any], optional: bool) -> Any:
        self.inside.append(what := self._real(module))
        result = self.follow(id(what.value), self.forward_under(what, Fused), (module, *args), kwargs, optional)
        self.inside.pop()
        return result

    def _is_only_its_forward(self, child: Real) -> bool:
        """Whether a call of the child would run its forward, and nothing else."""
        if child.path is None or self.around_forward(child):
            return False
        _, compiled = self._guard(child.place, child.value, ATTRIBUTE, COMPILED_CALL)
        return compiled is None

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attention, callee = self.inside[-1], getattr(behind(function), "value", None)
        is_rotary = len(args) >= 4 and any(callee is rotary for rotary in rotary_functions(attention.value).values())
        if not is_rotary or why_not_rotary(callee, attention.value):
            return super().call(function, args, kwargs)
        return self.call_as_it_is(function, args, kwargs, (steps.rotary, self.variable_for(attention), ()))


def _description(found: Merged) -> str:
    """Without what the attention inside says of itself."""
    residual = [f"residual additions in {dotted([*found.residual_norms])}"] * bool(found.residual_norms)
    rotary = ["RoPE" + (f" with {dotted(norms)}" if norms else "") for norms in found.own_rotations]
    functions = [f"{dotted([*found.function_norms])} in a kernel"] * bool(found.function_norms)
    return "; ".join([*residual, *rotary[:1], *functions, *found.around_norms, *found.around_layers])


class DecoderLayer(Fusion):
    name = "decoder layer"
    generates_code = True

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        """Of attention, for when its layer calls it as a module. planning.py adds the layers, beside their norms."""
        widths = [weight_of(layer).shape[1] for layer in layers.values()]
        return max(widths, key=widths.count) if widths and rotary_functions(module) else None

    def prove(self, module: nn.Module, signature: Signature, settings: Settings, mixin: type) -> Proof:
        transcriber = _LayerTranscriber(module, signature, mixin)
        try:
            block = transcriber.transcribe()
            found = merge(block)
            if not found.any:
                functions = rotary_functions(module).values()
                reasons = [*filter(None, [why_not_rotary(rotary, module) for rotary in functions])]
                reasons += [f"its forward {why}" for why in transcriber.not_followed.values()]
                raise NotFusable([*reasons, "it has no residual addition and no RoPE that a kernel can take"][0])
        except NotFusable as reason:
            return Proof(None, str(reason), Guards(transcriber.guards))
        forward = as_function("fused_forward", transcriber.parameters, block)
        return Proof(
            DecoderLayerMatch(forward, _description(found), bool(found.around_layers)), None, Guards(transcriber.guards)
        )

    def can_run(self, module: Any, match: Any, x: Tensor) -> bool:
        return module._fp8.is_on() and (gradients_on() or not is_dynamo_compiling())

    def forward(self, module: nn.Module, match: DecoderLayerMatch, call: ModuleCall) -> Any:
        return match.forward(module, call.unfused, *call.args, *call.kwargs.values())

    def describe(self, module: nn.Module, match: DecoderLayerMatch) -> str:
        return match.description
