import numpy as np
import pytest
import torch

from fp8autocast.kernels.enums import TILE, Granularity, Stacking
from fp8autocast.kernels.grouped import grouped_gemm
from fp8autocast.kernels.line_cast import cast_lines
from fp8autocast.kernels.producers import Activation, Producer, activation_grad, activation_of, routed_grad
from fp8autocast.kernels.quantized import CastOutputs, Quantized, inverse_scales
from fp8autocast.kernels.routing import Routing, cast_hidden_op, combine_op, gather_bytes_op, gathered, route_op
from fp8autocast.quantizers.current import CurrentQuantizer
from tests.support.zoo import error

TENSOR, ROW, BLOCK, SQUARE = Granularity.TENSOR, Granularity.ROW, Granularity.BLOCK_1X128, Granularity.BLOCK_128X128


def routing_of(counts, device):
    choices = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return Routing(*route_op(choices[:, None].to(device), len(counts)))


@pytest.mark.parametrize("tokens, choices, experts", [(0, 2, 3), (1, 1, 1), (700, 3, 5), (9, 4, 300), (3000, 2, 40)])
def test_routing_against_numpy(device, tokens, choices, experts):
    chosen = torch.randint(-1, experts + 1, (tokens, choices))
    rows, slots, owners, tiles, starts = (one.cpu().numpy() for one in route_op(chosen.to(device), experts))
    expected, of_tiles = [], []
    for expert in range(experts):
        assert starts[expert] == len(of_tiles)
        own = np.flatnonzero(chosen.numpy() == expert).tolist()
        expected += own + [-1] * (-len(own) % TILE)
        of_tiles += [expert] * (len(expected) // TILE - len(of_tiles))
    assert slots.tolist() == expected + [-1] * (len(slots) - len(expected)) and starts[-1] == len(of_tiles)
    assert tiles.tolist() == of_tiles + [-1] * (len(tiles) - len(of_tiles)) and (owners == slots // choices).all()
    places = {slot: row for row, slot in enumerate(expected)}
    assert rows.flatten().tolist() == [places.get(slot, -1) for slot in range(rows.size)]


def cast(matrix, granularity, encoding=0):
    if granularity == TENSOR:
        return CurrentQuantizer(encoding).quantize(Producer([matrix]), CastOutputs()).matrix
    return cast_lines(Producer([matrix]), CastOutputs(), encoding, granularity, True).matrix


def product_error(counts, stacking, n, k, kinds, dtype, fast, device, mean=0.0):
    """Against float64 on the same FP8 values."""
    routing, count = routing_of(counts, device), len(counts)
    rows, summed = len(routing.slots), stacking == Stacking.SUMMED_ROWS
    shapes = [((rows, k), (count * n, k)), ((rows, k), (n, count * k)), ((k, rows), (n, rows))][stacking]
    values = [(torch.randn(shape, device=device) + mean) * torch.rand(shape[0], 1, device=device) for shape in shapes]
    a, b = cast(values[0], kinds[0], int(kinds[0] == TENSOR)), cast(values[1], kinds[1])
    got = grouped_gemm(Quantized(*a[:3]), Quantized(*b[:3]), routing, stacking, dtype, fast)
    (left, right), expected = (
        (one.data.double() * inverse_scales(one) for one in (a, b)),
        torch.zeros_like(got).double(),
    )
    for expert, (first, end) in enumerate(routing.starts.unfold(0, 2, 1).mul(TILE).tolist()):
        if summed:
            expected[expert] = left[:, first:end] @ right[:, first:end].t()
        else:
            expected[first:end] = left[first:end] @ right.chunk(count, stacking)[expert].t()
    assert not got[~expected.any(-1)].any()
    return error(got, expected)


@pytest.mark.parametrize("stacking", range(3))
@pytest.mark.parametrize(
    "n, k, kinds, dtype",
    [
        (16, 16, (TENSOR, TENSOR), torch.float32),
        (528, 208, (TENSOR, TENSOR), torch.bfloat16),
        (272, 4368, (TENSOR, TENSOR), torch.float32),
        (400, 144, (ROW, TENSOR), torch.float16),
        (144, 400, (ROW, ROW), torch.bfloat16),
        (256, 384, (BLOCK, SQUARE), torch.bfloat16),
        (256, 384, (BLOCK, BLOCK), torch.float32),
    ],
    ids=str,
)
def test_gemms_against_float64(device, stacking, n, k, kinds, dtype):
    assert product_error([130, 0, 1, 4500, 128], stacking, n, k, kinds, dtype, False, device) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("stacking, counts, k", [(0, [200], 28672), (2, [131072, 5], 128), (2, [2**21], 128)])
def test_a_long_sum_of_data_with_a_mean(stacking, counts, k):
    errors = [
        product_error(counts, stacking, 256, k, (TENSOR,) * 2, torch.bfloat16, fast, "cuda", 1.0) for fast in (0, 1)
    ]
    print(f"in parts {errors[0]:.4f}, with fast accumulation {errors[1]:.4f}")
    assert errors[0] < 0.035


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_combine_against_float64(device, dtype):
    matrix, rows = torch.randn(50, 72).to(dtype), torch.randint(-3, 54, (33, 6), dtype=torch.int32)
    weights, inside = torch.randn(33, 6), (rows >= 0) & (rows < 50)
    expected = (matrix.double()[rows.clamp(0, 49)] * (weights * inside)[..., None]).sum(1)
    assert error(combine_op(*(one.to(device) for one in (matrix, rows, weights)), torch.float32).cpu(), expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("granularity", [TENSOR, ROW, BLOCK])
def test_a_gathered_cast_has_the_references_bytes(dtype, granularity):
    tensors = torch.randn(70, 720).to(dtype), torch.randint(-3, 74, (300,), dtype=torch.int32), torch.rand(300) * 1e-6
    results, both = [], CastOutputs(data_t=True)
    for device in ("cpu", "cuda"):
        x = gathered(*(one.to(device) for one in tensors))
        found = (
            CurrentQuantizer(1).quantize(x, both)
            if granularity == TENSOR
            else cast_lines(x, both, 0, granularity, True)
        )
        results.append([one.cpu().float() for one in (found.matrix.data, found.matrix.data_t, found.matrix.scale)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_gathered_bytes(device, transposed):
    data, places = torch.randn(70, 208).to(torch.float8_e5m2), torch.randint(-3, 74, (272,), dtype=torch.int32)
    expected = data.float()[places.clamp(0, 69)] * ((places >= 0) & (places < 70))[:, None]
    got = gather_bytes_op(data.to(device), places.to(device), transposed, None).cpu().float()
    assert torch.equal(got, expected.t() if transposed else expected)


def test_a_routed_gradient_against_float64(device):
    pre, grad = torch.randn(144, 2 * 272, device=device), torch.randn(144, 272, device=device)
    pre[3], weights, activation = 0, torch.randn(144, device=device), Activation(0, True)
    hidden8, scale = cast_hidden_op(*activation_of(pre, activation))
    x = routed_grad(activation_grad(pre, grad, activation, None, None), weights, scale)
    d_pre, dots, rebuilt = CurrentQuantizer().quantize(x, CastOutputs(True, True, True, True))
    wide = [one.double().requires_grad_() for one in (pre, weights)]
    hidden = torch.nn.functional.silu(wide[0][:, :272]) * wide[0][:, 272:]
    expected = torch.autograd.grad(hidden * wide[1][:, None], wide, grad.double())
    assert error(hidden8.double() * scale[:, None], hidden) < 0.03 and scale[3] == 0
    assert error(rebuilt.data.float().t(), hidden8.float()) < 2e-3 and error(dots, expected[1]) < 1e-5
    assert error(d_pre.data.double() * d_pre.scale[0], expected[0]) < 0.03
