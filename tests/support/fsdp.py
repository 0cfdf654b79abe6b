"""Sharding a stack of blocks with FSDP2, and its loss."""

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8autocast as fp8
from tests.support.ranks import mesh_of

DELAYED = fp8.DelayedScaling(amax_history_len=4)
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def shard(model, device, **options):
    options = {"mesh": mesh_of(device), "mp_policy": BF16} | options
    for block in model:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def loss_of(model, x, recipe=DELAYED, **block):
    with fp8.fp8_autocast(recipe, **block):
        return model(x).float().square().mean()
