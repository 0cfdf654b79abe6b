"""Shared by the tests of the integrations."""

import contextlib
import unittest

import numpy as np
import torch
from torch import nn

from fp8autocast.saving import meta_of


def mlp(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def batch(step, rank=0):
    """Shrinks from step to step, so that a lost history changes the scales."""
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(100 * rank + step)) * (1 + rank) * 0.8**step


def casts(model):
    """How often the first FP8 layer has cast its input."""
    return int(next(iter(meta_of(model).values()))["scaling_fwd"]["casts"][0])


def same_weights(one, other):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(one.parameters(), other.parameters(), strict=True))


def assert_same_run(one, other, fields=("scale", "amax_history")):
    assert same_weights(one, other)
    for ours, theirs in zip(meta_of(one).values(), meta_of(other).values(), strict=True):
        for direction in ours:
            for field in fields:
                np.testing.assert_array_equal(ours[direction][field], theirs[direction][field])


def titan_debug_model(*converters):
    """torchtitan 0.3's spec, cut to two layers and with an attention that has a backward pass on the CPU."""
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3 import model_registry

    ScaledDotProductAttention.sdpa_backends = [torch.nn.attention.SDPBackend.MATH]
    spec = model_registry("debugmodel", converters=list(converters))
    del spec.model.layers[2:]
    for layer in spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return spec


def token_loss(model, step, rank=0):
    tokens = torch.randint(32, (2, 17), generator=torch.Generator().manual_seed(100 * rank + step))
    logits = model(tokens[:, :-1])
    logits = logits.full_tensor() if hasattr(logits, "full_tensor") else logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def titan_train(model, checkpoint=None, folder="", rank=0):
    """Up to step 4 with torchtitan 0.3's optimizer and checkpoint manager; saves step 2. Returns the losses."""
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw

    config = default_adamw(lr=1e-3)
    config.implementation = "for-loop"
    optimizers, progress, losses = config.build(model_parts=[model]), Progress(), []
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=4)
    manager = (checkpoint or CheckpointManager.Config()).build(
        dataloader=Progress(),
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        states={"train_state": progress},
        sd_adapter=None,
        base_folder=str(folder),
    )
    manager.load()
    while progress.step < 4:
        progress.step += 1
        (loss := token_loss(model, progress.step, rank)).backward()
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()
        losses.append(loss.item())
        if progress.step == 2:
            manager.save(2)
    manager.close()
    return losses


@contextlib.contextmanager
def logs(text):
    with unittest.TestCase().assertLogs("fp8autocast") as found:
        yield
    assert any(text in line for line in found.output), found.output
