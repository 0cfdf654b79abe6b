"""Tensor and sequence parallelism, alone and with FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8autocast as fp8
from fp8autocast.distributed import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
    enable_fp8_all_gather,
    precompute_fp8_scales_for_fsdp,
)
from fp8autocast.tensor import Float8Tensor
from tests.support.ops import counting_ops
from tests.support.ranks import FOUR, NCCL, ON_CPU, ON_NCCL, TWO, batch, blocks, gathered, mesh_of, traffic, whole
from tests.support.zoo import Mixer, assert_state_alike, error


def plan(name):
    """Under all but "tensor", a block takes and gives its rank's share of the tokens."""
    if name == "tensor":
        return {"ffn.gate": ColwiseParallel(), "ffn.up": ColwiseParallel(), "ffn.down": RowwiseParallel()}
    ours = name.startswith("fp8")
    down = (Float8RowwiseParallel if ours else RowwiseParallel)(output_layouts=Shard(1), use_local_output=False)
    styles = {"norm": SequenceParallel(), "ffn.down": down}
    if name == "fp8 by layer":
        return styles | {f"ffn.{layer}": Float8ColwiseParallel(input_layouts=Shard(1)) for layer in ("gate", "up")}
    prepare = PrepareFloat8ModuleInput if ours else PrepareModuleInput
    styles["ffn"] = prepare(input_layouts=Shard(1), desired_input_layouts=Replicate())
    return styles | {"ffn.gate": ColwiseParallel(), "ffn.up": ColwiseParallel()}


def parallelize(model, mesh, name):
    for block in model:
        parallelize_module(block, mesh, plan(name))
    return model


def loss_of(model, x, recipe, mesh=None, name="tensor", **block):
    if name != "tensor":
        x = DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)])
    with fp8.fp8_autocast(recipe, **block):
        y = model(x)
    return (y.full_tensor() if isinstance(y, DTensor) else y).square().mean()


def assert_gradients(model, reference, tolerance):
    for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert error(whole(a.grad), whole(b.grad)) <= tolerance, (name, error(whole(a.grad), whole(b.grad)))


def matches_one_process(device, name, recipe, tolerance, bias, tokens, convert_after=False):
    mesh, alone, model = mesh_of(device), fp8.convert(blocks(device, bias=bias)), blocks(device, bias=bias)
    model = fp8.convert(parallelize(model if convert_after else fp8.convert(model), mesh, name))
    for step in range(2):
        x = batch(device, step, 0, 1, tokens=tokens)
        expected, loss = loss_of(alone, x, recipe), loss_of(model, x, recipe, mesh, name)
        (expected + loss).backward()
        assert loss.item() == pytest.approx(expected.item(), rel=min(tolerance / 10, 0.01))
    assert_gradients(model, alone, tolerance)


# A rank scales its own shard, so its rounding differs from one process's, unless the scales are powers of two.
PARALLEL = {
    "tensor": ("tensor", "delayed", 0.15, True, 8),
    "tensor, powers of two": ("tensor", "rowwise", 1e-3, True, 8),
    "tensor, converted afterwards": ("tensor", "rowwise", 1e-3, False, 8, True),
    "sequence": ("sequence", "delayed", 0.15, True, 8),
    "sequence, powers of two": ("sequence", "rowwise", 1e-3, True, 8),
    "fp8": ("fp8", "delayed", 0.15, False, 8),
    "fp8, uneven tokens": ("fp8 by layer", "delayed", 0.15, False, 7),
    "fp8 styles under a recipe that they step aside for": ("fp8", "rowwise", 1e-3, True, 8),
}


@pytest.mark.parametrize("case", PARALLEL)
def test_matches_one_process(case):
    TWO.run(matches_one_process, *PARALLEL[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["tensor", "sequence", "fp8"])
def test_matches_one_process_on_the_gpu(case):
    NCCL.run(matches_one_process, *PARALLEL[case])


def same_as_stock(device, name, bias):
    mesh, x, results, sent = mesh_of(device), batch(device, 0, 0, 1), [], []
    models = [parallelize(fp8.convert(blocks(device, bias=bias)), mesh, one) for one in ("sequence", name)]
    for model in models:
        with traffic() as counted:
            loss = loss_of(model, x, "tensorwise", mesh, name)
            loss.backward()
        sent.append(counted)
        results.append([loss, loss_of(model, x, None, mesh, name, enabled=False)])
        results[-1].append(loss_of(model, x, None, mesh, name, calibrating=True))
        assert model[0].ffn.up.fp8_meta["scaling_fwd"].scale[0] != 1
    assert torch.equal(*map(torch.stack, results))
    assert_gradients(*models, 1e-6)
    half = x.numel() // 2
    forward = [half] * 2  # gate and up share one
    assert sent[0]["all_gather"] == [4 * half] * 5  # the one in the middle collects the output for the loss
    assert sent[1]["all_gather"] == [*forward, 4 * half, *[4 * half if bias else half] * 2]
    assert sent[1]["all_reduce"].count(4) == len(forward) + (0 if bias else 2)


@pytest.mark.parametrize(("name", "bias"), [("fp8", False), ("fp8", True), ("fp8 by layer", False)])
def test_fp8_styles_give_the_stock_results_with_one_byte_a_value(name, bias):
    TWO.run(same_as_stock, name, bias)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.ffn = nn.RMSNorm(32), Mixer(32, True)

    def forward(self, x):
        return x + self.ffn(self.norm(x))


def stays_fused(device, name, compiled):
    mesh, x = mesh_of(device), batch(device, 0, 0, 1)
    alone = fp8.convert(blocks(device, bias=True)[:1].append(Attending().to(device)))
    model, styles = copy.deepcopy(alone), plan(name)
    parallelize_module(model[0], mesh, styles)
    renamed = {"ffn.gate": "ffn.a", "ffn.up": "ffn.b", "ffn.down": "ffn.out"}
    styles = {renamed.get(path, path): style for path, style in styles.items()} | {"ffn.c": styles["ffn.up"]}
    parallelize_module(model[1], mesh, styles)
    # Residual additions are not fused into norms that have the hooks of sequence parallelism.
    fused = [{at: how for at, how in fp8.summary(one).fused.items() if "residual" not in how} for one in (model, alone)]
    assert fused[0] == fused[1]
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    loss_of(alone, x, "rowwise").backward()
    loss = loss_of(run, x, "rowwise", mesh, name)
    with counting_ops() as ops:
        loss.backward()
    assert_gradients(model, alone, 1e-3 if device == "cpu" else 0.02)
    # Two GEMMs each for the stack, the layer after it and the feed-forward block's halves. Unfused, there are 14.
    assert sum(name.endswith("gemm") for name in ops.elements()) == 8 and ops["fp8autocast::norm_backward"] >= 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["tensor", "sequence", "fp8 by layer"])
def test_norms_stacks_and_feed_forwards_stay_fused(name, compiled):
    TWO.run(stays_fused, name, compiled)


def replicated_weight(device):
    mesh, x = mesh_of(device), batch(device, 0, 0, 1)
    alone, layer = (fp8.convert(blocks(device, bias=True)[0].ffn.up) for _ in range(2))
    distribute_module(layer, mesh)
    (loss_of(alone, x, "rowwise") + loss_of(layer, x, "rowwise", mesh, "sequence")).backward()
    assert_gradients(layer, alone, 1e-3)


def test_a_replicated_weight_with_sharded_tokens():
    TWO.run(replicated_weight)


def compiled(device, name):
    mesh, x = mesh_of(device), batch(device, 0, 0, 1)
    models = [parallelize(fp8.convert(blocks(device)[:1]), mesh, name) for _ in range(2)]
    torch.compiler.reset()
    models[1][0].compile(fullgraph=True, backend="aot_eager")
    for model in models * 2:
        loss_of(model, x, "delayed", mesh, name).backward()
    assert_gradients(*models, 1e-5)
    assert_state_alike(*models, rtol=1e-4)


@pytest.mark.parametrize("name", ["tensor", "fp8"])
def test_compiled(name):
    TWO.run(compiled, name)


def two_dimensions(device, name, enable_first, shape=(2, 2)):
    mesh = mesh_of(device, *shape)
    data, tensor = mesh["data"], mesh["tensor"]
    alone, plain, in_fp8 = (fp8.convert(blocks(device)) for _ in range(3))
    if enable_first:
        enable_fp8_all_gather(in_fp8)
    for model in (plain, in_fp8):
        parallelize(model, tensor, name)
        for block in enable_fp8_all_gather(model) if model is in_fp8 and not enable_first else model:
            fully_shard(block, mesh=data)
        fully_shard(model, mesh=data)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (alone, plain, in_fp8)]
    for step in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        expected = [loss_of(alone, batch(device, step, part, shape[0]), "delayed") for part in range(shape[0])]
        x = batch(device, step, data.get_local_rank(), shape[0])
        losses = [loss_of(model, x, "delayed", tensor, name, group=data) for model in (plain, in_fp8)]
        for loss in (sum(expected) / shape[0], *losses):
            loss.backward()
        assert losses[0].item() == losses[1].item() == pytest.approx(expected[data.get_local_rank()].item(), rel=0.01)
        assert_gradients(in_fp8, plain, 0)
        assert_gradients(in_fp8, alone, 0.15)
        for optimizer in optimizers:
            optimizer.step()
        precompute_fp8_scales_for_fsdp(in_fp8)
    assert in_fp8[0].ffn.down._fp8.gatherer.latest == "fp8"


@pytest.mark.parametrize(("name", "enable_first"), [("tensor", True), ("fp8", False)])
def test_with_fsdp_on_a_2d_mesh(name, enable_first):
    FOUR.run(two_dimensions, name, enable_first)


@pytest.mark.gpu
def test_with_fsdp_on_a_2d_mesh_on_the_gpu():
    NCCL.run(two_dimensions, "fp8", False, (1, 1))


def all_gather(device):
    """The ranks' tensors differ a hundredfold in size, and so in scale."""
    for axis in (None, 0, 1):
        x8 = Float8Tensor.from_tensor(torch.randn(4, 6, device=device) * 100 ** dist.get_rank(), axis=axis)
        expected = torch.cat(gathered(x8.dequantize().cpu())).to(device)
        joined = functional.wait_tensor(functional.all_gather_tensor(x8, 0, dist.group.WORLD))
        assert type(joined) is Float8Tensor and joined.axis == axis
        rounding = 0 if axis == 1 else 2**-4 * 1.001
        assert ((joined.dequantize() - expected).abs() <= rounding * expected.abs() + joined.scale_inv / 1000).all()
    x = torch.full((2, 2), torch.nan if dist.get_rank() == dist.get_world_size() - 1 else 1.0, device=device)
    assert functional.all_gather_tensor(Float8Tensor.from_tensor(x), 0, dist.group.WORLD).dequantize().isnan().all()


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_all_gather_of_a_float8_tensor(ranks):
    ranks.run(all_gather)


def pending_input(device):
    """A row-parallel layer's output is a collective still under way."""
    alone = fp8.convert(nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 16)))
    model = parallelize_module(copy.deepcopy(alone), mesh_of(device), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for one in (alone, model):
        loss_of(one, batch(device, 0, 0, 1), "delayed").backward()
    assert_gradients(model, alone, 0.15)


def test_a_plain_layer_after_a_parallel_one():
    TWO.run(pending_input)
