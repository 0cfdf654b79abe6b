"""Packing, graphs and recomputation under DDP and FSDP2, against one process that takes both ranks' batches."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8autocast as fp8
from tests.support.chats import chats, decoder
from tests.support.graphs import pretend_graphs, replays, runner_of
from tests.support.ranks import ON_CPU, ON_TWO_NCCL_RANKS, mesh_of, whole
from tests.support.zoo import error

STEPS = 4


def batches(device, step, rank):
    return [chats((20 + 9 * rank + 5 * step, 7, 3 + part), device=device, seed=9 * step + rank) for part in range(2)]


def train(model, device, ranks):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        for batch in [batch for rank in ranks for batch in batches(device, step, rank)]:
            with fp8.fp8_autocast("rowwise"):
                loss = model(**batch, use_cache=False).loss
            (loss / len(ranks)).backward()
        optimizer.step()
    return torch.cat([whole(one).flatten() for one in model.parameters()])


def case(device, style):
    def build(**options):
        model = decoder(device=device, dtype=torch.float32)
        model.gradient_checkpointing_enable()
        return fp8.convert(model, fuse_loss=True, **options)

    start = torch.cat([one.detach().flatten() for one in build().parameters()])
    expected = train(build(unpad=True), device, (0, 1))
    model = wrapped = build(unpad=True, cuda_graphs=None, recompute="if_needed")
    if style == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh_of(device))
            module.set_force_sum_reduction_for_comms(True)
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            pretend_graphs(patch)
        got = train(wrapped, device, (dist.get_rank(),))
    assert error(got - start, expected - start) < 0.1  # FP8 magnifies last bits; one rank's batches alone give 0.9
    assert runner_of(model).off["unpad"] is None and (replays(model) > STEPS) == (style == "ddp")
    assert runner_of(model).kept == (2 if device == "cuda" else 0)


@pytest.mark.parametrize("style", ["ddp", "fsdp2"])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_TWO_NCCL_RANKS])
def test_two_ranks_match_one_process(ranks, style):
    ranks.run(case, style)
