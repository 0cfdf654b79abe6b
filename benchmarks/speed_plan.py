"""Which contenders run on which workloads, and how they are dealt to processes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fp8autocast.profiler.contenders import BF16, FLOOR, OURS, TE_FUSED, TE_SWAP, TORCHAO, Contender
from fp8autocast.profiler.workloads import LLAMA, WORKLOADS
from fp8autocast.recipe import RECIPES

EVERYWHERE = {
    "bf16_eager": Contender(BF16),
    "bf16_compile": Contender(BF16, compile=True),
    "torchao_compile": Contender(TORCHAO, "tensorwise", compile=True),
    "te_swap_delayed": Contender(TE_SWAP, "DelayedScaling"),
    "te_fused_delayed": Contender(TE_FUSED, "DelayedScaling"),
    "te_fused_current": Contender(TE_FUSED, "Float8CurrentScaling"),
    "ours_eager": Contender(OURS, "delayed"),
    "ours_compile": Contender(OURS, "delayed", compile=True),
    "ours_low_memory": Contender(OURS, "delayed", compile=True, convert_options={"low_memory": True}),
    "ours_skip_small": Contender(OURS, "delayed", compile=True, convert_options={"skip_small": True}),
    "gemm_floor": Contender(FLOOR),
}
GRAPHED = {
    "bf16_graph": Contender(BF16, compile=True, graph=True),
    "ours_graph": Contender(OURS, "delayed", compile=True, graph=True),
}
OTHER_RECIPES = {
    **{f"ours_{name}": Contender(OURS, name, compile=True) for name in RECIPES if name != "delayed"},
    "torchao_rowwise": Contender(TORCHAO, "rowwise", compile=True),
    "te_fused_blockwise": Contender(TE_FUSED, "Float8BlockScaling"),
}
CONTENDERS = EVERYWHERE | GRAPHED | OTHER_RECIPES
# Bound by the host, or left waiting for it: LlamaModel reads a device value at the start of each step.
WITH_GRAPHS = ("linear", "norm_ffn_norm_small", "llama_135m_x8", "llama_8b_x4")
WITH_RECIPES = ("norm_ffn_norm", "llama_8b_x4")


def lineup(workload: str) -> list[str]:
    """Its usual contenders."""
    return [
        *EVERYWHERE,
        *(GRAPHED if workload in WITH_GRAPHS else ()),
        *(OTHER_RECIPES if workload in WITH_RECIPES else ()),
    ]


def deal(workload: str, names: Sequence[str]) -> list[list[str]]:
    """Teams, one for each process. Compiling is slow, so it is spread out; eager contenders stay apart from it."""
    compiling = [name for name in names if CONTENDERS[name].compile]
    eager = [name for name in names if name not in compiling]
    count = math.ceil(len(compiling) / (3 if WORKLOADS[workload].kind == LLAMA else 7))
    return [eager] * bool(eager) + [compiling[first::count] for first in range(count)]
