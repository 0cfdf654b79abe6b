"""Finding a model's FP8 layers, and giving them one store."""

from __future__ import annotations

from torch import nn

from ..errors import InputError
from ..scaling.storage import Group, Site, Store
from .adoption import adopt, set_class
from .linear import FP8Layer, Linear, weight_of

# What torch.compile, checkpoint_wrapper and the first FSDP put into a path.
_WRAPPER_SEGMENTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module under each of its names, as it is called in the model without wrappers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    found: list[tuple[str, nn.Module]] = []

    def visit(module: nn.Module, path: tuple[str, ...], above: tuple[nn.Module, ...]) -> None:
        found.append((".".join(path), module))
        for name, child in module._modules.items():
            if child is not None and not any(child is ancestor for ancestor in (*above, module)):
                hidden = name in _WRAPPER_SEGMENTS or isinstance(module, _DATA_PARALLEL)
                visit(child, path if hidden else (*path, name), (*above, module))

    visit(model, (), ())
    return found


def fp8_layers(model: nn.Module) -> dict[str, FP8Layer]:
    """Each converted layer once, under its first name."""
    first: dict[FP8Layer, str] = {}
    for name, module in named_modules(model):
        if isinstance(module, FP8Layer):
            first.setdefault(module, name)
    return {name: layer for layer, name in first.items()}


def stores_of(model: nn.Module) -> list[Store]:
    return list(dict.fromkeys(layer._fp8_site.store for layer in fp8_layers(model).values()))


def stack(layers: list[FP8Layer]) -> None:
    """Lets layers of one store and one input width share their casts."""
    sites = [layer._fp8_site for layer in layers]
    shape = sum(site.own.shape[0] for site in sites), sites[0].own.shape[1]
    group = sites[0].store.new_group(tuple(site.row for site in sites), shape, sites[0].bank.device)
    for position, site in enumerate(sites):
        site.join(group, position)


def house_together(layers: dict[str, nn.Module]) -> None:
    """Converts the layers that are not yet, and moves all into one new store, so that one launch updates them."""
    shapes = [(name, *weight_of(layer).shape) for name, layer in layers.items()]
    store = Store([(name, int(outputs), int(inputs)) for name, outputs, inputs in shapes])
    stacks: dict[Group, dict[int, FP8Layer]] = {}
    for row, layer in enumerate(layers.values()):
        site = Site(store, row, store.layout[row][1:], weight_of(layer).device)
        if isinstance(layer, FP8Layer):
            old = layer._fp8_site
            site.take_state(old.bank, old.row)
            site.scheme, site.recompute = old.scheme, old.recompute
            if old.stack is not None:
                stacks.setdefault(old.stack, {})[old.position] = layer
        elif type(layer) is nn.Linear:
            set_class(layer, Linear)
        else:
            adopt(layer, FP8Layer)
        layer.__dict__["_fp8_site"] = site
    for group, members in stacks.items():
        if len(members) == group.size:
            stack([members[position] for position in range(group.size)])
