"""DeepSpeed's ZeRO and FSDP1, which both flatten parameters. On two gloo ranks, and on one GPU."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from fp8autocast.runtime import memory
from tests.support.chats import chats, decoder
from tests.support.integrations import casts
from tests.support.language_models import gpt2
from tests.support.ranks import Ranks, scaling_state

pytest.importorskip("accelerate")
from tests.support.trainer import TOKENS, llama

needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    yield (started := Ranks(2) if request.param == "gloo" else Ranks(1, "nccl", "cuda"))
    started.stop()


def tokens(step, device):
    return TOKENS.roll(step, 0)[2 * dist.get_rank() :][:2].to(device)


def facts(model):
    found = fp8.summary(model)
    return [layer[:3] for layer in found.layers], found.coverage, found.flop_share


def plain_run(device, dtype, steps, micro_batches=1, **options):
    """The losses without any sharding, each rank's gradients averaged by hand."""
    model = always_fp8(
        fp8.convert(llama(tie_word_embeddings=True).to(device, dtype), **options), fuse_loss="fuse_loss" in options
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(steps * micro_batches):
        (loss := model(tokens(step, device), labels=tokens(step, device)).loss).div(micro_batches).backward()
        losses.append(loss.item())
        if (step + 1) % micro_batches == 0:
            for weight in model.parameters():
                dist.all_reduce(weight.grad.div_(dist.get_world_size()))
            optimizer.step()
            optimizer.zero_grad()
    return losses, model


def fsdp_case(device, folder, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def run(resume):
        model = always_fp8(llama(tie_word_embeddings=True).to(device))
        if resume:
            model.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt"))
        policy, where = ModuleWrapPolicy([type(model.model.layers[0])]), next(model.parameters()).device
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=where, use_orig_params=use_orig_params
        )
        if resume:
            fp8.load_meta(model, folder / f"{dist.get_rank()}.npz")
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for step in range(2 * resume, 4):
            assert facts(model) == facts(plain)
            (loss := model(tokens(step, device), labels=tokens(step, device)).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == 1:
                torch.save(model.state_dict(), folder / f"{dist.get_rank()}.pt")
                fp8.save_meta(model, folder / f"{dist.get_rank()}.npz")
        return losses, model

    expected, plain = plain_run(device, torch.float32, 4)
    losses, whole = run(False)
    assert losses == pytest.approx(expected, rel=1e-4) and casts(whole) == 4
    rest, resumed = run(True)
    assert rest == losses[2:] and scaling_state(resumed) == scaling_state(whole)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_first_fsdp(ranks, tmp_path, use_orig_params):
    ranks.run(fsdp_case, tmp_path, use_orig_params)


def start_deepspeed(device):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", DS_ACCELERATOR=device, OMP_NUM_THREADS="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes two minutes to compile
    return deepspeed


def deepspeed_case(device, folder, stage, partitioned, options):
    deepspeed = start_deepspeed(device)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config |= {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}}
    config |= {"zero_allow_untested_optimizer": True}

    def run(resume):
        model = llama(tie_word_embeddings=True).to(device)
        if partitioned:
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
            assert model.lm_head.weight.shape == (0,)
        always_fp8(fp8.convert(model, **options), keep_weights=stage == 2, fuse_loss="fuse_loss" in options)
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5), config=config
        )
        if resume:
            engine.load_checkpoint(folder)
            fp8.load_meta(model, folder / f"{dist.get_rank()}.npz")
        losses = []
        for step in range(4 * resume, 8):
            engine.backward(loss := engine(tokens(step, device), labels=tokens(step, device)).loss)
            engine.step()
            losses.append(loss.item())
            if step == 3:
                engine.save_checkpoint(folder)
                fp8.save_meta(model, folder / f"{dist.get_rank()}.npz")
        assert facts(model) == facts(plain)
        return losses, model

    expected, plain = plain_run(device, torch.float32, 4, 2, **options)
    losses, whole = run(False)
    assert losses == pytest.approx(expected, rel=2e-3) and casts(whole) == 8, (losses, expected)
    rest, resumed = run(True)
    assert rest == losses[4:] and scaling_state(resumed) == scaling_state(whole)


@needs_deepspeed
@pytest.mark.parametrize(
    ("stage", "partitioned", "options"),
    [(2, False, {}), (3, False, {"low_memory": True}), (3, True, {"fuse_loss": True})],
    ids=["zero_2", "zero_3", "zero_init"],
)
def test_deepspeed(ranks, tmp_path, stage, partitioned, options):
    ranks.run(deepspeed_case, tmp_path, stage, partitioned, options)


def packed_deepspeed_case(device, stage):
    deepspeed = start_deepspeed(device)
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    config |= {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}}

    def run(**options):
        torch.manual_seed(0)
        model = gpt2().to(device) if stage == 3 else decoder(device=device)  # GPT-2 passes its mask by position
        model.train().gradient_checkpointing_enable()
        always_fp8(model, "rowwise", **options)
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
        )
        losses = []
        for _ in range(4):
            engine.backward(loss := engine(**chats((9 + 30 * dist.get_rank(), 5, 20), device=device)).loss)
            engine.step()
            losses.append(loss.item())
        return losses, fp8.summary(model).features

    expected, _ = run(unpad=False, recompute="always")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "usage", lambda _: memory.Usage(1, 1, 1))
        patch.setattr(memory, "capacity", lambda _: 1e12)
        losses, features = run()
    assert losses == pytest.approx(expected, rel=0.02) and losses[-1] < 0.97 * losses[0], losses
    assert features["unpad"] == "on" and features["recompute"].startswith("0 of "), features


@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_without_padding_or_recomputation(ranks, stage):
    ranks.run(packed_deepspeed_case, stage)


def trainer_case(device, folder):
    """`from_pretrained` builds the model under zero.Init, once the arguments name ZeRO-3."""
    start_deepspeed(device)
    import transformers

    from fp8autocast.integrations.huggingface import FP8Callback
    from tests.support.trainer import DATA

    llama().save_pretrained(folder / "start")
    dist.barrier()

    def run(resume):
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        settings |= {"bf16": True, "use_cpu": device == "cpu", "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(folder), deepspeed=config, logging_steps=1, **settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "start")
        assert model.lm_head.weight.shape == (0,)
        trainer = transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[FP8Callback()])
        trainer.train(resume_from_checkpoint=resume)
        assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine" and casts(model) == 4
        return [one["loss"] for one in trainer.state.log_history[:4]], scaling_state(model)

    assert run(None) == run(str(folder / "checkpoint-2"))


@needs_deepspeed
def test_the_hugging_face_trainer_under_zero_3(ranks, tmp_path):
    ranks.run(trainer_case, tmp_path)
