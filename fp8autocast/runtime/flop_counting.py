"""torch's FlopCounterMode counts only the ops that it has a formula for."""

from __future__ import annotations

import functools

from ..kernels.flops import FLOP_FORMULAS


@functools.cache
def register_flop_formulas() -> None:
    from torch.utils.flop_counter import register_flop_formula  # imports Triton, where that is installed

    for op, formula in FLOP_FORMULAS.items():
        register_flop_formula(op.overloadpacket)(formula)  # type: ignore[attr-defined]
