"""A weight gradient is added in place only where that changes nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from tests.support.zoo import batches, error, gradients, loss_of, net


class MatrixAdditions(TorchDispatchMode):
    """Counts autograd's own accumulations."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.add_.Tensor and args[0].dim() == 2 and args[0].shape[0] >= 128
        return op(*args, **(kwargs or {}))


def forward(model, x, recipe="delayed"):
    with fp8.fp8_autocast(recipe):
        return loss_of(model(x))


@pytest.mark.parametrize("recipe, additions", [("delayed", 0), ("tensorwise", 0), ("rowwise", 8)])
@pytest.mark.parametrize("options", [{}, {"large": True, "bias": True}, {"fuse": False}], ids=str)
def test_the_total_is_the_sum_of_the_parts(device, options, recipe, additions):
    (model, other), data, parts = [net(device, layers=1, **options) for _ in range(2)], batches(device)[:3], []
    for x in data:
        loss = forward(model, x, recipe)
        with MatrixAdditions() as seen:
            loss.backward()
        parts.append(torch.autograd.grad(forward(other, x, recipe), list(other.parameters())))
    assert seen.count == additions
    assert max(error(got, sum(own)) for got, *own in zip(gradients(model).values(), *parts, strict=True)) < 1e-6


WATCHERS = {
    "tensor hook": lambda weight, seen: weight.register_hook(seen.append),
    "after accumulation": lambda weight, seen: weight.register_post_accumulate_grad_hook(seen.append),
    "node hook": lambda weight, seen: torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(seen.extend),
    "node post-hook": lambda weight, seen: torch.autograd.graph.get_gradient_edge(weight).node.register_hook(
        lambda _, given: seen.extend(given)
    ),
}


@pytest.mark.parametrize("name", WATCHERS)
@pytest.mark.parametrize("layer", ["stem", "layers.0.mixer.b", "layers.0.ffn.w3", "layers.0.ffn.w2"])
def test_a_hook_still_gets_the_gradient(device, layer, name):
    model, seen, x = net(device, layers=1), [], batches(device)[0]
    forward(model, x).backward()
    loss, weight = forward(model, x), model.get_submodule(layer).weight
    WATCHERS[name](weight, seen)
    loss.backward()
    assert len(seen) == 1 and seen[0].shape == weight.shape


def test_gradients_that_the_user_has_replaced_or_did_not_ask_for(device):
    model, x = net(device, layers=1), batches(device)[0]
    forward(model, x, "tensorwise").backward()
    once = {name: grad.clone() for name, grad in gradients(model).items()}
    torch.autograd.grad(forward(model, x, "tensorwise"), list(model.parameters()))
    forward(model, x, "tensorwise").backward(inputs=[model.layers[0].first.weight])
    assert torch.equal(model.layers[0].ffn.w1.weight.grad, once["layers.0.ffn.w1.weight"])
    for name, weight in model.named_parameters():
        weight.grad = None if "mixer.b" in name else once[name].t().clone().t() if "w2" in name else once[name].clone()
    model.layers[0].ffn.w3.requires_grad_(False)
    forward(model, x, "tensorwise").backward()
    for name, grad in gradients(model).items():
        assert error(grad, once[name] * (1 if "mixer.b" in name or "w3" in name else 2)) < 1e-6, name


def test_a_hook_on_the_layers_own_node_gets_the_weights_gradient(device):
    layer, seen = fp8.Linear(32, 32, bias=False, device=device), []
    for _ in range(2):
        with fp8.fp8_autocast():
            y = layer(torch.randn(16, 32, device=device))
        y.grad_fn.register_hook(lambda grads, _: seen.extend(one for one in grads if one is not None))
        y.sum().backward()
    assert [one.shape for one in seen] == [layer.weight.shape] * 2


def test_a_weight_that_is_frozen_before_backward_keeps_its_gradient(device):
    model, x = net(device, layers=1), batches(device)[0]
    forward(model, x).backward()
    before, loss = {name: grad.clone() for name, grad in gradients(model).items()}, forward(model, x)
    model.requires_grad_(False)
    loss.backward()
    torch.testing.assert_close(gradients(model), before, rtol=0, atol=0)
