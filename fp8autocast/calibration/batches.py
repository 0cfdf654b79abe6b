"""Feeding a user's batches to a user's model, and leaving the model as it was."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..inference.plan import CalibrationError

Forward = Callable[[nn.Module, Any], Any]
NO_BATCHES = "batches is empty; pass at least one batch. A generator can be used only once."


def check_arguments(batches: object, forward: object) -> None:
    if not isinstance(batches, Iterable) or isinstance(batches, (Tensor, Mapping, str, bytes)):
        raise CalibrationError(f"batches is a {type(batches).__name__}; pass several in a list, or one as [batch].")
    if forward is not None and not callable(forward):
        raise CalibrationError(f"forward={forward!r} is not valid; pass a function of (model, batch), or None.")


def call(model: nn.Module, batch: Any) -> Any:
    """A mapping is keyword arguments, a list or tuple positional ones. Tensors go to the model's device."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, (str, bytes)):
        raise CalibrationError("A batch is text; tokenise it first, or pass forward=lambda model, batch: ...")
    if isinstance(batch, Mapping):
        args, kwargs = [], {name: moved(value) for name, value in batch.items()}
    else:
        args, kwargs = [moved(value) for value in (batch if isinstance(batch, (list, tuple)) else [batch])], {}
    try:
        return model(*args, **kwargs)
    except TypeError:
        _require_fitting(model, args, kwargs)
        raise


def _require_fitting(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise CalibrationError(
            f"A batch does not fit the model's forward ({error}). If batches hold labels or other extras, "
            "pick the inputs, as with forward=lambda model, batch: model(batch[0])."
        ) from None


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A linear layer's input, from a hook's arguments."""
    return next(iter((*args, *kwargs.values()))).detach()


def with_progress(batches: Iterable[Any], label: str, progress: bool) -> Iterable[Any]:
    from tqdm.auto import tqdm

    return tqdm(batches, desc=label, unit="batch", disable=not progress)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Eval mode, and eager so that hooks run. Hooks entered into the stack are removed at the end."""
    modes = {module: module.training for module in model.modules()}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # on it, nn.TransformerEncoderLayer never calls its layers
        with torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as hooks:
            yield hooks
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, training in modes.items():
            module.training = training
