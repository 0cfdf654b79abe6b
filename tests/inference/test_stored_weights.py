"""A frozen weight as others see it: its values, changes to it, and the gradient that passes through it."""

import copy
import io

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.inference.experts import freeze_experts
from fp8autocast.inference.linear import freeze
from fp8autocast.inference.thawing import thaw_on_load
from fp8autocast.tensor.encoding import encode_as
from tests.support.experts import FAMILIES, experts, routed
from tests.support.language_models import frozen, llama, tokens
from tests.support.zoo import error

every_scheme = pytest.mark.parametrize("scheme", ["static", "rowwise", "blockwise"])


def frozen_layer(scheme, device="cpu", dtype=torch.float32, shape=(272, 400)):
    layer = nn.Linear(*shape).to(device, dtype)
    with torch.no_grad():
        layer.weight[:128] *= 20
    if scheme == "static":
        return frozen(layer, scheme, 2 * torch.randn(64, shape[0]).to(device, dtype))
    freeze(layer, encode_as(layer.weight, scheme), True)
    return layer


def by_numpy(layer):
    state = layer.state_dict()
    data = state["weight"].view(torch.uint8).cpu().numpy().view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    scale = state["weight_scale"].double().cpu().numpy()
    if layer.scheme == "blockwise":
        scale = np.kron(scale, np.ones((128, 128)))[: data.shape[0], : data.shape[1]]
    return torch.from_numpy(data * scale).to(layer.weight.device)


@every_scheme
def test_the_weight_has_the_real_values_in_the_models_type(scheme):
    layer = frozen_layer(scheme)
    assert layer.weight.dtype == torch.float32 and layer.weight.shape == (400, 272)
    for read in (layer.weight, layer.weight.data, layer.weight.t().t(), torch.tensor(layer.weight.numpy())):
        assert error(read, by_numpy(layer)) < 1e-6
    assert error(copy.deepcopy(layer.weight)[3], by_numpy(layer)[3]) < 1e-6
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="data pointer"):
        int(layer.weight.data_ptr())


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_and_input_gradient_against_float64(scheme, dtype, device):
    layer, x = frozen_layer(scheme, device, dtype), torch.randn(3, 24, 272).to(device, dtype).requires_grad_()
    y, dy = layer(x), torch.randn(3, 24, 400).to(device, dtype)
    dy[0] *= 1e-6
    y.backward(dy)
    assert error(y, x.double() @ by_numpy(layer).T + layer.bias.double()) < 0.035
    for got, exact in zip(x.grad, dy.double() @ by_numpy(layer), strict=True):
        assert 1e-3 < error(got, exact) < 0.05


@every_scheme
def test_a_change_smaller_than_the_rounding_is_kept_on_average(scheme, device):
    layer = frozen_layer(scheme, device)
    before = by_numpy(layer)
    change = (0.01 * before.abs() * torch.randn_like(before)).float()
    layer.weight.data += change
    assert 0.9 < ((by_numpy(layer) - before) * change).sum() / change.square().sum() < 1.1


@every_scheme
@pytest.mark.parametrize("factor", [1, 64, 2.0**-20])
def test_new_values_bring_their_scales(scheme, factor):
    layer = frozen_layer(scheme)
    values = by_numpy(layer) * factor
    layer.weight = nn.Parameter(layer.weight * factor)
    assert error(by_numpy(layer), values) < 1e-6


def test_a_static_layers_siblings_stay_right_when_it_outgrows_their_scale():
    model, ids = frozen(llama(), "static", tokens()), tokens()
    attention = model.model.layers[0].self_attn
    expected = [by_numpy(attention.q_proj), by_numpy(attention.v_proj) * 8]
    attention.v_proj.weight.mul_(8)
    assert error(by_numpy(attention.q_proj), expected[0]) < 1e-3
    assert error(by_numpy(attention.v_proj), expected[1]) < 1e-3
    fused = model(ids).logits
    attention.q_proj.fuse = False
    assert error(fused, model(ids).logits) < 1e-5


def test_a_change_that_cannot_be_stored_changes_nothing():
    layer = frozen_layer("rowwise")
    before = by_numpy(layer)
    with pytest.raises(fp8.StateError, match="view"):
        layer.weight[0].zero_()
    with pytest.raises(fp8.InputError, match="not finite"):
        layer.weight.div_(0)
    with pytest.raises(fp8.InputError, match="shape"):
        layer.weight = torch.ones(3, 3)
    assert torch.equal(by_numpy(layer), before)


def frozen_experts(module, scheme):
    module, turn = copy.deepcopy(module), torch.Tensor.mT.__get__ if module.is_transposed else torch.Tensor.detach
    names = [name for name, one in module.named_parameters() if one.dim() == 3]
    freeze_experts(module, {name: encode_as(turn(getattr(module, name)), scheme) for name in names}, True)
    return module


def input_gradients(module, x, indices, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = module(x, indices, weights)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return y, x.grad, weights.grad


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", ["rowwise", "blockwise"])
def test_frozen_experts_against_transformers_loop_in_float64(family, scheme, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    plain = experts(family, width=256, hidden=384, device=device, dtype=dtype)
    x, indices, weights = routed(width=256, device=device, dtype=dtype)
    ours = frozen_experts(plain, scheme)
    assert 1e-3 < error(ours.down_proj, plain.down_proj) < 0.03
    with torch.no_grad():
        for name in ours.encoded():
            getattr(plain, name).copy_(getattr(ours, name))
        y = ours(x, indices, weights)
    exact = input_gradients(plain.double(), x.double(), indices, weights.double())
    assert error(y, exact[0]) < 0.06
    for got, expected in zip(input_gradients(ours, x, indices, weights), exact, strict=True):
        assert error(got, expected) < 0.09
    assert sum(one.nbytes for one in ours.state_dict().values()) < 1.1 * sum(one.numel() for one in ours.parameters())


def test_frozen_experts_survive_pickling_casting_and_compiling():
    module, inputs = frozen_experts(experts(), "rowwise"), routed()
    expected, file = module(*inputs), io.BytesIO()
    torch.save(module.half().float(), file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(torch.compile(again, fullgraph=True, backend="aot_eager")(*inputs), expected)


def test_a_state_dict_with_experts_in_high_precision_loads_and_computes_the_same():
    old = nn.ModuleList([frozen_layer("rowwise"), experts("GptOss")])
    new, inputs = nn.ModuleList([frozen_layer("rowwise"), frozen_experts(experts("GptOss"), "rowwise")]), routed()
    thaw_on_load(new)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new[1](*inputs), old[1](*inputs))


@pytest.mark.parametrize("scheme", ["static", "rowwise"])
def test_offloaded_weights_compute_the_same(scheme):
    model, ids = frozen(llama(), scheme, tokens()), tokens()
    expected = model(ids).logits
    offloaded = pytest.importorskip("accelerate").cpu_offload(model, "cpu", offload_buffers=True)
    assert error(offloaded(ids).logits, expected) < 1e-5


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("converted", [False, True])
def test_a_state_dict_with_frozen_experts_freezes_those_that_were_skipped(kind, converted):
    source, target = (llama(kind, num_local_experts=4, num_experts_per_tok=2) for _ in range(2))
    fp8.quantize_model_fp8(source)
    fp8.quantize_model_fp8(fp8.convert(target) if converted else target, skip="experts")
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(tokens()).logits, source(tokens()).logits)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_a_converted_model_refuses_fp8_weights_whose_scales_it_would_drop(suffix):
    state = frozen(llama("Mixtral"), "rowwise", None).state_dict()
    state = {name.replace("_scale", suffix): one for name, one in state.items()}
    model = fp8.convert(llama("Mixtral"))
    before = {name: one.clone() for name, one in model.state_dict().items() if name + suffix in state}
    with pytest.raises(RuntimeError, match=r"(?s)q_proj.weight is .* would drop.*experts.gate_up_proj is"):
        model.load_state_dict(state, strict=False)
    assert before and all(torch.equal(one, model.state_dict()[name]) for name, one in before.items())
