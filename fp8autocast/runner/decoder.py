"""The runner for the base model of a model of transformers. The head and the loss stay outside it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..errors import StateError
from ..frames import local
from ..functional.loss import IGNORED_LABEL
from ..fusions.loss import has_stock_loss, labels_of
from ..kernels.enums import TILE
from ..nn.class_swap import Mixin, original_class
from ..runtime.host_copies import fetch
from ..runtime.memory import Size
from ..torch_private import tree_map_only
from ..unpadding.attention import Sequences, as_mask
from ..unpadding.families import is_known_decoder, why_keeps_padding
from ..unpadding.packing import KeepsPadding, Packing, bucket, plan_packing
from .masks import with_eager_masks
from .runner import UNPAD, Runner, in_training_call, size_of
from .survey import take_survey

CACHES = "past_key_values", "cache"  # as transformers has named it
_FOR_THE_LOSS = "num_items_in_batch", "shift_labels", "ignore_index"  # the language model passes these down as well
_FOR_FLASH_ATTENTION = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_FLAGS = "output_hidden_states", "output_router_logits", "use_cache", "return_dict"


class Labels(NamedTuple):
    labels: Tensor
    is_shifted: bool
    ignored: int


@contextlib.contextmanager
def noting_labels(model: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Around a language model's call: tells its decoder which positions the loss reads."""
    shifted, before = kwargs.get("shift_labels"), local.labels
    labels = labels_of(model, args, kwargs) if shifted is None else shifted
    if isinstance(labels, Tensor) and model.get_output_embeddings() is not None and has_stock_loss(model):
        local.labels = Labels(labels, shifted is not None, kwargs.get("ignore_index", IGNORED_LABEL))
    try:
        yield
    finally:
        local.labels = before


class NotesLabels(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return super().forward(*args, **kwargs)
        with noting_labels(self, args, kwargs):
            return super().forward(*args, **kwargs)


class _NoCacheError(StateError, AttributeError):
    """Also an AttributeError, since libraries probe every output with `hasattr`."""


class NoCache:
    """Stands where the config's default would have returned a KV cache. None would pass for an empty one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoCacheError(
            "A training call under unpad or cuda_graphs keeps no KV cache; pass use_cache=True for one."
        )


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]


def _on_host(tensor: Any, shape: tuple[int, int], name: str) -> np.ndarray:
    if type(tensor) is not Tensor or tensor.shape not in (shape, (1, shape[1])) or tensor.requires_grad:
        found = f"of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise KeepsPadding(f"{name} is {found}, and not one number for each token")
    copy = fetch(tensor)()
    return np.broadcast_to((copy != 0 if copy.is_floating_point() else copy).numpy(), shape)


def _scored(labels: Labels | None, shape: tuple[int, int]) -> np.ndarray:
    """The positions whose predictions have a label."""
    if labels is None:
        return np.zeros(shape, bool)
    counts = _on_host(labels.labels, shape, "labels") != labels.ignored
    return counts if labels.is_shifted else np.pad(counts[:, 1:], ((0, 0), (0, 1)))


def _size_in_tokens(given: dict[str, Any]) -> Size:
    tokens = given.get("input_ids", given.get("inputs_embeds"))
    return Size(*[tokens.shape[:2].numel()] * 2) if isinstance(tokens, Tensor) else size_of(given)


def _on_sequences(forward: Callable[..., Any], embeddings: Tensor, positions: Any, *layout: Any, **flags: Any) -> Any:
    mask = as_mask(Sequences(*layout), embeddings.device)
    return forward(inputs_embeds=embeddings, position_ids=positions, attention_mask=mask, **flags)


class DecoderRunner(Runner):
    def outside(self, module: Any) -> Collection[nn.Module]:
        return (module.get_input_embeddings(),) if is_known_decoder(module) else ()

    def _why_no_own_attention(self, module: nn.Module) -> str | None:
        """From the latest survey."""
        pairs = [(module, self.survey)]
        if (other := self.partner()) is not None:
            pairs.append((other, take_survey(other, self.outside(other))))
        reasons = (
            why_keeps_padding(decoder) or found.hooked or found.mixes_tokens or found.compiled
            for decoder, found in pairs
        )
        return next(filter(None, reasons), None)

    def why_padded(self, module: nn.Module) -> str | None:
        return self._why_unwanted() or self._why_no_own_attention(module)

    def _why_unwanted(self) -> str | None:
        """From the options alone."""
        if self.options.unpad is False:
            return "unpad=False"
        if self.options.unpad is None and self.options.own_loss:
            return "the trainer's own loss may read the padding; unpad=True if it does not"
        return None

    def _layout(self, module: Any, given: dict[str, Any], has_cache: bool) -> Packing | None:
        """None if every row is one whole sequence, of a length that is likely to recur."""
        if reason := self._why_no_own_attention(module):
            raise KeepsPadding(reason)
        known = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *_FLAGS, *_FOR_FLASH_ATTENTION)
        if others := [name for name, value in given.items() if name not in known and value is not False]:
            raise KeepsPadding(f"the call passes {others[0]}")
        tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
        if ("input_ids" in given) == ("inputs_embeds" in given) or tokens.dim() != 2 + ("inputs_embeds" in given):
            raise KeepsPadding("the call has no batch of token ids or of embeddings")
        if getattr(module.config, "output_attentions", False) or not tokens.numel():
            raise KeepsPadding("the call returns its attention weights, or has no token")
        shape = rows, length = tokens.shape[0], tokens.shape[1]
        mask, positions = np.ones(shape, bool), np.broadcast_to(np.arange(length), shape)
        if "attention_mask" in given:
            mask = _on_host(given["attention_mask"], shape, "attention_mask") != 0
        if "position_ids" in given:
            positions = _on_host(given["position_ids"], shape, "position_ids")
        starts = np.zeros(shape, bool)
        if module.config._attn_implementation != "sdpa":
            if mask.all() and "cu_seq_lens_q" in given:
                firsts = fetch(given["cu_seq_lens_q"])().numpy()
                starts.ravel()[firsts[firsts < starts.size]] = True
            elif mask.all() and rows == 1:
                starts = positions == positions.min()
        elif "attention_mask" not in given and not has_cache:  # as transformers finds packed sequences
            starts[:, 1:] = np.diff(positions) != 1
        window = getattr(module.config, "sliding_window", None) or length
        is_whole = mask.all() and not starts[:, 1:].any() and window >= length
        reason = self._why_unwanted()
        if not reason and self.options.unpad is None and local.labels is None and not self.options.compares_log_probs:
            reason = "the call has no labels for the model's own loss, so any position may be read"
        if is_whole and (reason or (length % TILE == 0 and bucket(rows * length) == rows * length)):
            self.note(UNPAD, reason)
            return None
        if reason:
            raise KeepsPadding(reason)
        packing = plan_packing(mask, positions, starts, _scored(local.labels, shape), tokens.device)
        self.note(UNPAD, None)
        return packing

    def __call__(self, module: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        trains, names = in_training_call(), _parameter_names(original_class(module).forward)
        given = {
            name: value for name, value in (dict(zip(names, args, strict=False)) | kwargs).items() if value is not None
        }
        wants_cache = given.get("use_cache") or any(name in given for name in CACHES) or len(args) > len(names)
        compares = self.options.compares_log_probs and local.frame.enabled and not torch.is_grad_enabled()
        if trains:
            self.look_at(module)
        else:
            self.before_other_call(module)
            if wants_cache or not compares:
                return forward(*args, **kwargs)
            self.survey = take_survey(module, self.outside(module))
        if not module.can_generate():  # then it has no loss
            given = {name: value for name, value in given.items() if name not in _FOR_THE_LOSS}
        config, unwanted = module.config, self._why_unwanted()
        recomputes = trains and module.training and getattr(module, "gradient_checkpointing", False)
        has_cache = bool(given.get("use_cache", getattr(config, "use_cache", False))) and not recomputes
        try:
            if wants_cache or (unwanted and self.graphs is None):
                raise KeepsPadding("the call asks for a KV cache")
            result = self._run_on_sequences(module, forward, given, self._layout(module, given, has_cache), trains)
        except KeepsPadding as reason:
            self.note(UNPAD, unwanted or str(reason), passing=bool(unwanted))
            result = None
        if result is None:
            # Without a cache, transformers would take positions that start again for packed sequences.
            needs_cache = wants_cache or (has_cache and "position_ids" in given and "attention_mask" not in given)
            if not trains:
                return forward(*args, **kwargs)
            if self.graphs is None or needs_cache:
                return self.run(
                    module, forward, args, kwargs, _size_in_tokens(given), why_eager="the call returns a KV cache"
                )
            result = self._run_padded(module, forward, given, "use_cache" in names)
        if has_cache and (field := next((name for name in CACHES if hasattr(result, name)), None)):
            result = type(result)(**dict(result.items()) | {field: NoCache()})
        return result if given.get("return_dict", getattr(config, "return_dict", True)) else result.to_tuple()

    def _run_padded(self, module: Any, forward: Callable[..., Any], given: dict[str, Any], caches: bool) -> Any:
        size, given = _size_in_tokens(given), given | {"return_dict": True} | ({"use_cache": False} if caches else {})
        if self.outside(module) and "input_ids" in given and "inputs_embeds" not in given:
            given["inputs_embeds"] = module.get_input_embeddings()(given.pop("input_ids"))
        mask, may_build_masks = given.get("attention_mask"), bool(self.options.cuda_graphs)
        may_build_masks = may_build_masks or (type(mask) is Tensor and mask.dim() == 2 and not fetch(mask)().all())
        return self.run(module, functools.partial(with_eager_masks, forward), (may_build_masks,), given, size)

    def _run_on_sequences(
        self, module: Any, forward: Callable[..., Any], given: dict[str, Any], packing: Packing | None, trains: bool
    ) -> Any:
        x = given["inputs_embeds"] if "inputs_embeds" in given else module.get_input_embeddings()(given["input_ids"])
        size = Size(*[x.shape[0] * x.shape[1]] * 2)
        inputs: tuple[Any, ...] = x, given.get("position_ids")
        if packing is not None:
            inputs = (x := packing.pack(x)), packing.positions, *packing.sequences
            size = size._replace(inside=x.shape[1])
        flags = {name: given[name] for name in _FLAGS if name in given} | {"use_cache": False, "return_dict": True}
        function: Callable[..., Any] = functools.partial(_on_sequences, forward)
        bucketed = self.off[UNPAD] is None
        result = self.run(module, function, inputs, flags, size, bucketed) if trains else function(*inputs, **flags)
        return result if packing is None else tree_map_only(Tensor, functools.cache(packing.unpack), result)
