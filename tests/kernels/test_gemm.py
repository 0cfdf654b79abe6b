"""The FP8 GEMM against float64."""

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.formats import widened
from fp8autocast.kernels import cast
from fp8autocast.kernels.enums import Granularity, Policy
from fp8autocast.kernels.gemm import gemm, mx_in_bfloat16
from fp8autocast.kernels.line_cast import cast_lines
from fp8autocast.kernels.producers import (
    Producer,
)
from fp8autocast.kernels.quantized import inverse_scales
from tests.support.ops import DTYPES, PLAIN, heavy_tailed

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")


def quantized(x, granularity, encoding):
    if granularity == Granularity.TENSOR:
        matrix = cast.cast_tensor(Producer([x]), PLAIN, encoding, Policy.CURRENT, 448.0).matrix
    else:
        matrix = cast_lines(Producer([x]), PLAIN, encoding, granularity, True).matrix
    return matrix, matrix.data.double() * inverse_scales(matrix).double()


@pytest.mark.parametrize("encoding", [0, 1])
def test_mx_values_fit_bfloat16_exactly(device, encoding):
    x = torch.randn(130, 9, 32) * 2.0 ** torch.randint(-90, 90, (130, 9, 1))
    operand, exact = quantized(x.flatten(1)[:, :270].to(device), Granularity.MX, encoding)
    assert torch.equal(mx_in_bfloat16(operand).double(), exact)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*emulated")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_row_scales_stay_on_fp8_tensor_cores_where_cublaslt_has_none(dtype, monkeypatch):
    calls, product = [], torch._scaled_mm
    monkeypatch.setattr("fp8autocast.kernels.gemm._gemm_op_takes", lambda *_: False)
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **options: calls.append(1) or product(*args, **options))
    (a, a64), (b, b64) = (quantized(heavy_tailed(n, 256, dtype).cuda(), Granularity.ROW, 0) for n in (33, 64))
    bias = torch.randn(64, device="cuda", dtype=dtype)
    got, exact = gemm(a, b, dtype, False, bias), a64 @ b64.t() + bias
    assert calls == [1] and got.dtype == dtype and (got - exact).norm() < 4e-3 * exact.norm()


PAIRS = [(0, 0), (1, 1), (1, 0), (2, 3), (2, 2), (4, 4)]


@pytest.mark.parametrize("granularities", PAIRS, ids=str)
@pytest.mark.parametrize(
    "m, n, k", [(0, 16, 16), (16, 16, 0), (1, 50, 712), (17, 32, 7), (256, 384, 640), (130, 272, 300)]
)
def test_gemm_against_float64(device, granularities, m, n, k):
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
        got, exact = gemm(a, b, dtype, False, bias), a64 @ b64.t() + (0 if bias is None else bias.double())
        assert got.shape == (m, n) and got.dtype == dtype
        assert (got.double() - exact).norm() <= (4e-3 if dtype == torch.bfloat16 else 1e-3) * exact.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens, width", [(16, 16), (48, 400), (8192, 256), (1024, 4096)])
def test_a_gradient_that_is_aligned_to_only_16_bytes_is_added_to(tokens, width, dtype):
    layer, x = fp8.Linear(width, width, False, "cuda", dtype), torch.randn(tokens, width, device="cuda", dtype=dtype)
    flat, start = x.new_zeros(width * width + 16), 16 // dtype.itemsize
    grads = []
    for grad in (None, flat[start : start + width * width].view(width, width)):
        layer.weight.grad = grad
        with fp8.fp8_autocast("tensorwise"):
            layer(x).square().sum().backward()
        grads.append(layer.weight.grad)
    assert grads[1].data_ptr() % 32 == 16 and not flat[:start].any() and not flat[start + width * width :].any()
    torch.testing.assert_close(*grads, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("granularities", PAIRS[:-1], ids=str)
def test_one_kernel_serves_every_token_count_of_its_range(granularities):
    for tokens in (129, 200, 255, 1025, 4001, 4090):
        for m, n, k in ((tokens, 512, 1024), (512, 256, tokens)):
            a, a64 = quantized(heavy_tailed(m, k, DTYPES[0]).cuda(), granularities[0], 1)
            b, b64 = quantized(heavy_tailed(n, k, DTYPES[0]).cuda(), granularities[1], 0)
            assert (gemm(a, b, torch.float32) - a64 @ b64.t()).norm() < 1e-3 * (a64 @ b64.t()).norm()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("with_nan", [False, True])
def test_every_byte_widens_as_in_torch(dtype, with_nan):
    data = torch.arange(256, dtype=torch.uint8).repeat(128)
    data = (data if with_nan else data[~data.view(dtype).float().isnan()]).view(dtype)
    torch.testing.assert_close(widened(data), data.float(), rtol=0, atol=0, equal_nan=True)
