"""`generate` of a model of transformers: converted weights are cast once, and a frozen model's steps are replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..frames import local
from ..functional.weights import CastsForGeneration
from ..graphs.call import Call
from ..graphs.capturable import NotCapturable
from ..graphs.decoding import DecodingGraphs
from ..graphs.pool import GraphPool
from ..nn.class_swap import Mixin, mix_in
from ..nn.layers import has_fp8_layers, is_pretrained, scaled_weights
from ..runtime.checkpointing import replaced_locals
from ..unpadding.attention import as_mask
from ..unpadding.decoding import FixedCache
from ..unpadding.families import why_keeps_padding
from .decoder import CACHES
from .kv_cache import PinnedCache
from .runner import NO_GPU, device_of
from .survey import take_survey

# The arguments by which the user's own code runs between two steps, where it might change the model.
_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"
_PASSED_ON = "input_ids", "position_ids", "use_cache", "return_dict", "logits_to_keep", "output_hidden_states"


@dataclass
class Decoding:
    """The replayed steps of one `generate`."""

    model: nn.Module
    has_callbacks: bool
    cache: PinnedCache | None = None
    has_ended: bool = False  # the remaining steps run as they would without us


def why_decodes_eagerly(model: Any) -> str | None:
    """Only code that is known is captured, on weights that keep their addresses."""
    if not GraphPool.serves(device_of(model)):
        return NO_GPU
    if scaled_weights(model):
        return "its weights are not frozen, and so are cast anew for each `generate`"
    if any(getattr(model.config, name, False) for name in ("output_router_logits", "output_attentions")):
        return "its config asks for outputs that need the attention mask"
    survey = take_survey(model)
    unfit = survey.sharded or survey.hooked or survey.unknown or survey.compiled or survey.mixes_tokens
    return why_keeps_padding(model.base_model) or unfit


def _on_fixed_cache(
    forward: Callable[..., Any], name: str, states: Sequence[Tensor], length: Tensor, starts: Tensor, **given: Any
) -> Any:
    cache = FixedCache(states, length, starts)
    result = forward(**given, attention_mask=as_mask(cache, length.device), **{name: cache})
    return type(result)(**{field: one for field, one in result.items() if one is not cache})


class Generates(Mixin):
    _fp8_decoding: DecodingGraphs

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = (args[1] if len(args) > 1 else kwargs.get("generation_config")) or self.generation_config
        options = [kwargs.get(name, getattr(config, name, None)) for name in ("disable_compile", "compile_config")]
        decoding = Decoding(self, len(args) > 2 or any(kwargs.get(name) is not None for name in _CALLBACKS))
        decoding.has_ended = any(options) or "custom_generate" in kwargs or not GraphPool.serves(device_of(self))
        with replaced_locals(generation=CastsForGeneration(), decoding=decoding):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        """transformers asks for this on a static cache. Capturing takes a moment, where compiling takes minutes."""
        compiled, decoding = functools.partial(super().get_compiled_call, compile_config), local.decoding  # type: ignore[misc]
        if decoding is None or decoding.model is not self:
            return compiled()
        return lambda **kwargs: (compiled() if decoding.has_ended else self)(**kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (decoding := local.decoding) is None:
            return super().forward(*args, **kwargs)
        local.generation.make_room()
        name, ids = next((one for one in CACHES if kwargs.get(one) is not None), ""), kwargs.get("input_ids")
        is_own = decoding.model is self and name and (decoding.cache is None or decoding.cache.cache is kwargs[name])
        if is_own and not decoding.has_ended and not args and ids is not None and ids.shape[1:] == (1,):
            try:
                return self._fp8_step(decoding, super().forward, name, kwargs)
            except NotCapturable:  # a prompt of one token comes before the cache has any
                decoding.cache, decoding.has_ended = None, bool(kwargs[name].get_seq_length())
        elif is_own:
            decoding.cache = None
        return super().forward(*args, **kwargs)

    def _fp8_step(self, decoding: Decoding, forward: Callable[..., Any], name: str, kwargs: dict[str, Any]) -> Any:
        graphs, device = self._fp8_decoding, kwargs["input_ids"].device
        given = {key: one for key, one in kwargs.items() if key in _PASSED_ON and one is not None}
        others = [one for key, one in kwargs.items() if key not in (*_PASSED_ON, "attention_mask", name)]
        if any(one is not None and one is not False for one in others) or torch.is_grad_enabled():
            raise NotCapturable("the call has other arguments")
        if (decoding.cache is None or decoding.has_callbacks) and not graphs.follow(self, device):
            graphs.why_off = why_decodes_eagerly(self)
        if graphs.why_off:
            raise NotCapturable(graphs.why_off)
        cache = decoding.cache = decoding.cache or PinnedCache(kwargs[name], kwargs.get("attention_mask"))
        cache.prepare()
        step = functools.partial(_on_fixed_cache, forward, name, cache.states)
        length = torch.full((1,), cache.length, device=device)
        result = graphs.run(self, Call.of(step, (length, cache.starts), given, device), cache.states)
        cache.advance()
        return type(result)(**dict(result.items()), **{name: kwargs[name]})


def speed_up_generation(model: nn.Module) -> None:
    for module in model.modules():
        if is_pretrained(module) and hasattr(type(module), "generate") and has_fp8_layers(module):
            vars(module).setdefault("_fp8_decoding", DecodingGraphs())
            mix_in(module, Generates)
