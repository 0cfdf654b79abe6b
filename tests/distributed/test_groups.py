"""Amax reduction over a group, and saving and resuming the state of several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8autocast as fp8
from fp8autocast.distributed import (
    ScalingState,
    checkpoint,
    enable_fp8_all_gather,
    precompute_fp8_scales_for_fsdp,
    sync_meta,
)
from tests.support.integrations import logs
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
)
from tests.support.zoo import error

RECIPE = fp8.DelayedScaling(amax_history_len=4)


def input_scale(layer):
    return layer.fp8_meta["scaling_fwd"].scale[0].item()


def train(model, device, steps, group=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for step in steps:
        with fp8.fp8_autocast(RECIPE, group=group):
            loss = model(batch(device, step) * (1 + dist.get_rank())).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def amax_1_and_8(device):
    last = dist.get_rank() == dist.get_world_size() - 1
    x, own = torch.full((4, 16), 8.0 if last else 1.0, device=device), 56 if last else 448
    unreduced = fp8.DelayedScaling(reduce_amax=False)
    for recipe, group, expected in ((RECIPE, new_group(), 56), (RECIPE, None, own), (unreduced, new_group(), own)):
        layer = fp8.Linear(16, 16, device=device)
        with fp8.fp8_autocast(recipe, group=group):
            layer(x)
        assert input_scale(layer) == expected


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL, ON_ONE_GPU])
def test_ranks_that_see_1_and_8_both_get_56(ranks):
    ranks.run(amax_1_and_8)


def experts(device, idle):
    model, group, rank = (
        fp8.convert(nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])),
        new_group(),
        dist.get_rank(),
    )
    for _ in range(2):
        with fp8.fp8_autocast(RECIPE, group=group):
            if not (idle and rank == 1):
                model[rank](torch.full((4, 16), 2.0 + 6 * rank)).sum().backward()
    assert [input_scale(layer) for layer in model] == [224, 1 if idle else 56]
    assert gathered(scaling_state(model)) == [scaling_state(model)] * 2


@pytest.mark.parametrize("idle", [False, True])
def test_each_rank_runs_another_expert_or_none(idle):
    TWO.run(experts, idle)


def different_models(device):
    model, group = fp8.convert(blocks(device, hidden=48 + 32 * dist.get_rank())), new_group()
    with pytest.raises(fp8.StateError, match="different models"):
        train(model, device, [0], group)
    with pytest.raises(fp8.StateError, match="different models"):
        sync_meta(model, group)
    train(fp8.convert(blocks(device)), device, [0], group)


def test_different_models_are_an_error_and_not_a_hang():
    TWO.run(different_models)


def one_all_reduce(device):
    models, group = [fp8.convert(blocks(device)) for _ in range(2)], new_group()
    for model in models:
        train(model, device, [0], group)
    with traffic() as sent:
        train(models[dist.get_rank()], device, [1, 2], group)
        with torch.no_grad(), fp8.fp8_autocast(RECIPE, group=group):
            models[0](batch(device, 3))
    assert sent == {"all_reduce": [2 * 6 * 20] * 2, "all_gather": [], "reduce_scatter": []}


def test_one_all_reduce_per_exit_for_all_models_and_none_without_gradients():
    TWO.run(one_all_reduce)


def ddp(device, convert_after):
    alone, size, group = fp8.convert(blocks(device)), dist.get_world_size(), new_group()
    model = fp8.convert(DistributedDataParallel(blocks(device) if convert_after else fp8.convert(blocks(device))))
    losses, optimizer = train(model, device, range(3), group), torch.optim.SGD(alone.parameters(), 0.05)
    for step in range(3):
        with fp8.fp8_autocast(RECIPE):
            each = [alone(batch(device, step, rank) * (1 + rank)).square().mean() for rank in range(size)]
        (sum(each) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert losses[step] == pytest.approx(each[dist.get_rank()].item(), rel=1e-5)
    assert all(error(a, b) < 1e-5 for a, b in zip(model.parameters(), alone.parameters(), strict=True))
    assert input_scale(model.module[1].ffn.down) == pytest.approx(input_scale(alone[1].ffn.down), rel=1e-5)


@pytest.mark.parametrize("convert_after", [False, True])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL, ON_ONE_GPU])
def test_ddp_matches_one_process(ranks, convert_after):
    ranks.run(ddp, convert_after)


def pipeline(device, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = mesh_of(device, 2, 2)
    replica, index = mesh.get_coordinate()

    def build():
        return fp8.convert(nn.ModuleDict({f"stage{index}": blocks(device, hidden=32 + 32 * index)}))

    model = build()
    stage = PipelineStage(model[f"stage{index}"], index, 2, torch.device(device), group=mesh["tensor"].get_group())
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    for step in range(2):
        x = batch(device, step, replica, 2) * (1 + replica)
        with fp8.fp8_autocast(RECIPE, group=mesh["data"]):
            schedule.step(target=x) if index else schedule.step(x)
    states = gathered(scaling_state(model))
    assert states[0] == states[2] != states[1] == states[3]
    assert all(scale[0] != 1 for scale, _ in scaling_state(model))
    dcp.save({"fp8": ScalingState(model)}, checkpoint_id=folder)
    dcp.load({"fp8": ScalingState(resumed := build())}, checkpoint_id=folder)
    assert scaling_state(resumed) == scaling_state(model)


def test_pipeline_stages_reduce_on_subgroups_and_resume(tmp_path):
    FOUR.run(pipeline, tmp_path)


def resume_from_one_file(device, path, name_the_group):
    model, group = DistributedDataParallel(fp8.convert(blocks(device))), new_group()
    uninterrupted = copy.deepcopy(model)
    expected = train(uninterrupted, device, range(4), group)
    losses = train(model, device, range(2), group := new_group())
    assert dist.get_world_size() == 1 or gathered(scaling_state(model)) != [scaling_state(model)] * 2
    sync_meta(model, group if name_the_group else None)
    if dist.get_rank() == 0:
        fp8.save_meta(model, path)
    gathered("saved")
    resumed = DistributedDataParallel(fp8.convert(blocks(device, seed=1)))
    resumed.load_state_dict(model.state_dict())
    fp8.load_meta(resumed, path)
    assert losses + train(resumed, device, range(2, 4), new_group()) == expected
    assert scaling_state(resumed) == scaling_state(uninterrupted)


@pytest.mark.parametrize("name_the_group", [True, False])
@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_all_resume_from_the_file_of_rank_0(ranks, tmp_path, name_the_group):
    ranks.run(resume_from_one_file, tmp_path / "meta.npz", name_the_group)


def sharded(device, seed):
    return fully_shard(enable_fp8_all_gather(fp8.convert(blocks(device, seed=seed))), mesh=mesh_of(device))


def load(model, folder):
    state = {"model": get_model_state_dict(model), "fp8": ScalingState(model)}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state["model"])
    return model


def resume_from_checkpoint(device, folder, reduced):
    group = new_group if reduced else lambda: None
    uninterrupted, model = sharded(device, 0), sharded(device, 0)
    expected, losses = train(uninterrupted, device, range(4), group()), train(model, device, range(2), group())
    dcp.save({"model": get_model_state_dict(model), "fp8": ScalingState(model)}, checkpoint_id=folder)
    resumed = sharded(device, 1)
    precompute_fp8_scales_for_fsdp(resumed)
    assert losses + train(load(resumed, folder), device, range(2, 4), group()) == expected
    assert scaling_state(resumed) == scaling_state(uninterrupted)


def resume_elsewhere(device, folder):
    model = load(sharded(device, 1), folder)
    assert all(scale[0] != 1 and len(history) == 4 for scale, history in scaling_state(model))
    x = batch(device, 0)
    with fp8.fp8_autocast(RECIPE, group=new_group()):
        y = model(x)
    assert error(y, model(x)) < 0.03


@pytest.mark.parametrize("reduced", [True, False])
def test_distributed_checkpoint_is_exact_at_the_same_size_and_valid_at_others(tmp_path, reduced):
    TWO.run(resume_from_checkpoint, tmp_path, reduced)
    FOUR.run(resume_elsewhere, tmp_path)
    alone = fp8.convert(blocks("cpu"))
    dcp.load({"fp8": ScalingState(alone)}, checkpoint_id=tmp_path, no_dist=True)
    assert all(scale[0] != 1 for scale, _ in scaling_state(alone))


@pytest.mark.gpu
def test_distributed_checkpoint_on_the_gpu(tmp_path):
    NCCL.run(resume_from_checkpoint, tmp_path, True)


def too_many_states(device):
    model, limit = fp8.convert(blocks(device)), checkpoint.MAX_BYTES
    train(model, device, range(2))
    first, checkpoint.MAX_BYTES = gathered(scaling_state(model))[0], 1000
    with logs("group="):
        saved = ScalingState(model).state_dict()
    checkpoint.MAX_BYTES = limit
    ScalingState(model).load_state_dict(saved)
    assert scaling_state(model) == first


def test_states_too_large_to_keep_for_every_rank():
    TWO.run(too_many_states)


def test_bad_state_is_refused_and_changes_nothing():
    model = fp8.convert(blocks("cpu"))
    fresh = ScalingState(model).state_dict()["scaling"]
    with fp8.fp8_autocast(RECIPE):
        model(torch.randn(4, 32))
    before, other = scaling_state(model), ScalingState(fp8.Linear(16, 16)).state_dict()
    assert isinstance(ScalingState(model), Stateful)
    for saved in ({}, {"scaling": 3}, {"scaling": b"text"}, {"scaling": fresh[:-100]}, other):
        with pytest.raises(fp8.MetaError, match="Cannot load"):
            ScalingState(model).load_state_dict(saved)
    sync_meta(model)
    assert scaling_state(model) == before
    for call in (lambda: sync_meta(blocks("cpu")), ScalingState(blocks("cpu")).state_dict):
        with pytest.raises(fp8.MetaError, match="convert"):
            call()
    with pytest.raises(fp8.RecipeError, match="group='world'"):
        sync_meta(model, "world")


def captured(device):
    """A step whose exit all-reduces is replayed on new data, and must leave what eager steps leave."""
    eager, graphed = fp8.convert(blocks(device)), fp8.convert(blocks(device))
    groups, x = {eager: new_group(), graphed: new_group()}, batch(device, 0).clone()

    def step(model):
        with fp8.fp8_autocast(RECIPE, group=groups[model]):
            loss = model(x).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for model in (eager, graphed) * 2:
            step(model)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        gradients = step(graphed)
    for number in range(1, 4):
        x.copy_(batch(device, number) * number)
        graph.replay()
        assert all(error(a, b) < 1e-5 for a, b in zip(gradients, step(eager), strict=True))
    assert scaling_state(graphed) == scaling_state(eager)


@pytest.mark.gpu
def test_the_all_reduce_is_captured_in_a_cuda_graph():
    NCCL.run(captured)


def one_rank_evaluates(device, training):
    model, group = fp8.convert(blocks(device)), new_group()
    for step in range(3):
        if dist.get_rank() == 0:
            with fp8.fp8_autocast(group=group), torch.no_grad():
                model.train(training)(batch(device, 9))
        with fp8.fp8_autocast(group=group):
            loss = model.train()(batch(device, step)).square().mean()
        loss.backward()
    scales = [scale for scale, _ in scaling_state(model)]
    assert gathered(scales) == [scales] * 2 and scales[0][0] != 1


@pytest.mark.parametrize("training", [False, True])
def test_one_rank_may_turn_gradients_off_inside_a_block(training):
    TWO.run(one_rank_evaluates, training)


def uneven_inputs(device):
    model, group = (
        nn.parallel.DistributedDataParallel(fp8.convert(blocks(device)), process_group=new_group()),
        new_group(),
    )
    with model.join():
        for step in range(2 + 2 * dist.get_rank()):
            with fp8.fp8_autocast(group=group):
                loss = model(batch(device, step)).square().mean()
            loss.backward()
    assert model.module[0].ffn.up.fp8_meta["scaling_fwd"].scale[0] != 1


def test_ddp_join_keeps_each_ranks_own_scales():
    TWO.run(uneven_inputs)
