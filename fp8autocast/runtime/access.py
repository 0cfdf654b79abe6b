"""Where one call of a layer reads its scales and reports its amaxes."""

from __future__ import annotations

import torch

from ..frames import gradients_on, local
from ..kernels.cast import ScaleAccess
from ..quantizers.base import LinearQuantizers
from ..scaling.tables import LayerScales, SharedCast
from ..torch_private import in_function_forward
from ..torch_private.checkpoints import mend_compiled_checkpoints
from ..torch_private.dynamo import may_rerun_any_op
from .checkpointing import from_first_pass, refuse_foreign_recomputation, under_checkpoint
from .compiling import CompiledScales, fetched
from .usage import note_recording, note_run


def scale_access(
    scales: LayerScales, compiled: CompiledScales, cast: SharedCast, quantizers: LinearQuantizers, training: bool
) -> tuple[ScaleAccess | None, ScaleAccess | None]:
    """Tells the open block that the cast's layers run. Gives forward's and backward's access, where they need one."""
    frame, with_gradients = local.frame, gradients_on()
    stateful = quantizers.input.uses_history or frame.calibrating
    records = stateful and frame.recording and (training or frame.calibrating or with_gradients)
    if torch.compiler.is_dynamo_compiling():
        mend_compiled_checkpoints()
        ran = fetched(compiled, "ran_with_gradients" if with_gradients else "ran_without_gradients")
        if not (ran and stateful):
            return None, None
        table, gradients = fetched(compiled, "snapshot"), fetched(compiled, "gradients")
        amax_out = fetched(compiled, "amax_out") if records else None
        may_rerun = under_checkpoint() or may_rerun_any_op()
    else:
        if scales.model.ran_in_foreign_function:
            refuse_foreign_recomputation(scales.model)
        update, tables = note_run(scales.model, with_gradients), scales.tables
        if not local.first_passes and in_function_forward():
            scales.model.ran_in_foreign_function = True
        if not stateful:
            return None, None
        table, gradients = tables.forward.slots, tables.backward.slots
        if local.recomputing is not None:
            # Reporting to the snapshot runs the first pass's very ops, and records nothing twice.
            table = from_first_pass(update.snapshots, tables)
        elif records:
            note_recording(update, scales.model, tables, cast.rows)
        if local.first_passes:
            update.snapshot(tables)
        amax_out, may_rerun = table if records else None, False
    rows = cast.rows_on_device
    return ScaleAccess(table, amax_out, rows, may_rerun), ScaleAccess(gradients, gradients if records else None, rows)
