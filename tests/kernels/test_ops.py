"""The CUDA kernels against the references, and the references against independent arithmetic."""

import itertools

import numpy as np
import pytest
import torch

from fp8autocast.formats import E4M3, E5M2, ENCODINGS
from fp8autocast.kernels import extension, ops
from fp8autocast.kernels import layout as L
from fp8autocast.kernels.operand import Operand, multiply
from fp8autocast.kernels.reference.line_cast import inverse_scales, mx_in_bfloat16
from fp8autocast.kernels.reference.producers import norm_stats
from fp8autocast.scaling.storage import Table
from tests.support.zoo import error

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(0, 16), (16, 0), (1, 1), (1, 50), (7, 712), (17, 8), (128, 128), (129, 255), (300, 1040), (1030, 130)]
LINES = [L.ROW, L.BLOCK_1X128, L.BLOCK_128X128, L.MX]
BOTH = L.WANT_ROW | L.WANT_COL
INDEX = torch.tensor([2, 0], dtype=torch.int32)


def to_gpu(value):
    if isinstance(value, (list, tuple)):
        return [to_gpu(one) for one in value]
    return value.cuda() if isinstance(value, torch.Tensor) else value


def on_both(op, *args):
    """Results and arguments afterwards, from the kernel and from the reference."""
    moved = to_gpu(args)
    got, expected = op(*moved), op(*args)
    assert extension.backend(torch.device("cuda", torch.cuda.current_device())).name == extension.CUDA
    return got, expected, moved


def assert_same_bits(got, expected):
    got = got.cpu()
    assert got.shape == expected.shape and got.dtype == expected.dtype
    if got.numel():
        nan = expected.float().isnan()
        assert torch.equal(got.float().isnan(), nan)
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
        assert torch.equal(got.view(bits)[~nan], expected.view(bits)[~nan])


def assert_nearly_same_bytes(got, expected):
    """The GPU's exp and erf differ in the last place, which now and then moves a value to the next FP8 number."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    if got.numel():
        assert (got.cpu().float() != expected.float()).float().mean() < 0.01
        assert error(got.cpu().float(), expected.float()) < 0.01


def table_with(scale, target=448.0):
    slots = Table(3, 3, torch.device("cpu"), 1).slots
    if scale is not None:
        slots[..., L.SCALE], slots[..., L.TARGET] = scale, target
        slots[0, :, L.SCALE] *= 2
    return slots


def heavy_tailed(rows, cols, dtype):
    return (torch.randn(rows, cols) * torch.randn(rows, 1).exp()).to(dtype)


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    return torch.where(values.isfinite(), values, 0).reshape(256, 256)


def info_with(scale):
    return torch.tensor([1 / scale, scale, 0, 0])


@pytest.mark.parametrize("encoding", ENCODINGS, ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_finite_value_rounds_as_ml_dtypes_does(device, dtype, encoding):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = every_finite(dtype)
    for scale in (1.0, 0.37, 3e4, 2.0**-100, 2.0**100):
        row, col = ops.cast_fixed([x.to(device)], L.ROWS, 0, BOTH, encoding.code, info_with(scale).to(device), None)
        with np.errstate(over="ignore"):
            scaled = np.clip(x.float().numpy() * np.float32(scale), -encoding.max, encoding.max)
        expected = scaled.astype(ml_dtypes.float8_e4m3fn if encoding is E4M3 else ml_dtypes.float8_e5m2).view(np.uint8)
        np.testing.assert_array_equal(row.view(torch.uint8).cpu().numpy(), expected)
        np.testing.assert_array_equal(col.view(torch.uint8).cpu().numpy(), expected.T)


def check_tensor_cast(inputs, producer, wants, encoding, policy, table):
    args = inputs, producer, 0, wants, encoding.code, policy, encoding.max, table, INDEX, 1
    got, expected, moved = on_both(ops.cast_and_record, *args)
    for ours, theirs in zip((*got[:3], moved[7]), (*expected[:3], table), strict=True):
        assert_same_bits(ours, theirs)
    torch.testing.assert_close(got[3].cpu(), expected[3], rtol=1e-4, atol=1e-3, equal_nan=True)
    return expected[2][L.INFO_STATUS].item()


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_tensor_cast(shape, dtype):
    x, statuses = heavy_tailed(*shape, dtype), set()
    for encoding, policy in itertools.product(ENCODINGS, (L.GUARDED, L.UNGUARDED, L.CURRENT, L.CURRENT_POW2)):
        for scale, wants in (
            (None, BOTH),
            (1.0, BOTH | L.WANT_SUMS),
            (1e6, L.WANT_ROW | L.WANT_SUMS),
            (1e-6, L.WANT_COL),
        ):
            statuses.add(check_tensor_cast([x], L.ROWS, wants, encoding, policy, table_with(scale)))
    assert x.numel() < 100 or statuses == {L.CLEAN, L.FIRST, L.OVERFLOW, L.UNDERFLOW}


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values(bad, dtype):
    x = heavy_tailed(200, 300, dtype)
    x[150, 299] = bad
    assert check_tensor_cast([x], L.ROWS, BOTH | L.WANT_SUMS, E5M2, L.GUARDED, table_with(1.0)) == L.NONFINITE
    for granularity in LINES:
        got, expected, _ = on_both(ops.cast_lines, [x], L.ROWS, 0, BOTH, 0, granularity, True, None)
        for ours, theirs in zip(got, expected, strict=True):
            assert_same_bits(ours, theirs)


@gpu
def test_stacks_and_awkward_memory():
    parts = [heavy_tailed(rows, 200, torch.bfloat16) for rows in (144, 16, 48)]
    check_tensor_cast(parts, L.ROWS, BOTH, E4M3, L.GUARDED, table_with(1e6))
    check_tensor_cast([part.t() for part in parts], L.COLUMNS, BOTH | L.WANT_SUMS, E5M2, L.GUARDED, table_with(1.0))
    flat = torch.randn(64 * 64 + 1, dtype=torch.bfloat16, device="cuda")
    for x in (flat[1:].view(64, 64), flat[:64].expand(32, 64), flat[:-1].view(64, 64)[::2, 3:20]):
        got, expected = (ops.cast_tensor([one], 0, 0, BOTH, 0, L.CURRENT, 448.0, None, None, 0) for one in (x, x.cpu()))
        assert_same_bits(got[1], expected[1])


@gpu
@pytest.mark.parametrize("granularity", LINES)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 20000)], ids=str)
def test_line_cast(shape, granularity):
    cases = zip(DTYPES * 2, ENCODINGS * 3, (BOTH | L.WANT_SUMS, L.WANT_ROW, L.WANT_COL) * 2, strict=True)
    for (dtype, encoding, wants), pow2 in itertools.product(cases, (True, False)):
        x = heavy_tailed(*shape, dtype)
        got, expected, _ = on_both(ops.cast_lines, [x], L.ROWS, 0, wants, encoding.code, granularity, pow2, None)
        for ours, theirs in zip(got[:4], expected[:4], strict=True):
            assert_same_bits(ours, theirs)
        torch.testing.assert_close(got[4].cpu(), expected[4], rtol=1e-4, atol=1e-3)


@gpu
@pytest.mark.parametrize("granularity", LINES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_line_casts_of_stacks_and_of_extreme_values(granularity, dtype):
    parts = [heavy_tailed(rows, 200, dtype) for rows in (144, 8, 16, 50)]
    extremes = every_finite(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    for inputs, producer in ((parts, L.ROWS), ([part.t() for part in parts], L.COLUMNS), ([extremes], L.ROWS)):
        got, expected, _ = on_both(ops.cast_lines, inputs, producer, 0, BOTH, 0, granularity, True, None)
        for ours, theirs in zip(got, expected, strict=True):
            assert_same_bits(ours, theirs)


def fused_sources(rows, cols, dtype):
    x, weight, bias = heavy_tailed(rows, cols, dtype), torch.randn(cols).to(dtype), torch.randn(cols).to(dtype)
    yield [x, norm_stats(x, 1e-5, False)], L.NORM, 0
    yield [x, norm_stats(x, 1e-5, False), weight], L.NORM, L.HAS_WEIGHT | L.ONE_PLUS_WEIGHT
    yield [x, norm_stats(x, 1e-5, True), weight, bias], L.NORM, L.HAS_WEIGHT | L.HAS_BIAS
    for kind, gated in itertools.product((L.SILU, L.GELU, L.GELU_TANH), (0, L.GATED)):
        pre, grad = torch.randn(rows, cols * (2 if gated else 1)) * 2, torch.randn(rows, cols).to(dtype)
        yield [pre.to(dtype)], L.ACTIVATION, kind | gated
        yield [pre.to(dtype), grad, info_with(4.0)], L.ACTIVATION_GRAD, kind | gated
        yield [(pre * 8).to(E4M3.dtype), grad, info_with(8.0), info_with(4.0)], L.ACTIVATION_GRAD, kind | gated


def wants_of(producer):
    return BOTH | L.WANT_SUMS | L.WANT_HIDDEN * (producer == L.ACTIVATION_GRAD)


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(131, 48), (260, 400)], ids=str)
@pytest.mark.parametrize("policy, scale", [(L.GUARDED, 2.0), (L.GUARDED, 1e6), (L.CURRENT_POW2, None)])
def test_fused_tensor_casts(shape, dtype, policy, scale):
    for inputs, producer, variant in fused_sources(*shape, dtype):
        args = inputs, producer, variant, wants_of(producer), 0, policy, 448.0, table_with(scale), INDEX, 0
        got, expected, _ = on_both(ops.cast_tensor, *args)
        for at in (0, 1, 4):
            assert_nearly_same_bytes(got[at], expected[at])
        torch.testing.assert_close(got[2].cpu(), expected[2], rtol=1e-5, atol=0)
        assert error(got[3].cpu(), expected[3]) < 1e-3  # a repair must not add to the sums again


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("granularity", LINES)
def test_fused_line_casts(granularity, dtype):
    for inputs, producer, variant in fused_sources(150, 400 if granularity == L.ROW else 384, dtype):
        for wants in (wants_of(producer), L.WANT_ROW | L.WANT_SUMS):
            got, expected, _ = on_both(ops.cast_lines, inputs, producer, variant, wants, 0, granularity, True, None)
            for at in (0, 1, 2, 3, 5, 6):
                assert_nearly_same_bytes(got[at], expected[at])
            assert error(got[4].cpu(), expected[4]) < 1e-3


@gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_transpose(shape):
    row, col = ops.cast_fixed([torch.randn(shape)], L.ROWS, 0, BOTH, 0, info_with(1.0), None)
    assert_same_bits(ops.transpose(row.cuda(), shape[1], None), col)


def test_keep_weight_casts_only_when_told_or_empty(device):
    def kept_after(value, refresh):
        flag = torch.tensor([refresh], dtype=torch.int32, device=device)
        ops.keep_weight(
            [torch.full((16, 32), value, device=device)], L.CURRENT, 448.0, None, None, 1, flag, row, col, info
        )
        assert torch.equal(row.view(torch.uint8).t(), col.view(torch.uint8))
        return (row.float() * info[L.INFO_SCALE_INV]).mean().item()

    row, col = (torch.zeros(shape, device=device).to(E4M3.dtype) for shape in ((16, 32), (32, 16)))
    info = torch.zeros(4, device=device)
    assert [kept_after(2.0, 0), kept_after(-3.0, 0), kept_after(-5.0, 1)] == pytest.approx([2, 2, -5])


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 4e-3), (torch.float16, 5e-4), (torch.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(1, 8), (37, 576), (700, 128), (300, 4104), (5, 8192)], ids=str)
@pytest.mark.parametrize("centered", [False, True])
def test_norm_against_float64(device, shape, dtype, tolerance, centered):
    x, dy, weight, bias = (
        torch.randn(size, device=device).add(0.5).to(dtype) for size in (shape, shape, shape[1], shape[1])
    )
    y, stats = ops.norm(x, weight, bias, 1e-3, centered, not centered, True)
    grads = ops.norm_backward(dy, x, stats, weight, centered, not centered, True, True)
    leaves = x64, weight64, bias64 = [one.double().requires_grad_() for one in (x, weight, bias)]
    if centered:
        exact = torch.nn.functional.layer_norm(x64, shape[1:], weight64, bias64, 1e-3)
    else:
        exact = torch.nn.functional.rms_norm(x64, shape[1:], 1 + weight64, 1e-3) + bias64
    for got, expected in zip((y, *grads), (exact, *torch.autograd.grad(exact, leaves, dy.double())), strict=True):
        assert error(got, expected) < tolerance


@gpu
@pytest.mark.parametrize("length", [1, 2, 3, 1024, 2500])
@pytest.mark.parametrize(
    "most_recent, calibrating, layers", [(False, False, None), (True, True, None), (False, True, INDEX)]
)
def test_update(length, most_recent, calibrating, layers):
    state = []
    for count in (3, 2):
        table = Table(5, count, torch.device("cpu"), length)
        table.history.copy_(torch.randn_like(table.history).mul(5).exp())
        table.history[..., 0] = 0
        table.slots[..., L.AMAX : L.PEAK + 1] = torch.randn(5, count, 2).mul(20).exp()
        table.slots[2, :2, L.AMAX] = torch.tensor([0, 1e-38])
        state += [table.slots, table.history]
    _, _, moved = on_both(ops.update, *state, layers, 224.0, 57344.0, most_recent, calibrating)
    for ours, theirs in zip(moved, state, strict=False):
        assert_same_bits(ours, theirs)


def quantized(x, granularity, encoding):
    if granularity == L.TENSOR:
        data, _, scale, *_ = ops.cast_tensor([x], L.ROWS, 0, L.WANT_ROW, encoding, L.CURRENT, 448.0, None, None, 0)
    else:
        data, scale, *_ = ops.cast_lines([x], L.ROWS, 0, L.WANT_ROW, encoding, granularity, True, None)
    return Operand(data, scale, granularity), data.double() * inverse_scales(scale, granularity, *data.shape).double()


@pytest.mark.parametrize("encoding", [0, 1])
def test_mx_values_fit_bfloat16_exactly(device, encoding):
    x = torch.randn(130, 9, 32) * 2.0 ** torch.randint(-90, 90, (130, 9, 1))
    operand, exact = quantized(x.flatten(1)[:, :270].to(device), L.MX, encoding)
    assert torch.equal(mx_in_bfloat16(operand.data, operand.scale).double(), exact)


PAIRS = [(0, 0), (1, 1), (1, 0), (2, 3), (2, 2), (4, 4)]


@pytest.mark.parametrize("granularities", PAIRS, ids=str)
@pytest.mark.parametrize(
    "m, n, k", [(0, 16, 16), (16, 16, 0), (1, 50, 712), (17, 32, 7), (256, 384, 640), (130, 272, 300)]
)
def test_product_against_float64(device, granularities, m, n, k):
    for dtype, encoding, biased in (
        (DTYPES[0], 0, True),
        (DTYPES[1], 1, False),
        (DTYPES[2], 1, True),
        (DTYPES[0], 1, False),
    ):
        a, a64 = quantized(heavy_tailed(m, k, dtype).to(device), granularities[0], encoding)
        b, b64 = quantized(heavy_tailed(n, k, dtype).to(device), granularities[1], 0)
        assert not a64.numel() or a64.abs().max() > 0
        bias = torch.randn(n, device=device).to(dtype) if biased and k else None
        got, exact = multiply(a, b, dtype, False, bias), a64 @ b64.t() + (0 if bias is None else bias.double())
        assert got.shape == (m, n) and got.dtype == dtype
        assert (got.double() - exact).norm() <= (4e-3 if dtype == torch.bfloat16 else 1e-3) * exact.norm()


@gpu
def test_work_goes_to_the_current_stream():
    x = torch.zeros(256, 256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        assert ops.cast_tensor([x], L.ROWS, 0, BOTH, 0, L.CURRENT, 448.0, None, None, 0)[2][L.INFO_AMAX] == 3


@gpu
def test_more_than_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.zeros(2**16 + 16, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-1, -3] = -7
    row, col, info, *_ = ops.cast_tensor([x], L.ROWS, 0, BOTH, 0, L.CURRENT, 448.0, None, None, 0)
    assert (info[L.INFO_AMAX].item(), row[-1, -3].float().item(), col[-3, -1].float().item()) == (7, -448, -448)
    del x, row, col
    torch.cuda.empty_cache()


def samples(device):
    x, w, bias = (torch.randn(shape, device=device).bfloat16() for shape in ((24, 32), (16, 32), (16,)))
    table, index, info = table_with(2.0).to(device), INDEX.to(device), info_with(2.0).to(device)
    x8, x_t = ops.cast_fixed([x], L.ROWS, 0, BOTH, 0, info, None)
    w8, w_t = ops.cast_fixed([w], L.ROWS, 0, BOTH, 0, info, None)
    stats, history, bf16 = norm_stats(x, 1e-5, True), torch.rand(3, 3, 4, device=device), torch.bfloat16
    hidden_grad, delayed = x[:, :16].contiguous(), (table, index, True, 448.0)
    return {
        "cast_tensor": ([x, hidden_grad, info], L.ACTIVATION_GRAD, L.GATED, 15, 1, L.GUARDED, 448.0, table, index, 0),
        "cast_and_record": ([x, w], L.ROWS, 0, L.WANT_COL, 0, L.GUARDED, 448.0, table, index, 1),
        "cast_gradient": ([x], L.ROWS, 0, BOTH, 1, L.GUARDED, 448.0, table, index[:0], 0),
        "record": (table, [index], [1], [torch.tensor([1.0, 1, 5, L.OVERFLOW], device=device)]),
        "record_gradient": (table, index[:0], 0, info),
        "cast_fixed": ([x, stats], L.NORM, 0, L.WANT_COL, 0, info, x),
        "keep_weight": ([w], L.GUARDED, 448.0, table, index, 1, index[:1], w8, w_t, info),
        "cast_lines": ([x], L.ROWS, 0, BOTH | L.WANT_SUMS, 0, L.MX, True, None),
        "transpose": (x8, 32, None),
        "product": (x8, info, L.TENSOR, w8, info, L.TENSOR, bias, bf16, True),
        "portable_product": (x8, info, L.TENSOR, w8, info, L.TENSOR, None, bf16, False),
        "linear_forward": ([x], L.ROWS, 0, [w, w], [bias, bias], True, *delayed, True, False, bf16, True),
        "linear_forward_and_record": ([x, stats], L.NORM, 0, [w, w], [], False, *delayed, False, True, bf16, True),
        "linear_backward": ([hidden_grad], 0, 0, 6, x_t, info, w_t, info, *delayed, False, 1, bf16, bf16, False, False),
        "norm": (x, x[0], None, 1e-5, True, False, True),
        "norm_backward": (x, x, stats, x[0], True, False, True, False),
        "update": (table, history, table.clone(), history.clone(), None, 448.0, 448.0, False, False),
    }  # fmt: skip


@pytest.mark.parametrize("name", [name for name, op in vars(ops).items() if isinstance(op, torch._ops.OpOverload)])
def test_opcheck(device, name, monkeypatch):
    # The backward ops record nothing here; ops.py says why their schemas leave that out.
    # opcheck looks for changed inputs with allclose, which torch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    torch.library.opcheck(getattr(ops, name), samples(device)[name])
