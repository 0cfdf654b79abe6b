import pytest
import torch

from fp8autocast.kernels.low_rank import thin_gemm_op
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
def test_a_thin_product_of_some_columns_against_float64(quantizer, rows, rank, masked, transposed, device):
    matrix = torch.randn(rows, 600, device=device).sign() * 2.0 ** torch.randint(-3, 3, (rows, 600), device=device)
    matrix *= 2.0 ** torch.randint(-30, -20, (rows, 1), device=device)  # FP8 holds all of these exactly
    mask = (torch.rand(421, rows, device=device) < 0.7).t() if masked else None
    part = matrix[:, 128:549].double() * (1 if mask is None else mask)
    part = part.t() if transposed else part
    thin = torch.randn(rank, part.shape[1], device=device).t()
    operand = quantizer.quantize(Producer([matrix]), CastOutputs()).matrix
    got = thin_gemm_op(*operand[:3], 128, 549, mask, transposed, thin, 1.5, torch.float32)
    assert error(got, 1.5 * part @ thin.double()) < 5e-3
