"""How a model's tensors and a file's become each other.

transformers renames, stacks and splits tensors as it loads, and undoes that as it saves. Its own tables do so here too.
"""

from __future__ import annotations

import collections
import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ..nn.layers import is_pretrained
from .layout import CheckpointError

Tensors = dict[str, Tensor]
Result = TypeVar("Result")


class Link(NamedTuple):
    """Tensors that are converted together. Both sides are on the meta device."""

    sources: Tensors
    targets: Tensors
    conversion: Callable[[Tensors], Tensors] | None = None  # None for one tensor that at most changes its name
    only_transposes: bool = False  # which transformers may decide by the shape, so that a stand-in cannot show it

    def convert(self, values: Tensors) -> Tensors:
        return (
            dict(zip(self.targets, values.values(), strict=True))
            if self.conversion is None
            else self.conversion(values)
        )


class LastLink(Generic[Result]):
    """Remembers a function's result for one link, whose targets are asked for in a row."""

    def __init__(self, function: Callable[[Link], Result]) -> None:
        self._function = function
        self._last: tuple[Link, Result] | None = None

    def __call__(self, link: Link) -> Result:
        if self._last is None or self._last[0] is not link:
            self.forget()  # before the next is made
            self._last = link, self._function(link)
        return self._last[1]

    def forget(self) -> None:
        self._last = None


def same_names(tensors: Tensors) -> list[Link]:
    return [Link({name: tensor}, {name: tensor}) for name, tensor in tensors.items()]


def _converting(sources: Tensors, conversion: Callable[[Tensors], Tensors]) -> Link:
    try:
        return Link(sources, conversion(dict(sources)), conversion)
    except Exception as error:  # each of transformers' operations has its own
        raise CheckpointError(
            f"transformers cannot convert {next(iter(sources))!r} and the tensors that go with it ({error!r}); "
            "one may be missing, or have the wrong shape."
        ) from error


def _split_llama_4_experts(model: Any) -> list[Any]:
    """In compressed-tensors, transformers and the engines expect each of them as three linear layers."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    gate, up, down = (f"feed_forward.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter(
            [gate, up],
            "feed_forward.experts.gate_up_proj",
            operations=[MergeModulelist(0), Concatenate(1), Transpose(1, 2)],
        ),
        WeightConverter(down, "feed_forward.experts.down_proj", operations=[MergeModulelist(0), Transpose(1, 2)]),
    ]


def _by_kind(table: list[Any]) -> tuple[list[Any], list[Any]]:
    """Renamings, and converters."""
    converters = [transform for transform in table if hasattr(transform, "operations")]
    return [transform for transform in table if not hasattr(transform, "operations")], converters


def note_names(model: Any, stored: Iterable[str]) -> None:
    """Notes on the model what `from_pretrained` would, so that saving restores these names."""
    if not is_pretrained(model):
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    table = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(table)
    for name in sorted(stored, key=dot_natural_key):
        rename_source_key(name, renamings, converters)
    model._weight_conversions = [transform for transform in table if transform.was_used()]


def _table_for_saving(model: Any, used: list[Any] | None) -> list[Any]:
    """That of `save_pretrained`. A family that converts tensors always does, since engines do not read its stacks."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    def rules(table: Iterable[Any]) -> set[Any]:
        return {(type(transform), *transform.source_patterns) for transform in table}

    everything = get_model_conversion_mapping(model, add_legacy=False)
    family = [transform for transform in everything if type(transform).__name__ != "PrefixChange"]
    if used is not None and not _by_kind(family)[1] and rules(family).isdisjoint(rules(used)):
        return list(used)
    return [transform for transform in everything if rules([transform]) <= rules(family) | rules(used or ())]


def to_disk(model: Any, tensors: Tensors, split_experts: bool, used: list[Any] | None) -> list[Link]:
    """`used` are the conversions by which this Hugging Face model was loaded, if it was."""
    from transformers.core_model_loading import rename_source_key, revert_weight_conversion

    table = _table_for_saving(model, used)
    table += _split_llama_4_experts(model) if split_experts else []
    if not table:
        return same_names(tensors)
    stand_in = copy.copy(model)
    vars(stand_in)["_weight_conversions"] = table
    revert = functools.partial(revert_weight_conversion, stand_in)
    renamed = {id(tensor): name for name, tensor in _converting(tensors, revert).targets.items()}
    _, converters = _by_kind(table)
    reverses = [converter.reverse_transform() for converter in converters[::-1]]
    groups: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        on_disk = name if id(tensor) in renamed else rename_source_key(name, [], reverses)[0]
        groups.setdefault(on_disk, {})[name] = tensor
    found = [
        Link(group, {renamed[id(first)]: first})
        if id(first := next(iter(group.values()))) in renamed
        else _converting(group, revert)
        for group in groups.values()
    ]
    turned = _turned_by_shape(converters)
    return [_as_published(link, turned) for link in found]


def _turned_by_shape(converters: list[Any]) -> tuple[str, ...]:
    """How the names end of the stacks that transformers transposes only if their shape asks for it."""
    turning = [
        converter
        for converter in converters
        if any(getattr(step, "check_dims", False) for step in converter.operations)
    ]
    return tuple(pattern for converter in turning for pattern in converter.target_patterns)


def _as_published(link: Link, turned: tuple[str, ...]) -> Link:
    """transformers transposes some stacks of experts by their shape as it loads, and so never back. vLLM needs that."""
    (name, stack), target = next(iter(link.sources.items())), next(iter(link.targets))
    if link.conversion is not None or not name.endswith(turned) or stack.shape == stack.mT.shape:
        return link
    return _converting(link.sources, lambda values: {target: values[name].mT})


def split_weights(model: Any) -> list[str]:
    """For each rule by which transformers splits a layer's weight as it loads: a pattern for the first part."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    _, converters = _by_kind(get_model_conversion_mapping(model))
    splitting = [converter for converter in converters if len(converter.target_patterns) > 1]
    return [
        converter.target_patterns[0]
        for converter in splitting
        if all(name.endswith(".weight") for name in converter.source_patterns)
    ]


def _apply(converter: Any, target: str, patterns: Mapping[str, str], model: Any, values: Tensors) -> Tensors:
    converter = copy.deepcopy(converter)
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, values[name])
    results = converter.convert(target, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def _require_counting_up(patterns: Mapping[str, str]) -> None:
    """transformers stacks experts in the order that it finds them, whatever their numbers."""
    counts = collections.Counter[str]()
    for name, pattern in patterns.items():
        if ".*." in pattern and str(counts[pattern]) != re.findall(r"\.(\d+)(?=\.)", f".0.{name}")[-1]:
            raise CheckpointError(f"it has {name!r}, but not the one with the number {counts[pattern]}.")
        counts[pattern] += 1


def from_disk(model: Any, tensors: Tensors, wanted: Tensors) -> list[Link]:
    """As `from_pretrained` would read them into a model that has the tensors `wanted`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _by_kind(get_model_conversion_mapping(model) + _split_llama_4_experts(model))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    links, groups = list[Link](), dict[str, dict[str, str]]()
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        if target not in wanted:
            target, pattern = name, None
        if pattern is None:
            links.append(Link({name: tensors[name]}, {target: tensors[name]}))
        else:
            groups.setdefault(target, {})[name] = pattern
    for target, patterns in groups.items():
        _require_counting_up(patterns)
        converter = by_pattern[next(iter(patterns.values()))]
        link = _converting(
            {name: tensors[name] for name in patterns}, functools.partial(_apply, converter, target, patterns, model)
        )
        is_stack = all(tensor.dim() == 3 for tensor in link.sources.values())
        links.append(
            link._replace(
                only_transposes=is_stack
                and [type(operation).__name__ for operation in converter.operations] == ["Transpose"]
            )
        )
    return links
