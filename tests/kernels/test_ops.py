"""The CUDA kernels against the references, and the references against independent arithmetic."""

import itertools

import numpy as np
import pytest
import torch

from fp8autocast.formats import E4M3, E5M2, ENCODINGS
from fp8autocast.kernels import cast, extension
from fp8autocast.kernels.enums import ActivationKind, Granularity, Policy, ProducerKind, Slot, Stat, Status
from fp8autocast.kernels.gemm import gemm_op
from fp8autocast.kernels.line_cast import cast_lines_op
from fp8autocast.kernels.norm import norm_backward_op, norm_op, norm_stats
from fp8autocast.kernels.producers import (
    Activation,
    activation_after,
    activation_grad,
    activation_of,
    norm_of,
    rounded_to,
)
from fp8autocast.kernels.update import update_op
from fp8autocast.scaling.tables import ScaleTable
from tests.support.ops import (
    BOTH,
    BOTH_AND_SUMS,
    DTYPES,
    INDEX,
    PLAIN,
    PLAIN_AND_SUMS,
    TRANSPOSED,
    both_ways,
    heavy_tailed,
    stats_with,
    table_with,
    wants_of,
)
from tests.support.zoo import error

gpu = pytest.mark.gpu
SHAPES = [(0, 16), (16, 0), (1, 1), (1, 50), (7, 712), (17, 8), (128, 128), (129, 255), (300, 1040), (1030, 130)]
LINES = [Granularity.ROW, Granularity.BLOCK_1X128, Granularity.BLOCK_128X128, Granularity.MX]


def to_gpu(value):
    if isinstance(value, (list, tuple)):
        return [to_gpu(one) for one in value]
    return value.cuda() if isinstance(value, torch.Tensor) else value


def on_both(op, *args):
    """Results and arguments afterwards, from the kernel and from the reference."""
    copies = {id(one): to_gpu(one) for one in args}  # a tensor that is given twice stays one tensor
    moved = [copies[id(one)] for one in args]
    got, expected = op(*moved), op(*args)
    assert extension.backend(torch.device("cuda", torch.cuda.current_device())).name == extension.CUDA
    return got, expected, moved


def assert_same_bits(got, expected):
    if expected is None:
        assert got is None
        return
    got = got.cpu()
    assert got.shape == expected.shape and got.dtype == expected.dtype
    if got.numel():
        nan = expected.float().isnan()
        assert torch.equal(got.float().isnan(), nan)
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
        assert torch.equal(got.view(bits)[~nan], expected.view(bits)[~nan])


def assert_nearly_same_bytes(got, expected):
    """The GPU's exp and erf differ in the last place, which now and then moves a value to the next FP8 number."""
    if expected is None:
        assert got is None
        return
    assert got.shape == expected.shape and got.dtype == expected.dtype
    if got.numel():
        assert (got.cpu().float() != expected.float()).float().mean() < 0.01
        assert error(got.cpu().float(), expected.float()) < 0.01


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    return torch.where(values.isfinite(), values, 0).reshape(256, 256)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_finite_value_rounds_as_ml_dtypes_does(device, dtype, encoding):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = every_finite(dtype)
    for scale in (1.0, 0.37, 3e4, 2.0**-100, 2.0**100):
        row, col = both_ways(x.to(device), stats_with(scale).to(device), encoding.code)
        with np.errstate(over="ignore"):
            scaled = np.clip(x.float().numpy() * np.float32(scale), -encoding.max, encoding.max)
        expected = scaled.astype(ml_dtypes.float8_e4m3fn if encoding is E4M3 else ml_dtypes.float8_e5m2).view(np.uint8)
        np.testing.assert_array_equal(row.view(torch.uint8).cpu().numpy(), expected)
        np.testing.assert_array_equal(col.view(torch.uint8).cpu().numpy(), expected.T)


def check_tensor_cast(inputs, producer, wants, encoding, policy, table):
    args = inputs, producer, 0, *wants, encoding.code, policy, encoding.max, table, INDEX, 1, table
    got, expected, moved = on_both(cast.cast_op, *args)
    for ours, theirs in zip((*got[:3], moved[10]), (*expected[:3], table), strict=True):
        assert_same_bits(ours, theirs)
    torch.testing.assert_close(got[3], expected[3], check_device=False, rtol=1e-4, atol=1e-3, equal_nan=True)
    return expected[2][Stat.STATUS].item()


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_tensor_cast(shape, dtype):
    x, statuses = heavy_tailed(*shape, dtype), set()
    for encoding, policy in itertools.product(
        ENCODINGS, (Policy.GUARDED, Policy.UNGUARDED, Policy.CURRENT, Policy.CURRENT_POW2)
    ):
        for scale, wants in (
            (None, BOTH),
            (1.0, BOTH_AND_SUMS),
            (1e6, PLAIN_AND_SUMS),
            (1e-6, TRANSPOSED),
        ):
            statuses.add(check_tensor_cast([x], ProducerKind.ROWS, wants, encoding, policy, table_with(scale)))
    assert x.numel() < 100 or statuses == {Status.CLEAN, Status.FIRST, Status.OVERFLOW, Status.UNDERFLOW}


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values(bad, dtype):
    x = heavy_tailed(200, 300, dtype)
    x[150, 299] = bad
    assert (
        check_tensor_cast([x], ProducerKind.ROWS, BOTH_AND_SUMS, E5M2, Policy.GUARDED, table_with(1.0))
        == Status.NON_FINITE
    )
    for granularity in LINES:
        got, expected, _ = on_both(cast_lines_op, [x], ProducerKind.ROWS, 0, *BOTH, 0, granularity, True, None)
        for ours, theirs in zip(got, expected, strict=True):
            assert_same_bits(ours, theirs)


@gpu
def test_stacks_and_awkward_memory():
    parts = [heavy_tailed(rows, 200, torch.bfloat16) for rows in (144, 16, 48)]
    check_tensor_cast(parts, ProducerKind.ROWS, BOTH, E4M3, Policy.GUARDED, table_with(1e6))
    check_tensor_cast(
        [part.t() for part in parts], ProducerKind.COLUMNS, BOTH_AND_SUMS, E5M2, Policy.GUARDED, table_with(1.0)
    )
    flat = torch.randn(64 * 64 + 1, dtype=torch.bfloat16, device="cuda")
    for x in (flat[1:].view(64, 64), flat[:64].expand(32, 64), flat[:-1].view(64, 64)[::2, 3:20]):
        got, expected = (
            cast.cast_op([one], 0, 0, *BOTH, 0, Policy.CURRENT, 448.0, None, None, 0, None) for one in (x, x.cpu())
        )
        assert_same_bits(got[1], expected[1])


@gpu
@pytest.mark.parametrize("granularity", LINES)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 20000)], ids=str)
def test_line_cast(shape, granularity):
    cases = zip(DTYPES * 2, ENCODINGS * 3, (BOTH_AND_SUMS, PLAIN, TRANSPOSED) * 2, strict=True)
    for (dtype, encoding, wants), pow2 in itertools.product(cases, (True, False)):
        x = heavy_tailed(*shape, dtype)
        got, expected, _ = on_both(
            cast_lines_op, [x], ProducerKind.ROWS, 0, *wants, encoding.code, granularity, pow2, None
        )
        for ours, theirs in zip(got[:4], expected[:4], strict=True):
            assert_same_bits(ours, theirs)
        torch.testing.assert_close(got[4], expected[4], check_device=False, rtol=1e-4, atol=1e-3)


@gpu
@pytest.mark.parametrize("granularity", LINES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_line_casts_of_stacks_and_of_extreme_values(granularity, dtype):
    parts = [heavy_tailed(rows, 200, dtype) for rows in (144, 8, 16, 50)]
    extremes = every_finite(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    for inputs, producer in (
        (parts, ProducerKind.ROWS),
        ([part.t() for part in parts], ProducerKind.COLUMNS),
        ([extremes], ProducerKind.ROWS),
    ):
        got, expected, _ = on_both(cast_lines_op, inputs, producer, 0, *BOTH, 0, granularity, True, None)
        for ours, theirs in zip(got, expected, strict=True):
            assert_same_bits(ours, theirs)


def fused_sources(rows, cols, dtype):
    x, weight, bias = heavy_tailed(rows, cols, dtype), torch.randn(cols).to(dtype), torch.randn(cols).to(dtype)
    yield norm_of(x, norm_stats(x, 1e-5, False), None, None, False)
    yield norm_of(x, norm_stats(x, 1e-5, False), weight, None, True)
    yield norm_of(x, norm_stats(x, 1e-5, True), weight, bias, False)
    samples = heavy_tailed(rows // 24 * 24, cols, dtype)
    yield norm_of(samples, norm_stats(samples, 1e-5, True), *torch.randn(2, 3, cols).to(dtype), False)
    yield activation_after(torch.randn(rows, 144).to(dtype), x, ActivationKind.GELU_TANH)
    for kind, (gated, up_first) in itertools.product(range(5), ((False, False), (True, False), (True, True))):
        pre, grad = torch.randn(rows, cols * (2 if gated else 1)) * 2, torch.randn(rows, cols).to(dtype)
        activation = Activation(kind, gated, up_first)
        yield activation_of(pre.to(dtype), activation)
        yield activation_grad(pre.to(dtype), grad, activation, None, stats_with(4.0))
        yield activation_grad((pre * 8).to(E4M3.dtype), grad, activation, stats_with(8.0), stats_with(4.0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_float32_is_rounded_within_the_cast(device, dtype):
    x, stats = torch.randn(300, 203, device=device), stats_with(37.0).to(device)
    assert_same_bits(cast.cast_fixed(rounded_to(x, dtype), stats).data, both_ways(x.to(dtype), stats)[0].cpu())


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(131, 48), (260, 400)], ids=str)
@pytest.mark.parametrize("policy, scale", [(Policy.GUARDED, 2.0), (Policy.GUARDED, 1e6), (Policy.CURRENT_POW2, None)])
def test_fused_tensor_casts(shape, dtype, policy, scale):
    for inputs, producer, variant in fused_sources(*shape, dtype):
        args = inputs, producer, variant, *wants_of(producer), 0, policy, 448.0, table_with(scale), INDEX, 0, None
        got, expected, _ = on_both(cast.cast_op, *args)
        for at in (0, 1, 4):
            assert_nearly_same_bytes(got[at], expected[at])
        torch.testing.assert_close(got[2].cpu(), expected[2], rtol=1e-5, atol=0)
        assert error(got[3].cpu(), expected[3]) < 1e-3  # a repair must not add to the sums again


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("granularity", LINES)
def test_fused_line_casts(granularity, dtype):
    for inputs, producer, variant in fused_sources(150, 400 if granularity == Granularity.ROW else 384, dtype):
        for wants in (wants_of(producer), PLAIN_AND_SUMS):
            got, expected, _ = on_both(cast_lines_op, inputs, producer, variant, *wants, 0, granularity, True, None)
            for at in (0, 1, 2, 3, 5, 6):
                assert_nearly_same_bytes(got[at], expected[at])
            assert error(got[4].cpu(), expected[4]) < 1e-3


@gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_transpose(shape):
    row, col = both_ways(torch.randn(shape), stats_with(1.0))
    assert_same_bits(cast.transpose_op([row.cuda()], shape[1], None), col)
    unpadded = row[:, : shape[1]].cuda()
    assert_same_bits(cast.transpose_op(list(unpadded.split(48)), shape[1], None), col)


def test_the_cache_is_filled_only_when_told_or_empty(device):
    def kept_after(value, refresh):
        flag, buffers = torch.tensor([refresh], dtype=torch.int32, device=device), (row, col, stats)
        cast.fill_cache_op(
            [torch.full((16, 32), value, device=device)], 0, Policy.CURRENT, 448.0, None, None, 1, flag, *buffers
        )
        assert torch.equal(row.view(torch.uint8).t(), col.view(torch.uint8))
        return (row.float() * stats[Stat.SCALE_INV]).mean().item()

    row, col = (torch.zeros(shape, device=device).to(E4M3.dtype) for shape in ((16, 32), (32, 16)))
    stats = torch.zeros(4, device=device)
    assert [kept_after(2.0, 0), kept_after(-3.0, 0), kept_after(-5.0, 1)] == pytest.approx([2, 2, -5])


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 4e-3), (torch.float16, 5e-4), (torch.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(1, 8), (37, 576), (700, 128), (300, 4104), (5, 8192)], ids=str)
@pytest.mark.parametrize("centered", [False, True])
def test_norm_against_float64(device, shape, dtype, tolerance, centered):
    x, dy, weight, bias = (
        torch.randn(size, device=device).add(0.5).to(dtype) for size in (shape, shape, shape[1], shape[1])
    )
    y, stats, _ = norm_op(x, None, weight, bias, 1e-3, centered, not centered)
    grads = norm_backward_op(dy, None, x, stats, weight, centered, not centered, True, True, dtype)[:3]
    with_residual = norm_backward_op(dy, y, x, stats, weight, centered, not centered, False, False, dtype)[0]
    apart = *norm_op(x + dy, None, weight, bias, 1e-3, centered, False)[:2], x + dy
    assert all(map(torch.equal, norm_op(x, dy, weight, bias, 1e-3, centered, False), apart))
    assert torch.equal(with_residual, grads[0] + y)
    leaves = x64, weight64, bias64 = [one.double().requires_grad_() for one in (x, weight, bias)]
    if centered:
        exact = torch.nn.functional.layer_norm(x64, shape[1:], weight64, bias64, 1e-3)
    else:
        exact = torch.nn.functional.rms_norm(x64, shape[1:], 1 + weight64, 1e-3) + bias64
    for got, expected in zip((y, *grads), (exact, *torch.autograd.grad(exact, leaves, dy.double())), strict=True):
        assert error(got, expected) < tolerance


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 4e-3), (torch.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(1, 5, 8), (3, 333, 576), (700, 3, 128), (2, 0, 16)], ids=str)
def test_a_modulated_norm_against_float64(device, shape, dtype, tolerance):
    x, dy, weight, bias = (torch.randn(size, device=device).to(dtype) for size in (shape, shape, *[shape[::2]] * 2))
    y, stats, _ = norm_op(x, None, weight, bias, 1e-3, True, False)
    grads = norm_backward_op(dy, None, x, stats, weight, True, False, True, True, dtype)[:3]
    leaves = x64, weight64, bias64 = [one.double().requires_grad_() for one in (x, weight, bias)]
    exact = torch.nn.functional.layer_norm(x64, shape[2:], eps=1e-3) * weight64[:, None] + bias64[:, None]
    for got, expected in zip((y, *grads), (exact, *torch.autograd.grad(exact, leaves, dy.double())), strict=True):
        assert got.shape == expected.shape and (got - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 8), (700, 128), (300, 4104)], ids=str)
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_float32_norm_takes_a_narrower_addend(device, shape, dtype, with_bias):
    x, dy, addend = (torch.randn(shape, device=device) for _ in range(3))
    weight, addend = torch.randn(shape[1], device=device), addend.to(dtype)
    y, stats, total = norm_op(x, addend, weight, None, 1e-3, False, False)
    assert torch.equal(total, x + addend) and torch.equal(y, norm_op(total, None, weight, None, 1e-3, False, False)[0])
    got, alone = (
        norm_backward_op(dy, y, total, stats, weight, False, False, True, with_bias, one) for one in (dtype, x.dtype)
    )
    torch.testing.assert_close(got[:3], alone[:3])
    assert torch.equal(got[3], got[0].to(dtype)) and got[3].dtype == dtype and alone[3] is None


@gpu
@pytest.mark.parametrize("length", [1, 2, 3, 1024, 2500])
@pytest.mark.parametrize(
    "most_recent, calibrating, layers", [(False, False, None), (True, True, None), (False, True, INDEX)]
)
def test_update(length, most_recent, calibrating, layers):
    state = []
    for count in (3, 2):
        table = ScaleTable(5, count, torch.device("cpu"), length)
        table.history.copy_(torch.randn_like(table.history).mul(5).exp())
        table.history[..., 0] = 0
        table.slots[..., Slot.AMAX : Slot.PEAK + 1] = torch.randn(5, count, 2).mul(20).exp()
        table.slots[2, :2, Slot.AMAX] = torch.tensor([0, 1e-38])
        state += [table.slots, table.history]
    _, _, moved = on_both(update_op, *state, layers, 224.0, 57344.0, most_recent, calibrating)
    for ours, theirs in zip(moved, state, strict=False):
        assert_same_bits(ours, theirs)


@gpu
def test_work_goes_to_the_current_stream():
    x = torch.zeros(256, 256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        stats = cast.cast_op([x], ProducerKind.ROWS, 0, *BOTH, 0, Policy.CURRENT, 448.0, None, None, 0, None)[2]
        assert stats[Stat.AMAX] == 3


@gpu
def test_more_than_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.zeros(2**16 + 16, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-1, -3] = -7
    row, col, stats, *_ = cast.cast_op([x], ProducerKind.ROWS, 0, *BOTH, 0, Policy.CURRENT, 448.0, None, None, 0, None)
    assert (stats[Stat.AMAX].item(), row[-1, -3].float().item(), col[-3, -1].float().item()) == (7, -448, -448)
    del x, row, col
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_running_out_of_memory_raises_torchs_own_error():
    # The input takes no memory until the op makes it contiguous; then its outputs would not fit either.
    x = torch.ones(1, 1, device="cuda", dtype=torch.bfloat16).expand(2**20, 2**20)
    small = torch.ones(2**20, 16, device="cuda").to(E4M3.dtype), stats_with(1.0).cuda(), Granularity.TENSOR
    for call in (lambda: cast.measure(x), lambda: gemm_op(*small, *small, None, torch.float32, False)):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            call()
