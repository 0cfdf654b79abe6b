"""Attention over a packed row, against float64 with an explicit mask."""

import itertools

import pytest
import torch

from fp8autocast.unpadding.attention import Sequences, packed_attention
from tests.support.zoo import error

ENDS = [0, 1, 140, 173, 500, 512, 512, 512]


def by_mask(q, k, v, scale, window):
    places, sequence = torch.arange(len(q)), torch.zeros(len(q))
    for start, end in itertools.pairwise(ENDS):
        sequence[start:end] = start
    distance = places[:, None] - places
    visible = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (window or len(q)))
    k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("window", [None, 1, 37])
@pytest.mark.parametrize(("key_width", "value_width"), [(64, 64), (128, 128), (192, 128), (20, 20), (320, 320)])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.02), (torch.float32, 1e-3)])
def test_each_token_sees_only_its_window_of_its_sequence(device, dtype, limit, key_width, value_width, window):
    shapes = (4, key_width), (2, key_width), (2, value_width), (4, value_width)
    *inputs, grad = (torch.randn(ENDS[-1], *shape).to(dtype) for shape in shapes)
    exact = [one.double().requires_grad_() for one in inputs]
    given = [one.to(device).requires_grad_() for one in inputs]
    expected = by_mask(*exact, 0.1, window)
    layout = Sequences(torch.tensor(ENDS, dtype=torch.int32, device=device), torch.empty(327, 0))
    got = packed_attention(*given, layout, 0.1, window)
    expected.backward(grad.double())
    got.backward(grad.to(device))
    assert error(got.cpu(), expected) < limit
    scale = exact[2].grad.norm()  # with a window of one, the other two are zero
    for ours, theirs in zip(given, exact, strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < limit * max(theirs.grad.norm(), scale)
