"""The integrations on two gloo ranks. In processes of their own, because trainers leave global settings behind."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fp8autocast as fp8
from tests.support.integrations import batch, mlp, titan_debug_model, titan_train, token_loss
from tests.support.ranks import Ranks, gathered, scaling_state, traffic
from tests.support.zoo import error

# pip install --no-deps --target THIS_FOLDER torchtitan==0.2.2
TORCHTITAN_0_2 = Path(sys.prefix, "torchtitan-0.2")


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


needs_torchtitan_0_3 = pytest.mark.skipif(
    not any(one.version.startswith("0.3.") for one in importlib.metadata.distributions(name="torchtitan")),
    reason="needs torchtitan 0.3",
)


@pytest.fixture(scope="module")
def ranks():
    yield (two := Ranks(2))
    two.stop()


def as_under_torchrun():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def saved_files(folder):
    dist.barrier()
    return sorted(file.name for file in folder.glob("*.npz"))


def outcome(model):
    """Taken at once, because a model that is bound to a group is also updated by later runs' blocks."""
    return [weight.tolist() for weight in model.parameters()], scaling_state(model)


def sum_gradients_as_gloo_can(model):
    for module in model.modules():
        if hasattr(module, "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)


def trainer_case(_device, folder):
    as_under_torchrun()
    from tests.support.trainer import trained

    for group, files in ((None, ["fp8_meta.npz", "fp8_meta_rank1.npz"]), (dist.group.WORLD, ["fp8_meta.npz"])):
        whole = outcome(trained(folder, group=group))
        assert saved_files(folder / "checkpoint-2") == files
        assert outcome(trained(folder, folder / "checkpoint-2", group=group)) == whole
        first, second = gathered(whole)
        assert (first == second) == (group is not None)


@needs("accelerate")
@needs("transformers")
def test_hugging_face_trainer(ranks, tmp_path):
    ranks.run(trainer_case, tmp_path)


def accelerate_case(_device, folder):
    as_under_torchrun()
    from accelerate import Accelerator

    from fp8autocast.integrations.accelerate import attach

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(attach(accelerator, mlp()))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    accelerator.backward(model(batch(0, dist.get_rank())).square().mean())
    first, second = gathered(scaling_state(model))
    if accelerator.is_main_process:
        accelerator.save_state(str(folder))
    assert saved_files(folder) == ["fp8_meta.npz"]
    accelerator.backward(model(batch(1)).square().mean())
    accelerator.load_state(str(folder))
    assert scaling_state(model) == first != second


@needs("accelerate")
def test_accelerate_may_save_on_the_main_process_alone(ranks, tmp_path):
    ranks.run(accelerate_case, tmp_path)


def lightning_case(_device, folder):
    as_under_torchrun()
    from fp8autocast.integrations.lightning import FP8Precision
    from tests.support.lightning import fit

    def run(epochs, **options):
        return fit(epochs, FP8Precision(), devices=2, strategy="ddp", **options)

    whole = outcome(model := run(2))
    run(1, save=folder / "half.ckpt")
    assert outcome(run(2, resume=folder / "half.ckpt")) == whole
    first, second = gathered(model.net[0].fp8_meta["scaling_fwd"].scale.tolist())
    assert first == second


@needs("lightning")
def test_lightning_trainer(ranks, tmp_path):
    ranks.run(lightning_case, tmp_path)


def torchtitan_case(_device, folder, degrees, compiled):
    import torchtitan.distributed.parallel_dims as dimensions
    from torchtitan.config import CompileConfig, ParallelismConfig
    from torchtitan.distributed import utils
    from torchtitan.trainer import Trainer

    from fp8autocast.integrations.torchtitan import FP8CheckpointManager, FP8Converter

    dimensions.device_type = "cpu"
    parallelism = ParallelismConfig(**degrees)
    parallel_dims = dimensions.ParallelDims.from_config(parallelism, 2)
    utils.set_spmd_backend(parallelism.spmd_backend)

    def run(*converters, **options):
        """What torchtitan's Trainer does, which itself needs a GPU."""
        spec = titan_debug_model(*converters)
        config = Trainer.Config(model_spec=spec, parallelism=parallelism)
        config.training.seq_len = 16
        spec.model.update_from_config(config=config)
        config.to_dict()
        with torch.device("meta"):
            model = spec.model.build()
        model.verify_module_protocol()
        model = spec.parallelize_fn(
            model,
            parallel_dims=parallel_dims,
            training=config.training,
            parallelism=parallelism,
            compile_config=CompileConfig(enable=compiled and bool(converters), backend="aot_eager"),
            ac_config=config.activation_checkpoint,
            dump_folder=str(folder),
        )
        sum_gradients_as_gloo_can(model)
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        with torch.no_grad():
            model.init_weights()
        checkpoint = FP8CheckpointManager.Config(enable=True, interval=2, **options) if converters else None
        with utils.get_spmd_context(parallel_dims=parallel_dims)():
            return titan_train(model, checkpoint, folder, 0 if parallel_dims.tp_enabled else dist.get_rank()), model

    losses, whole = run(FP8Converter.Config())
    plain, _ = run()
    assert losses != plain and losses == pytest.approx(plain, rel=0.03), (losses, plain)
    rest, resumed = run(FP8Converter.Config(), load_only=True)
    assert rest == losses[2:] and scaling_state(resumed) == scaling_state(whole)


@needs_torchtitan_0_3
@pytest.mark.parametrize(
    ("degrees", "compiled"),
    [
        ({"data_parallel_shard_degree": 2, "spmd_backend": "partial_dtensor"}, True),
        ({"tensor_parallel_degree": 2, "spmd_backend": "partial_dtensor"}, False),
    ],
    ids=["fsdp_compiled", "tensor_parallel"],
)
def test_torchtitan(ranks, tmp_path, degrees, compiled):
    ranks.run(torchtitan_case, tmp_path, degrees, compiled)


def local_tensors_case(_device):
    """torchtitan's default back end, whose layers see plain shards. Without FSDP2, which refuses it in torch 2.13."""
    import torchtitan.distributed.parallel_dims as dimensions
    from torchtitan.config import ParallelismConfig
    from torchtitan.distributed import utils

    from fp8autocast.integrations.torchtitan import FP8Converter

    dimensions.device_type = "cpu"
    parallelism = ParallelismConfig(tensor_parallel_degree=2, spmd_backend="spmd_types")
    parallel_dims = dimensions.ParallelDims.from_config(parallelism, 2)
    utils.set_spmd_backend("spmd_types")

    def gradient(*converters):
        config = titan_debug_model(*converters).model
        config.update_from_config(config=SimpleNamespace(parallelism=parallelism))
        torch.manual_seed(0)
        (model := config.build()).init_weights()
        model.parallelize(parallel_dims)
        with utils.get_spmd_context(parallel_dims=parallel_dims)():
            token_loss(model, 0).backward()
        return model.layers["0"].feed_forward.w1.weight.grad

    ours = gradient(FP8Converter.Config())
    assert ours.shape == (384, 256) and 0.01 < error(ours, gradient()) < 0.2


@needs_torchtitan_0_3
def test_torchtitan_with_local_tensors(ranks):
    ranks.run(local_tensors_case)


def legacy_case(_device, folder):
    sys.path.insert(0, str(TORCHTITAN_0_2))
    import torch.distributed.checkpoint as dcp
    import torchtitan.distributed.parallel_dims as dimensions
    from torchtitan.config import JobConfig
    from torchtitan.models.llama3 import get_train_spec
    from torchtitan.protocols.model_converter import build_model_converters

    from fp8autocast.integrations.torchtitan_legacy import register, scaling_state

    register()
    dimensions.device_type = "cpu"
    parallel_dims = dimensions.ParallelDims(dp_replicate=1, dp_shard=2, cp=1, tp=1, pp=1, ep=1, etp=1, world_size=2)

    def run(gather, resume=False):
        job, spec = JobConfig(), get_train_spec()
        job.model.converters, options = ["fp8autocast"], job.quantize.linear.float8
        options.filter_fqns = ["attention.wk", "absent"]
        options.enable_fsdp_float8_all_gather = options.precompute_float8_dynamic_scale_for_fsdp = gather
        with torch.device("meta"):
            model = spec.model_cls(dataclasses.replace(spec.model_args["debugmodel"], n_layers=2, max_seq_len=16))
        (converters := build_model_converters(job, parallel_dims)).convert(model)
        assert sum(layer.fp8 for layer in fp8.summary(model).layers) == 12
        model = spec.parallelize_fn(model, parallel_dims, job)
        sum_gradients_as_gloo_can(model)
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        with torch.no_grad():
            model.init_weights()
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        optimizer.register_step_post_hook(lambda *_: converters.post_optimizer_hook([model]))
        if resume:
            dcp.load({"model": model, "fp8": scaling_state([model])}, checkpoint_id=folder)
        for step in range(2 * resume, 4):
            with traffic() if step == 3 else contextlib.nullcontext() as sent:
                (loss := token_loss(model, step, dist.get_rank())).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == 1 and gather:
                dcp.save({"model": model, "fp8": scaling_state([model])}, checkpoint_id=folder)
        return losses, sum(sent["all_gather"]), len(sent["all_reduce"])

    (losses, sent, reductions), (plain, sent_plain, _) = run(True), run(False)
    assert losses == pytest.approx(plain, rel=0.01) and losses[-1] < losses[0], (losses, plain)
    assert sent < 0.75 * sent_plain and not reductions, (sent, sent_plain, reductions)
    assert run(True, resume=True)[0] == losses[2:]


@pytest.mark.skipif(not TORCHTITAN_0_2.is_dir(), reason=f"needs torchtitan 0.2 in {TORCHTITAN_0_2}")
def test_torchtitan_0_2_with_fp8_all_gather(tmp_path):
    two = Ranks(2)
    try:
        two.run(legacy_case, tmp_path)
    finally:
        two.stop()
