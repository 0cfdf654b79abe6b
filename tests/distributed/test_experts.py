"""Experts under FSDP2 and under expert parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8autocast as fp8
from fp8autocast.distributed import enable_fp8_all_gather, precompute_fp8_scales_for_fsdp
from fp8autocast.saving import meta_of
from tests.support.experts import experts, outcome, routed
from tests.support.language_models import llama, tokens
from tests.support.ranks import ON_CPU, ON_NCCL, TWO, gathered, mesh_of, new_group, traffic, whole
from tests.support.zoo import error

MOES = {"Qwen3Moe": dict(num_experts=3, moe_intermediate_size=64), "GptOss": dict(num_local_experts=4)}


def gathers_in_fp8(device, family):
    torch.manual_seed(0)
    plain = fp8.convert(llama(family, num_experts_per_tok=2, use_cache=False, **MOES[family]).to(device))
    models, sent = (plain, enable_fp8_all_gather(copy.deepcopy(plain))), []
    for model in models:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh_of(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer, group = torch.optim.SGD(model.parameters(), 0.01), new_group()
        for step in range(2):
            ids = tokens(dist.get_rank() + step, device)
            with traffic() as seen, fp8.fp8_autocast(group=group):
                loss = model(ids, labels=ids).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if model is not plain:
                precompute_fp8_scales_for_fsdp(model)
        sent.append(sum(seen["all_gather"]))
    for (name, a), b in zip(plain.named_parameters(), models[1].parameters(), strict=True):
        assert torch.equal(whole(a.grad), whole(b.grad)), name
    assert sent[1] < 0.7 * sent[0] or dist.get_world_size() == 1
    assert type(models[1].state_dict()["model.layers.0.mlp.experts.down_proj"].to_local()) is torch.Tensor
    scales = gathered(meta_of(plain)["model.layers.0.mlp.experts.gate_up_proj"]["scaling_fwd"]["scale"].tolist())
    assert scales[0] == scales[-1] != [1, 1, 1]


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
@pytest.mark.parametrize("family", MOES)
def test_the_fp8_all_gather_changes_no_gradient(ranks, family):
    pytest.importorskip("transformers")
    ranks.run(gathers_in_fp8, family)


def halves_match_one_process(device):
    """Each rank holds two experts, and skips the slots of the others."""
    torch.manual_seed(0)
    alone, (x, indices, weights), first = experts(), routed(), 2 * dist.get_rank()
    half = experts(count=2)
    half.load_state_dict({name: one[first : first + 2] for name, one in alone.state_dict().items()})
    own = (indices - first).where((indices >= first) & (indices < first + 2), 2)
    group, expected = new_group(), [outcome(fp8.convert(alone), (x, indices, weights)) for _ in range(3)][-1]
    got = [outcome(fp8.convert(half), (x, own, weights), group=group) for _ in range(3)][-1]
    for name in ("y", "x", "weights"):
        dist.all_reduce(got[name])
    for name, one in got.items():
        assert error(one, expected[name][first : first + 2] if one.dim() == 3 else expected[name]) < 1e-5, name


def test_expert_parallelism():
    pytest.importorskip("transformers")
    TWO.run(halves_match_one_process)


def transformers_plan(device, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, tokens()
    split = load(folder, distributed_config=DistributedConfig(tp_size=2, enable_expert_parallel=True))
    losses, group = [], new_group()
    for model in (load(folder), split):
        fp8.convert(model, filter_fn=lambda *_: False)
        for _ in range(3):
            model.zero_grad()
            with fp8.fp8_autocast(group=group):
                loss = model(ids, labels=ids).loss
            loss.backward()
        losses.append((loss.item(), whole(model.model.layers[0].mlp.experts.down_proj.grad)))
    assert meta_of(split)["model.layers.0.mlp.experts.down_proj"]["scaling_fwd"]["casts"][0] == 3
    # The first step's scales are each rank's own, so later histories, and roundings, differ a little.
    (loss, grad), (split_loss, split_grad) = losses
    assert loss == pytest.approx(split_loss, rel=1e-4) and error(split_grad, grad) < 0.09


def test_expert_parallelism_through_transformers_plan(tmp_path):
    llama("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32).save_pretrained(tmp_path)
    TWO.run(transformers_plan, tmp_path)
