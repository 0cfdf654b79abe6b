import importlib.util
import json
import shutil

import pytest
import torch

import fp8autocast as fp8
from tests.support.integrations import assert_same_run, casts, logs, same_weights
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from tests.support.trainer import DATA, llama, trained, trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1},
        {"lora": True, "gradient_checkpointing": True},
        {"rebuilt": True, "bf16": True},
    ],
    ids=["bf16", "lora", "model_init"],
)
def test_resumes_exactly(tmp_path, options, device):
    options = options | {"use_cpu": device.type == "cpu"}
    whole = trained(tmp_path / "a", **options)
    assert casts(whole) == 4 * options.get("gradient_accumulation_steps", 1)
    assert_same_run(trained(tmp_path / "b", tmp_path / "a/checkpoint-2", **options), whole)


def test_loss_is_near_that_of_high_precision_and_the_model_loads_without_us(tmp_path):
    ours, plain = trainer(tmp_path / "a"), trainer(tmp_path / "b", callback=False)
    losses = ours.train().training_loss, plain.train().training_loss
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.01)
    assert same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a/checkpoint-4"), ours.model)


def test_a_missing_file_is_logged_and_a_damaged_one_raises(tmp_path):
    whole, file = trained(tmp_path), tmp_path / "checkpoint-2/fp8_meta.npz"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(fp8.MetaError, match="damaged"):
        trained(tmp_path, file.parent)
    file.unlink()
    with logs("fp8_meta.npz"):
        assert not same_weights(trained(tmp_path, file.parent), whole)


def test_never_takes_the_state_of_another_run(tmp_path):
    whole = trained(tmp_path / "a")
    moved = shutil.move(tmp_path / "a/checkpoint-2", tmp_path / "moved")
    trained(tmp_path / "b", learning_rate=0.1)
    with logs("resume_from_checkpoint"):
        trained(tmp_path / "b", moved)
    assert_same_run(trained(tmp_path / "b", moved, resume_from_checkpoint=str(moved)), whole)


def test_takes_up_a_run_that_began_without_fp8(tmp_path):
    trained(tmp_path, callback=False)
    with logs("without FP8Callback"):
        assert casts(trained(tmp_path, tmp_path / "checkpoint-2")) == 2
    assert (tmp_path / "checkpoint-4/fp8_meta.npz").exists()


def test_a_stateless_recipe_needs_no_file(tmp_path):
    whole = trained(tmp_path, recipe="rowwise")
    assert not list(tmp_path.rglob("*.npz"))
    assert same_weights(trained(tmp_path, tmp_path / "checkpoint-2", recipe="rowwise"), whole)


def test_the_best_model_comes_with_its_state(tmp_path):
    # The highest loss counts as best, so that the first checkpoint wins.
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    one = trainer(tmp_path, eval_strategy="steps", eval_steps=2, **options)
    one.train_dataset = DATA[:2]
    one.train()
    assert one.state.best_model_checkpoint.endswith("checkpoint-2") and casts(one.model) == 2


def test_a_trainer_may_call_the_base_model(tmp_path):
    class OnHiddenStates(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.model(inputs["input_ids"]).last_hidden_state.square().mean()

    assert casts(trained(tmp_path, kind=OnHiddenStates, max_steps=2)) == 2


def test_a_trainer_that_bypasses_every_model_is_told_once(tmp_path):
    class Bypassing(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.model.layers[0].mlp(model.model.embed_tokens(inputs["input_ids"])).square().mean()

    with pytest.warns(fp8.FP8Warning, match="without FP8") as caught:
        trained(tmp_path, kind=Bypassing, max_steps=3)
    assert sum(one.category is fp8.FP8Warning for one in caught) == 1


def test_adapters_on_a_frozen_base_train_and_resume(tmp_path):
    peft = pytest.importorskip("peft")

    def run(resume=None):
        fp8.quantize_model_fp8(base := llama())
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))
        return trained(tmp_path, resume, model=model)

    whole = run()
    assert all(weight.any() for name, weight in whole.named_parameters() if "lora_B" in name)
    assert not list(tmp_path.rglob("*.npz"))
    assert same_weights(run(tmp_path / "checkpoint-2"), whole)


@pytest.fixture
def finetune(monkeypatch):
    spec = importlib.util.spec_from_file_location("finetune_hf", ROOT / "recipes/finetune_hf.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def tiny_pretrained(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: index for index, word in enumerate(["?", "<end>", *"abcdefgh"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        tmp_path / "model"
    )
    llama().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_recipe_learns_and_resumes(finetune, tiny_pretrained, tmp_path, lora):
    if lora:
        pytest.importorskip("peft")
    lines = [{"text": "a b c d e f g h"}, {"messages": [{"role": "a", "content": "b c d"}]}] * 20
    (tmp_path / "data.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    argv = [*lora, f"--model={tiny_pretrained}", f"--data={tmp_path / 'data.jsonl'}", f"--output={tmp_path / 'run'}"]
    argv += ["--steps=4", "--save-every=2", "--seq-len=16", "--batch-size=2", "--lr=0.01"]
    whole = finetune.main(argv)
    assert whole["after"] < whole["before"] - 0.02
    with pytest.raises(SystemExit, match="earlier run"):
        finetune.main(argv)
    shutil.rmtree(tmp_path / "run/checkpoint-4")
    with pytest.raises(SystemExit, match="whose --model was"):
        finetune.main([*argv, "--resume", f"--model={shutil.copytree(tiny_pretrained, tmp_path / 'other')}"])
    assert finetune.main([*argv, "--resume"])["after"] == pytest.approx(
        whole["after"], abs=1e-3 * torch.cuda.is_available()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "Line 1 .* not valid JSON"),
        (b'\n{"text": 3}', "Line 2 .* needs"),
        (b"PK\0", "not plain text"),
        (b"", "is empty"),
    ],
)
def test_recipe_names_bad_data(finetune, tiny_pretrained, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main(
            [f"--model={tiny_pretrained}", f"--data={tmp_path / 'data.jsonl'}", f"--output={tmp_path / 'run'}"]
        )


@pytest.mark.parametrize(("name", "encoding"), [("a.jsonl", "utf-16"), ("a.ndjson", "cp1252"), ("a.json", "utf-8")])
def test_recipe_reads_records_however_they_were_saved(finetune, tmp_path, name, encoding):
    (tmp_path / name).write_bytes('{"text": "café"}\r\n{"text": "thé"}\r\n'.encode(encoding))
    assert finetune.read_data(tmp_path / name, None) == ["café", "thé"]


@pytest.mark.parametrize("result", ["final", "base-fp8", "merged-fp8"])
def test_recipe_neither_replaces_nor_reuses_an_earlier_result(finetune, tiny_pretrained, tmp_path, result):
    (tmp_path / "run" / result).mkdir(parents=True)
    with pytest.raises(SystemExit, match=f"earlier run's {result}"):
        finetune.main([f"--model={tiny_pretrained}", f"--output={tmp_path / 'run'}", "--round-trip"])


def test_recipe_goes_from_one_fp8_checkpoint_to_a_better_one(finetune, tiny_pretrained, tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("compressed_tensors")
    (tmp_path / "data.txt").write_text("a b c d e f g h " * 40)
    argv = [f"--model={tiny_pretrained}", f"--data={tmp_path / 'data.txt'}", f"--output={tmp_path / 'run'}"]
    losses = finetune.main([*argv, "--round-trip", "--steps=6", "--seq-len=16", "--batch-size=2", "--lr=0.01"])
    assert abs(losses["exported"] - losses["after"]) < (losses["before"] - losses["after"]) / 4


@pytest.mark.hub
def test_recipe_on_the_pretrained_model(finetune, tmp_path):
    pytest.importorskip("peft")
    losses = finetune.main(
        [f"--output={tmp_path}", "--lora", "--steps=1", "--seq-len=48", "--batch-size=1", "--eval-size=1"]
    )
    assert losses["after"] < losses["before"] < 5
    assert (tmp_path / "checkpoint-1/fp8_meta.npz").exists()
