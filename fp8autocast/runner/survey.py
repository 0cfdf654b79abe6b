"""Whose code a module's call runs. What turns itself on does so only for code that it knows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..nn.forwards import written_at
from ..nn.tensors import is_plain
from ..tensor.frozen import FrozenTensor
from ..torch_private import COMPILED_CALL, forward_hooks, has_backward_hooks, has_global_readers, has_hooks, is_sharded
from ..torch_private.dynamo import is_plain_inductor

# Code that keeps no hidden state and calls no collective of its own.
_KNOWN: tuple[str, ...] = "torch.", "transformers.", "peft.", "kernels.", "liger_kernel.", "fp8autocast.", "timm."
_KNOWN += "diffusers.models.", "diffusers.utils."  # not its hooks, which cache results
_DYNAMO = "torch._dynamo."  # wraps a function that is compiled, or a hook that must not be
# Those of its modules that a decoder may have without letting tokens meet outside attention.
_TOKENWISE = (
    *("transformers.", "kernels.", "liger_kernel.", "fp8autocast.", "torch.distributed.", "peft.utils.other."),
    "torch.utils._contextlib.",  # `no_grad` as a decorator
    *(f"peft.tuners.{name}." for name in ("lora", "ia3", "trainable_tokens")),
    *(f"torch.nn.modules.{name}" for name in ("module.", "linear.", "container.", "sparse.", "dropout.Dropout.")),
    *(f"torch.nn.modules.normalization.{name}." for name in ("RMSNorm", "LayerNorm")),
    *(f"torch.nn.modules.activation.{name}." for name in ("SiLU", "GELU", "ReLU", "Sigmoid", "Tanh", "Softplus")),
)
_SHARDING_HOOKS = "torch.distributed.fsdp.", "deepspeed."
# These collect the model's own outputs, or make the embeddings require a gradient.
_HARMLESS_HOOKS = "transformers.utils.output_capturing.", "transformers.modeling_utils.", *_SHARDING_HOOKS


@dataclass
class Survey:
    """Each reason completes a line of `summary`."""

    hooked: str | None = None
    unknown: str | None = None
    mixes_tokens: str | None = None
    compiled: str | None = None
    compiled_unknown: str | None = None  # in a way that may not be captured
    sharded: str | None = None
    gathers_when_recomputed: bool = False  # so all ranks must recompute the same layers
    trained: list[Tensor] = field(default_factory=list)


def _origins(function: Any) -> Iterator[str]:
    """Of it and of all that it wraps."""
    while function is not None:
        function = function.func if isinstance(function, functools.partial) else function
        yield written_at(function) if hasattr(function, "__globals__") else f"{type(function).__module__}."
        function = getattr(function, "__wrapped__", None)


def _note_code(survey: Survey, forwards: list[Any], name: str) -> None:
    origins = [origin for forward in forwards for origin in _origins(forward)]
    if any(origin.startswith(_DYNAMO) for origin in origins):
        survey.compiled = survey.compiled_unknown = f"a {name} is compiled"
    if not all(origin.startswith(_KNOWN) for origin in origins):
        survey.unknown = survey.unknown or f"{name} runs code of its own"
    if not all(origin.startswith(_TOKENWISE) for origin in origins):
        survey.mixes_tokens = survey.mixes_tokens or f"{name} is not known to treat each token alone"


def _has_foreign_hooks(module: nn.Module) -> bool:
    before, after = forward_hooks(module)
    origins = [origin for hook in (*before, *after) for origin in _origins(hook) if not origin.startswith(_DYNAMO)]
    return has_backward_hooks(module) or not all(origin.startswith(_HARMLESS_HOOKS) for origin in origins)


def take_survey(root: nn.Module, ignored: Collection[nn.Module] = ()) -> Survey:
    """Of the root's forward. The root's own hooks run around that, and `ignored` modules outside it."""
    survey, kinds, waiting = Survey(), set[type](), [root]
    survey.hooked = "a hook watches every module" if has_global_readers() else None
    seen = set(ignored)
    while waiting:
        module = waiting.pop()
        name, children = type(module).__name__, [child for child in module._modules.values() if child is not None]
        waiting += [child for child in children if child not in seen]
        seen.update(children)
        if type(module) not in kinds:
            kinds.add(type(module))
            _note_code(
                survey, [vars(base)["forward"] for base in type(module).__mro__ if "forward" in vars(base)], name
            )
        if callable(processor := vars(module).get("processor")):  # diffusers' attention leaves all to this
            _note_code(survey, [type(processor).__call__], type(processor).__name__)
        if module is not root and has_hooks(module):
            _note_code(survey, [vars(module).get("forward")], name)
            survey.hooked = survey.hooked or (f"a {name} has a hook" if _has_foreign_hooks(module) else None)
        if (compiled := getattr(module, COMPILED_CALL)) is not None or "_orig_mod" in module._modules:
            survey.compiled = f"a {name} is compiled"
            survey.compiled_unknown = survey.compiled_unknown if is_plain_inductor(compiled) else survey.compiled
        if vars(module).get("is_causal") is False:
            survey.mixes_tokens = f"a {name} is not causal"
        is_fsdp1 = "_fsdp_wrapped_module" in module._modules or "_flat_param" in module._parameters
        for weight in [parameter for parameter in module._parameters.values() if parameter is not None]:
            if is_sharded(module, weight) or not (is_plain(weight) or type(weight) is FrozenTensor):
                survey.sharded = "its weights are sharded, and so change their addresses"
                survey.gathers_when_recomputed |= hasattr(weight, "ds_id")
        if is_fsdp1:
            survey.sharded, survey.gathers_when_recomputed = (
                "its weights are sharded, and so change their addresses",
                True,
            )
    survey.trained = [parameter for parameter in root.parameters() if parameter.requires_grad]
    return survey
