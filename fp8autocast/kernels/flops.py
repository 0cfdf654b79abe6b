"""The ops that multiply, and their FLOPs."""

from __future__ import annotations

from typing import Any

from .gemm import add_gemm_flops, add_gemm_op, gemm_few_tokens_op, gemm_flops, gemm_op, portable_gemm_op
from .grouped import grouped_flops, grouped_gemm_op, one_by_one_op
from .low_rank import gemm_with_terms_flops, gemm_with_terms_op, thin_flops, thin_gemm_op

# What a selective checkpointing policy saves so as not to recompute GEMMs.
PRODUCT_OPS = frozenset(
    {gemm_op, gemm_few_tokens_op, portable_gemm_op, grouped_gemm_op, one_by_one_op, gemm_with_terms_op}
)
FLOP_FORMULAS: dict[Any, Any] = {
    gemm_op: gemm_flops,
    gemm_few_tokens_op: gemm_flops,
    portable_gemm_op: gemm_flops,
    add_gemm_op: add_gemm_flops,
    grouped_gemm_op: grouped_flops,
    one_by_one_op: grouped_flops,
    gemm_with_terms_op: gemm_with_terms_flops,
    thin_gemm_op: thin_flops,
}
