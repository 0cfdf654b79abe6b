"""Opens whole models that earlier releases pickled. Pickle names classes and attributes as they were then."""

from __future__ import annotations

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from . import graphs, inference  # noqa: F401  (they get old names back)
from .fusions import fused, modules
from .fusions.base import Candidate
from .fusions.decoder_layer import DecoderLayer
from .fusions.experts import ConvertedExperts
from .fusions.feed_forward import FeedForward
from .fusions.fused import Fused, FusedState
from .fusions.norm import Norm
from .fusions.shared_input import SharedInput
from .inference.frozen import FrozenModule
from .integrations.weight_caching import WeightCaching
from .kernels.enums import Granularity, Policy
from .nn import class_swap
from .nn.base import LinearLayer, weight_of
from .nn.layer_state import LayerState
from .nn.lora_layer import Adapted
from .quantizers.base import FastAccum, LinearQuantizers, Quantizer
from .quantizers.blockwise import BlockQuantizer, TileQuantizer
from .quantizers.current import CurrentQuantizer
from .quantizers.delayed import DelayedQuantizer
from .quantizers.high_precision import HighPrecision
from .quantizers.mx import MXQuantizer
from .quantizers.rowwise import RowwiseQuantizer
from .scaling.tables import DeviceScales, LayerScales, ModelScales, ScaleTable, SharedCast


def _renamed(kind: Any, *dropped: str, **new_names: str) -> type:
    """A class whose instances become `kind` as they are unpickled."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = kind
        state = {new_names.get(name, name): value for name, value in state.items() if name not in dropped}
        getattr(self, "__setstate__", vars(self).update)(state)

    return type(kind.__name__, (), {"__setstate__": set_state})


class _Group:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = SharedCast  # type: ignore[assignment]
        SharedCast.__init__(self, state["layers"], state["index"].device)  # type: ignore[arg-type]


def _made_by(function: Any) -> type:
    """Stands for a named tuple, which pickle makes by calling `__new__` with its fields."""
    return type("Legacy", (), {"__new__": staticmethod(lambda _, *fields: function(*fields))})


def _quantizer(granularity: int, encoding: int, policy: int, margin: int = 0) -> Quantizer:
    if granularity != Granularity.TENSOR:
        return (RowwiseQuantizer, BlockQuantizer, TileQuantizer, MXQuantizer)[granularity - 1](encoding)
    if policy in (Policy.GUARDED, Policy.UNGUARDED):
        return DelayedQuantizer(encoding, margin, policy == Policy.GUARDED)
    return CurrentQuantizer(encoding, policy == Policy.CURRENT_POW2)


def _quantizers(
    x: Any, weight: Any, grad: Any, x_t: Any, weight_t: Any, fast: Any, symmetric: bool
) -> LinearQuantizers:
    x_t, grad_t = (HighPrecision(), HighPrecision()) if x_t is None else (x_t, grad)
    return LinearQuantizers(x, weight, grad, x_t, weight_t, grad_t, FastAccum(*fast), symmetric)


def _norm_state(_kind: Any, width: int, _weight: str, _bias: str, _upcast: bool, feeds_fp8: bool, _: Any) -> FusedState:
    return FusedState((Candidate(Norm()),), width, feeds_fp8=feeds_fp8)


def _feed_forward_state(names: tuple[str, ...], _variant: int, _dropout: Any, low_memory: bool, _: Any) -> FusedState:
    paths = tuple((name,) for name in names)
    return FusedState((Candidate(FeedForward(), paths, len(paths) - 1),), 0, low_memory=low_memory)


def _nothing(*_: object) -> None:
    """Stands for functions that frozen models held, and no longer need."""


def _same(forward: Any) -> Any:
    """A graphed module was pickled with its plain forward."""
    return forward


def _upgrade_fused(module: Any, plan: Any) -> None:
    """What 0.1.x recognised counts only as a guess. Like any other, it is proved on each call."""
    if not isinstance(plan, FusedState):
        plan = FusedState((Candidate(SharedInput(), tuple((name,) for name in plan), len(plan)),), 0)
    match = plan.candidates[0]
    first = module._modules.get(match.layers[0][0]) if match.layers else None
    if hasattr(first, "weight"):
        plan.width = weight_of(first).shape[1]  # type: ignore[arg-type]
    plan.input_name = fused.input_name(module)
    module._fp8 = plan
    fused.join_stacks(module)


def _upgrade_frozen(module: Any) -> None:
    """Up to 0.2.0 the FP8 bytes were buffers."""
    dtype = vars(module).pop("weight_dtype", torch.float32)
    for name in [name for name in module._frozen_names() if name in module._buffers]:
        module._install(name, module._buffers.pop(name), module._buffers[f"{name}_scale"], dtype)
    if isinstance(module, LinearLayer):
        vars(module)["_fp8"] = None


def _upgrade(module: nn.Module) -> None:
    fields = vars(module)
    for obsolete in ("_fp8_stack", "_fp8_stacked"):
        fields.pop(obsolete, None)
    if "_fp8_site" in fields:
        fields["_fp8"] = LayerState(fields.pop("_fp8_site"), gatherer=fields.pop("_fp8_gatherer", None))
    if "_fp8_activation" in fields:
        fields["activation_relu_or_gelu"] = fields.pop("_fp8_activation")
    if isinstance(module, FrozenModule) and "fast_accum" in fields:  # True was the default, and so nobody's choice
        fields["fast_accumulation"] = None if fields.pop("fast_accum") else False
    if isinstance(module, FrozenModule):
        _upgrade_frozen(module)
    if fields.get("save_pretrained") is _nothing:
        del fields["save_pretrained"]
    if "_fp8_plan" in fields:
        _upgrade_fused(module, fields.pop("_fp8_plan"))


_NO_LAYERS = _made_by(lambda *_: Candidate(DecoderLayer()))
_OLD_NAMES: dict[str, dict[str, object]] = {
    "fusions.residual": {"Residual": DecoderLayer, "ResidualMatch": _NO_LAYERS},
    "fusions.norm_handover": {"NormHandover": DecoderLayer, "HandoverMatch": _NO_LAYERS},
    "fusions.rotary": {"Rotary": DecoderLayer, "RotaryMatch": _NO_LAYERS},
    "graphs": {"_ungraphed": _same},
    "integrations.keeping": {"WeightKeeping": _renamed(WeightCaching, keeps="enabled")},
    "nn.experts": {"ConvertedExperts": ConvertedExperts},
    "nn.adapted": {"Adapted": Adapted},
    "nn.adoption": {"_new": class_swap._new},
    "nn.modules": {"MLP": modules.MLP, "NormLinear": modules.NormLinear},
    "nn.fused": {
        **dict.fromkeys(("FusedNorm", "FusedFeedForward", "SharedInput"), Fused),
        "Assumptions": _made_by(lambda *_: None),
        "NormPlan": _made_by(_norm_state),
        "FeedForwardPlan": _made_by(_feed_forward_state),
    },
    "inference.fused": {"FrozenFeedForward": Fused, "FrozenSharedInput": Fused, "_restack": fused.join_stacks},
    "inference.stack": {"Stack": SimpleNamespace},
    "inference.quantize": dict.fromkeys(("_nothing", "_refuse_save_pretrained"), _nothing),
    "recipe": {"Rule": _made_by(_quantizer), "Scheme": _made_by(_quantizers)},
    "scaling.storage": {
        "Table": _renamed(ScaleTable, "last_snapshot"),
        "Bank": _renamed(DeviceScales),
        "Store": _renamed(ModelScales, "groups", banks="devices"),
        "Site": _renamed(
            LayerScales, store="model", bank="tables", own="alone", recompute="recast_in_backward", scheme="quantizers"
        ),
        "Group": _Group,
    },
}

for _path, _names in _OLD_NAMES.items():
    _name = f"{__package__}.{_path}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_names)
class_swap.PICKLE_UPGRADES.append(_upgrade)
