"""The sparse GEMM, against a dense one in float64."""

import pytest
import torch

from fp8autocast.kernels.sparse import add_sparse_gemm_op

BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize("entries, height, width", [(0, 3, 16), (1, 1, 16), (301, 500, 48), (999, 7, 2064)], ids=str)
@pytest.mark.parametrize("dense_dtype, dtype", [(BF16, BF16), (BF16, F32), (torch.float16, F32), (F32, F32)], ids=str)
def test_it_is_rounded_once(device, dense_dtype, dtype, entries, height, width):
    rows, cols, values = (
        torch.randint(height, (entries,)).sort().values,
        torch.randint(50, (entries,)),
        torch.rand(entries),
    )
    dense, total = torch.rand(50, width).to(dense_dtype), (torch.rand(height, width) * 100).to(dtype)
    sparse = torch.zeros(height, 50).double().index_put_((rows, cols), values.double(), accumulate=True)
    expected = total.double() + sparse @ dense.double()
    total = total.to(device)
    add_sparse_gemm_op(total, *(one.to(device) for one in (rows, cols, values, dense)))
    torch.testing.assert_close(total.cpu().double(), expected, rtol=2**-8 if dtype == BF16 else 1e-5, atol=0)


def test_rows_need_no_order_and_entries_outside_add_nothing(device):
    rows, cols = torch.tensor([[2, 2, -1, 0, 3, 10**12, 1, 1], [0, 1, 0, 1, 0, 0, -1, 2]], device=device)
    values = torch.tensor([1, 2, torch.nan, 4, 8, 16, torch.nan, 32], device=device)
    total, dense = torch.zeros(3, 16, device=device), torch.tensor([[1.0], [10]], device=device).repeat(1, 16)
    add_sparse_gemm_op(total, rows, cols, values, dense)
    assert total.t().tolist() == [[40, 0, 21]] * 16
