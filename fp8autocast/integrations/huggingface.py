"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import json
import secrets
import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..autocast import fp8_autocast
from ..errors import FP8Warning, StateError
from ..frames import FP8State
from ..recipe import recipe_or_default
from .always import always_fp8
from .keeping import WeightKeeping
from .resuming import StateFiles, warn_of_fresh_state

__all__ = ["FP8Callback"]

# The Trainer does not tell callbacks which folder it resumed from. So each run notes its identity and its folder
# under this key of the Trainer's state, which every checkpoint carries.
_NOTE = "fp8autocast"


def _folder(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")


def _is_checkpoint_of(folder: Path, note: dict[str, str], step: int) -> bool:
    try:
        saved = json.loads((folder / "trainer_state.json").read_bytes())
        return bool(saved["global_step"] == step and saved["stateful_callbacks"][_NOTE] == note)
    except (OSError, ValueError, KeyError, TypeError):
        return False


class FP8Callback(TrainerCallback):
    """Trains and evaluates in FP8, as `always_fp8` does, and keeps the scaling state in the Trainer's checkpoints."""

    def __init__(self, recipe: Any = None, *, group: Any = None, keep_weights: bool | None = None) -> None:
        self._files = StateFiles(recipe_or_default(recipe), group)
        fp8_autocast(self._files.recipe, group=group)  # checks the group
        self._keep_weights = WeightKeeping(keep_weights).keeps
        self._blocks_at_start: int | None = None

    def _enable(self, args: Any, model: Any) -> None:
        if args.n_gpu > 1 and not getattr(model, "hf_device_map", None):
            raise StateError(
                f"One process sees {args.n_gpu} GPUs, so the Trainer would use nn.DataParallel, which cannot run FP8. "
                "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        always_fp8(model, self._files.recipe, group=self._files.group, keep_weights=self._keep_weights)

    def _resume(self, args: Any, state: Any, model: Any) -> None:
        note, step = state.stateful_callbacks.get(_NOTE), state.global_step
        if note is None:
            return warn_of_fresh_state("The checkpoint was written without FP8Callback.")
        folders = [_folder(args.output_dir, step), _folder(note["output_dir"], step)]
        if isinstance(args.resume_from_checkpoint, (str, Path)):
            folders.insert(0, Path(args.resume_from_checkpoint))
        for folder in folders:
            if _is_checkpoint_of(folder, note, step):
                return self._files.load(model, folder)
        warn_of_fresh_state(
            f"FP8Callback cannot find the checkpoint of step {step} that the Trainer resumed from; "
            "name it in TrainingArguments(resume_from_checkpoint=...) as well."
        )

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._enable(args, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # Again, for a callback that was added late or a model that `model_init` has rebuilt.
        self._enable(args, model)
        if state.global_step and self._files.recipe.delayed is not None:
            self._resume(args, state, model)
        state.stateful_callbacks[_NOTE] = {
            "run": secrets.token_hex(8),
            "output_dir": str(Path(args.output_dir).resolve()),
        }
        self._blocks_at_start = FP8State.get_autocast_id()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._blocks_at_start == FP8State.get_autocast_id() and not FP8State().depth:
            message = (
                "The step did not call the model's forward, so it ran without FP8; call always_fp8 on what it calls."
            )
            warnings.warn(message, FP8Warning, stacklevel=2)
        self._blocks_at_start = None

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # A search's trials save in folders that callbacks are not told.
        if not state.is_hyper_param_search:
            self._files.save(model, _folder(args.output_dir, state.global_step), writes_shared=args.should_save)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        best = state.best_model_checkpoint if args.load_best_model_at_end and not state.is_hyper_param_search else None
        # The last step's state is in the model already, and another rank may still be writing it.
        if best and Path(best).name != _folder("", state.global_step).name:
            self._files.load(model, best)
