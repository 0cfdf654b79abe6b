"""What `FP8Callback()` turns on in a fine-tune on chats of uneven length, and what it tells the user."""

import itertools
import math

import pytest
import torch

import fp8autocast as fp8
from tests.support.chats import counting, decoder
from tests.support.graphs import replays, runner_of
from tests.support.integrations import same_weights

transformers = pytest.importorskip("transformers")
from fp8autocast.integrations.huggingface import FP8Callback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")


def trainer(folder, device, kind=transformers.Trainer, metrics=None, **options):
    settings = {"max_steps": 6, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "logging_steps": 3}
    settings |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": device.type == "cpu", "bf16": True, "report_to": "none", "disable_tqdm": True}
    return kind(
        decoder(),
        transformers.TrainingArguments(folder, learning_rate=1e-2, remove_unused_columns=False, **settings),
        data_collator=lambda seeds: counting(seeds[0]),
        train_dataset=list(range(12)),
        eval_dataset=[12],
        compute_metrics=metrics,
        callbacks=[FP8Callback(**options)],
    )


def spoil_every_third_loss():
    terms = itertools.cycle([0.0, 0.0, math.inf])

    def hook(model, args, output):
        output["loss"] = output.loss + (next(terms) if model.training else 0)

    return hook


def test_it_says_once_what_is_on_logs_repairs_and_resumes_exactly(graphs, tmp_path, capsys):
    whole = trainer(tmp_path, graphs, metrics=lambda one: {"classes": one.predictions.shape[-1]})
    whole.train()
    printed, history = capsys.readouterr().out, whole.state.log_history
    assert [printed.count(f"{name}: on") for name in ("fuse_loss", "unpad", "cuda_graphs")] == [1, 1, 1]
    first, second = (log["fp8/repaired_casts"] for log in history if "loss" in log)
    assert 0 < first < 0.5 and 0 <= second < 0.5  # the first step has no scales yet
    assert history[1]["eval_classes"] == 96 and replays(whole.model) >= 8
    assert whole.state.total_flos == sum(whole.floating_point_ops(counting(seed)) for seed in range(12))
    assert runner_of(whole.model).graphs.pool_bytes == 0
    resumed = trainer(tmp_path, graphs)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert same_weights(resumed.model, whole.model)


def test_a_loss_of_ones_own_gets_padding_and_logits(graphs, tmp_path, capsys):
    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs)
            loss = output.loss + output.logits.square().mean()
            return (loss, output) if return_outputs else loss

    runs = [trainer(tmp_path, graphs, Distilling, **one) for one in ({}, {"fuse_loss": False, "unpad": False})]
    runs[0].train()
    printed = capsys.readouterr().out
    assert "unpad: off: the trainer's own loss" in printed and "fuse_loss: off: something reads" in printed
    runs[1].train()
    assert runs[0].state.log_history[0]["loss"] == pytest.approx(runs[1].state.log_history[0]["loss"], rel=0.01)


@pytest.mark.parametrize("in_fp8", [None, True])
def test_evaluation_is_of_the_weights_that_are_saved(tmp_path, in_fp8):
    one = trainer(tmp_path, torch.device("cpu"), evaluate_in_fp8=in_fp8)
    with torch.no_grad(), torch.autocast("cpu"):
        plain = decoder()(**counting(12)).loss.item()
    assert (one.evaluate()["eval_loss"] == pytest.approx(plain, rel=1e-6)) == (in_fp8 is None)


def test_a_bad_option_is_refused():
    with pytest.raises(fp8.ConversionError, match="evaluate_in_fp8='yes'"):
        FP8Callback(evaluate_in_fp8="yes")


def test_a_loss_that_is_not_finite_is_filtered_from_the_logs_as_without_us(device, tmp_path):
    logs = []
    for with_callback in (True, False):
        one = trainer(tmp_path, device)
        one.args.learning_rate = 0.0
        one.model.register_forward_hook(spoil_every_third_loss())
        if not with_callback:
            one.remove_callback(FP8Callback)
        logs.append(one.train().training_loss)
        assert "training_step" not in vars(one) and "backward" not in vars(one.accelerator)
    assert math.isfinite(logs[0]) and logs[0] == pytest.approx(logs[1], rel=0.01)
