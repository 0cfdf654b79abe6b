"""Each op of Float8Tensor against the same op on the dequantised tensor."""

import copy
import io
import re

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from fp8autocast.tensor import Float8Tensor, UnsupportedOpError, table
from tests.support.paths import ROOT

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROUNDING = {E4M3: 2**-4, E5M2: 2**-3}
aten, quantize = torch.ops.aten, Float8Tensor.from_tensor
few = settings(max_examples=15)


def values(shape, seed, size=1.0):
    """Lines of very different sizes, so that a scale applied along the wrong dimension shows."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * size
    for dim, length in enumerate(shape):
        x = x * 3 ** torch.rand([length if at == dim else 1 for at in range(len(shape))], generator=generator)
    return x


@st.composite
def tensors(draw, dims=(1, 3), axes=True):
    shape = draw(st.lists(st.integers(1, 6), min_size=dims[0], max_size=dims[1]))
    x = values(shape, draw(st.integers(0, 99)), draw(st.sampled_from([1e-6, 1.0, 1e4])))
    if draw(st.booleans()):
        x = x.permute(draw(st.permutations(range(len(shape)))))
    axis = draw(st.sampled_from([None, *range(len(shape))])) if axes else None
    return quantize(x, draw(st.sampled_from([E4M3, E5M2])), axis=axis)


def exact(x):
    return x.fp8_data.double() * x.scale_inv.double() if isinstance(x, Float8Tensor) else x.double()


def assert_rounded(actual, expected):
    """Within the format's rounding, or below the smallest number that the scale can hold."""
    bound = ROUNDING[actual.fp8_data.dtype] * 1.001 * expected.abs() + actual.scale_inv.double() * 2**-10
    assert ((exact(actual) - expected).abs() <= bound).all()
    if expected.any():
        assert actual.fp8_data.float().abs().max() >= torch.finfo(actual.fp8_data.dtype).max / 2.2


@given(tensors(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_from_tensor_rounds_once_and_fills_the_range(like, dtype):
    x = values(like.shape, 1).to(dtype)
    x8 = quantize(x, like.fp8_data.dtype, axis=like.axis)
    amax = x.double().abs().amax(like.axis, keepdim=like.axis is not None)
    torch.testing.assert_close(x8.scale_inv.double(), amax / torch.finfo(x8.fp8_data.dtype).max, rtol=1e-6, atol=0)
    assert (x8.dtype, x8.shape, x8.is_contiguous()) == (dtype, x.shape, True)
    assert_rounded(x8, x.double())
    assert torch.equal(x8.dequantize(), exact(x8).float().to(dtype))


def any_dim(draw, x):
    return draw(st.integers(-x.dim(), x.dim() - 1))


def _sliced(draw, x):
    dim, start, stop, step = (
        any_dim(draw, x),
        draw(st.integers(-3, 3)),
        draw(st.integers(-2, 7)),
        draw(st.integers(1, 2)),
    )
    return lambda t: aten.slice(t, dim, start, stop, step)


def _with(function, *arguments):
    def build(draw, x):
        drawn = [any_dim(draw, x) if one == "dim" else one for one in arguments]
        return lambda t: function(t, *drawn)

    return build


def _permuted(draw, x):
    order = draw(st.permutations(range(x.dim())))
    return lambda t: t.permute(order)


REARRANGING = {
    "detach": _with(torch.detach),
    "alias": _with(aten.alias),
    "clone": _with(torch.clone),
    "contiguous": _with(lambda t, dim: t.transpose(0, dim).contiguous(), "dim"),
    "to": _with(lambda t: t.to("cpu", copy=True)),
    "transpose": _with(torch.transpose, "dim", "dim"),
    "t": _with(lambda t: t.t() if t.dim() < 3 else t.mT),
    "permute": _permuted,
    "slice": _sliced,
    "split": _with(torch.split, 2, "dim"),
    "split_with_sizes": _with(lambda t, dim: t.split([1, t.shape[dim] - 1], dim), "dim"),
    "chunk": _with(torch.chunk, 3, "dim"),
    "unsqueeze": _with(torch.unsqueeze, "dim"),
    "squeeze": _with(lambda t: (t[None].squeeze(0), t[..., None].squeeze((-1,)))),
    "expand": _with(lambda t: t.expand(2, *t.shape)),
    "pad": _with(lambda t: F.pad(t, (1, 2) * t.dim())),
    "cat of its own parts": _with(lambda t, dim: torch.cat(t.chunk(2, dim)[::-1], dim), "dim"),
    "as_strided, unchanged": _with(lambda t: t.as_strided(t.shape, t.stride())),
}


def assert_like_dense(function, x8):
    results = [function(x) for x in (x8, x8.dequantize())]
    for actual, expected in zip(*(one if isinstance(one, tuple) else (one,) for one in results), strict=True):
        assert isinstance(actual, Float8Tensor) and actual.shape == expected.shape
        assert torch.equal(actual.dequantize(), expected)


@pytest.mark.parametrize("name", REARRANGING)
@settings(max_examples=25)
@given(tensors(), st.data(), st.booleans())
def test_rearranging_is_exact(name, x8, data, inference):
    with torch.inference_mode(inference):
        assert_like_dense(REARRANGING[name](data.draw, x8), x8.clone())


@settings(max_examples=80)
@given(tensors((2, 4)), st.data())
def test_reshaping_is_exact_or_would_mix_scales(x8, data):
    first = data.draw(st.integers(0, x8.dim() - 2))
    shape = (*x8.shape[:first], -1, *x8.shape[first + 2 :])
    if x8.axis in (first, first + 1) and 1 not in x8.shape[first : first + 2]:
        with pytest.raises(UnsupportedOpError, match=r"view.*share a scale.*dequantize"):
            x8.reshape(shape)
    elif x8.axis is None or x8.shape[x8.axis] > 1:
        assert_like_dense(lambda t: t.reshape(shape), x8)
        assert_like_dense(lambda t: t.contiguous().view(shape).view(t.shape), x8)


@given(tensors((2, 3)), st.data())
def test_select(x8, data):
    dim = any_dim(data.draw, x8)
    assume(dim % x8.dim() != x8.axis)
    assert_like_dense(lambda t: t.select(dim, -1), x8)


@few
@given(tensors((2, 2), axes=False))
def test_as_strided_and_squeeze(x8):
    assert_like_dense(lambda t: t.as_strided([min(t.shape)], [sum(t.stride())]), x8)
    assert_like_dense(lambda t: t[None].squeeze(), x8)
    assert_like_dense(lambda t: aten._reshape_alias(t, t.shape, t.stride()), x8)
    assert x8.is_same_size(torch.empty(x8.shape)) and not x8.is_same_size(x8[None])


@given(tensors(), st.data(), st.sampled_from([0.0, 1e-5, 1.0, 300.0]))
def test_cat_of_different_scales(a, data, size):
    b, dim = quantize(values(a.shape, 7, size), a.fp8_data.dtype, axis=a.axis), any_dim(data.draw, a)
    joined, expected = torch.cat([a, b], dim), torch.cat([exact(a), exact(b)], dim)
    assert_rounded(joined, expected)
    if a.axis not in (None, dim % a.dim()):
        assert torch.equal(exact(joined), expected)
    assert torch.equal(torch.cat([a, a.clone()], dim).dequantize(), torch.cat([a.dequantize()] * 2, dim))


@given(tensors(), st.data())
def test_sum(x8, data):
    dim, slack = any_dim(data.draw, x8), 1e-6 * exact(x8).abs().sum().item()
    torch.testing.assert_close(x8.sum().double(), exact(x8).sum(), rtol=0, atol=slack)
    torch.testing.assert_close(x8.sum(dim, True, dtype=torch.float64), exact(x8).sum(dim, True), rtol=0, atol=slack)


@given(tensors(), st.sampled_from([0.0, -3.0, 1e-9, 1e9]), st.booleans())
def test_fill_is_honoured_at_any_size(x8, value, as_tensor):
    view = x8.transpose(0, -1)
    assert x8.fill_(torch.tensor(value) if as_tensor else value) is x8
    torch.testing.assert_close(view.dequantize(), torch.full(view.shape, value), rtol=1e-6, atol=0)
    assert not x8.zero_().dequantize().any()


@given(tensors(), st.sampled_from(["plain", "broadcast", "same form", "other form"]))
def test_copy(x8, kind):
    source = values(x8.shape[-1:] if kind == "broadcast" else x8.shape, 3, 50.0)
    if kind.endswith("form"):
        source = quantize(source, x8.fp8_data.dtype, axis=x8.axis if kind == "same form" else -1)
    x8.copy_(source)
    assert_rounded(x8, exact(source).expand(x8.shape))
    assert kind != "same form" or torch.equal(exact(x8), exact(source))
    assert torch.equal(torch.empty(x8.shape).copy_(x8), x8.dequantize())


@given(tensors((2, 3)), st.sampled_from([1e-3, 1.0, 1e3]), st.booleans(), st.booleans())
def test_index_put(x8, size, accumulate, in_fp8):
    before, index = exact(x8), torch.tensor([0])
    new = values((1, *x8.shape[1:]), 5, size * before.abs().max().item())
    new = quantize(new) if in_fp8 else new
    x8.index_put_((index,), new, accumulate)
    assert_rounded(x8, before.index_put((index,), exact(new), accumulate))
    untouched_and_normal = x8.fp8_data[1:].float().abs() > 2**-6
    assert torch.equal(exact(x8)[1:][untouched_and_normal], before[1:][untouched_and_normal])


def test_small_values_written_into_zeros_survive():
    cache = quantize(torch.zeros(4, 8))
    cache[torch.tensor([2])] = torch.full((1, 8), 3e-7)
    assert cache.dequantize()[2].tolist() == pytest.approx([3e-7] * 8, rel=2**-4)


def test_writing_to_a_part_is_honoured_if_it_has_its_own_scales_and_otherwise_refused():
    x = values((4, 8), 0)
    by_row, whole = quantize(x, axis=1), quantize(x)
    before = by_row.dequantize()
    by_row[1:3] = torch.full((2, 8), 1000.0)
    assert torch.equal(by_row.dequantize()[[0, 3]], before[[0, 3]])
    assert by_row.dequantize()[1:3].flatten().tolist() == pytest.approx([1000.0] * 16)
    for part in (whole[1:3], whole[0], by_row[:, :4], whole.split(2)[0].t()):
        with pytest.raises(UnsupportedOpError, match=r"fill_.*index_put_"):
            part.fill_(1000.0)
        part.clone().fill_(1000.0)
    assert torch.equal(whole.dequantize(), quantize(x).dequantize())


def operands(m, k, n, kinds, orders, device="cpu", dtype=torch.float32):
    made = []
    for shape, summed, kind, transposed in zip(((m, k), (k, n)), (1, 0), kinds, orders, strict=True):
        x = (values(shape[::-1], summed).t() if transposed else values(shape, summed)).to(device, dtype)
        options = {"tensor": {}, "row": {"axis": summed}, "e5m2": {"fp8_dtype": E5M2}}
        made.append(x if kind == "plain" else quantize(x, **options[kind]))
    return made


def assert_product(actual, expected, tolerance=1e-5):
    assert type(actual) is torch.Tensor and actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


KINDS = [("tensor", "tensor"), ("row", "row"), ("row", "tensor"), ("tensor", "row"), ("e5m2", "tensor")]
sizes, orders = st.sampled_from([1, 7, 16, 50]), st.tuples(st.booleans(), st.booleans())


@pytest.mark.parametrize("kinds", [*KINDS, ("plain", "row"), ("tensor", "plain")])
@few
@given(st.sampled_from([0, 1, 7, 32]), sizes, sizes, orders, st.booleans())
def test_gemms(kinds, m, k, n, order, inference):
    a, b = operands(m, k, n, kinds, order)
    bias, expected = values((n,), 9), exact(a) @ exact(b)
    with torch.inference_mode(inference):
        assert_product(torch.mm(a, b), expected)
        assert_product(a[None].expand(2, m, k) @ b, expected.expand(2, m, n))
        assert_product(torch.bmm(a[None], b[None]), expected[None])
        assert_product(a @ b[:, 0], expected[:, 0], 1e-4)
        assert_product(F.linear(a, b.t(), bias), expected + bias)
        assert_product(F.linear(a[None], b.t(), bias), expected[None] + bias)
        assert_product(torch.addmm(bias, a, b, beta=3, alpha=-0.5), 3 * bias.double() - expected / 2)
        assert_product(torch.addmm(expected.float(), a, b), 2 * expected)
        assert_product(torch.addmm(bias * torch.nan, a, b, beta=0), expected)
        if m:
            assert_product(a[0] @ b[:, 0], expected[0, 0], 1e-3)


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("shape", [(32, 64, 48), (7, 50, 21)])
def test_gemms_in_bfloat16_with_bias_and_float32_output(device, kinds, shape):
    a, b = operands(*shape, kinds, (False, shape[0] == 32), device, torch.bfloat16)
    bias, expected = 100 * values(shape[2:], 9).to(device, torch.bfloat16), exact(a) @ exact(b)
    y = torch.addmm(bias, a, b)
    assert y.dtype == torch.bfloat16
    assert_product(y, expected + bias, 5e-3)
    assert_product(a[1:] @ b[:, 1:], expected[1:, 1:], 5e-3)
    assert_product(torch.mm(a, b, out_dtype=torch.float32), expected, 1e-3)
    assert_product(torch.addmm(bias, a, b, out_dtype=torch.float32), expected + bias, 1e-3)
    assert_product(a.float() @ b.float(), expected, 1e-3)


def test_moving_writing_and_joining_on_a_device(device):
    x8 = quantize(values((5, 24), 0), axis=1)
    moved = x8.to(device, torch.bfloat16)
    assert (moved.dtype, moved.scale_inv.device.type, moved.scale_inv.dtype) == (
        torch.bfloat16,
        device.type,
        torch.float32,
    )
    assert torch.equal(exact(moved).cpu(), exact(x8))
    assert torch.equal(exact(quantize(values((5, 24), 0).to(device), axis=1)).cpu(), exact(x8))
    moved.index_put_((torch.tensor([1], device=device),), torch.full((1, 24), 64.0, device=device))
    assert_rounded(torch.cat([moved, moved.clone().fill_(2)], 1)[1], torch.tensor([64.0] * 24 + [2.0] * 24).to(device))


def test_transposing_flips_the_scaled_axis():
    x8 = quantize(values((4, 16), 0), axis=-1)
    assert (x8.axis, x8.scale_inv.shape, x8.t().axis, x8.t().scale_inv.shape) == (1, (4, 1), 0, (1, 4))


def test_no_op_reads_a_value_on_the_host():
    """A tensor on the meta device has no values to read."""
    a, b = (quantize(torch.empty(16, 16, device="meta"), axis=axis) for axis in (1, None))
    index = torch.zeros(1, dtype=torch.long, device="meta")
    for x8 in (a, b):
        x8.fill_(2).copy_(b).index_put_((index,), a[:1])
        assert torch.cat([x8, x8.clone()], 1).sum().is_meta and torch.addmm(b.sum(0), x8, b, alpha=2).is_meta


def test_infinity_is_not_turned_into_a_number():
    x = torch.ones(16, 16)
    x[3, 3] = torch.inf
    assert (quantize(x) @ quantize(torch.ones(16, 16))).isnan().all()
    assert quantize(x, axis=1).dequantize().isnan().any(1).tolist() == [row == 3 for row in range(16)]


def test_gradients_pass_straight_through():
    x, w = values((8, 16), 0).requires_grad_(), values((4, 16), 1).requires_grad_()
    x8, w8, dy = quantize(x, axis=1), quantize(w), values((8, 4), 2)
    F.linear(x8, w8).backward(dy)
    assert_product(x.grad, dy.double() @ exact(w8))
    assert_product(w.grad, dy.double().t() @ exact(x8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + 1, r"aten\.add.*dequantize"),
        (lambda x: x.relu_(), r"aten\.relu_.*dequantize"),
        (lambda x: x.double(), r"_to_copy.*float64"),
        (lambda x: x.t() @ x.t(), r"aten\.mm.*left operand.*axis=-1"),
        (lambda x: x @ x, r"aten\.mm.*right operand.*axis=-2"),
        (lambda x: x.as_strided([4], [5]), "as_strided"),
        (lambda x: x[:, 0], "select.*slice"),
        (lambda x: F.pad(x, (1, 1), value=2.0), "constant_pad_nd"),
        (lambda x: torch.cat([x, x.t()]), r"aten\.cat"),
        (lambda x: torch.cat([torch.ones(4, 4), x]), r"aten\.cat"),
        (lambda x: quantize(x, E5M2) @ quantize(x, E5M2), "E5M2 by E5M2"),
    ],
)
def test_refusals_name_the_op_and_the_remedy(call, message):
    with pytest.raises(UnsupportedOpError, match=message):
        call(quantize(values((4, 4), 0), axis=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: quantize(x.long()),
        lambda x: quantize(x.numpy()),
        lambda x: quantize(x.to_sparse()),
        lambda x: quantize(x, torch.float16),
        lambda x: quantize(x, axis=2),
        lambda x: quantize(x, axis=True),
        lambda x: quantize(x, fast_accum="yes"),
        lambda x: quantize(x).dequantize(torch.int8),
        lambda x: quantize(x) @ quantize(x),
        lambda x: Float8Tensor(x, x.sum()),
        lambda x: Float8Tensor(x.to(E4M3), x[0]),
        lambda x: Float8Tensor(x.to(E4M3), 1.0),
    ],
)
def test_bad_input(call):
    with pytest.raises(fp8.InputError):
        call(torch.ones(2, 3))


@pytest.mark.parametrize(("shape", "axis"), [((), None), ((0, 4), None), ((0, 4), 0), ((0, 4), 1), ((3, 0), None)])
def test_scalars_and_empty_tensors(shape, axis):
    x = torch.full(shape, 3.0)
    torch.testing.assert_close(quantize(x, axis=axis).dequantize(), x)


def test_the_table_refuses_duplicates_and_the_docs_list_it():
    before = dict(table.HANDLERS)
    with pytest.raises(fp8.StateError, match=r"aten\.mm\.default"):
        table.implements(aten.relu.default, aten.mm.default)(print)
    assert before == table.HANDLERS
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text().partition("## Float8Tensor")[2]))
    assert {
        op.overloadpacket.__name__ for op in before if getattr(op, "namespace", "fp8autocast") != "fp8autocast"
    } <= documented


def test_fast_accumulation_needs_both_operands():
    class Flags(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if Float8Tensor in types:
                return NotImplemented
            if op.namespace == "fp8autocast":
                seen.append(args[-1])
            return op(*args, **(kwargs or {}))

    seen, (fast, slow) = [], (quantize(torch.ones(16, 16), fast_accum=flag) for flag in (True, False))
    with Flags():
        _ = fast @ fast.t(), fast @ slow
    assert seen == [True, False]


@pytest.mark.parametrize("axis", [None, 0])
def test_saving_and_copying(axis):
    x8, file = quantize(values((4, 6), 0).bfloat16(), E5M2, axis=axis).t(), io.BytesIO()
    torch.save({"x": x8}, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=True)["x"], copy.deepcopy(x8)):
        assert (type(twin), twin.dtype, twin.axis) == (Float8Tensor, torch.bfloat16, x8.axis)
        assert torch.equal(exact(twin), exact(x8))
        assert not torch.equal(exact(twin.fill_(1)), exact(x8))


@pytest.mark.parametrize("axis", [None, -1])
def test_compiled(device, axis):
    def function(x, w8):
        x8 = quantize(x, axis=axis)
        return F.linear(x8.view(-1, 32), w8) + x8.dequantize().flatten(0, 1)[:, :16], quantize(x.detach(), axis=axis)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for seed in range(2):
        x, w8 = (
            values((2, 8, 32), seed).to(device).requires_grad_(),
            quantize(values((16, 32), seed).to(device), axis=axis),
        )
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            (y, x8), (expected, expected8) = compiled(x, w8), function(x, w8)
        assert_product(y, expected.double())
        assert torch.equal(exact(x8), exact(expected8))
        assert_product(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0].double())
