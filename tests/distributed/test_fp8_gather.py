"""FSDP2's all-gather in FP8, mostly against the one in high precision."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.distributed import enable_fp8_all_gather, precompute_fp8_scales_for_fsdp
from tests.support.fsdp import BF16, DELAYED, loss_of, shard
from tests.support.ops import counting_ops
from tests.support.ranks import (
    FOUR,
    NCCL,
    ON_CPU,
    ON_NCCL,
    ON_ONE_GPU,
    TWO,
    batch,
    blocks,
    gathered,
    mesh_of,
    new_group,
    scaling_state,
    traffic,
    whole,
)
from tests.support.zoo import error


def pair(device, recompute=True, sizes=(32, 64), fuse=True, **options):
    """One model twice: with its weights gathered in bf16, and in FP8."""
    plain, in_fp8 = (fp8.convert(blocks(device, *sizes, bias=True), fuse=fuse) for _ in range(2))
    enable_fp8_all_gather(in_fp8, recompute_weight=recompute)
    return shard(plain, device, **options), shard(in_fp8, device, **options)


def train(model, device, recipe=DELAYED, precompute=False, width=32, steps=3, **block):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
    for step in range(steps):
        loss = loss_of(model, batch(device, step, width=width), recipe, **block)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if precompute:
            precompute_fp8_scales_for_fsdp(model)
        losses.append(loss.item())
    return losses


def assert_same(first, second, gradients=False):
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        a, b = (a.grad, b.grad) if gradients else (a, b)
        assert torch.equal(a.to_local(), b.to_local())


def assert_same_step(models, device, step, autocast):
    with torch.autocast(device, autocast, enabled=autocast is not None):
        losses = [loss_of(model, batch(device, step)) for model in models]
    for loss in losses:
        loss.backward()
    assert torch.equal(*losses)
    assert_same(*models, gradients=True)


def rounds_as_autocast_does(device, precompute):
    """Also when autocast comes and goes, and in backward, which runs outside it."""
    models = pair(device, mp_policy=MixedPrecisionPolicy())
    optimizer = torch.optim.AdamW([weight for model in models for weight in model.parameters()], 1e-3)
    for step, dtype in enumerate((torch.bfloat16, torch.bfloat16, None, torch.float16)):
        assert_same_step(models, device, step, dtype)
        optimizer.step()
        if precompute:
            precompute_fp8_scales_for_fsdp(models[1])


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_float32_shards_travel_rounded_as_autocast_rounds_them(ranks, precompute):
    ranks.run(rounds_as_autocast_does, precompute)


def pair_with_own_autocast(device, inside, **options):
    models = pair(device, mp_policy=MixedPrecisionPolicy(), **options)
    for block in (block for model in models for block in model):
        block.ffn.forward = torch.autocast(device, torch.bfloat16, enabled=inside)(block.ffn.forward)
    return models


def rounds_as_the_layer_computes(device, inside, fuse):
    models = pair_with_own_autocast(device, inside, fuse=fuse)
    for step in range(2):
        assert_same_step(models, device, step, None if inside else torch.bfloat16)


@pytest.mark.parametrize(("inside", "fuse"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_also_if_autocast_opens_or_closes_after_the_gather(ranks, inside, fuse):
    ranks.run(rounds_as_the_layer_computes, inside, fuse)


def refuses_to_compile_it(device):
    _, model = pair_with_own_autocast(device, True)
    model[0].ffn.compile(backend="aot_eager")
    with pytest.raises(Exception, match=r"set param_dtype=torch\.bfloat16"):
        loss_of(model, batch(device, 0))


def test_compiled_code_cannot_gather_again_and_says_so():
    TWO.run(refuses_to_compile_it)


def same_as_bf16_gather(device, recipe, precompute, recompute, sizes, options):
    if options.get("shard_placement_fn"):
        options = {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)}
    plain, in_fp8 = pair(device, recompute, sizes, **options)
    assert train(in_fp8, device, recipe, precompute, sizes[0]) == train(plain, device, recipe, False, sizes[0])
    assert_same(plain, in_fp8)
    assert scaling_state(plain) == scaling_state(in_fp8)


GATHERS = {
    "delayed": (DELAYED, False, True, (32, 64), {}),
    "precomputed": (DELAYED, True, True, (32, 64), {}),
    "kept for backward": (DELAYED, True, False, (32, 64), {}),
    "tensorwise": ("tensorwise", True, True, (32, 64), {}),
    "rowwise, which travels in bf16": ("rowwise", False, True, (32, 64), {}),
    "uneven and ragged": (fp8.DelayedScaling(margin=1), True, True, (24, 37), {}),
    "an empty shard": (DELAYED, True, True, (32, 1), {}),
    "unfused": (DELAYED, True, True, (32, 64), {"fuse": False}),
    "not resharded": (DELAYED, False, True, (32, 64), {"reshard_after_forward": False}),
    "sharded by columns": (DELAYED, False, True, (32, 64), {"shard_placement_fn": True}),
}


@pytest.mark.parametrize("case", GATHERS)
def test_fp8_gather_trains_bit_for_bit_like_bf16_gather(case):
    TWO.run(same_as_bf16_gather, *GATHERS[case])


@pytest.mark.parametrize("case", ["delayed", "kept for backward", "tensorwise", "uneven and ragged"])
@pytest.mark.parametrize("ranks", [ON_NCCL, ON_ONE_GPU])
def test_fp8_gather_on_the_gpu(ranks, case):
    ranks.run(same_as_bf16_gather, *GATHERS[case])


def counts(device):
    weights, others, layers = 3 * 32 * 64, 32 + 64 + 64 + 32, 6  # a block's elements, and the model's layers
    plain, in_fp8 = pair(device)

    def step(model, precompute=False):
        group = new_group()
        train(model, device, precompute=precompute, steps=1, group=group)
        with traffic() as sent:
            train(model, device, precompute=precompute, steps=1, group=group)
        assert sent["reduce_scatter"] == [4 * (weights + others)] * 2
        return sent["all_gather"], sent["all_reduce"]

    # Each of two blocks is gathered in forward and again in backward, and a rank sends its half.
    assert step(plain) == ([(2 * weights + 2 * others) // 2] * 4, [20 * layers])
    assert step(in_fp8) == ([(weights + 2 * others) // 2] * 4, [40, 20] * 2 + [20 * layers])  # gate and up agree
    assert step(in_fp8, True) == ([(weights + 2 * others) // 2] * 4, [20 * layers] * 2)


def test_bytes_and_collectives_of_a_step():
    TWO.run(counts)


def fused_ops(device):
    model = pair(device)[1]
    with counting_ops() as ops:
        train(model, device, steps=1)
    assert ops["_FeedForwardBackward"] == 2 and "_LinearBackward" not in ops


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_weights_that_arrive_in_fp8_stay_fused(ranks):
    ranks.run(fused_ops)


def siblings_apart(device):
    """Gathered one by one, siblings cannot agree on a scale."""
    plain, in_fp8 = fp8.convert(blocks(device)), enable_fp8_all_gather(fp8.convert(blocks(device)))
    for model in (plain, in_fp8):
        model[0].ffn.up.weight.detach().mul_(30)
        fully_shard(model[0].ffn.up, mesh=mesh_of(device), mp_policy=BF16)
        shard(model, device)
    assert train(in_fp8, device) == train(plain, device)


def test_siblings_that_are_sharded_separately():
    TWO.run(siblings_apart)


def guard_across_shards(device, change, precompute):
    """After scales have settled, the weight changes on one rank only, and after any precomputation."""
    model = fully_shard(enable_fp8_all_gather(fp8.convert(nn.Linear(32, 64, False).to(device))), mesh=mesh_of(device))
    train(model, device, precompute=precompute, steps=2)
    with torch.no_grad():
        if change == "falls":
            model.weight.mul_(1e-5)
        else:
            last = dist.get_rank() == dist.get_world_size() - 1
            model.weight.to_local().mul_(float(change) if last else 1.0)
    if precompute == "again":
        precompute_fp8_scales_for_fsdp(model)
    weight, x = whole(model.weight), batch(device, 9)
    with fp8.fp8_autocast(DELAYED), torch.no_grad():
        y = model(x)
    if change == "nan":
        assert y.isnan().all()
    else:
        assert all(error(a, b) < 0.05 for a, b in zip(y.chunk(2, -1), (x @ weight.T).chunk(2, -1), strict=True))


@pytest.mark.parametrize("precompute", [False, True, "again"])
@pytest.mark.parametrize("change", ["100", "falls", "nan"])
def test_the_guard_sees_the_whole_weight(change, precompute):
    TWO.run(guard_across_shards, change, precompute)


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["100", "falls", "nan"])
def test_the_guard_sees_the_whole_weight_on_the_gpu(change):
    NCCL.run(guard_across_shards, change, "again")


def stored_scales_differ(device):
    model = fully_shard(enable_fp8_all_gather(fp8.convert(nn.Linear(32, 64, False))), mesh=mesh_of(device))
    train(model, device, steps=2)
    if dist.get_rank() == 1:
        model.fp8_meta["scaling_fwd"].scale.mul_(0.3)
    weight, x = whole(model.weight), batch(device, 9)
    with fp8.fp8_autocast(DELAYED):
        assert error(model(x), x @ weight.T) < 0.05


def test_shards_share_a_scale_even_if_the_ranks_states_differ():
    TWO.run(stored_scales_differ)


def outside_a_block(device, reshard):
    plain, in_fp8 = pair(device, sizes=(24, 37), reshard_after_forward=reshard)
    x, results = batch(device, 7, width=24), []
    for model in (plain, in_fp8):
        with torch.no_grad():
            seen = [model(x)]
            model.reshard()
        seen.append(torch.tensor(train(model, device, width=24, steps=2)))
        with torch.no_grad():
            seen += [loss_of(model, x), model(x), loss_of(model, x, "rowwise")]
            seen.append(loss_of(model, x, calibrating=True))
        model(x).sum().backward()
        results.append(seen)
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))
    assert_same(plain, in_fp8, gradients=True)


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_weights_are_precise_outside_a_block(ranks, reshard):
    ranks.run(outside_a_block, reshard)


def both_forms_await_backward(device, fp8_first):
    plain, in_fp8 = pair(device)
    for model in (plain, in_fp8):
        train(model, device, steps=1)
        passes = [lambda m: loss_of(m, batch(device, 5)), lambda m: m(batch(device, 6)).float().square().mean()]
        for loss in [one(model) for one in passes[:: 1 if fp8_first else -1]]:
            loss.backward()
    assert_same(plain, in_fp8, gradients=True)


@pytest.mark.parametrize("fp8_first", [True, False])
def test_forwards_inside_and_outside_a_block_before_their_backwards(fp8_first):
    TWO.run(both_forms_await_backward, fp8_first)


class Checkpointed(nn.Module):
    def __init__(self, module, reentrant):
        super().__init__()
        self.module, self.reentrant = module, reentrant

    def forward(self, x):
        return checkpoint(self.module, x, use_reentrant=self.reentrant)


def recomputed(device, reentrant):
    models = [enable_fp8_all_gather(fp8.convert(blocks(device))) for _ in range(2)]
    for block in models[1]:
        block.ffn = Checkpointed(block.ffn, reentrant)
    for model in models:
        train(shard(model, device), device, steps=2)
        for loss in [loss_of(model, batch(device, step)) for step in (5, 6)]:
            loss.backward()
    assert_same(*models, gradients=True)
    assert scaling_state(models[0]) == scaling_state(models[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_forwards_outstanding(reentrant):
    TWO.run(recomputed, reentrant)


def what_backward_keeps(device):
    # From a process's first compilation on, every block prepares for compiled code.
    loss_of(torch.compile(fp8.Linear(32, 16, device=device), backend="eager"), batch(device, 0))
    held = {}
    for recompute in (True, False):
        model, saved = pair(device, recompute, (32, 64))[1], []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            loss = loss_of(model, batch(device, 0), is_first_microbatch=True)
        held[recompute] = sum(t.untyped_storage().nbytes() for t in saved if t.dtype == torch.float8_e4m3fn)
        assert all(cast.cache.buffers is None for cast in model[0].ffn.up._fp8.scales.casts())
        loss.backward()
    assert held[False] - held[True] == 6 * 32 * 64


def test_recompute_weight_holds_no_unsharded_copy():
    TWO.run(what_backward_keeps)


def from_meta(device, assign):
    plain = shard(fp8.convert(blocks(device, 24, 37), fuse=False), device)
    with torch.device("meta"):
        model = shard(enable_fp8_all_gather(fp8.convert(blocks("meta", 24, 37), fuse=False)), device)
    if not assign:
        model.to_empty(device=device)
        model[0].ffn.up.reset_parameters()
        assert 0 < whole(model[0].ffn.up.weight).abs().max() <= 24**-0.5
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
    precompute_fp8_scales_for_fsdp([model])
    assert train(model, device, precompute=True, width=24) == train(plain, device, width=24)
    saved = model.state_dict()
    assert list(saved) == list(plain.state_dict())
    assert {type(one.to_local()) for one in saved.values()} == {torch.Tensor}
    assert gathered(model[0].ffn.up._fp8.gatherer.latest) == ["fp8"] * dist.get_world_size()


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device(assign):
    TWO.run(from_meta, assign)


def compiled(device, backend):
    models = [enable_fp8_all_gather(fp8.convert(blocks(device))) for _ in range(2)]
    torch.compiler.reset()
    for block in models[1]:
        block.ffn.compile(fullgraph=True, backend=backend)
    results = []
    for model in models:
        shard(model, device, mp_policy=MixedPrecisionPolicy())
        train(model, device, precompute=True, steps=1)
        with torch.compiler.set_stance("fail_on_recompile"):
            loss_of(model, batch(device, 4)).backward()
        with torch.no_grad():
            results.append([model(batch(device, 5)), *[whole(one.grad) for one in model.parameters()]])
    assert all(error(a, b) < (1e-5 if backend == "aot_eager" else 0.03) for a, b in zip(*results, strict=True))


@pytest.mark.parametrize(
    ("ranks", "backend"), [(TWO, "aot_eager"), pytest.param(NCCL, "inductor", marks=pytest.mark.gpu)]
)
def test_compiled_blocks(ranks, backend):
    ranks.run(compiled, backend)


def hybrid(device):
    mesh = mesh_of(device, 2, 2)
    plain, in_fp8 = pair(device, mesh=mesh)
    assert train(in_fp8, device, precompute=True) == train(plain, device)
    with pytest.raises(fp8.StateError, match="integer reshard_after_forward"):
        precompute_fp8_scales_for_fsdp(pair(device, reshard_after_forward=2)[1])


def test_sharded_and_replicated_on_four_ranks():
    FOUR.run(hybrid)


def misuse(device):
    with pytest.raises(fp8.ConversionError, match="convert"):
        enable_fp8_all_gather(blocks(device))
    sharded = shard(fp8.convert(blocks(device)), device)
    with pytest.raises(fp8.ConversionError, match="before fully_shard"):
        enable_fp8_all_gather(sharded)
    with pytest.raises(fp8.StateError, match="enable_fp8_all_gather"):
        precompute_fp8_scales_for_fsdp(sharded)
    with pytest.raises(fp8.InputError, match="fully_shard"):
        loss_of(sharded[0].ffn.up, batch(device, 0))
    model = fp8.convert(blocks(device), fuse=False)
    with pytest.raises(fp8.ConversionError, match="recompute_weight='no'"):
        enable_fp8_all_gather(model, recompute_weight="no")
    model[1].ffn.up.weight = model[0].ffn.up.weight
    twin = copy.deepcopy(model)
    enable_fp8_all_gather(enable_fp8_all_gather(model))
    assert model[1].ffn.up.weight is model[0].ffn.up.weight
    with pytest.raises(fp8.StateError, match="not sharded yet"):
        precompute_fp8_scales_for_fsdp(model)
    assert train(model, device) == train(twin, device)


def test_misuse_ties_and_a_model_that_is_never_sharded():
    TWO.run(misuse)
