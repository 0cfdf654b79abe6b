"""LoRA on a frozen base under FSDP2, FSDP1 and DDP, against one process."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8autocast as fp8
from tests.support.language_models import frozen, llama, tokens, with_lora
from tests.support.ranks import ON_CPU, ON_TWO_NCCL_RANKS, TWO, gathered, mesh_of, traffic, whole
from tests.support.zoo import error


def build(device, kind="Llama", scheme="rowwise", seed=0):
    torch.manual_seed(seed)
    sizes = dict(num_experts=3, num_experts_per_tok=3, moe_intermediate_size=32) if "Moe" in kind else {}
    sizes |= dict(hidden_size=256, intermediate_size=384, head_dim=128) if scheme == "blockwise" else {}
    return with_lora(frozen(llama(kind, **sizes).to(device), scheme, tokens()))


def sharded(model, device):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(device))
        module.set_force_sum_reduction_for_comms(True)
    return model


def gradient(model, device, ranks):
    model.zero_grad()
    for rank in ranks:
        ids = tokens(rank, device)
        (model(input_ids=ids, labels=ids, use_cache=False).loss / len(ranks)).backward()
    return torch.cat([whole(one.grad).flatten() for one in model.parameters() if one.requires_grad])


def held_bytes(model):
    local = [one.to_local() if hasattr(one, "to_local") else one for one in model.parameters()]
    storages = [one.fp8_data.untyped_storage() for one in local if hasattr(one, "fp8_data")]
    return sum({one.data_ptr(): one.nbytes() for one in storages}.values())


def halves_case(device, kind, scheme):
    model, size = build(device, kind, scheme), dist.get_world_size()
    expected, before = gradient(model, device, range(size)), held_bytes(model)
    sharded(model, device)
    for _ in range(2):
        assert error(gradient(model, device, [dist.get_rank()]), expected) < (1e-4 if device == "cpu" else 0.02)
        assert held_bytes(model) < (0.65 if "Moe" in kind else 1.05 / size) * before
    assert fp8.summary(model).coverage > 0.5


@pytest.mark.parametrize("ranks", [ON_CPU, ON_TWO_NCCL_RANKS])
@pytest.mark.parametrize(
    ("kind", "scheme"), [("Llama", "rowwise"), ("Llama", "static"), ("Llama", "blockwise"), ("Qwen3Moe", "rowwise")]
)
def test_each_rank_holds_half_and_both_match_one_process(ranks, kind, scheme):
    ranks.run(halves_case, kind, scheme)


def traffic_case(device):
    layer = frozen(torch.nn.Linear(64, 48, bias=False), "rowwise", None)
    x = torch.randn(5, 64)
    expected = layer(x)
    fully_shard(layer, mesh=mesh_of(device))
    with traffic() as sent:
        assert torch.equal(layer(x), expected)
    assert sent["all_gather"] == [64 * 48 // 2]
    with pytest.raises(fp8.StateError, match="shard"):
        layer.weight.mul_(2)


def test_the_all_gather_sends_a_byte_for_each_weight():
    TWO.run(traffic_case)


def checkpoint_case(device, scheme, assign):
    source, target = (build(device, scheme=scheme, seed=seed) for seed in (0, 1))
    values, ids = {name: one.clone() for name, one in source.named_parameters()}, tokens()
    expected, state = source(ids).logits, copy.deepcopy(source.state_dict())
    with tempfile.TemporaryDirectory() as own:
        folder = gathered(own)[0]
        dcp.save(sharded(source, device).state_dict(), checkpoint_id=folder)
        loaded = sharded(target, device).state_dict()
        dcp.load(loaded, checkpoint_id=folder)
        target.load_state_dict(loaded, assign=assign)
        plain = build(device, scheme=scheme, seed=2).state_dict()
        dcp.load(plain, checkpoint_id=folder)
        dist.barrier()
    assert all(torch.equal(whole(one), values[name]) for name, one in target.named_parameters())
    assert torch.equal(target(ids).logits, expected)
    assert all(torch.equal(one.float(), state[name].float()) for name, one in plain.items())


@pytest.mark.parametrize(("scheme", "assign"), [("rowwise", True), ("static", False), ("blockwise", False)])
def test_a_distributed_checkpoint_keeps_bytes_and_scales(scheme, assign):
    TWO.run(checkpoint_case, scheme, assign)


def replicas_case(device):
    expected = gradient(build(device), device, (0, 1))
    model = DistributedDataParallel(build(device, seed=dist.get_rank()))
    assert error(gradient(model, device, [dist.get_rank()]), expected) < 0.02


def test_ddp_gives_every_rank_the_first_ones_base():
    TWO.run(replicas_case)


def flattened_case(device):
    model, ids = build(device), tokens()
    expected = model(ids).logits
    with pytest.warns(fp8.FP8Warning, match="FSDP2"):
        model = FullyShardedDataParallel(model, device_id=torch.device(device), use_orig_params=True)
    assert error(model(ids).logits, expected) < 0.15


def test_fsdp1_runs_the_decoded_weights():
    TWO.run(flattened_case)
