"""Liger's patches beside our conversion, in either order."""

import pytest

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from tests.support.integrations import casts
from tests.support.zoo import error

pytest.importorskip("accelerate")
liger = pytest.importorskip("liger_kernel.transformers")
from transformers.models.llama import modeling_llama  # noqa: E402

from tests.support.trainer import TOKENS, llama  # noqa: E402

ORDERS = pytest.mark.parametrize("order", ["classes first", "instance first", "ours first"])


@pytest.fixture(autouse=True)
def undo_their_patches(monkeypatch):
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)


def with_both(order, **options):
    if order == "classes first":
        liger.apply_liger_kernel_to_llama()
    model = llama()
    if order == "instance first":
        liger.apply_liger_kernel_to_llama(model=model)
    always_fp8(fp8.convert(model, **options))
    if order == "ours first":  # as under the Trainer's use_liger_kernel
        liger.apply_liger_kernel_to_llama(model=model)
    return model


@ORDERS
def test_the_summary_says_who_has_which_module(order):
    found = fp8.summary(with_both(order, fuse_loss=order == "ours first"))
    inner = ["layers.0.mlp", "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    assert found.patched == dict.fromkeys(["", *(f"model.{name}" for name in inner)], "Liger")
    assert sum(layer.fp8 for layer in found.layers) == 7 and "model.layers.0.self_attn" in found.fused
    assert not [
        how for how in found.fused.values() if any(word in how for word in ("RMSNorm +", "SwiGLU", "loss", "residual"))
    ]
    assert "Liger" in str(found)


@pytest.mark.gpu
@ORDERS
def test_loss_and_gradients_are_those_without_liger(order):
    def step(model):
        tokens = TOKENS[:2].cuda()
        (loss := model.cuda()(tokens, labels=tokens).loss).backward()
        return loss.item(), [weight.grad for weight in model.parameters()]

    (_, exact), (expected, rounded) = step(llama()), step(always_fp8(llama()))
    loss, grads = step(model := with_both(order))
    assert casts(model) == 1 and loss == pytest.approx(expected, rel=1e-3)
    for ours, without, truth in zip(grads, rounded, exact, strict=True):
        assert error(ours, truth) < 1.5 * error(without, truth) + 0.01
