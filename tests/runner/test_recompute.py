"""`recompute="if_needed"`, and the memory that it and the graphs may take."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from fp8autocast.runtime import memory
from tests.support.chats import chats, decoder, fit
from tests.support.graphs import replays, runner_of
from tests.support.language_models import with_lora
from tests.support.zoo import assert_same

LAYERS = 8


class Allocator(TorchDispatchMode):
    """Keeps the statistics for the CPU that torch keeps for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen, self.allocated, self.peak, self.ever = weakref.WeakSet(), 0, 0, 0

    def add(self, size):
        self.allocated += size
        self.peak, self.ever = max(self.peak, self.allocated), self.ever + max(size, 0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in [one.untyped_storage() for one in tree_leaves(result) if torch.is_tensor(one)]:
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result


def model_with_checkpoints(lora=False, reentrant=False, device="cpu", **sizes):
    model = decoder(device=device, dtype=torch.bfloat16, num_hidden_layers=LAYERS, **sizes)
    model = with_lora(model, lora_dropout=0.1) if lora else model
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def run_within(monkeypatch, capacity, recompute, **options):
    """Returns the model, how many layers it kept for a short and for a long batch, and the peak."""
    kept = []
    monkeypatch.setattr(memory, "usage", lambda _: memory.Usage(counts.allocated, counts.peak, counts.ever))
    monkeypatch.setattr(memory, "capacity", lambda _: capacity)
    with Allocator() as counts:
        model = fp8.convert(model_with_checkpoints(**options), recompute=recompute, unpad=True)
        for seed, length in enumerate([300, 300, 20, 20, 300]):
            fit(model, [chats((length, 9), seed=seed)])
            kept.append(runner_of(model).kept)
    return model, kept[3:], counts.peak


@pytest.mark.parametrize(("lora", "reentrant"), [(False, True), (True, False)])
def test_layers_are_kept_as_far_as_they_fit_and_results_stay(monkeypatch, lora, reentrant):
    options = {"lora": lora, "reentrant": reentrant}
    always, none, least = run_within(monkeypatch, 1e12, "always", **options)
    roomy, every, most = run_within(monkeypatch, 1e12, "if_needed", **options)
    tight, (short, long), peak = run_within(monkeypatch, most, "if_needed", **options)
    assert none == [0, 0] and every == [LAYERS, LAYERS] and least < most
    assert long < short == LAYERS and peak < most
    assert_same(always, roomy)
    assert_same(always, tight)
    assert fp8.summary(tight).features["recompute"].startswith(f"{LAYERS - long} of {LAYERS}")


@pytest.fixture
def cap():
    def limit(size):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(size / torch.cuda.mem_get_info()[1], 1.0))

    yield limit
    limit(2**60)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_a_job_that_fits_in_bf16_fits(cap, lora):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}
    lengths = [(300, 200)] * 4 + [(4000, 3900, 4000, 3800)] * 2 + [(300, 200), (1000, 20)] * 2

    def train(prepare):
        model = prepare(model_with_checkpoints(lora, device="cuda", **sizes))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        for one in lengths:
            model(**chats(one, device="cuda")).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    cap(2**60)
    torch.cuda.reset_peak_memory_stats()
    train(lambda model: model)
    cap(1.1 * torch.cuda.max_memory_reserved())
    assert replays(train(always_fp8)) >= 2
