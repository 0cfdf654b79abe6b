"""Scaling state for torch.distributed.checkpoint."""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..autocast import as_process_group
from ..errors import MetaError, log
from ..nn.layers import scaled_weights
from ..saving import as_tensors, expected_in, install_meta, meta_of
from ..scaling.archive import DIRECTIONS, FORMAT_VERSION, Contents
from ..scaling.meta import COUNTERS, validated
from ..scaling.reduction import from_every_rank
from .sync import sync_meta

KEY = "scaling"
MAX_BYTES = 256 << 20  # of the ranks' distinct states; one of 1,000 layers with the default history takes 20 MB


def _digest(contents: Contents) -> str:
    """Leaves out the counters, which differ between ranks and change no result."""
    digest = hashlib.sha256(repr(list(contents)).encode())
    for directions in contents.values():
        for fields in directions.values():
            digest.update(b"".join(array.tobytes() for name, array in fields.items() if name not in COUNTERS))
    return digest.hexdigest()


def _size(contents: Contents) -> int:
    return sum(array.nbytes for layer in contents.values() for fields in layer.values() for array in fields.values())


def _of_all_ranks(mine: Contents) -> tuple[list[Contents], list[int]]:
    """The distinct states, and which of them each rank has."""
    if not (dist.is_available() and dist.is_initialized()):
        return [mine], [0]
    names = hashlib.sha256(repr(list(mine)).encode()).hexdigest()
    everyone = from_every_rank((_digest(mine), names, _size(mine)), None)
    keys = [digest for digest, _, _ in everyone]
    if (size := sum({digest: size for digest, _, size in everyone}.values())) > MAX_BYTES:
        message = (
            f"The ranks' scaling states differ and take {size} bytes; the limit is {MAX_BYTES}. Saving one rank's for "
            "each layer, which resumes accurately but not bit for bit. Pass group= to fp8_autocast to keep them equal."
        )
        log.warning(message)
        keys = [names for _, names, _ in everyone]
    distinct, states = list(dict.fromkeys(keys)), []
    for key in distinct:
        box = [mine]
        dist.broadcast_object_list(box, src=keys.index(key))
        states.append(box[0])
    return states, [distinct.index(key) for key in keys]


def _pack(states: list[Contents], ranks: list[int]) -> bytes:
    file = io.BytesIO()
    torch.save(
        {"format_version": FORMAT_VERSION, "states": [as_tensors(state) for state in states], "ranks": ranks}, file
    )
    return file.getvalue()


def _own_contents(packed: bytes, model: nn.Module) -> Contents:
    saved = torch.load(io.BytesIO(packed), weights_only=True)
    if saved["format_version"] != FORMAT_VERSION:
        raise MetaError(f"its format version is {saved['format_version']}, not {FORMAT_VERSION}; upgrade fp8autocast.")
    states, ranks = saved["states"], saved["ranks"]
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    # At another world size any rank's state is valid: the guard repairs a scale that does not fit.
    candidates, contents = [states[ranks[rank % len(ranks)]], *states], {}
    for name in expected_in({name for state in states for name in state}, model):
        layer = next((state[name] for state in candidates if name in state), None)
        if layer is None:
            raise MetaError(f"it has no state for layer {name!r}; convert the model as it was when it was saved.")
        contents[name] = {key: validated(layer[key], slots) for key, slots in DIRECTIONS.items()}
    return contents


class ScalingState:
    """A model's scaling state as a `Stateful`: exact at the same world size, and valid at any other.

    `state_dict` is a collective of all ranks, on saving and on loading. It first calls `sync_meta(model, group)`.
    """

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        scaled_weights(model)
        self.model, self.group = model, None if group is None else as_process_group(group)

    def state_dict(self) -> dict[str, Any]:
        mine: Contents = {}
        if scaled_weights(self.model):  # a pipeline stage may have none
            sync_meta(self.model, self.group)
            mine = meta_of(self.model)
        states, ranks = _of_all_ranks(mine)
        if not any(states):
            raise MetaError(
                "The model has no FP8 layer, and so no scaling state; call fp8autocast.convert(model) first."
            )
        # One value, the same on all ranks: the checkpointer keeps one rank's copy, and fixes a tensor's shape.
        return {KEY: _pack(states, ranks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On any error the model is unchanged."""
        if not scaled_weights(self.model):
            return
        try:
            contents = _own_contents(state_dict[KEY], self.model)
        except MetaError as error:
            raise MetaError(f"Cannot load the scaling state: {error}") from None
        except (
            LookupError,
            TypeError,
            ValueError,
            ArithmeticError,
            RuntimeError,
            EOFError,
            OSError,
            pickle.PickleError,
        ) as error:
            raise MetaError(
                f"Cannot load the scaling state: it is damaged, or not from ScalingState ({error!r})."
            ) from error
        install_meta(self.model, contents)
