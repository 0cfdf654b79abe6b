"""Shows the true shapes of parameters that DeepSpeed's ZeRO-3 or FSDP1 has flattened. Gathers nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.layers import named_modules

_Place = tuple[nn.Module, str]


def _stand_in(flat: Tensor, shape: torch.Size, trains: bool) -> nn.Parameter:
    return nn.Parameter(torch.zeros((), dtype=flat.dtype, device=flat.device).expand(shape), trains)


def _of_zero_3(module: nn.Module, made: dict[int, nn.Parameter]) -> Iterator[tuple[_Place, nn.Parameter]]:
    for name, parameter in module._parameters.items():
        if parameter is not None and (shape := getattr(parameter, "ds_shape", None)) is not None:
            yield (module, name), made.setdefault(id(parameter), _stand_in(parameter, shape, parameter.requires_grad))


def _of_fsdp(flat: Any) -> Iterator[tuple[_Place, nn.Parameter]]:
    found = {}
    for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        trains = (flat if flat._params is None else flat._params[index]).requires_grad
        found[info.module, info.param_name] = _stand_in(flat, shape, trains)
    for tied in flat._shared_param_infos:
        found[tied.module, tied.param_name] = found[tied.prim_module, tied.prim_param_name]
    yield from found.items()


@contextlib.contextmanager
def unsharded_shapes(model: object) -> Iterator[None]:
    """Meanwhile each such parameter has a stand-in with its shape, type, device and ties, but without its values."""
    stand_ins: dict[_Place, nn.Parameter] = {}
    made: dict[int, nn.Parameter] = {}
    for _, module in named_modules(model) if isinstance(model, nn.Module) else ():
        stand_ins.update(_of_zero_3(module, made))
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            stand_ins.update(_of_fsdp(flat))
    before = {module: dict(module._parameters.items()) for module, _ in stand_ins}
    # Without use_orig_params, FSDP keeps its views of the flat parameter as plain attributes.
    views = {(module, name): vars(module).pop(name) for module, name in stand_ins if name in vars(module)}
    try:
        for (module, name), stand_in in stand_ins.items():
            module._parameters[name] = stand_in
        yield
    finally:
        for module, parameters in before.items():
            module._parameters.clear()
            module._parameters.update(parameters)
        for (module, name), view in views.items():
            vars(module)[name] = view
