"""The callback for Hugging Face's Trainer, and for TRL's trainers."""

from __future__ import annotations

import json
import secrets
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..autocast import fp8_autocast
from ..conversion.summary import summary
from ..conversion.unused import no_block_since, warn_of_high_precision
from ..diagnostics.records import repair_counts
from ..errors import RecipeError, StateError
from ..fusions.loss import language_model_in
from ..inference.refusals import require_something_to_tune
from ..nn.forwards import calling_trainer
from ..nn.layers import scaled_weights
from ..process import process
from ..recipe import RowwiseScaling, recipe_or_default
from ..runner.runner import ALWAYS, IF_NEEDED
from ..runner.setup import check_options, configure, features, release_graphs
from ..text import printable
from .always import open_blocks
from .features import Features
from .overlap import Overlap
from .references import (
    compares_log_probs,
    convert_like,
    has_stock_loss_code,
    on_new_reference,
    pack_alike,
    require_batch_invariant,
)
from .resuming import StateFiles, has_state, log_fresh_state
from .weight_caching import WeightCaching

__all__ = ["FP8Callback"]

# The Trainer does not tell callbacks which folder it resumed from. So each run notes its identity and its folder
# under this key of the Trainer's state, which every checkpoint carries.
_NOTE = "fp8autocast"
REPAIRED_CASTS = "fp8/repaired_casts"
STEPS_BEFORE_REPORT = 3  # by then graphs are captured, and the free memory is known


def _folder(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")


def _is_checkpoint_of(folder: Path, note: dict[str, str], step: int) -> bool:
    try:
        saved = json.loads((folder / "trainer_state.json").read_bytes())
        return bool(saved["global_step"] == step and saved["stateful_callbacks"][_NOTE] == note)
    except (OSError, ValueError, KeyError, TypeError):
        return False


class FP8Callback(TrainerCallback):
    """Trains in FP8, as `always_fp8` does, and keeps the scaling state in the Trainer's checkpoints.

    Evaluation runs in high precision, on the weights that will be saved, unless `evaluate_in_fp8` is True. Under TRL's
    preference and RL trainers it runs in FP8, the default recipe is row-wise, and the reference model follows it.
    """

    def __init__(
        self,
        recipe: Any = None,
        *,
        group: Any = None,
        keep_weights: bool | None = None,
        fuse_loss: bool | None = None,
        unpad: bool | None = None,
        cuda_graphs: bool | None = None,
        recompute: str = IF_NEEDED,
        evaluate_in_fp8: bool | None = None,
    ) -> None:
        self._files = StateFiles(recipe_or_default(recipe), group)
        fp8_autocast(self._files.recipe, group=group)  # checks the group
        check_options(evaluate_in_fp8=evaluate_in_fp8)
        self._caching, self._features = WeightCaching(keep_weights), Features(fuse_loss, unpad, cuda_graphs, recompute)
        self._recipe_was_given, self._evaluate_in_fp8 = recipe is not None, evaluate_in_fp8
        self._blocks_at_start = 0
        self._served = 0  # the id of the trainer whose reference is taken care of
        self._steps_to_report = 0
        self._overlap: Overlap | None = None
        self._counts = 0, 0  # of repaired casts and of all, at the last log

    def _enable(self, args: Any, model: Any, is_built: bool) -> None:
        if args.n_gpu > 1 and not getattr(model, "hf_device_map", None):
            raise StateError(
                f"One process sees {args.n_gpu} GPUs, so the Trainer would use nn.DataParallel, which cannot run FP8. "
                "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        compares = compares_log_probs(args)
        if not self._recipe_was_given:
            self._files.recipe = RowwiseScaling(power_of_two=False) if compares else recipe_or_default(None)
        if compares:
            require_batch_invariant(self._files.recipe)
        if compares and self._evaluate_in_fp8 is False:
            raise RecipeError("evaluate_in_fp8=False would make the policy round unlike its reference model; drop it.")
        in_fp8 = compares or bool(self._evaluate_in_fp8)
        open_blocks(model, self._files.recipe, self._files.group, self._caching, self._features, in_fp8)
        is_stock = has_stock_loss_code(calling_trainer())
        configure(model, own_loss=not is_stock, compares_log_probs=compares)
        if (language_model := language_model_in(model)) is not None:
            vars(language_model)["_fp8_trainer_reads_only_loss"] = is_stock
        if compares:
            self._enable_reference(model, is_built)

    def _enable_reference(self, policy: Any, is_built: bool) -> None:
        recipe, trainer = self._files.recipe, calling_trainer()
        if trainer is None or (is_built and id(trainer) == self._served):
            return
        if is_built and getattr(trainer.args, "precompute_ref_log_probs", False):
            raise StateError(
                "precompute_ref_log_probs=True has run the reference without FP8, before FP8Callback was added. "
                "Pass callbacks=[FP8Callback()] when you make the trainer."
            )

        def prepare(reference: Any) -> None:
            convert_like(reference, policy)
            open_blocks(reference, recipe, None, WeightCaching(), Features(False, False, False, ALWAYS))
            pack_alike(reference, policy)

        if getattr(trainer, "ref_model", None) is not None:
            prepare(trainer.ref_model)
        elif not is_built:
            on_new_reference(
                trainer, prepare, precision=f"{recipe} {list(scaled_weights(policy))} {features(policy)['unpad']}"
            )
        self._served = id(trainer)

    def _resume(self, args: Any, state: Any, model: Any) -> None:
        note, step = state.stateful_callbacks.get(_NOTE), state.global_step
        if note is None:
            return log_fresh_state("The checkpoint was written without FP8Callback.")
        folders = [_folder(args.output_dir, step), _folder(note["output_dir"], step)]
        if isinstance(args.resume_from_checkpoint, (str, Path)):
            folders.insert(0, Path(args.resume_from_checkpoint))
        for folder in folders:
            if _is_checkpoint_of(folder, note, step):
                return self._files.load(model, folder)
        log_fresh_state(
            f"FP8Callback cannot find the checkpoint of step {step} that the Trainer resumed from; "
            "name it in TrainingArguments(resume_from_checkpoint=...) as well."
        )

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._enable(args, model, is_built=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        require_something_to_tune(model)
        # Again, for a callback that was added late or a model that `model_init` has rebuilt.
        self._enable(args, model, is_built=True)
        if state.global_step and has_state(model, self._files.recipe):
            self._resume(args, state, model)
        self._steps_to_report, self._counts = STEPS_BEFORE_REPORT, repair_counts(model)
        self._remove_overlap()  # of a run that an exception ended
        if (trainer := calling_trainer()) is not None:
            handler = trainer.callback_handler  # this callback adds to the logs before others publish them
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
            self._overlap = Overlap(trainer) if has_stock_loss_code(trainer) else None
        state.stateful_callbacks[_NOTE] = {
            "run": secrets.token_hex(8),
            "output_dir": str(Path(args.output_dir).resolve()),
        }

    def _remove_overlap(self) -> None:
        if self._overlap is not None:
            self._overlap.remove()
        self._overlap = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._blocks_at_start = process.training_blocks

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # Needed where the optimizer holds copies of the weights, as DeepSpeed's does, and so says nothing of the model.
        if no_block_since(self._blocks_at_start) and scaled_weights(model):
            warn_of_high_precision(model)
        self._steps_to_report -= 1
        if self._steps_to_report == 0:
            self._report(state, model)

    def _report(self, state: Any, model: Any) -> None:
        self._steps_to_report = 0
        if state.is_world_process_zero:
            found = summary(model)
            lines = [f"{name}: {how}" for name, how in found.features.items()]
            recipe = type(self._files.recipe).__name__
            head = f"fp8autocast: {found.coverage:.0%} of matrix weights run in FP8, under {recipe}."
            tqdm.write("\n  ".join(map(printable, [head, *lines])))

    def on_log(self, args: Any, state: Any, control: Any, model: Any = None, logs: Any = None, **_: Any) -> None:
        if logs is None or "loss" not in logs or not has_state(model, self._files.recipe):
            return
        before, self._counts = self._counts, repair_counts(model)
        repaired, casts = (now - then for now, then in zip(self._counts, before, strict=True))
        if casts > 0:
            logs[REPAIRED_CASTS] = state.log_history[-1][REPAIRED_CASTS] = repaired / casts

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # A search's trials save in folders that callbacks are not told.
        if not state.is_hyper_param_search:
            self._files.save(model, _folder(args.output_dir, state.global_step), writes_shared=args.should_save)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._remove_overlap()
        release_graphs(model)
        if self._steps_to_report > 0:
            self._report(state, model)
        best = state.best_model_checkpoint if args.load_best_model_at_end and not state.is_hyper_param_search else None
        # The last step's state is in the model already, and another rank may still be writing it.
        if best and Path(best).name != _folder("", state.global_step).name:
            self._files.load(model, best)
