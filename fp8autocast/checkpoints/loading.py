"""`load`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import HardwareError
from ..files import PathLike
from ..fusions.planning import plan_fusions
from ..inference.encoding import Encoded
from ..inference.plan import should_fuse
from ..inference.quantize import install
from ..kernels import extension
from ..text import some
from ..torch_private import bookkeeping
from . import huggingface, layout
from .layout import CheckpointError
from .reader import Checkpoint


def _as_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HardwareError(f"device={device!r} is not valid ({error}); pass 'cpu' or 'cuda'.") from None


def _home(tensor: Tensor, device: torch.device | None) -> torch.device:
    return device or (torch.device("cpu") if tensor.is_meta else tensor.device)


def _fill(checkpoint: Checkpoint, name: str, tied: layout.Tied, device: torch.device | None) -> None:
    if not tied.tensor.is_meta:
        tied.tensor.copy_(checkpoint.read(name))
        return
    value = checkpoint.read(name, _home(tied.tensor, device))
    if isinstance(tied.tensor, nn.Parameter):
        value = nn.Parameter(value, tied.tensor.requires_grad)
    for module, attribute in tied.places.values():
        setattr(module, attribute, value)


def _load(checkpoint: Checkpoint, given: nn.Module | None, device: torch.device | None, fuse: bool | None) -> nn.Module:
    model = huggingface.build(checkpoint) if given is None else given
    layers, tensors = checkpoint.match(model)
    homes = {name: _home(layer.weight, device) for name, layer in layers.items()}  # type: ignore[arg-type]
    for home in set(homes.values()):
        extension.backend(home)  # raises for a device without FP8
    if given is None:
        huggingface.compute_buffers(model)
    elif unsaved := [name for _, name in huggingface.unsaved_meta_buffers(model)]:
        raise CheckpointError(
            f"no checkpoint holds the buffers {some(unsaved)}; build them on a real device, not meta."
        )

    def read_layer(name: str) -> Encoded:
        names = [layout.dotted(name, field) for field in Encoded._fields]
        parts: list[Any] = [checkpoint.read(one, homes[name]) if one in checkpoint.specs else None for one in names]
        return Encoded(*parts)

    fuse = should_fuse(model, fuse if fuse is not None or checkpoint.fuse else False)
    fusions = plan_fusions(model, set(layers.values()), frozen=True) if fuse else None
    with bookkeeping():
        for name, tied in tensors.items():
            _fill(checkpoint, name, tied, device)
    install(model, layers, read_layer, fusions)
    return model if device is None else model.to(device)


def load(
    folder: PathLike,
    model: nn.Module | None = None,
    *,
    device: torch.device | str | int | None = None,
    fuse: bool | None = None,
) -> Any:
    """Loads what `export` wrote onto frozen FP8 layers, and returns the model.

    A Hugging Face model is built from its config, in eval mode. For any other, pass the unquantised `model`, which may
    be on the meta device; it is filled in place, after every check has passed. Nothing is unpickled and no remote
    code runs. `fuse` defaults to what the exported model was converted with.
    """
    if not isinstance(folder, (str, os.PathLike)):
        raise CheckpointError(f"folder is a {type(folder).__name__}; call load(folder) or load(folder, model).")
    where = _as_device(device)
    try:
        return _load(Checkpoint(Path(folder)), model, where, fuse)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {folder}: {error}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"Cannot load {folder}: {error}.") from error
