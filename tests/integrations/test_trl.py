import importlib
import json
import math
import shutil

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from tests.support.graphs import replays
from tests.support.integrations import casts, same_weights

trl, datasets, peft, transformers = map(pytest.importorskip, ("trl", "datasets", "peft", "transformers"))
from fp8autocast.integrations.huggingface import FP8Callback  # noqa: E402
from tests.support.trainer import llama, save_with_tokenizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")

PROMPTS = ["a b", "c d e", "f", "g h a b"] * 2
ROWS = {
    "SFT": [{"text": f"{prompt} c a f e"} for prompt in PROMPTS],
    "DPO": [{"prompt": prompt, "chosen": " a b c", "rejected": " h g"} for prompt in PROMPTS],
    "GRPO": [{"prompt": prompt} for prompt in PROMPTS],
}
FULL_AND_LORA = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    # Large weights, so that FP8's rounding shows in the log-probabilities.
    return save_with_tokenizer(llama(initializer_range=0.3), tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def make(pretrained, tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def make(kind, *, model=pretrained, lora=False, callbacks=None, device="cpu", data=None, **options):
        settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "bf16": True}
        settings |= {"per_device_train_batch_size": 2, "use_cpu": device == "cpu", "report_to": "none"}
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1} if kind == "GRPO" else {}
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(str(tmp_path), disable_tqdm=True, **settings | options),
            train_dataset=data or datasets.Dataset.from_list(ROWS[kind]),
            peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if lora else None,
            callbacks=[FP8Callback()] if callbacks is None else callbacks,
            **({"reward_funcs": reward} if kind == "GRPO" else {}),
        )

    return make


def recipes_seen(trainer):
    """Of every call of the first decoder layer, in the policy and in the reference; None where FP8 was off."""
    seen, state = set(), fp8.FP8State()
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        layer = next(one for one in model.modules() if type(one).__name__.endswith("DecoderLayer"))
        layer.register_forward_pre_hook(lambda *_: seen.add(state.get_fp8_recipe() if state.is_fp8_enabled() else None))
    return seen


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


@FULL_AND_LORA
@pytest.mark.parametrize("kind", ROWS)
def test_trains_in_fp8_from_an_exact_start_and_resumes(make, tmp_path, kind, lora, device):
    whole = make(kind, lora=lora, device=device.type)
    seen, first = recipes_seen(whole), first_log(whole)
    assert seen == {fp8.DelayedScaling() if kind == "SFT" else fp8.RowwiseScaling(power_of_two=False)}
    assert sum(layer.fp8 for layer in fp8.summary(whole.model).layers) == 7
    if kind == "SFT":
        assert casts(whole.model) == 4
    elif kind == "DPO":
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    else:
        assert first["kl"] == 0 and whole.state.log_history[3]["kl"] > 0
    resumed = make(kind, lora=lora, device=device.type)
    recipes_seen(resumed)  # a model with a hook keeps its padding, and so rounds otherwise
    assert not same_weights(resumed.model, whole.model)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert same_weights(resumed.model, whole.model)


@FULL_AND_LORA
@pytest.mark.parametrize("kind", ROWS)
def test_padding_and_graphs_turn_themselves_on(make, pretrained, kind, lora, graphs):
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, attn_implementation="sdpa")
    trainer = make(kind, model=model, lora=lora, device=graphs.type, max_steps=6, save_strategy="no")
    first = first_log(trainer)
    assert fp8.summary(trainer.model).features["unpad"] == "on" and replays(trainer.model) > 0
    if kind == "DPO":
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    elif kind == "GRPO":
        assert first["kl"] == 0
    else:
        plain = first_log(make(kind, lora=lora, device=graphs.type, callbacks=[], max_steps=1))
        assert all(first[name] == pytest.approx(plain[name], rel=0.05) for name in ("loss", "entropy"))


@FULL_AND_LORA
def test_always_fp8_alone_serves_supervised_training(make, pretrained, lora):
    model = always_fp8(fp8.convert(transformers.AutoModelForCausalLM.from_pretrained(pretrained), fuse_loss=True))
    make("SFT", model=model, lora=lora, callbacks=[], max_steps=2).train()
    assert casts(model) == 2


def test_always_fp8_alone_refuses_a_reference_that_rounds_otherwise(make, pretrained):
    model = always_fp8(transformers.AutoModelForCausalLM.from_pretrained(pretrained), "rowwise")
    make("SFT", model=model, callbacks=[], max_steps=1).train()
    with pytest.raises(fp8.StateError, match=r"Only one of the policy.*FP8Callback"):
        make("DPO", model=model, callbacks=[], max_steps=1).train()


def test_always_fp8_alone_serves_preferences_with_adapters_under_row_scales(make, pretrained):
    def trainer(recipe):
        model = always_fp8(transformers.AutoModelForCausalLM.from_pretrained(pretrained), recipe)
        return make("DPO", model=model, lora=True, callbacks=[], max_steps=1)

    assert first_log(trainer("rowwise"))["loss"] == pytest.approx(math.log(2), abs=1e-6)
    with pytest.raises(fp8.RecipeError, match="rowwise"):
        trainer(None).train()


def test_the_reference_repeats_the_policys_choices(make, pretrained):
    model = fp8.convert(transformers.AutoModelForCausalLM.from_pretrained(pretrained), skip="o_proj", fuse=False)
    trainer = make("DPO", model=fp8.set_recipe(model, "down_proj", "blockwise"), max_steps=1)
    assert first_log(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert sum(layer.fp8 for layer in fp8.summary(trainer.ref_model).layers) == 6


def test_precomputed_log_probabilities_are_not_taken_from_a_run_without_fp8(make, tmp_path):
    datasets.Dataset.from_list(ROWS["DPO"]).save_to_disk(tmp_path / "data")
    options = {
        "precompute_ref_log_probs": True,
        "max_steps": 1,
        "data": datasets.load_from_disk(str(tmp_path / "data")),
    }
    late = make("DPO", callbacks=[], **options)
    assert first_log(make("DPO", **options))["loss"] == pytest.approx(math.log(2), abs=1e-4)
    late.add_callback(FP8Callback())
    with pytest.raises(fp8.StateError, match="precompute_ref_log_probs"):
        late.train()


def test_a_callback_may_be_added_late(make):
    (trainer := make("DPO", callbacks=[], max_steps=1)).add_callback(FP8Callback())
    seen = recipes_seen(trainer)
    assert first_log(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert seen == {fp8.RowwiseScaling(power_of_two=False)}


def test_one_scale_for_each_tensor_is_refused(make):
    with pytest.raises(fp8.RecipeError, match="depends on the rest of its batch"):
        make("DPO", callbacks=[FP8Callback("tensorwise")])


def test_a_frozen_policy_needs_adapters_or_a_frozen_reference(make, pretrained):
    def frozen():
        fp8.quantize_model_fp8(model := transformers.AutoModelForCausalLM.from_pretrained(pretrained))
        return model

    assert first_log(make("DPO", model=frozen(), lora=True, max_steps=1))["loss"] == pytest.approx(math.log(2))
    with pytest.raises(fp8.ConversionError, match="Freeze ref_model"):
        make("DPO", model=frozen())


@pytest.mark.parametrize("options", [["--optimizer=adamw8bit"], ["--lora"]], ids=["full", "lora"])
def test_the_preference_recipe_learns_from_ln_2_and_resumes(pretrained, tmp_path, options):
    pytest.importorskip("torchao")
    main, data = importlib.import_module("preferences").main, tmp_path / "pairs.jsonl"
    data.write_text("\r\n".join(map(json.dumps, ROWS["DPO"])), encoding="utf-16")
    argv = [f"--model={pretrained}", f"--data={data}", f"--output={tmp_path / 'run'}", *options]
    argv += ["--steps=2", "--save-every=1", "--batch-size=2", "--lr=0.01"]
    with torch.compiler.set_stance("force_eager"):
        whole = main(argv)
        assert whole["before"] == pytest.approx(math.log(2), abs=1e-6) and whole["after"] < 0.68
        shutil.rmtree(tmp_path / "run/checkpoint-2")
        assert main([*argv, "--resume"]) == whole


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{", "Line 2 .* not valid JSON"),
        ('{"prompt": "a", "chosen": "b"}', "Line 2 .* needs .* as texts"),
        ("", "1 pair"),
    ],
)
def test_the_preference_recipe_names_bad_data(tmp_path, second, message):
    (tmp_path / "pairs.jsonl").write_text(f"{json.dumps(ROWS['DPO'][0])}\n{second}")
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("preferences").main([f"--data={tmp_path / 'pairs.jsonl'}", f"--output={tmp_path}"])
