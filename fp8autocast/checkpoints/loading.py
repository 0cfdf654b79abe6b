"""`load`."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.selection import is_linear
from ..errors import HardwareError
from ..files import PathLike
from ..fusions.planning import plan_fusions
from ..inference.choice import is_transposed, matrices_of
from ..inference.plan import should_fuse
from ..inference.quantize import check_fast_accum, install
from ..inference.refusals import has_frozen
from ..kernels import extension
from ..tensor.encoding import Encoded, decode
from ..text import some
from ..torch_private import bookkeeping
from . import huggingface, layout, links
from .embedders import body_of
from .hub import fetch
from .layout import CheckpointError
from .matching import Match
from .reader import Checkpoint


def _as_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HardwareError(f"device={device!r} is not valid ({error}); pass 'cpu' or 'cuda'.") from None


def _home(tensor: Tensor, device: torch.device | None) -> torch.device:
    return device or (torch.device("cpu") if tensor.is_meta else tensor.device)


def _tied_twice(match: Match) -> list[str]:
    """The names under which the checkpoint holds a tensor again."""
    first: dict[int, str] = {}
    return [name for name in match.plain if first.setdefault(id(match.places[name]), name) != name]


def _fill(match: Match, name: str, dtype: torch.dtype | None, device: torch.device | None, alone: bool) -> None:
    tied = match.places[name]
    if not (tied.tensor.is_meta or alone):
        tied.tensor.copy_(match.values(name))
        return
    value = match.values(name).to(_home(tied.tensor, device), dtype, copy=True, memory_format=torch.contiguous_format)
    tied.replace(value, name if alone else None)


def _fill_all(match: Match, model: nn.Module, as_stored: bool, device: torch.device | None) -> None:
    again = _tied_twice(match)
    for name in [*(name for name in match.plain if name not in again), *again]:
        values, declared = match.values(name), match.places[name].tensor.dtype
        dtype = values.dtype if as_stored else huggingface.dtype_for(model, name, declared, values.dtype)
        module, attribute = match.places[name].places[name]
        # As in transformers, a tie holds only if the checkpoint has the same values for both.
        if name not in again or not torch.equal(
            getattr(module, attribute).cpu(), values.to(getattr(module, attribute).dtype)
        ):
            _fill(match, name, dtype, device, name in again)


def _fill_decoded(module: nn.Module, attribute: str, encoded: Encoded) -> None:
    old, values = getattr(module, attribute), decode(encoded)
    is_turned = not isinstance(module, nn.Linear) if is_linear(module) else is_transposed(module)
    values = (values.mT if is_turned else values).to(old.dtype, memory_format=torch.contiguous_format)
    if old.is_meta:
        setattr(module, attribute, nn.Parameter(values.contiguous(), old.requires_grad))
    else:
        old.copy_(values)


def _load(
    checkpoint: Checkpoint,
    given: nn.Module | None,
    device: torch.device | None,
    fuse: bool | None,
    fast_accum: bool | None,
    trainable: bool,
) -> nn.Module:
    model = given
    if model is None and checkpoint.is_one_file:
        raise CheckpointError("a single file has no config; build the model, and call load(file, model).")
    if model is None:
        model = huggingface.build(checkpoint.config, len(checkpoint.specs), checkpoint.dtype, checkpoint.folder)
        links.note_names(model, checkpoint.specs)
    match = Match(checkpoint, body_of(model))
    if given is not None and (again := _tied_twice(match)) and checkpoint.manifest:
        raise CheckpointError(f"the checkpoint has {some(again)}, which the model ties to another tensor.")
    homes = {name: _home(next(iter(matrices_of(module).values())), device) for name, module in match.frozen.items()}
    if trainable and has_frozen(model):
        raise CheckpointError("the model is frozen already, so it cannot train; pass an unquantised one.")
    for home in () if trainable else set(homes.values()):
        extension.backend(home)  # raises for a device without FP8
    if given is None:
        huggingface.compute_buffers(model)
    elif unsaved := [name for _, name in huggingface.unsaved_meta_buffers(model)]:
        raise CheckpointError(
            f"no checkpoint holds the buffers {some(unsaved)}; build them on a real device, not meta."
        )

    def read(name: str, attribute: str) -> Encoded:
        return match.encoded(layout.dotted(name, attribute), homes[name])

    fuse = should_fuse(model, False if fuse is None and checkpoint.manifest.get("fuse") is False else fuse)
    layers = {module for module in match.frozen.values() if is_linear(module)}
    fusions = plan_fusions(model, layers, frozen=True) if fuse and not trainable else None
    with bookkeeping():
        _fill_all(match, body_of(model), bool(checkpoint.manifest), device)
        for name, module in match.frozen.items() if trainable else ():
            for attribute in matrices_of(module):
                _fill_decoded(module, attribute, read(name, attribute))
    if not trainable:
        install(model, match.frozen, read, fusions, fast_accum)
    checkpoint.shards.close()
    return model if device is None else model.to(device)


def load(
    folder: PathLike,
    model: nn.Module | None = None,
    *,
    device: torch.device | str | int | None = None,
    fuse: bool | None = None,
    fast_accum: bool | None = None,
    trainable: bool = False,
) -> Any:
    """Loads an FP8 checkpoint, from a folder or by its name on the hub, onto frozen FP8 layers. Returns the model.

    It reads what `export` wrote, other tools' FP8 checkpoints, and ComfyUI's `fp8_scaled` files. A model of
    transformers or diffusers is built from its config, in eval mode. For any other, pass the unquantised `model`, which
    may be on the meta device; it is filled in place, after every check has passed. Nothing is unpickled and no remote
    code runs. `fuse` defaults to what the exported model was converted with. `fast_accum` is as for freezing.
    With `trainable=True` the model is an ordinary one, with the decoded weights.
    """
    check_fast_accum(fast_accum)
    if not isinstance(folder, (str, os.PathLike)):
        raise CheckpointError(f"folder is a {type(folder).__name__}; call load(folder) or load(folder, model).")
    if not isinstance(trainable, bool):
        raise CheckpointError(f"trainable={trainable!r} is not valid; pass True or False.")
    where = _as_device(device)
    try:
        return _load(Checkpoint(fetch(folder)), model, where, fuse, fast_accum, trainable)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {folder}: {error}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"Cannot load {folder}: {error}.") from error
