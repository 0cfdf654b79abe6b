"""Takes over a live model built from Transformer Engine's modules. Imports nothing of it, and unpickles nothing."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..conversion.convert import convert
from ..errors import ConversionError, MetaError
from ..formats import HIGH_PRECISION
from ..scaling.archive import DIRECTIONS
from ..scaling.meta import Arrays, validated
from ..torch_private import has_hooks
from .te_modules import ACTIVATIONS, FeedForward, Norm

__all__ = ["take_over"]

_NORM = {"layer_norm_weight": "norm.weight", "layer_norm_bias": "norm.bias"}
# The modules that can be taken over, and the new names of their parameters.
_RENAMED = {
    "Linear": {"weight": "weight", "bias": "bias"},
    "LayerNormLinear": _NORM | {"weight": "linear.weight", "bias": "linear.bias"},
    "LayerNormMLP": _NORM | {f"fc{i}_{name}": f"mlp.fc{i}.{name}" for i in (1, 2) for name in ("weight", "bias")},
}
# Options that have no counterpart here, with the value at which they change nothing.
_NEUTRAL = {
    "tp_size": 1,
    "return_bias": False,
    "return_layernorm_output": False,
    "fuse_wgrad_accumulation": False,
    "primary_weights_in_fp8": False,
}


class _Replacement(NamedTuple):
    module: nn.Module
    states: dict[nn.Module, dict[str, Arrays]]  # each linear layer's, by direction


def _their_class(module: nn.Module) -> Any:
    return next((kind for kind in type(module).__mro__ if kind.__module__.startswith("transformer_engine.")), None)


def _obstacle(module: Any, kind: Any) -> str | None:
    if kind.__name__ not in _RENAMED or not kind.__module__.startswith("transformer_engine.pytorch.module."):
        return f"it is a {kind.__name__}, and only {', '.join(_RENAMED)} can be; rebuild it from those"
    if type(module).forward is not kind.forward or "forward" in module.__dict__ or module._modules or module._buffers:
        return "it has its own forward or members; use the plain class"
    if has_hooks(module):
        return "it has hooks, which would be lost; add them afterwards"
    for option, neutral in _NEUTRAL.items():
        if getattr(module, option, neutral) != neutral:
            return f"{option}={getattr(module, option)!r} has no counterpart; build it with {neutral!r}"
    if getattr(module, "activation", "gelu") not in ACTIVATIONS:
        return f"activation={module.activation!r} has no counterpart; use one of {', '.join(ACTIVATIONS)}"
    for name, parameter in module.named_parameters():
        if name not in _RENAMED[kind.__name__]:
            return f"it has a parameter {name!r}; build it without parameters_split"
        if parameter.dtype not in HIGH_PRECISION:
            return f"its {name} is {parameter.dtype}; use bfloat16, float16 or float32"
    return None


def _linear(module: nn.Module, prefix: str = "") -> nn.Linear:
    """A layer over the very same parameters, so that ties and optimizers stay valid."""
    weight: Any = module._parameters[f"{prefix}weight"]
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = weight
    # Without a bias, Transformer Engine keeps an empty tensor that is not a parameter.
    layer.register_parameter("bias", module._parameters.get(f"{prefix}bias"))
    return layer


def _scaling_state(module: Any, gemm: int) -> dict[str, Arrays]:
    """Empty if the module has not run under delayed scaling."""
    state = {}
    for direction, slots in DIRECTIONS.items():
        theirs = module.fp8_meta.get(direction)
        if hasattr(theirs, "amax_history"):
            columns = slice(gemm * slots, (gemm + 1) * slots)
            scale = theirs.scale[columns].float().cpu().numpy()
            # Their history keeps the infinite amax of an overflow; ours never does.
            history = theirs.amax_history[:, columns].float().nan_to_num(0, 0, 0).cpu().numpy()
            with np.errstate(all="ignore"):
                state[direction] = validated({"scale": scale, "scale_inv": 1 / scale, "amax_history": history}, slots)
    return state


def _read_their_keys(kind: str, _module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a state dict saved under Transformer Engine load. Its `_extra_state` is a pickle, and is dropped unread."""
    state_dict.pop(f"{prefix}_extra_state", None)
    for old, new in _RENAMED[kind].items():
        if prefix + old in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)


def _replacement(theirs: Any, kind: str) -> _Replacement:
    layers = [_linear(theirs, prefix) for prefix in (("fc1_", "fc2_") if kind == "LayerNormMLP" else ("",))]
    ours: nn.Module = layers[0]
    if kind != "Linear":
        norm = Norm(theirs.layer_norm_weight, theirs.layer_norm_bias, theirs.eps, theirs.zero_centered_gamma)
        members: OrderedDict[str, nn.Module] = OrderedDict(norm=norm)
        if kind == "LayerNormMLP":
            members["mlp"] = FeedForward(layers[0], theirs.activation, layers[1])
        else:
            members["linear"] = layers[0]
        ours = nn.Sequential(members)
    ours.register_load_state_dict_pre_hook(functools.partial(_read_their_keys, kind))
    states: Any = {layer: _scaling_state(theirs, gemm) for gemm, layer in enumerate(layers)}
    return _Replacement(ours.train(theirs.training), states)


def _plan(model: nn.Module) -> dict[nn.Module, _Replacement]:
    plan = {}
    for name, module in model.named_modules():
        kind = _their_class(module)
        # Their norms and attention have no matrices, and go on working as they are.
        if kind is None or all(parameter.dim() < 2 for parameter in module.parameters()):
            continue
        refusal = f"Cannot take over {repr(name) if name else 'the model'}"
        if obstacle := _obstacle(module, kind):
            raise ConversionError(f"{refusal}: {obstacle}.")
        try:
            plan[module] = _replacement(module, kind.__name__)
        except MetaError as error:
            raise MetaError(f"{refusal}: its {error}") from None
    if not plan:
        raise ConversionError("The model has no Transformer Engine layer; use fp8autocast.convert for other models.")
    return plan


def take_over(model: nn.Module, *, fuse: bool = True) -> nn.Module:
    """Replaces te.Linear, te.LayerNormLinear and te.LayerNormMLP, keeping their parameters, scales and histories.

    In place; returns the root, which is new if it was one of those itself. Other linear layers stay in high precision,
    as they were. On any error the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise ConversionError(f"model is a {type(model).__name__}; pass a torch.nn.Module.")
    plan = _plan(model)
    states = {layer: state for replacement in plan.values() for layer, state in replacement.states.items()}
    places = [
        (parent, name, child) for parent in model.modules() for name, child in parent._modules.items() if child in plan
    ]
    root = plan[model].module if model in plan else model
    for parent, name, theirs in places:
        parent._modules[name] = plan[theirs].module
    try:
        convert(root, filter_fn=lambda layer, _: layer in states, fuse=fuse)
    except BaseException:
        for parent, name, theirs in places:
            parent._modules[name] = theirs
        raise
    for layer, state in states.items():
        for direction, arrays in state.items():
            layer.fp8_meta[direction].from_numpy(arrays)  # type: ignore[index, union-attr]
    return root
