"""cuBLASLt's kernels take turns on a large GEMM, and no result may show it."""

import pytest
import torch

from fp8autocast.kernels.cast import cast_tensor
from fp8autocast.kernels.enums import Policy
from fp8autocast.kernels.gemm import add_gemm, gemm
from fp8autocast.kernels.producers import Producer
from fp8autocast.profiler import tracing
from tests.support.ops import DTYPES, PLAIN

pytestmark = pytest.mark.gpu
TURNS = 40  # eight kernels, five times each


def operand(rows, cols, encoding=0):
    values = torch.randn(rows, cols, device="cuda") + 0.3  # with a mean, the order of the sum shows most
    return cast_tensor(Producer([values]), PLAIN, encoding, Policy.CURRENT, 448.0).matrix


def kernels_of(call, times):
    trace = tracing.record(call, torch.device("cuda"), times, of_device_only=True)
    return {event["name"] for event in trace["traceEvents"] if event.get("cat") == "kernel"}


@pytest.mark.parametrize("m, n, k", [(16384, 16384, 2048), (8190, 7184, 4112), (2048, 4096, 14336)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["plain", "bias", "added"])
def test_every_turn_gives_the_same_bits(m, n, k, dtype, form):
    a, b = operand(m, k, encoding=int(form == "added")), operand(n, k)
    row = torch.randn(n, device="cuda", dtype=dtype)

    def product():
        if form != "added":
            return gemm(a, b, dtype, True, row if form == "bias" else None)
        total = row.repeat(m, 1)
        add_gemm(total, a, b, True)
        return total

    first = product()
    exact = (a.data[-16:].double() * a.scale[0]) @ (b.data.double() * b.scale[0]).t() + (form != "plain") * row
    assert (first[-16:] - exact).norm() < 0.05 * exact.norm()
    assert [turn for turn in range(TURNS + 2) if not torch.equal(product(), first)] == []


def test_several_kernels_take_turns_and_one_stays():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has contests")
    a, b = operand(12288, 4096), operand(8192, 4096)
    assert len(kernels_of(lambda: gemm(a, b, torch.bfloat16, True), TURNS)) > 1
    assert len(kernels_of(lambda: gemm(a, b, torch.bfloat16, True), 8)) == 1
    assert len(kernels_of(lambda: gemm(a, b, torch.bfloat16, False), 8)) == 1


def test_the_host_does_not_wait_for_the_times():
    a, b = operand(8192, 4096), operand(8192, 4096)
    for _ in range(TURNS - 1):
        first = gemm(a, b, torch.bfloat16, True)
    operand(16, 16), gemm(a, b, torch.bfloat16, False)  # loading a kernel can wait, and so can a new allocation
    torch.cuda._sleep(2 * 10**9)
    for _ in range(4):
        gemm(a, b, torch.bfloat16, True)
    operand(16, 16)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(gemm(a, b, torch.bfloat16, True), first)


def test_a_graph_can_be_captured_between_turns():
    a, b, graph = operand(8192, 4096), operand(12288, 4096), torch.cuda.CUDAGraph()
    first = gemm(a, b, torch.bfloat16, True)
    with torch.cuda.graph(graph):
        captured = [gemm(a, b, torch.bfloat16, True) for _ in range(2)]
    for _ in range(TURNS + 2):
        graph.replay()
        assert all(torch.equal(one, first) for one in (*captured, gemm(a, b, torch.bfloat16, True)))
