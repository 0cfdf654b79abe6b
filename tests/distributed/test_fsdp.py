"""FSDP2 against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8autocast as fp8
from fp8autocast.distributed import enable_fp8_all_gather
from tests.support.fsdp import DELAYED, loss_of, shard
from tests.support.language_models import llama, prepared, tokens, with_lora
from tests.support.ranks import (
    ON_CPU,
    ON_NCCL,
    TWO,
    batch,
    blocks,
    mesh_of,
    new_group,
    whole,
)
from tests.support.zoo import Ops, error


def fused_loss_matches_one_process(device, own_unit):
    alone = fp8.convert(llama(use_cache=False).to(device), fuse_loss=True)
    model, size, options = copy.deepcopy(alone), dist.get_world_size(), {"mesh": mesh_of(device)}
    for part in (*model.model.layers, *[model.lm_head] * own_unit, model):
        fully_shard(part, **options)
    for one, ranks in ((alone, range(size)), (model, [dist.get_rank()])):
        with fp8.fp8_autocast("tensorwise"):
            outputs = [one(input_ids=tokens(rank, device), labels=tokens(rank, device)) for rank in ranks]
        (sum(output.loss for output in outputs) / len(ranks)).backward()
    assert outputs[0].logits is None
    assert max(error(whole(a.grad), b.grad) for a, b in zip(model.parameters(), alone.parameters(), strict=True)) < 1e-4


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
@pytest.mark.parametrize("own_unit", [False, True])
def test_the_fused_loss(ranks, own_unit):
    pytest.importorskip("transformers")
    ranks.run(fused_loss_matches_one_process, own_unit)


def adapters_match_one_process(device, base, in_fp8):
    alone = with_lora(prepared(llama(use_cache=False), base, None)).to(device)
    model, size = copy.deepcopy(alone), dist.get_world_size()
    for part in (*(enable_fp8_all_gather(model) if in_fp8 else model).model.layers, model):
        fully_shard(part, mesh=mesh_of(device))
    for one, ranks in ((alone, range(size)), (model, [dist.get_rank()])):
        with Ops() as ops, fp8.fp8_autocast("tensorwise"):
            losses = [one(input_ids=tokens(rank, device), labels=tokens(rank, device)).loss for rank in ranks]
        (sum(losses) / len(ranks)).backward()
    assert ops.count["thin_gemm"] == 14 and not ops.count["silu"]
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    assert max(error(whole(a.grad), b.grad) for a, b in pairs if b.requires_grad) < 1e-4


@pytest.mark.parametrize(("base", "in_fp8"), [("converted", False), ("converted", True), ("rowwise", False)])
def test_lora_stays_fused(base, in_fp8):
    pytest.importorskip("peft")
    TWO.run(adapters_match_one_process, base, in_fp8)


def matches_one_process(device, convert_after):
    """The reference runs each rank's batch in one block, which is what a group makes of them."""
    alone, size = fp8.convert(blocks(device)), dist.get_world_size()
    model = blocks(device) if convert_after else fp8.convert(blocks(device))
    model = fp8.convert(shard(model, device, mp_policy=MixedPrecisionPolicy()))
    optimizers, group = [torch.optim.SGD(one.parameters(), 0.1) for one in (alone, model)], new_group()
    for step in range(3):
        with fp8.fp8_autocast(DELAYED):
            losses = [alone(batch(device, step, rank)).square().mean() for rank in range(size)]
        (sum(losses) / size).backward()
        loss = loss_of(model, batch(device, step), group=group)
        loss.backward()
        assert loss.item() == pytest.approx(losses[dist.get_rank()].item(), rel=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert all(error(whole(a), b) < 1e-5 for a, b in zip(model.parameters(), alone.parameters(), strict=True))


@pytest.mark.parametrize("convert_after", [False, True])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_fsdp_matches_one_process(ranks, convert_after):
    ranks.run(matches_one_process, convert_after)
