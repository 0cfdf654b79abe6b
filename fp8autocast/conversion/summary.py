"""`summary`: what runs in FP8, what does not and why."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..fusions.base import layers_of
from ..fusions.experts import Experts
from ..fusions.fused import Fused
from ..fusions.linear_map import is_linear_map
from ..fusions.loss import Head, language_model_in, why_loss_is_not_fused
from ..fusions.planning import fusion_now, why_not_fused
from ..nn.base import LinearLayer, weight_of
from ..nn.class_swap import hides_forward
from ..nn.expert_forms import experts_obstacle, holders_of_forward, is_experts, weight_names
from ..nn.grouped import GroupedLayer
from ..nn.layers import named_modules
from ..nn.linear import FP8Layer, is_frozen
from ..nn.tensors import local_part
from ..runner.setup import features
from ..tensor.frozen import FrozenTensor
from ..text import printable, table
from . import cost
from .selection import Candidate, select_layers
from .unsharded import unsharded_shapes

# Packages that put kernels of their own in place of a module's forward.
_KERNEL_PACKAGES = {"liger_kernel": "Liger"}


class LayerSummary(NamedTuple):
    name: str
    shape: tuple[int, ...]
    fp8: bool
    reason: str | None  # why not
    small: bool  # expected to be slower in FP8


@dataclass(frozen=True, repr=False)
class Summary:
    layers: list[LayerSummary]
    fused: dict[str, str]  # what each fused module does, by name
    coverage: float  # the share of matrix weights, embeddings aside, that run in FP8
    not_fused: dict[str, str] = field(default_factory=dict)  # why, for each module that looks as if it could be
    flop_share: float = 0.0  # of a token's GEMMs with those weights, forward and backward
    patched: dict[str, str] = field(default_factory=dict)  # the library whose kernel runs a module, such as Liger
    features: dict[str, str] = field(default_factory=dict)  # fuse_loss, unpad, cuda_graphs and recompute
    fewest_tokens: int = 0  # in a call that is no CUDA graph, for FP8 to be faster than bf16; an estimate

    def __repr__(self) -> str:
        count = sum(layer.fp8 for layer in self.layers)
        head = f"{count} of {len(self.layers)} layers run in FP8: {self.coverage:.1%} of matrix weights."
        head += f" So do {self.flop_share:.1%} of a token's FLOPs in GEMMs with weights."
        if self.fewest_tokens:
            head += (
                f"\nWithout CUDA graphs, a call of under about {self.fewest_tokens:,} tokens can be slower than bf16."
            )
        rows = [(layer.name, " x ".join(map(str, layer.shape)), _status(layer)) for layer in self.layers]
        parts = [head, table(("layer", "weight", "runs in"), _folded(rows))]
        if self.fused:
            parts.append(table(("fused module", "as"), _folded(list(self.fused.items()))))
        if self.patched:
            parts.append(table(("patched module", "runs the kernel of"), _folded(list(self.patched.items()))))
        if self.not_fused:
            reasons = [(name, printable(reason)) for name, reason in self.not_fused.items()]
            parts.append(table(("not fused", "because"), _folded(reasons)))
        if self.features:
            parts.append(table(("feature", "is"), [(name, printable(how)) for name, how in self.features.items()]))
        return "\n\n".join(parts)


def _status(layer: LayerSummary) -> str:
    if not layer.fp8:
        return f"high precision: {layer.reason}"
    return "FP8, but small: expected to be slower (see skip_small)" if layer.small else "FP8"


def _folded(rows: list[Any]) -> list[tuple[str, ...]]:
    """Rows that differ only in their layer numbers become one."""
    keys = [(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), *rest) for name, *rest in rows]
    counts, first = Counter(keys), dict(zip(keys[::-1], rows[::-1], strict=True))
    names = {key: f"{key[0]} ({count})" if count > 1 else first[key][0] or "(root)" for key, count in counts.items()}
    return [(printable(name), *key[1:]) for key, name in names.items()]


def _fusions(modules: list[tuple[str, nn.Module]]) -> tuple[dict[str, str], dict[str, str]]:
    """What is fused as the model is now, and why other likely modules are not."""
    # No fusion knows torchtitan's stacked projections.
    layers: set[nn.Module] = {
        child for _, child in modules if isinstance(child, LinearLayer) and weight_of(child).dim() == 2
    }
    training = [layer for layer in layers if isinstance(layer, FP8Layer)]
    found = {name: fusion_now(module) for name, module in modules if isinstance(module, Fused)}
    for _, module in modules:
        for candidate in module._fp8.candidates if isinstance(module, Fused) else ():
            layers -= set(layers_of(module, candidate))
    otherwise = "it was not there at conversion, or its parent changes its input in place"
    if not training or not all(layer._fp8.fuse for layer in training):
        otherwise = "fuse=False"
    for name, module in modules:
        if name not in found and (training or any(child in layers for child in module.modules())):
            found[name] = None, why_not_fused(module, layers, otherwise)
    why_not = why_loss_is_not_fused(language_model_in(modules[0][1]))
    for name, module in modules:
        if isinstance(module, Head):
            found[name] = None if why_not else "head and loss, with both backward GEMMs in FP8", why_not
    for name, module in modules:
        if isinstance(module, Fused) and _is_bypassed(module):
            found[name] = None, "its forward was replaced"
    ordered = [(name, *found[name]) for name, _ in modules if name in found]
    return {name: how for name, how, _ in ordered if how}, {name: why for name, _, why in ordered if why}


def _is_bypassed(layer: nn.Module) -> bool:
    """Whether its class was patched, or the instance was given a forward that is not known to wrap the class's."""
    if isinstance(layer, FP8Layer) and layer._fp8.own_forward is not None:
        return not is_linear_map(layer) or hides_forward(layer)
    if isinstance(layer, (LinearLayer, Experts)) and not (layer._fp8_has_stock_forward() or hasattr(layer, "_linear")):
        return True  # torchtitan's layers have a forward of their own, and take FP8 in `_linear`
    if not hides_forward(layer):
        return False
    return not _leads_to(layer.forward, type(layer).forward.__get__(layer))


def _leads_to(wrapper: Any, method: Any, depth: int = 3) -> bool:
    """torchtitan's wrappers do not say what they wrap, but hold it in their closures."""
    wrapper = inspect.unwrap(wrapper, stop=inspect.ismethod)
    if inspect.ismethod(wrapper):
        return wrapper == method
    is_titans = depth and inspect.isfunction(wrapper) and wrapper.__module__.startswith("torchtitan.")
    held = inspect.getclosurevars(wrapper).nonlocals.values() if is_titans else ()
    return any(_leads_to(routine, method, depth - 1) for routine in held if inspect.isroutine(routine))


def _patched_by(module: nn.Module) -> str | None:
    # By where the code was written, since a patch may pass itself off as what it wraps.
    forward: Any = module.forward
    while forward is not None:
        package = getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package in _KERNEL_PACKAGES:
            return _KERNEL_PACKAGES[package]
        forward = getattr(forward, "__wrapped__", None)
    return None


def _describe(candidate: Candidate, stacks: dict[Any, list[nn.Module]]) -> LayerSummary:
    layer = candidate.module
    if isinstance(layer, LinearLayer) and _is_bypassed(layer):
        return LayerSummary(candidate.name, tuple(weight_of(layer).shape), False, "its forward was replaced", False)
    if is_frozen(layer) and type(local_part(layer.weight)) is not FrozenTensor:  # type: ignore[arg-type]
        return LayerSummary(candidate.name, tuple(weight_of(layer).shape), False, "its weight was decoded", False)
    if is_frozen(layer):
        return LayerSummary(candidate.name, tuple(weight_of(layer).shape), True, None, False)
    if isinstance(layer, FP8Layer):
        small = cost.is_small(stacks.get(layer._fp8.scales.stack) or [layer])
        return LayerSummary(candidate.name, tuple(weight_of(layer).shape), True, None, small)
    reason = layer.__dict__.get("_fp8_reason") or candidate.reason or "not converted"
    shape = () if isinstance(layer.weight, nn.UninitializedParameter) else tuple(weight_of(layer).shape)
    return LayerSummary(candidate.name, shape, False, reason, len(shape) == 2 and cost.is_small([layer]))


def _matrices_of(layer: nn.Module) -> list[Tensor]:
    """A parametrized weight is computed from parameters."""
    stored = [layer._buffers.get("weight"), *layer.parameters()]
    return [
        tensor for tensor in stored if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.dim() >= 2
    ]


def _own_weights(module: nn.Module, path: str) -> list[tuple[str, Tensor]]:
    """Embeddings multiply nothing."""
    return [] if isinstance(module, nn.Embedding) else list(module.named_parameters(path, recurse=False))


class _Matrix(NamedTuple):
    size: int
    trains: bool
    forward_in_fp8: bool
    backward_in_fp8: bool
    used: float = 1.0  # by one token


def _share(parts: Sequence[tuple[float, bool]]) -> float:
    return sum(size for size, fp8 in parts if fp8) / (sum(size for size, _ in parts) or 1)


def _flop_share(matrices: Collection[_Matrix]) -> float:
    """A model that trains has a GEMM for each input's gradient, and one for each weight that trains."""
    has_backward, parts = any(matrix.trains for matrix in matrices), list[tuple[float, bool]]()
    for size, trains, forward_in_fp8, backward_in_fp8, used in matrices:
        parts += (size * used, forward_in_fp8), (size * used * (has_backward + trains), backward_in_fp8)
    return _share(parts)


def _routed_share(modules: dict[str, nn.Module], path: str, weight: Tensor) -> float:
    """Of stacked experts, a token meets only a few. The nearest config that says how many counts."""
    segments = path.split(".")
    for end in range(len(segments), -1, -1) if weight.dim() == 3 and "experts" in segments else ():
        config = getattr(modules[".".join(segments[:end])], "config", None)
        if isinstance(chosen := getattr(config, "num_experts_per_tok", None), int) and chosen:
            return min(chosen / len(weight), 1.0)
    return 1.0


def _why_not(module: nn.Module, name: str, weight: Tensor) -> str | None:
    """For a parameter that is no linear layer's."""
    if not (is_experts(module) and name in weight_names(module)):
        if reason := module.__dict__.get("_fp8_reason"):
            return reason
        return f"a {weight.dim()}-D parameter of {type(module).__name__}, not of a linear layer"
    if isinstance(module, (GroupedLayer, Experts)):
        return "its forward was replaced" if _is_bypassed(module) and not holders_of_forward(module) else None
    return module.__dict__.get("_fp8_reason") or experts_obstacle(module) or "not converted"


def summary(model: nn.Module) -> Summary:
    """Print it, or read its fields."""
    with unsharded_shapes(model):
        return _summary(model)


def _summary(model: nn.Module) -> Summary:
    candidates, modules = select_layers(model), named_modules(model)
    stacks: dict[Any, list[nn.Module]] = {}
    for candidate in candidates:
        if isinstance(candidate.module, FP8Layer) and candidate.module._fp8.scales.stack is not None:
            stacks.setdefault(candidate.module._fp8.scales.stack, []).append(candidate.module)
    layers = [_describe(candidate, stacks) for candidate in candidates]
    fused, not_fused = _fusions(modules)
    matrices: dict[int, _Matrix] = {}
    for candidate, layer in zip(candidates, layers, strict=True):
        backward_in_fp8 = layer.fp8 or candidate.name in fused
        for weight in _matrices_of(candidate.module):
            matrices[id(weight)] = _Matrix(weight.numel(), weight.requires_grad, layer.fp8, backward_in_fp8)
    by_path = dict(modules)
    for path, module in modules:
        for name, weight in _own_weights(module, path):
            is_bias = name.endswith("bias") and is_experts(module)
            if id(weight) not in matrices and not (nn.parameter.is_lazy(weight) or is_bias) and weight.dim() > 1:
                used = _routed_share(by_path, path, weight)
                reason = _why_not(module, name.rpartition(".")[2], weight)
                matrices[id(weight)] = _Matrix(weight.numel(), weight.requires_grad, not reason, not reason, used)
                layers.append(LayerSummary(name, tuple(weight.shape), not reason, reason, False))
    coverage = _share([(matrix.size, matrix.forward_in_fp8) for matrix in matrices.values()])
    patched = {name: library for name, module in modules if (library := _patched_by(module))}
    not_fused = {name: why for name, why in not_fused.items() if name not in patched}
    in_fp8 = [matrix.size * matrix.used for matrix in matrices.values() if matrix.forward_in_fp8]
    fewest = cost.fewest_tokens(len(in_fp8), sum(in_fp8))
    return Summary(layers, fused, coverage, not_fused, _flop_share(matrices.values()), patched, features(model), fewest)
