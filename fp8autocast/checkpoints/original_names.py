"""A diffusion model's single file has its authors' names for tensors. diffusers' own functions translate them."""

from __future__ import annotations

import functools
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_private import tensors_in
from . import links
from .layout import CheckpointError
from .links import Link, Tensors


class _Origins(TorchFunctionMode):
    """Follows which stored tensors each result was made from."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.of = WeakIdKeyDictionary({tensor: (name,) for name, tensor in tensors.items()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        names = sorted({name for tensor in tensors_in((args, kwargs)) for name in self.of.get(tensor, ())})
        self.of.update({tensor: tuple(names) for tensor in tensors_in(result)})
        return result


def from_original_names(model: Any, tensors: Tensors) -> list[Link]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    entry: Any = SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)
    if entry is None:
        return links.same_names(tensors)

    def translate(values: Tensors) -> Tensors:
        return entry["checkpoint_mapping_fn"](checkpoint=tensors | values, config=model.config)

    def convert(names: list[str], values: Tensors) -> Tensors:
        translated = translate(values)
        return {name: translated[name] for name in names}

    try:
        with _Origins(tensors) as origins:
            targets = translate({})
    except Exception as error:  # each function has its own
        raise CheckpointError(f"its tensors are not those of a {type(model).__name__} ({error!r}).") from error
    groups: dict[tuple[str, ...], Tensors] = {}
    for name, tensor in targets.items():
        if sources := origins.of.get(tensor):
            groups.setdefault(sources, {})[name] = tensor
    found = []
    for sources, made in groups.items():
        is_renamed = [*map(id, made.values())] == [id(tensors[name]) for name in sources]
        conversion = None if is_renamed else functools.partial(convert, list(made))
        found.append(Link({name: tensors[name] for name in sources}, made, conversion))
    used = {name for sources in groups for name in sources}
    return found + links.same_names({name: tensor for name, tensor in tensors.items() if name not in used})
