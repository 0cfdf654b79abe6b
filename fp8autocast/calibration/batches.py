"""Feeding a user's batches to a user's model, and leaving the model as it was."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..functional.loss import IGNORED_LABEL
from ..inference.plan import CalibrationError
from ..text import some

Forward = Callable[[nn.Module, Any], Any]
NO_BATCHES = "batches is empty; pass at least one batch. A generator can be used only once."


def check_arguments(batches: object, forward: object) -> None:
    if not isinstance(batches, Iterable) or isinstance(batches, (Tensor, Mapping, str, bytes)):
        raise CalibrationError(f"batches is a {type(batches).__name__}; pass several in a list, or one as [batch].")
    if forward is not None and not callable(forward):
        raise CalibrationError(f"forward={forward!r} is not valid; pass a function of (model, batch), or None.")


def _is_from_a_dataset(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    ids = batch.get("input_ids")
    if isinstance(ids, Tensor):  # only Hugging Face models are known to need a dimension for the batch
        return ids.dim() == 1 and hasattr(model, "main_input_name")
    return isinstance(ids, (list, tuple, np.ndarray))


def _column(name: str, value: Any, lengths: list[int]) -> Tensor:
    """One with a value for each token becomes [rows, tokens], padded on the right."""
    rows = [value] if len(lengths) == 1 and np.ndim(value) == 1 and len(value) == lengths[0] else value
    if not (hasattr(rows, "__len__") and [np.shape(row)[:1] for row in rows] == [(length,) for length in lengths]):
        return torch.atleast_1d(torch.as_tensor(value))
    fill = IGNORED_LABEL if name == "labels" else 0
    return nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=fill)


def _as_batch(model: nn.Module, row: Mapping[str, Any]) -> dict[str, Tensor]:
    """From one row of a tokenised dataset, or several. Columns that the model does not name are left out."""
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    names, ids = {"input_ids", *inspect.signature(inner.forward).parameters}, row["input_ids"]
    is_one_row = len(ids) > 0 and np.ndim(ids[0]) == 0
    try:
        lengths = [len(ids)] if is_one_row else [len(row) for row in ids]
        if not lengths or not all(lengths):
            raise ValueError("it has no tokens")
        columns = {"attention_mask": [[1] * length for length in lengths]} | dict(row)
        # The labels of a model without a decoder change no layer's input.
        unused = () if getattr(getattr(inner, "config", None), "is_encoder_decoder", False) else ("labels",)
        return {
            name: _column(name, value, [len(value)] if is_one_row and _is_of_decoder(name) else lengths)
            for name, value in columns.items()
            if name in names and name not in unused and value is not None
        }
    except (TypeError, ValueError, RuntimeError) as error:
        raise CalibrationError(
            f"A dataset row cannot become a batch ({error}); drop it, or pass a DataLoader with a collator."
        ) from None


def _is_of_decoder(name: str) -> bool:
    return name == "labels" or name.startswith("decoder_")


def call(model: nn.Module, batch: Any) -> Any:
    """A mapping is keyword arguments, a list or tuple positional ones. Tensors go to the model's device."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, (str, bytes)):
        raise CalibrationError("A batch is text; tokenise it first, or pass forward=lambda model, batch: ...")
    if isinstance(batch, Mapping):
        batch = _as_batch(model, batch) if _is_from_a_dataset(model, batch) else batch
        args, kwargs = [], {name: moved(value) for name, value in batch.items()}
    else:
        args, kwargs = [moved(value) for value in (batch if isinstance(batch, (list, tuple)) else [batch])], {}
    if kwargs and all(isinstance(value, str) for value in kwargs.values()) and hasattr(model, "main_input_name"):
        raise CalibrationError(f"A batch holds only text, in {some(kwargs)}; tokenise the dataset first.")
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


def with_progress(batches: Iterable[Any], label: str, progress: bool, unit: str = "batch") -> Iterable[Any]:
    from tqdm.auto import tqdm

    return tqdm(batches, desc=label, unit=unit, disable=not progress)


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
