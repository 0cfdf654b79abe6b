"""`quantize_model_fp8`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..conversion.selection import FilterFn, is_linear
from ..errors import ConversionError, FP8Warning, log
from ..formats import E4M3
from ..fusions.fused import Fused, join_stacks
from ..fusions.planning import FusionPlan, fuse_outside_blocks, plan_fusions
from ..kernels import extension
from ..nn.encoder import close_fast_paths
from ..nn.expert_forms import experts_obstacle, is_experts, weight_names
from ..nn.lora_layer import follow_wrappers
from ..runner.generation import speed_up_generation
from ..runtime.memory import set_aside
from ..tensor.encoding import ROWWISE, Encoded
from ..text import printable
from ..torch_private import bookkeeping
from .choice import choose, keep_what_peft_trains, matrices_of, unfit_form
from .experts import freeze_experts, require_whole_blocks
from .frozen import FrozenModule
from .linear import freeze
from .plan import make_plan, should_fuse
from .refusals import watch_trainers
from .thawing import thaw_on_load


class LayerCount(int):
    """How many linear layers and modules of experts went to FP8. `kept` gives the reason for each that did not."""

    kept: dict[str, str]


def report(count: int, kept: dict[str, str]) -> LayerCount:
    for name, reason in kept.items():
        log.info("%s stays in high precision: %s", printable(name), printable(reason))
    result = LayerCount(count)
    result.kept = kept
    return result


def _frozen_in(state: Mapping[str, Any], start: str, module: nn.Module) -> dict[str, Encoded] | None:
    """The module's weights by attribute, if the state has them all in FP8, with their scales."""
    can_freeze = is_linear(module) or (is_experts(module) and not (experts_obstacle(module) or unfit_form(module)))
    if isinstance(module, FrozenModule) or not can_freeze:
        return None
    found = {}
    for name in ("weight",) if is_linear(module) else weight_names(module):
        data, scale = state.get(start + name), state.get(f"{start}{name}_scale")
        if scale is None or not isinstance(data, Tensor):
            return None
        if (data.dtype, data.shape) != (E4M3.dtype, matrices_of(module)[name].shape):
            return None
        input_scale = state.get(f"{start}input_scale" if is_linear(module) else f"{start}{name}_input_scale")
        found[name] = Encoded(data, scale, input_scale)
    return found


def _freeze_what_was_frozen(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """Before `load_state_dict`, which would copy FP8 values into a module that is not frozen, and drop their scales."""
    stored, modules = {}, {}
    for name, module in model.named_modules():
        if weights := _frozen_in(state, f"{prefix}{name}." if name else prefix, module):
            stored[name], modules[name] = weights, module

    def copied(name: str, attribute: str) -> Encoded:
        device = matrices_of(modules[name])[attribute].device
        return stored[name][attribute].to(device, copy=True)

    if modules:
        layers = {child for child in modules.values() if is_linear(child)}
        fusions = plan_fusions(model, layers, frozen=True) if should_fuse(model, None) else None
        settings = {child.fast_accumulation for child in model.modules() if isinstance(child, FrozenModule)}
        install(model, modules, copied, fusions, settings.pop() if len(settings) == 1 else None)


def _encoded_beside(modules: Mapping[str, nn.Module], encode: Callable[[str, str], Encoded]) -> dict[str, Any]:
    """All of them, before any module changes. What the GPU has no room for waits on the host."""
    found = {}
    for name, module in modules.items():
        encoded = {attribute: encode(name, attribute) for attribute in matrices_of(module)}
        if not is_linear(module):
            require_whole_blocks(encoded)
        found[name] = {key: (matrix.weight.device, Encoded(*set_aside(*matrix))) for key, matrix in encoded.items()}
    return found


def install(
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    encode: Callable[[str, str], Encoded],
    fusions: FusionPlan | None,
    fast_accum: bool | None,
) -> None:
    """After an error in `encode`, the model is unchanged."""
    with bookkeeping():
        waiting = _encoded_beside(modules, encode)
        for name, module in modules.items():
            encoded = {key: matrix.to(device) for key, (device, matrix) in waiting.pop(name).items()}
            if is_linear(module):
                freeze(module, encoded["weight"], fusions is not None, fast_accum)
            else:
                freeze_experts(module, encoded, fusions is not None, fast_accum)
        if fusions is not None:
            fusions.apply(recasts=True)
            fuse_outside_blocks(model)
        for module in model.modules():
            # PEFT noted that a Conv1D's weight is transposed, which a frozen one's is not.
            if vars(module).get("fan_in_fan_out") and isinstance(module._modules.get("base_layer"), FrozenModule):
                vars(module)["fan_in_fan_out"] = False
            if isinstance(module, Fused) and fusions is not None:
                join_stacks(module)
                if join_stacks not in module._load_state_dict_post_hooks.values():
                    module.register_load_state_dict_post_hook(join_stacks)
    follow_wrappers(model)
    close_fast_paths(model)
    speed_up_generation(model)
    watch_trainers(model)
    thaw_on_load(model)
    if all(
        getattr(wrapper, "hook", None) is not _freeze_what_was_frozen
        for wrapper in model._load_state_dict_pre_hooks.values()
    ):
        model.register_load_state_dict_pre_hook(_freeze_what_was_frozen)


def check_fast_accum(fast_accum: object) -> None:
    if fast_accum is not None and not isinstance(fast_accum, bool):
        raise ConversionError(f"fast_accum={fast_accum!r} is not valid; pass True, False or None.")


def quantize_model_fp8(
    model: nn.Module,
    scheme: str = ROWWISE,
    *,
    skip: str | Iterable[str] = (),
    filter_fn: FilterFn | None = None,
    blocks_only: bool = False,
    fuse: bool | None = None,
    fast_accum: bool | None = None,
) -> LayerCount:
    """Turns the model's linear layers and experts into frozen FP8 ones, in place, and returns how many.

    "rowwise" scales each weight row, and each token as it comes. "blockwise" scales 128 x 128 weights and 1 x 128
    activations. "static" has one scale per tensor, and needs `calibrate` or FP8 training first. `skip` and `filter_fn`
    are as for `convert`, and `fuse` defaults to what that was given. `blocks_only` leaves the layers outside the
    numbered blocks, such as a diffusion transformer's conditioning and output. `fast_accum` turns fast accumulation
    on or off, also in layers that were frozen before; by default short sums have it. The result is an int, whose `kept`
    says why each other layer was left alone. On any error the model is unchanged.
    """
    check_fast_accum(fast_accum)
    choice = choose(model, skip, filter_fn, blocks_only)
    keep_what_peft_trains(model, choice)
    plan = make_plan(model, scheme, choice, fuse)
    new = {name: module for name, module in plan.modules.items() if not isinstance(module, FrozenModule)}
    for device in {weight.device for module in new.values() for weight in matrices_of(module).values()}:
        extension.backend(device)  # raises for a device without FP8
    for module in plan.modules.values():
        if isinstance(module, FrozenModule) and fast_accum is not None:
            module.fast_accumulation = fast_accum
    if new:
        install(model, new, plan.encode, plan.fusions, fast_accum)
    elif not plan.modules:
        warnings.warn("No layer was quantised; the result's `kept` says why.", FP8Warning, stacklevel=2)
    return report(len(new), choice.reasons())
