"""`convert(fuse_loss=True)`, against the same model with its own loss."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fp8autocast as fp8
from tests.support.language_models import gpt2, llama, tokens
from tests.support.zoo import error, gradients

MODELS = {
    "Llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "soft cap": lambda: llama("Gemma2", final_logit_softcapping=1.5),
    "scale": lambda: llama("Cohere", logit_scale=0.3),
    "divisor": lambda: llama("Granite", logits_scaling=4.0),
    "bias, odd vocabulary": lambda: llama("Phi", vocab_size=101),
    "auxiliary loss": lambda: llama(
        "Mixtral", num_local_experts=2, output_router_logits=True, router_aux_loss_coef=1.0
    ),
    "GPT-2": gpt2,
}


def pair(build=llama, device="cpu", **options):
    model = build().to(device)
    return fp8.convert(copy.deepcopy(model), **options), fp8.convert(model, fuse_loss=True, **options)


def step(model, ids, recipe=None, **inputs):
    with fp8.fp8_autocast(recipe):
        output = model(input_ids=ids, **{"labels": ids} | inputs)
    (output[0] * 3).backward()
    return output


def whole_gradient(model):
    return torch.cat([one.flatten() for one in gradients(model).values()])


def assert_alike(plain, fused, ids, tolerance=1e-5, run=None, **inputs):
    expected, got = step(plain, ids, **inputs), step(fused if run is None else run, ids, **inputs)
    assert got.logits is None and expected.logits is not None and error(got.loss, expected.loss) < tolerance
    assert gradients(plain).keys() == gradients(fused).keys()
    assert error(whole_gradient(fused), whole_gradient(plain)) < 0.2  # every E5M2 rounding below the head falls anew


@pytest.mark.parametrize("name", MODELS)
def test_families(device, name):
    assert_alike(*pair(MODELS[name], device), tokens(device=device))


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": tokens(1)},
        {"labels": tokens().masked_fill(tokens(1) < 50, -100)},
        {"labels": tokens().masked_fill(tokens(1) < 50, 5), "ignore_index": 5},
    ],
    ids=lambda inputs: " ".join(inputs),
)
def test_the_arguments_of_the_loss(inputs):
    assert_alike(*pair(), tokens(), **inputs)


def test_every_other_call_is_unchanged():
    (plain, fused), ids = pair(), tokens()
    assert torch.equal(fused(ids, labels=ids).logits, plain(ids, labels=ids).logits)
    with fp8.fp8_autocast():
        assert torch.equal(fused(ids).logits, plain(ids).logits)
        with torch.no_grad():
            assert torch.equal(fused(ids, labels=ids).logits, plain(ids, labels=ids).logits)
        assert torch.equal(*(one.generate(ids, max_new_tokens=2, do_sample=False) for one in (plain, fused)))
        assert fused(ids, labels=ids, return_dict=False)[1] is None
    assert fused.state_dict().keys() == plain.state_dict().keys() and type(fused).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_a_converted_head_multiplies_in_fp8(device, recipe):
    plain, fused = pair(device=device, filter_fn=lambda module, name: name == "lm_head")
    ids = tokens(device=device)
    exact = plain(ids, labels=ids).loss
    expected, got = (step(model, ids, recipe).loss for model in (plain, fused))
    assert error(got, expected) < 0.1 * error(exact, expected)


def test_the_head_can_be_converted_resized_or_frozen_later():
    (plain, fused), ids = pair(), tokens()
    for change, tolerance in (
        (lambda model: model.resize_token_embeddings(104, mean_resizing=False), 1e-5),
        (lambda model: model.lm_head.requires_grad_(False), 1e-5),
        (lambda model: fp8.convert(model, filter_fn=lambda *_: True), 5e-3),
    ):
        for model in (plain, fused):
            torch.manual_seed(0)
            change(model)
            model.zero_grad()
        assert_alike(plain, fused, ids, tolerance)
    assert all(layer.fp8 for layer in fp8.summary(fused).layers)


def test_copies_pickles_and_exports(tmp_path):
    plain, fused = pair()
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_alike(copy.deepcopy(plain), other, tokens())
    fused.save_pretrained(tmp_path / "saved")
    assert torch.equal(type(plain).from_pretrained(tmp_path / "saved")(tokens()).logits, plain(tokens()).logits)
    for model in (plain, fused):
        fp8.quantize_model_fp8(model)
    fp8.export(fused, tmp_path / "fp8", scheme="rowwise")
    with torch.no_grad():
        assert torch.equal(fp8.load(tmp_path / "fp8")(tokens()).logits, plain(tokens()).logits)


def test_under_lora_and_always_fp8():
    peft = pytest.importorskip("peft")
    plain, fused = pair(
        lambda: peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    )
    assert_alike(plain, fused, tokens())
    model = fp8.convert(fp8.always_fp8(llama()), fuse_loss=True)
    assert model(tokens(), labels=tokens()).logits is None


@pytest.mark.parametrize("name", ["Llama", "soft cap"])
def test_the_whole_model_compiles_as_one_graph(device, name):
    torch.compiler.reset()
    plain, fused = pair(MODELS[name], device)
    run = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_alike(plain, fused, tokens(device=device), 5e-3, run, use_cache=False)


def with_forward(after_head):
    model = llama()

    class Custom(type(model)):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            return (after_head(logits, labels), logits)

    model.__class__ = Custom
    return model


def test_a_loss_that_the_model_writes_itself():
    def loss(logits, labels):
        return nn.CrossEntropyLoss(reduction="sum")(
            logits[..., :-1, :].contiguous().view(-1, 96), labels[:, 1:].flatten()
        )

    plain, fused = pair(lambda: with_forward(loss))
    (expected, _), (got, logits) = (step(model, tokens()) for model in (plain, fused))
    assert logits is None and error(got, expected) < 1e-5


@pytest.mark.parametrize(
    "loss, words",
    [
        (lambda logits, labels: F.cross_entropy((logits + 1).flatten(0, 1), labels.flatten()), "add"),
        (lambda logits, labels: F.cross_entropy(logits[..., :50].flatten(0, 1), labels.flatten()), "classes"),
        (lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1), "smooth"),
        (lambda logits, labels: logits.logsumexp(-1).sum(), "logsumexp"),
        (lambda logits, labels: torch.log_softmax(logits, -1).sum(), "log_softmax"),
    ],
)
def test_what_needs_the_logits_is_refused(loss, words):
    with pytest.raises(fp8.ConversionError, match=words):
        step(fp8.convert(with_forward(loss), fuse_loss=True), tokens())


def test_a_model_that_cannot_be_served_is_left_as_it_was():
    hooked, wrapped = llama(), llama()
    hooked.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    wrapped.lm_head = nn.Sequential(wrapped.lm_head)
    for model, words in (
        (nn.Linear(16, 16), "Hugging Face"),
        (llama().model, "labels"),
        (hooked, "hook"),
        (wrapped, "Sequential"),
    ):
        classes = [type(one) for one in model.modules()]
        with pytest.raises(fp8.ConversionError, match=words):
            fp8.convert(model, fuse_loss=True)
        assert classes == [type(one) for one in model.modules()]
    _, fused = pair()
    fused.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    with pytest.raises(fp8.ConversionError, match="hook"):
        step(fused, tokens())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": {"embed_tokens": [5, 7], "lm_head": [5, 7]}}],
    ids=["modules_to_save", "trainable tokens"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_head_that_trains_beside_adapters(options, tied):
    peft, ids = pytest.importorskip("peft"), tokens() % 4 + 4
    plain = peft.get_peft_model(llama(tie_word_embeddings=tied), peft.LoraConfig(target_modules=["v_proj"], **options))
    model = fp8.convert(copy.deepcopy(plain), fuse_loss=True)
    with fp8.fp8_autocast():
        output = model(input_ids=ids, labels=ids)
    (output.loss + plain(input_ids=ids, labels=ids).loss).backward()
    got, expected = gradients(model), gradients(plain)
    assert output.logits is None and got.keys() == expected.keys()
    assert max(error(got[name], grad) for name, grad in expected.items() if grad.any()) < 0.3


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("option", [{"size_average": False}, {"reduce": False}], ids=str)
def test_the_old_spellings_of_a_reduction_are_not_taken_for_the_mean(option):
    model, ids = fp8.convert(llama(), fuse_loss=True), tokens()
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.view(-1, 96), labels.view(-1), **option)
    with pytest.raises(fp8.ConversionError, match=next(iter(option))), fp8.fp8_autocast():
        model(ids, labels=ids)


def test_logits_that_were_scaled_without_gradients_give_none():
    def loss_function(logits, labels, **_):
        with torch.no_grad():
            logits = logits * 2
        return F.cross_entropy(logits.view(-1, 96), labels.view(-1))

    model, ids = fp8.convert(llama(), fuse_loss=True), tokens()
    model.loss_function = loss_function
    with fp8.fp8_autocast():
        assert not model(ids, labels=ids).loss.requires_grad
