"""What the ops declare: their schemas and fakes, and the numbers that they share with C++."""

import re

import pytest
import torch

from fp8autocast.formats import E4M3
from fp8autocast.functional.head import head_pass_op
from fp8autocast.kernels import cast, enums, flops, rotary, routing, softmax
from fp8autocast.kernels.enums import ActivationKind, Granularity, Policy, ProducerKind, Slot, Status
from fp8autocast.kernels.gemm import add_gemm_op, gemm_few_tokens_op, gemm_op, portable_gemm_op
from fp8autocast.kernels.grouped import grouped_gemm_op, one_by_one_op
from fp8autocast.kernels.line_cast import cast_lines_op
from fp8autocast.kernels.low_rank import gemm_with_terms_op, thin_gemm_op
from fp8autocast.kernels.norm import norm_backward_op, norm_op, norm_stats
from fp8autocast.kernels.producers import (
    Activation,
    Producer,
    activation_grad,
    norm_of,
)
from fp8autocast.kernels.sparse import add_sparse_gemm_op
from fp8autocast.kernels.update import update_op
from tests.support.ops import (
    BOTH_AND_SUMS,
    INDEX,
    both_ways,
    stats_with,
    table_with,
    wants_of,
)
from tests.support.paths import ROOT


def test_the_enums_are_those_of_the_kernels():
    header = (ROOT / "csrc/kernels/api.h").read_text()
    theirs = {
        name: re.findall(r"(\w+)(?: = (\d+))?", body)
        for name, body in re.findall(r"enum class (\w+) : int {(.*?)}", header, re.S)
    }
    kinds = {"Producer": ProducerKind, "Activation": ActivationKind, "Role": enums.Role}
    for name, kind in (kinds | {one.__name__: one for one in (Policy, Granularity, Status, enums.Stacking)}).items():
        ours = {
            key.replace("_", "").lower(): value for key, value in vars(kind).items() if key.isupper() and key != "NONE"
        }
        numbered = {
            key.lower(): int(given or index) for index, (key, given) in enumerate(theirs[name]) if key != "Fixed"
        }
        assert ours == numbered, name
    for name, value in (("kMaxParts", enums.MAX_PARTS), ("kTile", enums.TILE), ("kMaxNormWidth", enums.MAX_NORM_WIDTH)):
        assert f"{name} = {value};" in header


def samples(device):
    x, w, bias = (torch.randn(shape, device=device).bfloat16() for shape in ((24, 32), (16, 32), (16,)))
    table, rows, stats = table_with(2.0).to(device), INDEX.to(device), stats_with(2.0).to(device)
    (x8, _), (w8, w_t) = both_ways(x, stats), both_ways(w, stats)
    history, bf16, dy = torch.rand(3, 3, 4, device=device), torch.bfloat16, x[:, :16].contiguous()
    norm = norm_of(x, norm_stats(x, 1e-5, True), None, None, False)
    grad = activation_grad(x, dy, Activation(ActivationKind.SILU, True), None, stats)
    guarded, operands = (Policy.GUARDED, 448.0), (x8, stats, Granularity.TENSOR, w8, stats, Granularity.TENSOR)
    heads, labels = x.view(2, 3, 4, 32), torch.arange(24, device=device)
    logits = x, labels, 30, 0.5, 2.0
    many = torch.randn(256, 32, device=device).to(E4M3.dtype)
    return {
        cast.cast_op: (*grad, *wants_of(grad.kind), 1, *guarded, table, rows, 0, None),
        cast.record_op: (table, rows, [1], [torch.tensor([1.0, 1, 5, Status.OVERFLOW], device=device)]),
        cast.record_gradient_op: (table, rows[:0], 0, stats),
        cast.cast_fixed_op: (*norm, True, 0, stats, x),
        cast.fill_cache_op: ([w], 0, *guarded, table, rows, 1, rows[:1], w8, w_t, stats),
        cast.transpose_op: ([w8, x8], 32, None),
        cast_lines_op: (*Producer([x]), *BOTH_AND_SUMS, 0, Granularity.MX, True, None),
        gemm_op: (*operands, bias, bf16, True),
        gemm_few_tokens_op: (
            x8,
            x[:, 0].float(),
            Granularity.ROW,
            w8,
            w[:, 0].float(),
            Granularity.ROW,
            bias,
            bf16,
            True,
        ),
        portable_gemm_op: (*operands, None, bf16, False),
        add_gemm_op: (dy.clone(), x8, stats, Granularity.TENSOR, w8, stats, Granularity.TENSOR, False),
        norm_op: (x, x, x[0], None, 1e-5, True, False),
        norm_backward_op: (x, x, x, norm.tensors[1], x[0], True, False, True, False, bf16),
        rotary.rotary_op: ([heads, heads], heads, heads, 32, True, bf16, [], [], [], False, False),
        rotary.rotary_backward_op: (
            [heads] * 2,
            heads,
            heads,
            32,
            False,
            bf16,
            [heads] * 2,
            [x[0]] * 2,
            [0.1] * 2,
            True,
            True,
        ),
        softmax.log_probs_op: logits,
        softmax.softmax_grad_op: (*logits, *torch.ones(2, 24, device=device), True, True, True),
        add_sparse_gemm_op: (x.clone(), labels.sort().values, labels, torch.rand(24, device=device), w),
        softmax.rescale_op: (x[:3, :5], stats[0], torch.float32),
        head_pass_op: (
            x,
            w,
            bias,
            (labels - 8).clamp(min=-1),
            None,
            -1,
            1.0,
            0.0,
            bf16,
            Granularity.NONE,
            True,
            True,
            True,
            True,
        ),
        routing.route_op: (labels.view(12, 2) % 5, 4),
        routing.combine_op: (x, rows.view(1, -1), stats[: len(rows)].view(1, -1), bf16),
        routing.cast_hidden_op: (*Producer([x]),),
        routing.gather_bytes_op: (x8, rows, True, None),
        grouped_gemm_op: (many, *operands[1:], *routing.route_op(labels[:, None] % 1, 1)[3:], 0, bf16, False),
        one_by_one_op: (many, *operands[1:], *routing.route_op(labels[:, None] % 1, 1)[3:], 0, bf16, False),
        cast.record_rows_op: (table, rows, 0, stats),
        routing.take_op: (stats, rows, None),
        thin_gemm_op: (*operands[:3], 0, 32, x > 0, False, w.t(), 2.0, bf16),
        gemm_with_terms_op: (*operands, bias, bf16, False, [x], [w.t()], [0], [None]),
        update_op: (table, history, table.clone(), history.clone(), None, 448.0, 448.0, False, False),
    }


OPS = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp8autocast::"))


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for changed inputs with allclose, which torch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    ((op, sample),) = [pair for pair in samples(device).items() if pair[0].name() == name]
    torch.library.opcheck(op, sample)


def argument_names(op):
    return tuple(one.name for one in op._schema.arguments)


def test_every_op_that_multiplies_has_a_flop_formula():
    ops = [getattr(torch.ops.fp8autocast, name.partition("::")[2]).default for name in OPS]
    multiplying = {op for op in ops if "gemm" in op.name() or any("fast" in name for name in argument_names(op))}
    assert multiplying - {add_sparse_gemm_op} == set(flops.FLOP_FORMULAS)  # that one only corrects rounding


def test_the_named_arguments_are_those_of_the_schemas():
    assert argument_names(cast.cast_op) == cast.CastCall._fields


@pytest.mark.parametrize("op", [cast.cast_op, cast.record_gradient_op], ids=str)
def test_an_undeclared_write_changes_only_amaxes_and_counters(device, op):
    """opcheck cannot be given these two while they record; kernels/cast.py says why their schemas leave it out."""
    call = dict(zip((one.name for one in op._schema.arguments), samples(device)[op], strict=True))
    call |= {"rows": INDEX.to(device)} | ({"amax_out": call["table"]} if "amax_out" in call else {})
    if "stats" in call:
        call["stats"] = torch.tensor([1.0, 1, 5, Status.CLEAN], device=device)
    table, before = call["table"], call["table"].clone()
    version = table._version
    op(*call.values())
    changed = {tuple(place) for place in (table.view(torch.int32) != before.view(torch.int32)).nonzero().tolist()}
    assert changed == {(row, 0, column) for row in (0, 2) for column in (Slot.AMAX, Slot.CASTS)}
    assert table._version == version
