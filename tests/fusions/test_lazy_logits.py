"""Under `fuse_loss=None` the loss is fused, and whoever reads the logits still gets them."""

import copy

import pytest
import torch
from torch.nn import functional as F

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from tests.support.chats import chats, decoder, largest_error
from tests.support.zoo import gradients

READERS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "get": lambda output: output.get("logits"),
    "position": lambda output: output[1],
    "slice": lambda output: output[1:][0],
    "tuple": lambda output: output.to_tuple()[1],
    "values": lambda output: [*output.values()][1] * 1,
    "items": lambda output: F.relu(dict(output.items())["logits"]),
    "copy": lambda output: copy.copy(output).logits,
}


def pair(**changes):
    return [always_fp8(decoder(**changes), "rowwise", fuse_loss=one, unpad=False) for one in (None, False)]


@pytest.mark.parametrize("reader", READERS)
def test_a_loss_that_reads_the_logits_gets_their_gradient(reader):
    results = []
    for model in pair():
        logits = READERS[reader](model(**chats()))
        assert type(logits) is torch.Tensor
        logits.square().mean().backward()
        results.append({"logits": logits.detach()} | gradients(model))
    assert largest_error(*results) < 1e-5


def test_it_is_fused_until_something_reads_them():
    model, plain = pair()
    output = model(**chats())
    assert fp8.summary(model).features["fuse_loss"] == "on"
    assert output.loss.item() == pytest.approx(plain(**chats()).loss.item(), rel=1e-5)
    output.logits.argmax(-1)
    assert fp8.summary(model).features["fuse_loss"] == "off: something reads the logits"


def test_logits_that_are_read_after_a_step_are_those_of_the_call():
    found = []
    for model in pair(kind="Gemma2", final_logit_softcapping=1.0):
        output = model(**chats())
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        found.append(output.logits.detach())
    torch.testing.assert_close(*found)


def test_a_hook_on_the_head_gets_them():
    model, seen = pair()[0], []
    model.lm_head.register_forward_hook(lambda _, args, y: seen.append(y.shape))
    model(**chats()).loss.backward()
    assert seen == [(3, 23, 96)] and "hook" in fp8.summary(model).features["fuse_loss"]


def test_logits_from_items_are_compared_by_value():
    lazy, plain = (dict(model(**chats()).items())["logits"] for model in pair())
    value = plain[0, 0, 0].item()
    assert torch.equal(lazy == value, plain == value) and torch.equal(lazy != value, plain != value)
