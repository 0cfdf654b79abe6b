"""The FP8 linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, StateError
from ..formats import HIGH_PRECISION
from ..functional.linear import observe, project
from ..functional.stage import Stage, enter_stage, is_delayed, refuse_foreign_recomputation, scheme_of
from ..scaling.meta import FP8TensorMeta
from ..scaling.storage import Site, Store, drop_kept
from ..state import expose_to_compiled, local
from ..torch_private import has_pre_hooks, never_traced, reshaped
from . import shortcut, subclasses
from .origin import Origin, origin_of


def weight_of(layer: nn.Module) -> Tensor:
    """[out, in]. Hugging Face's Conv1D stores it transposed."""
    weight: Any = layer.weight
    return weight if isinstance(layer, nn.Linear) else weight.t()


def require_fitting(x: Tensor, weight: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise InputError(
            f"The input has shape {tuple(x.shape)}; this layer needs a last dimension of {weight.shape[1]}."
        )
    if x.device != weight.device:
        raise InputError(f"The input is on {x.device} and the weight on {weight.device}; move them to one device.")


def output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Checks the input as nn.Linear would."""
    require_fitting(x, weight)
    if x.dtype not in HIGH_PRECISION or weight.dtype not in HIGH_PRECISION:
        raise InputError(f"The input is {x.dtype} and the weight {weight.dtype}; use bfloat16, float16 or float32.")
    kind = "cuda" if x.is_cuda else x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    if x.dtype != weight.dtype:
        raise InputError(f"The input is {x.dtype} and the weight {weight.dtype}; cast one, or use torch.autocast.")
    return x.dtype


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    return y if x.dim() == 2 else reshaped(y, (*x.shape[:-1], y.shape[1]))


@never_traced
def _follow(layers: Sequence[FP8Layer], device: torch.device) -> None:
    for layer in layers:
        layer._fp8_site.follow(device)
    expose_to_compiled()


def stage_of(layers: Sequence[FP8Layer], device: torch.device, may_keep: bool = True) -> Stage:
    """Enters one layer, or all the layers of a stack."""
    site = layers[0]._fp8_site
    if site.bank.device != device:  # weights can move without the module being told
        _follow(layers, device)
    group = site.own if len(layers) == 1 or site.stack is None else site.stack
    return enter_stage(site, group, layers[0].training, may_keep)


def _collect(layer: FP8Layer, x: Tensor, origin: Origin, dtype: torch.dtype) -> Tensor | None:
    """The first sibling to be called computes for all; each then takes its own output, once."""
    site, siblings = layer._fp8_site, origin.siblings
    if site.stack is None or not isinstance(siblings[0], FP8Layer) or site.stack is not siblings[0]._fp8_site.stack:
        return None
    settings = scheme_of(site), dtype, torch.is_grad_enabled()
    if not origin.outputs:
        weights, biases = [weight_of(one) for one in siblings], [one.bias for one in siblings]
        outputs = project(as_matrix(x), weights, biases, stage_of(siblings, x.device), dtype, origin.norm)
        origin.outputs, origin.settings = list(outputs), settings
    y, origin.outputs[site.position] = origin.outputs[site.position], None
    return y if origin.settings == settings else None


def _fp8_forward(layer: FP8Layer, x: Tensor, weight: Tensor, key: tuple[Any, ...] | None) -> Tensor:
    dtype, origin, norm = output_dtype(x, weight), origin_of(x), None
    if origin is not None and not has_pre_hooks(layer) and scheme_of(layer._fp8_site).symmetric:
        y, norm = _collect(layer, x, origin, dtype) if origin.siblings else None, origin.norm
        if y is not None:
            return shaped_like(y, x)
    stage = stage_of((layer,), x.device)
    if key is not None:
        shortcut.remember(layer, key, x, stage, dtype)
    return shaped_like(project(as_matrix(x), (weight,), (layer.bias,), stage, dtype, norm)[0], x)


class FP8Layer(nn.Module):
    """What every converted layer is, whichever class it had."""

    _fp8_site: Site
    bias: Any

    @property
    def fp8_meta(self) -> dict[str, FP8TensorMeta]:
        site = self._fp8_site
        return {"scaling_fwd": FP8TensorMeta._of(site, True), "scaling_bwd": FP8TensorMeta._of(site, False)}

    def forward(self, input: Tensor) -> Tensor:
        level = local.level
        refuse_foreign_recomputation(self._fp8_site)
        if not (level.enabled or level.calibrating):
            return super().forward(input)
        key = None if torch.compiler.is_dynamo_compiling() else shortcut.signature(self, input)
        if key is not None and (last := self._fp8_site.own.last_call) is not None and last[0] == key:
            return shaped_like(shortcut.repeat(self, as_matrix(input), last[1]), input)
        weight = weight_of(self)
        if not (subclasses.is_plain(input) and subclasses.is_plain(weight)):
            return subclasses.forward(self, input, weight)
        if level.enabled:
            y = _fp8_forward(self, input, weight, key)
            if not level.calibrating or is_delayed(scheme_of(self._fp8_site)):
                return y
        else:
            output_dtype(input, weight)
            y = super().forward(input)
        return observe(as_matrix(input), weight, y, stage_of((self,), input.device))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        site = self._fp8_site
        site.require_can_follow(fn(torch.empty(0, device=weight_of(self).device)).device)
        result = super()._apply(fn, recurse)
        site.follow(weight_of(self).device)
        drop_kept(site.groups())
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._fp8_site.follow(weight_of(self).device)
        drop_kept(self._fp8_site.groups())

    def _replicate_for_data_parallel(self) -> Any:
        if local.level.enabled or local.level.calibrating:
            raise StateError("nn.DataParallel runs its replicas outside the block; use DistributedDataParallel.")
        return super()._replicate_for_data_parallel()


class Linear(FP8Layer, nn.Linear):
    """An nn.Linear that computes in FP8 inside `fp8_autocast`, and exactly as nn.Linear outside it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        shape = out_features, in_features
        self._fp8_site = Site(Store([("", *shape)]), 0, shape, self.weight.device)

    def _get_name(self) -> str:
        return "FP8Linear"
