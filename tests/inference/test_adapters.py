"""PEFT on a frozen base: what trains, merging, and LoRA on experts."""

import copy

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.inference import plan
from tests.support.experts import FAMILIES, experts, routed
from tests.support.language_models import frozen, llama, snapshot, tokens, with_lora
from tests.support.zoo import error

peft = pytest.importorskip("peft")
both_orders = pytest.mark.parametrize("freezes_first", [True, False])


def classifier():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(num_labels=16, **sizes)).eval()


def mixture():
    return llama("Qwen3Moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=48)


CASES = {
    "classifier": (classifier, dict(task_type="SEQ_CLS")),
    "whole block": (llama, dict(target_modules=["q_proj"], modules_to_save=["mlp"])),
    "biases": (lambda: llama(attention_bias=True), dict(target_modules=["q_proj"], bias="all")),
    "tokens": (lambda: llama(tie_word_embeddings=True), dict(target_modules=["v_proj"], trainable_token_indices=[5])),
    "experts": (mixture, dict(target_modules="all-linear")),
}


def adapted(case, freezes_first=None):
    build, options = CASES[case]
    torch.manual_seed(0)
    model = build()
    if freezes_first:
        fp8.quantize_model_fp8(model)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, one in model.named_parameters():
        if "lora_" in name:
            one.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(len(name)))
    if freezes_first is False:
        fp8.quantize_model_fp8(model)
    return model.eval()


def gradients(model):
    model(input_ids=tokens()).logits.square().mean().backward()
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


@both_orders
@pytest.mark.parametrize("case", CASES)
def test_all_that_trains_on_a_plain_base_trains_and_is_saved(case, freezes_first, tmp_path):
    plain, model = adapted(case), adapted(case, freezes_first)
    expected, got = gradients(plain), gradients(model)
    assert got.keys() == expected.keys() and fp8.summary(model).coverage > 0
    assert 1e-4 < error(*(torch.cat([one[name].flatten() for name in got]) for one in (got, expected))) < 0.25
    model.save_pretrained(tmp_path)
    for base in (lambda one: one, lambda one: frozen(one, "rowwise", None)):
        torch.manual_seed(0)
        loaded = peft.PeftModel.from_pretrained(base(CASES[case][0]()), tmp_path)
        assert error(loaded(input_ids=tokens()).logits, plain(input_ids=tokens()).logits) < 0.15


def test_a_weight_that_is_told_to_train_says_that_it_cannot():
    model = frozen(llama(), "rowwise", None).requires_grad_(True)
    with pytest.raises(fp8.StateError, match="trainable=True"):
        model(tokens())
    with torch.no_grad():
        assert model(tokens()).logits.isfinite().all()


def test_a_failure_halfway_through_freezing_changes_nothing(monkeypatch):
    model, encode, calls = llama(), plan.encode_weight, []

    def failing(*args):
        calls.append(None)
        if len(calls) == 9:
            raise torch.OutOfMemoryError
        return encode(*args)

    before = snapshot(model)
    monkeypatch.setattr(plan, "encode_weight", failing)
    with pytest.raises(torch.OutOfMemoryError):
        fp8.quantize_model_fp8(model)
    assert snapshot(model) == before


def base_bytes(model):
    return {name: one for name, one in snapshot(model)[1].items() if "lora_" not in name}


@pytest.mark.parametrize("scheme", ["static", "rowwise", "blockwise"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["LoRA", "DoRA"])
def test_unmerging_restores_every_byte(scheme, options, device):
    model, ids = frozen(llama().to(device), scheme, tokens()), tokens(device=device)
    model = with_lora(with_lora(model, **options), name="other", r=4, **options)
    layers = [one for one in model.modules() if hasattr(one, "base_layer")]
    before, expected = base_bytes(model), model(ids).logits
    for safe in (False, True):
        for layer in layers:
            layer.merge(safe, ["other"])
        assert base_bytes(model) != before and error(model(ids).logits, expected) < 0.25
        for layer in layers:
            layer.merge(safe, ["default"])
            layer.unmerge()
        assert base_bytes(model) == before and torch.equal(model(ids).logits, expected)


def test_unmerging_keeps_a_change_that_was_made_in_between():
    layer = with_lora(frozen(nn.Sequential(nn.Linear(64, 64)), "rowwise", None), ["0"])[0]
    before = layer.weight.clone()
    layer.merge()
    layer.weight.data += 1
    layer.unmerge()
    assert error(layer.weight, before + 1) < 0.05


def test_repeated_changes_round_independently():
    layer = frozen(nn.Linear(256, 256), "rowwise", None)
    start, change, errors = layer.weight.clone(), 0.003 * layer.weight.abs().mean() * torch.randn(256, 256), []
    for count in range(1, 17):
        layer.weight.data += change
        errors.append(float((layer.weight - start - count * change).norm()))
    assert errors[-1] < 1.1 * 16**0.5 * errors[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("base", ["frozen", "converted"])
def test_adapters_on_experts_against_pefts_own_in_float64(family, base, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    holder = nn.ModuleDict({"experts": experts(family, device=device, dtype=dtype)})
    names = [name for name, one in holder.named_parameters() if one.dim() == 3]
    with_lora(holder, [], target_parameters=names)
    x, indices, weights = routed(300, device=device, dtype=dtype)
    exact, dy, results = copy.deepcopy(holder).double(), torch.randn_like(x), []
    fp8.quantize_model_fp8(holder) if base == "frozen" else fp8.convert(holder)
    for model, kind in ((holder, dtype), (exact, torch.float64)):
        leaves = [one.to(kind, copy=True).requires_grad_() for one in (x, weights)]
        with fp8.fp8_autocast(enabled=model is holder):
            y = model.experts(leaves[0], indices, leaves[1])
        trained = [one for one in model.parameters() if one.requires_grad]
        results.append([y, *torch.autograd.grad(y, leaves + trained, dy.to(kind))])
    assert len(results[0]) == 7
    for got, expected in zip(*results, strict=True):
        assert 1e-3 < error(got, expected) < 0.12


def test_adapters_on_llama_4s_experts_whose_factors_peft_swaps():
    transformers = pytest.importorskip("transformers")
    config = transformers.Llama4TextConfig(hidden_size=32, intermediate_size=48, num_local_experts=2)
    holder = nn.ModuleDict({"experts": transformers.models.llama4.modeling_llama4.Llama4TextExperts(config)})
    for one in holder.parameters():
        nn.init.normal_(one, std=0.02)
    x, _ = torch.randn(10, 32), with_lora(holder, [], target_parameters=["gate_up_proj", "down_proj"])
    expected = holder.experts(x)
    assert fp8.quantize_model_fp8(holder) == 1 and 1e-3 < error(holder.experts(x), expected) < 0.08


def test_trl_sends_vllm_the_base_plus_the_adapters():
    generation = pytest.importorskip("trl.generation.vllm_generation")
    model = peft.get_peft_model(frozen(llama(), "rowwise", None), peft.LoraConfig(init_lora_weights=False))
    sync = object.__new__(generation.VLLMGeneration)
    sync.model, sync._dist = (
        model,
        generation.DistributedBackend(pytest.importorskip("accelerate").Accelerator(cpu=True)),
    )
    engine = llama()
    engine.load_state_dict(dict(sync._iter_named_params()))
    attention, theirs = model.base_model.model.model.layers[0].self_attn, engine.model.layers[0].self_attn
    assert torch.equal(theirs.k_proj.weight, attention.k_proj.weight)
    assert torch.equal(theirs.q_proj.weight, attention.q_proj.weight + attention.q_proj.get_delta_weight("default"))


@pytest.mark.parametrize("with_callback", [False, True])
def test_a_trainer_refuses_a_frozen_model_without_adapters(with_callback, tmp_path):
    transformers = pytest.importorskip("transformers")
    from fp8autocast.integrations.huggingface import FP8Callback

    def train(model):
        args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none", save_strategy="no")
        rows = [{"input_ids": one, "labels": one} for one in tokens()]
        trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[FP8Callback()] * with_callback)
        trainer.evaluate(rows)
        trainer.train()

    model = frozen(llama(), "rowwise", None)
    before = snapshot(model)[1]
    with pytest.raises(fp8.StateError, match=r"no adapter.*trainable=True"):
        train(model)
    assert snapshot(model)[1] == before
    model.requires_grad_(False).lm_head.requires_grad_(True)
    train(model)
    assert [name for name, one in snapshot(model)[1].items() if one != before[name]] == ["lm_head.weight"]
