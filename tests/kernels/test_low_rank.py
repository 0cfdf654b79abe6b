import pytest
import torch

from fp8autocast.kernels.low_rank import LowRank, gemm_with_terms, thin_gemm_op
from fp8autocast.kernels.producers import Producer
from fp8autocast.kernels.quantized import CastOutputs
from fp8autocast.quantizers.blockwise import BlockQuantizer
from fp8autocast.quantizers.current import CurrentQuantizer
from fp8autocast.quantizers.rowwise import RowwiseQuantizer
from tests.support.zoo import error


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("quantizer", "rows", "rank", "masked"),
    [(CurrentQuantizer(1), 1, 4, False), (RowwiseQuantizer(), 1001, 16, True), (BlockQuantizer(), 300, 72, False)],
)
def test_a_thin_gemm_of_some_columns_against_float64(quantizer, rows, rank, masked, transposed, device):
    matrix = torch.randn(rows, 600, device=device).sign() * 2.0 ** torch.randint(-3, 3, (rows, 600), device=device)
    matrix *= 2.0 ** torch.randint(-30, -20, (rows, 1), device=device)  # FP8 holds all of these exactly
    mask = (torch.rand(421, rows, device=device) < 0.7).t() if masked else None
    part = matrix[:, 128:549].double() * (1 if mask is None else mask)
    part = part.t() if transposed else part
    thin = torch.randn(rank, part.shape[1], device=device).t()
    operand = quantizer.quantize(Producer([matrix]), CastOutputs()).matrix
    got = thin_gemm_op(*operand[:3], 128, 549, mask, transposed, thin, 1.5, torch.float32)
    assert error(got, 1.5 * part @ thin.double()) < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(64, 256), (7, 40)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("quantizer", [CurrentQuantizer(), RowwiseQuantizer(), BlockQuantizer()], ids=repr)
@pytest.mark.filterwarnings("ignore:.*is emulated")
def test_a_gemm_with_terms_against_float64(quantizer, shape, dtype, device):
    (m, n), everything = shape, (0, shape[1])
    x, weight = (torch.randint(-2, 3, (rows, 128), device=device) / 4 for rows in shape)  # exact in FP8
    operands = [quantizer.quantize(Producer([one]), CastOutputs()).matrix for one in (x, weight)]
    mask = torch.rand(shape, device=device) < 0.7
    for places in [
        [(*everything, None)],
        [(8, 24, None)],
        [(0, 16, None), (0, 16, None), (24, n, None)],
        [(*everything, mask), (*everything, ~mask)],
        [(*everything, mask), (*everything, None)],
    ]:
        for bias in (None, torch.randn(n, device=device)):
            exact, terms = x.double() @ weight.double().t() + (0 if bias is None else bias), []
            for start, stop, kept in places:
                left, right = torch.randn(m, 8, device=device), torch.randn(stop - start, 8, device=device).t()
                exact[:, start:stop] += left.double() @ right.double() * (1 if kept is None else kept)
                terms.append(LowRank(left, right, start, kept))
            got = gemm_with_terms(*operands, dtype, False, bias, terms)
            assert got.dtype == dtype and got.is_contiguous() and error(got, exact) < 1e-2
