"""The rotary ops against complex arithmetic in float64."""

import pytest
import torch
from torch.nn import functional as F

from fp8autocast.functional.rotary import Rotation, rotate
from tests.support.zoo import error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def exact(x, angles, weight):
    x = x.double() if weight is None else F.rms_norm(x.double(), x.shape[-1:], 1 + weight.double(), 1e-3)
    half = angles.shape[-1]
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("dtype, table_dtype, tolerance", [(BF16, BF16, 8e-3), (FP16, FP32, 1e-3), (FP32, FP32, 1e-6)])
@pytest.mark.parametrize(
    "tokens, width, turned, layout",
    [(1, 16, 16, "dense"), (37, 64, 64, "views"), (300, 128, 128, "views"), (9, 80, 32, "odd"), (5, 512, 256, "dense")],
)
def test_against_float64(device, tokens, width, turned, layout, dtype, table_dtype, tolerance, normed):
    def heads(count):
        x = (
            torch.randn(2, tokens, count, width + (layout == "odd"), device=device)
            .to(dtype)[..., -width:]
            .transpose(1, 2)
        )
        return (x.contiguous() if layout == "dense" else x).requires_grad_()

    q, k, angles = heads(3), heads(1), torch.rand(1, 1, tokens, turned // 2, device=device).double() * 7
    weights = [torch.randn(width, device=device).mul(0.3).to(dtype).requires_grad_() for _ in range(2 * normed)]
    tables = [one.to(table_dtype).repeat(1, 1, 1, 1 + (layout == "views")) for one in (angles.cos(), angles.sin())]
    got = rotate(q, k, weights, Rotation(*tables, turned, table_dtype, (1e-3,) * len(weights), True))
    expected = [exact(x, angles, weight) for x, weight in zip((q, k), weights or (None, None), strict=True)]
    dys, leaves = [torch.randn(one.shape, device=device).to(table_dtype) for one in got], (q, k, *weights)
    grads = torch.autograd.grad(got, leaves, dys)
    wide = torch.autograd.grad(expected, leaves, [one.double() for one in dys])
    assert max(map(error, (*got, *grads), (*expected, *wide))) < tolerance
    assert got[0].dtype == table_dtype and (layout == "dense" or grads[0].transpose(1, 2).is_contiguous())


def test_no_tokens(device):
    q, tables = torch.ones(2, 3, 0, 16, device=device, requires_grad=True), torch.ones(2, 1, 1, 0, 16, device=device)
    weight = torch.ones(16, device=device, requires_grad=True)
    y, _ = rotate(q, q, (weight, weight), Rotation(*tables, 16, FP32, (1e-3, 1e-3)))
    assert y.shape == q.shape and not torch.autograd.grad(y.sum(), weight)[0].any()
