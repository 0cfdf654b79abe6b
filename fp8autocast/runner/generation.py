"""`generate` of a model of transformers: converted weights are cast once, and a frozen model's steps are replayed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ..frames import local
from ..functional.weights import CastsForGeneration
from ..graphs.call import Call, autocast_state
from ..graphs.capturable import NotCapturable
from ..graphs.decoding import DecodingGraphs
from ..graphs.pool import GraphPool
from ..kernels.quantized import round_up
from ..nn.class_swap import Mixin, mix_in
from ..nn.layers import has_fp8_layers, is_pretrained, scaled_weights
from ..runtime.checkpointing import replaced_locals
from ..unpadding.attention import as_mask
from ..unpadding.decoding import FixedCache
from ..unpadding.families import why_keeps_padding
from .decoder import CACHES
from .kv_cache import PinnedCache, states_of
from .runner import NO_GPU, device_of
from .survey import take_survey

PROMPT_STEP, MAX_PROMPT_TOKENS = 64, 2048  # longer prompts keep the GPU busy without a graph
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


def _arguments_for_graph(kwargs: dict[str, Any], cache_name: str) -> dict[str, Any]:
    given = {name: value for name, value in kwargs.items() if name in _PASSED_ON and value is not None}
    others = [value for name, value in kwargs.items() if name not in (*_PASSED_ON, "attention_mask", cache_name)]
    if any(value is not None and value is not False for value in others) or torch.is_grad_enabled():
        raise NotCapturable("the call has other arguments")
    ids, kept = given["input_ids"], given.get("logits_to_keep")
    is_plain_prompt = (
        type(kept) is int and kept == 1 and "position_ids" in given and not given.get("output_hidden_states")
    )
    if ids.shape[1] != 1 and not (is_plain_prompt and 0 < ids.numel() <= MAX_PROMPT_TOKENS):
        raise NotCapturable("its prompt is long, or more than the last logits are wanted")
    return given


def _padded_prompt(given: dict[str, Any], length: int) -> dict[str, Any]:
    """On the right, where no token sees it, and the next steps overwrite it. Prompts then share their graphs."""
    count = given["input_ids"].shape[1]
    padded = {name: F.pad(given[name], (0, length - count)) for name in ("input_ids", "position_ids")}
    return padded | {"logits_to_keep": torch.full((1,), count - 1, device=given["input_ids"].device)}


def _on_fixed_cache(
    forward: Callable[..., Any], name: str, states: Sequence[Tensor], places: Tensor, starts: Tensor, **given: Any
) -> Any:
    cache = FixedCache(states, places, starts)
    result = forward(**given, attention_mask=as_mask(cache, places.device), **{name: cache})
    return type(result)(**{field: value for field, value in result.items() if value is not cache})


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

    def _optimize_model_for_decode(self) -> Any:
        """transformers changes the experts' implementation after the prompt, which would drop the graphs."""
        replays = local.decoding is not None and not local.decoding.has_ended and not self._fp8_decoding.why_off
        return contextlib.nullcontext() if replays else super()._optimize_model_for_decode()  # type: ignore[misc]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (decoding := local.decoding) is None:
            return super().forward(*args, **kwargs)
        local.generation.make_room()
        name, ids = next((key for key in CACHES if kwargs.get(key) is not None), ""), kwargs.get("input_ids")
        is_own = decoding.model is self and name and (decoding.cache is None or decoding.cache.cache is kwargs[name])
        if is_own and not decoding.has_ended and not args and ids is not None and ids.dim() == 2:
            try:
                return self._fp8_replayed(decoding, super().forward, name, kwargs)
            except NotCapturable:  # after a prompt, the steps may still be replayed
                decoding.has_ended = ids.shape[1] == 1
        if is_own:
            decoding.cache = None
        return super().forward(*args, **kwargs)

    def _fp8_replayed(self, decoding: Decoding, forward: Callable[..., Any], name: str, kwargs: dict[str, Any]) -> Any:
        graphs, ids = self._fp8_decoding, kwargs["input_ids"]
        given, count = _arguments_for_graph(kwargs, name), ids.shape[1]
        if (decoding.cache is None or decoding.has_callbacks) and not graphs.follow(self, ids.device):
            graphs.why_off = why_decodes_eagerly(self)
        if graphs.why_off:
            raise NotCapturable(graphs.why_off)

        def examples() -> list[Tensor]:
            if (dtype := autocast_state(ids.device)) not in graphs.examples:
                graphs.examples[dtype] = states_of(forward(input_ids=ids[:1, -1:], use_cache=True)[name])
            return graphs.examples[dtype]

        cache = decoding.cache = decoding.cache or PinnedCache(
            kwargs[name], kwargs.get("attention_mask"), ids, examples
        )
        if count > 1 and cache.length:
            raise NotCapturable("its prompt continues an earlier one")
        if count > 1:
            given |= _padded_prompt(given, max(int(min(round_up(count, PROMPT_STEP), cache.limit)), count))
        cache.prepare(padded := given["input_ids"].shape[1])
        step = functools.partial(_on_fixed_cache, forward, name, cache.states)
        places = torch.arange(cache.length, cache.length + padded, device=ids.device)
        result = graphs.run(self, Call.of(step, (places, cache.starts), given, ids.device), cache.states)
        cache.advance(count)
        return type(result)(**dict(result.items()), **{name: kwargs[name]})


def speed_up_generation(model: nn.Module) -> None:
    for module in model.modules():
        if is_pretrained(module) and hasattr(type(module), "generate") and has_fp8_layers(module):
            vars(module).setdefault("_fp8_decoding", DecodingGraphs())
            mix_in(module, Generates)
