"""Shapes, types and devices, what backward keeps, and the life of a model's state."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.layer_steps import (
    assert_accurate,
    assert_same,
    backward_state,
    exact,
    forward_state,
    input_history,
    peaked,
    state_of,
    step,
    two_layers,
)
from tests.support.zoo import Gated, error

DTYPES = torch.float32, torch.bfloat16, torch.float16


def check_step(layer, x, grad):
    assert_accurate(step(layer, x, grad), exact(layer, x, grad))
    assert forward_state(layer)["amax_history"][-1].tolist() == [
        x.abs().max().item(),
        layer.weight.abs().max().item(),
        0,
    ]
    assert backward_state(layer)["amax_history"][0, 0] == grad.abs().max().item()
    sums = grad.double().reshape(-1, layer.out_features).sum(0)
    assert error(layer.bias.grad, sums) < 2 * torch.finfo(x.dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 7, 17])
@pytest.mark.parametrize(("inputs", "outputs"), [(712, 50), (50, 712), (64, 48)])
def test_any_size(device, dtype, tokens, inputs, outputs):
    layer = fp8.Linear(inputs, outputs, device=device, dtype=dtype)
    check_step(layer, torch.randn(tokens, inputs).to(layer.weight), torch.randn(tokens, outputs).to(layer.weight))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("leading", [(0,), (3, 0)])
@pytest.mark.parametrize("width", [50, 64])
def test_no_tokens(device, dtype, leading, width):
    layer = fp8.Linear(width, width, device=device, dtype=dtype)
    y, dx, dw = step(layer, layer.weight.new_empty(*leading, width))
    assert y.shape == dx.shape == (*leading, width) and dw.shape == (width, width)
    assert not dw.any() and not layer.bias.grad.any() and input_history(layer) == []


@pytest.mark.parametrize("leading", [(), (5,), (2, 5), (2, 3, 5)])
def test_one_to_four_dimensions(device, leading):
    layer = fp8.Linear(64, 50, device=device)
    check_step(layer, torch.randn(*leading, 64, device=device), torch.randn(*leading, 50, device=device))


VIEWS = {
    "transposed": lambda base: base[:64, :18].t(),
    "strided": lambda base: base[:36:2, ::2],
    "unaligned": lambda base: base[1:19, 1:65],
    "offset": lambda base: base.flatten()[1 : 1 + 18 * 64].view(18, 64),
    "expanded": lambda base: base[:1, :64].expand(18, 64),
    "permuted": lambda base: base[:18, :64].unflatten(0, (3, 6)).transpose(0, 1),
}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("view", VIEWS)
def test_strides_change_nothing(device, dtype, view):
    layer = fp8.Linear(64, 64, device=device, dtype=dtype)
    twin = copy.deepcopy(layer)
    x, grad = (VIEWS[view](torch.randn(64, 128).to(layer.weight)) for _ in range(2))
    for got, want in zip(step(layer, x, grad), step(twin, x.clone().contiguous(), grad.contiguous()), strict=True):
        assert torch.equal(got, want)
    assert_same(state_of(layer), state_of(twin))


@pytest.mark.parametrize("shape", [(16, 16), (2, 8, 16), (16,)])
def test_the_output_can_be_changed_in_place(device, shape):
    layer, x = fp8.Linear(16, 16, device=device), peaked(1, device, shape).requires_grad_()
    with fp8.fp8_autocast():
        y = layer(x).relu_()
    y.sum().backward()
    assert error(x.grad, exact(layer, x, y > 0).dx) < 0.09


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(4, 15), r"\(4, 15\).*16"),
        (torch.ones(()), "last dimension"),
        (torch.ones(4, 16, dtype=torch.int64), "int64"),
        (torch.ones(4, 16, dtype=torch.float64), "float64"),
        (torch.ones(4, 16, dtype=torch.bfloat16), "torch.autocast"),
    ],
)
def test_wrong_inputs_are_named(device, x, message):
    layer = fp8.Linear(16, 16, device=device)
    with pytest.raises(fp8.InputError, match=message), fp8.fp8_autocast():
        layer(x.to(device))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("lowered_input", [True, False])
def test_float32_weights_under_autocast(device, dtype, bias, lowered_input):
    layer = fp8.Linear(64, 48, bias, device=device)
    x = torch.randn(32, 64).to(device, dtype if lowered_input else torch.float32).requires_grad_()
    grad = torch.randn(32, 48).to(device, dtype)
    with torch.autocast(device.type, dtype), fp8.fp8_autocast():
        y = layer(x)
    y.backward(grad)
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (dtype, x.dtype, torch.float32)
    assert not torch.equal(layer.weight.grad, layer.weight.grad.to(dtype).float())
    assert_accurate((y, x.grad, layer.weight.grad), exact(layer, x, grad))


@pytest.mark.parametrize("guard", [True, False])
def test_grad_scaler_skips_the_step_that_overflows(device, guard):
    layer, x = fp8.Linear(16, 16, bias=False, device=device), peaked(1, device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(device.type, 2.0**16)
    moved = []
    for _ in range(2):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16), fp8.fp8_autocast(fp8.DelayedScaling(guard=guard)):
            loss = layer(x).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(layer.weight, before))
    assert moved == [False, True] and scaler.get_scale() == 2**15
    assert error(layer.weight.grad, x.sum(0).expand(16, 16)) < 0.09


def saved_matrices(model, x):
    saved = []
    watching = torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one)
    with watching, fp8.fp8_autocast():
        y = model(x)
    return y, sorted((one.numel(), one.element_size()) for one in saved if one.numel() > 4)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("for_input", [True, False])
@pytest.mark.parametrize("for_weight", [True, False])
def test_backward_keeps_only_the_fp8_operands_that_it_needs(device, dtype, for_input, for_weight):
    layer = fp8.Linear(64, 48, device=device, dtype=dtype)
    layer.weight.requires_grad_(for_weight)
    x = torch.randn(32, 64).to(layer.weight).requires_grad_(for_input)
    y, saved = saved_matrices(layer, x)
    assert saved == [(32 * 64, 1)] * for_weight + [(48 * 64, 1)] * for_input
    y.sum().backward()
    assert (x.grad is not None, layer.weight.grad is not None) == (for_input, for_weight)
    assert layer.bias.grad.tolist() == [32] * 48


def test_backward_does_not_keep_the_input_alive(device):
    layer, x = fp8.Linear(16, 16, device=device), peaked(1, device).requires_grad_() + 1
    storage = weakref.ref(x.untyped_storage())
    with fp8.fp8_autocast():
        y = layer(x)
    del x
    assert storage() is None and y.requires_grad


def test_a_retained_graph_gives_the_same_gradient_again(device):
    layer, grad = fp8.Linear(16, 16, device=device), peaked(1, device)
    with fp8.fp8_autocast():
        y = layer(peaked(1, device))
    first, second = (torch.autograd.grad(y, layer.weight, grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def trained(device):
    model = two_layers(device)
    for amax in (2.001, 8.001):  # neither is a 16-bit number
        step(model, peaked(amax, device))
    return model


@pytest.mark.parametrize("move", [nn.Module.half, nn.Module.bfloat16, nn.Module.cpu, lambda one: one.double().float()])
def test_state_stays_float32_and_follows_the_weights(device, move):
    model = trained(device)
    before = state_of(model)
    weight = move(model)[0].weight
    assert_same(state_of(model), before)
    scale = model[0].fp8_meta["scaling_fwd"].scale
    assert (scale.dtype, scale.device) == (torch.float32, weight.device)
    step(model, peaked(16, "cpu").to(weight))
    assert input_history(model[0]) == pytest.approx([2.001, 8.001, 16])


@pytest.mark.gpu
def test_a_model_trained_on_the_cpu_goes_on_on_the_gpu():
    model = trained("cpu").cuda()
    step(model, peaked(16, "cuda"))
    assert model[0].fp8_meta["scaling_bwd"].scale.is_cuda
    assert input_history(model[0]) == pytest.approx([2.001, 8.001, 16])


def pickled(model, **options):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_are_equal_and_independent(device, duplicate):
    model, x = trained(device), peaked(32, device)
    before, twin = state_of(model), duplicate(model)
    assert_same(state_of(twin), before)
    y = step(twin, x).y
    assert_same(state_of(model), before)
    assert torch.equal(step(model, x).y, y)
    assert_same(state_of(twin), state_of(model))


def test_a_pickle_loads_onto_another_device_after_a_recipe_with_a_lambda(device):
    model = two_layers(device)
    step(model, peaked(2, device), recipe=fp8.DelayedScaling(amax_compute_algo=lambda history: history.amax(0)))
    twin = pickled(model, map_location="cpu")
    step(twin, peaked(8, "cpu"))
    assert input_history(twin[0]) == [2, 8]


@pytest.mark.parametrize("route", ["to_empty", "assign"])
def test_a_model_built_on_the_meta_device_trains(device, route):
    with torch.device("meta"):
        model = two_layers("meta")
    weights = two_layers(device).state_dict()
    if route == "to_empty":
        model.to_empty(device=device)
    model.load_state_dict(weights, assign=route == "assign")
    optimizer, x, losses = torch.optim.Adam(model.parameters(), 0.02), peaked(1, device), []
    for _ in range(20):
        optimizer.zero_grad()
        with fp8.fp8_autocast():
            losses.append((model(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4 and input_history(model[0]) == [1] * 20


@pytest.mark.parametrize("bias", [True, False])
def test_double_backward_is_refused(device, bias):
    layer, x = fp8.Linear(16, 16, bias, device=device), peaked(1, device).requires_grad_()
    with fp8.fp8_autocast():
        loss = layer(x).square().sum()
    with pytest.raises(fp8.StateError, match="second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_data_parallel_on_one_device_is_right(device):
    model, x = two_layers(device), peaked(8, device)
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("nn.DataParallel would move the model to the GPU")
    want = step(copy.deepcopy(model), x).y
    assert torch.equal(step(nn.DataParallel(model, [0]), x).y, want) and input_history(model[0]) == [8]


def test_data_parallel_replicas_are_refused():
    # What nn.DataParallel calls on each module once it has two GPUs.
    with pytest.raises(fp8.StateError, match="DistributedDataParallel"), fp8.fp8_autocast():
        fp8.Linear(16, 16)._replicate_for_data_parallel()


def test_a_deleted_model_frees_its_state_and_kept_weights(device):
    model = two_layers(device)
    step(model, peaked(1, device), is_first_microbatch=True)
    meta = model[0].fp8_meta["scaling_fwd"]
    tensors = meta.scale, meta.amax_history, *model[0]._fp8.scales.alone.cache.buffers, model[0].weight
    storages = [weakref.ref(one.untyped_storage()) for one in tensors]
    del meta, tensors
    assert all(one() is not None for one in storages)
    del model
    gc.collect()
    assert [one() for one in storages] == [None] * len(storages)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_forward_mode_derivatives_are_refused(device, mode):
    layer, x = fp8.Linear(16, 16, device=device).requires_grad_(False), torch.randn(4, 16, device=device)
    with pytest.raises(fp8.StateError, match="forward-mode"), mode(), fp8.fp8_autocast():
        torch.func.jvp(layer, (x,), (x,))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap, torch.func.jacfwd])
def test_torch_func_is_refused_by_name(transform):
    model = two_layers()
    with pytest.raises(fp8.StateError, match=r"torch\.func"), fp8.fp8_autocast():
        transform(lambda x: model(x).sum())(torch.ones(4, 16))
    assert transform(lambda x: model(x).sum())(torch.ones(4, 16)).isfinite().all()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_refused_by_name():
    with pytest.raises(fp8.StateError, match=r"torch\.compile"):
        torch.jit.script(two_layers())


@pytest.mark.parametrize("order", ["hooks first", "convert first"])
def test_accelerates_hooks_can_come_and_go(order):
    accelerate = pytest.importorskip("accelerate")
    model, x = Gated(32, 64), torch.randn(8, 32)
    exact = model(x)
    accelerate.cpu_offload(fp8.convert(model) if order == "convert first" else model, "cpu")
    accelerate.hooks.remove_hook_from_submodules(model)
    for change in (fp8.convert, fp8.quantize_model_fp8):
        change(model)
        with fp8.fp8_autocast():
            assert 1e-3 < error(model(x), exact) < 0.1
        assert fp8.summary(model).coverage == 1 and fp8.summary(model).fused
