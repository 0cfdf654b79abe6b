"""Which layers `convert` takes, what it leaves of the model, and what `summary` says."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.inference.test_stored_weights import frozen_experts
from tests.support.experts import experts
from tests.support.language_models import llama
from tests.support.layer_steps import assert_same, input_history, peaked, state_of, step
from tests.support.zoo import Gated, error


class Stack(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(16, 16) for _ in range(depth)])
        self.out_proj = nn.Linear(16, 16)

    def forward(self, x):
        return self.out_proj(self.layers(x))


def converted(model):
    return {name for name, module in model.named_modules() if hasattr(module, "fp8_meta")}


def reasons(model):
    return {layer.name: layer.reason for layer in fp8.summary(model).layers if not layer.fp8}


def outline(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


def assert_summary_is_true(model):
    """After a step: the layers that it counts as FP8 are exactly those that cast."""
    ran = {name for name in converted(model) if input_history(model.get_submodule(name))}
    assert ran and ran == {layer.name for layer in fp8.summary(model).layers if layer.fp8}


def language_model(kind, device="cpu", **fields):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **fields)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def logits(model, enabled=True):
    tokens = torch.arange(24, device=next(model.parameters()).device).view(2, 12)
    with fp8.fp8_autocast(enabled=enabled):
        return model(tokens).logits


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        (["layers.1"], {"layers.1"}),
        ("layers.1", {"layers.1"}),
        (iter(["1", "out_proj"]), {"layers.1", "out_proj"}),
        (["layers.1?"], {"layers.10", "layers.11"}),
        (["*_proj"], {"out_proj"}),
        (["layers"], {f"layers.{number}" for number in range(12)}),
    ],
)
def test_skip_takes_whole_segments_or_globs(skip, left):
    model = fp8.convert(Stack(), skip=skip)
    assert set(reasons(model)) == left and len(converted(model)) == 13 - len(left)
    assert all("skip" in reason for reason in reasons(model).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["layers.1", "proj"]}, "'proj' matches no"),
        ({"skip": ["out_prj"]}, "Did you mean 'out_proj'"),
        ({"skip": ["layers.12"]}, "matches no"),
        ({"skip": [""]}, "not valid"),
        ({"skip": [1]}, "not valid"),
        ({"skip": None}, "not valid"),
        ({"filter_fn": "layers"}, "filter_fn='layers'"),
        ({"filter_fn": lambda module: True}, r"\(module, name\)"),
        ({"fuse": "no"}, "fuse='no'"),
        ({"fuse": False, "low_memory": True}, "low_memory"),
    ],
)
def test_wrong_options_change_nothing(options, message):
    model = Stack()
    before = outline(model)
    with pytest.raises(fp8.ConversionError, match=message):
        fp8.convert(model, **options)
    assert outline(model) == before


def test_a_failure_on_the_last_layer_changes_nothing():
    model = Stack()
    model.out_proj.double()
    before = outline(model)
    with pytest.raises(fp8.ConversionError, match=r"'out_proj'.*float64"):
        fp8.convert(model, skip="layers.0")
    with pytest.raises(ZeroDivisionError):
        fp8.convert(model, filter_fn=lambda module, name: 1 / (name != "out_proj"))
    assert outline(model) == before


def test_only_modules_are_taken():
    for function in (fp8.convert, fp8.summary):
        with pytest.raises(fp8.ConversionError, match="OrderedDict"):
            function(Stack().state_dict())


def test_the_root_can_be_a_linear(device):
    layer = nn.Linear(16, 16, device=device)
    assert fp8.convert(layer) is layer and isinstance(layer, fp8.Linear) and isinstance(layer, nn.Linear)
    step(layer, peaked(8, device))
    assert input_history(layer) == [8] and fp8.summary(layer).coverage == 1


def test_converting_twice_changes_nothing(device):
    model = fp8.convert(Stack(2).to(device), skip="out_proj")
    step(model, peaked(8, device))
    shape, state = outline(model), state_of(model)
    assert outline(fp8.convert(model)) == shape
    assert_same(state_of(model), state)


def test_converting_new_layers_keeps_the_state_of_the_old(device):
    model = fp8.convert(Stack(2).to(device))
    step(model, peaked(8, device))
    model.layers.append(nn.Linear(16, 16, device=device))
    step(fp8.convert(model), peaked(2, device))
    assert input_history(model.layers[0]) == [8, 2] and len(input_history(model.layers[2])) == 1


def test_a_layer_under_two_names_has_one_state(device):
    layer = nn.Linear(16, 16, device=device)
    model = fp8.convert(nn.Sequential(layer, layer))
    step(model, peaked(8, device))
    assert model[0] is model[1] is layer and input_history(layer) == [8] and len(fp8.summary(model).layers) == 1


def test_skipping_either_name_skips_a_shared_layer():
    layer = nn.Linear(16, 16)
    assert converted(fp8.convert(nn.Sequential(layer, layer, nn.Linear(16, 16)), skip="1")) == {"2"}


def test_size_matters_only_when_asked():
    with torch.device("meta"):
        models = [nn.Sequential(nn.Linear(3, 1), nn.Linear(8192, 8192)) for _ in range(2)]
    assert converted(fp8.convert(models[0])) == {"0", "1"}
    assert [layer.small for layer in fp8.summary(models[0]).layers] == [True, False]
    assert converted(fp8.convert(models[1], skip_small=True)) == {"1"} and "small" in reasons(models[1])["0"]


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_the_model_stays_the_users(device, kind, tied):
    model = language_model(kind, device, tie_word_embeddings=tied)
    original, parameters, buffers = copy.deepcopy(model), dict(model.named_parameters()), dict(model.named_buffers())
    assert fp8.convert(model) is model and reasons(model) == {"lm_head": "language-model head"}
    want, got = logits(original, enabled=False), logits(model)
    assert 1e-3 < error(got, want) < 0.1
    assert_summary_is_true(model)
    for output in (want, got):
        output.square().sum().backward()
    for (name, parameter), theirs in zip(model.named_parameters(), original.parameters(), strict=True):
        assert parameter is parameters[name] and error(parameter.grad, theirs.grad) < 0.25, name
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert list(model.state_dict()) == list(original.state_dict()) and list(dict(model.named_buffers())) == list(
        buffers
    )
    assert torch.equal(logits(model, enabled=False), want)


def test_hooks_and_attributes_survive():
    model, calls = Stack(1), []
    model.out_proj.register_forward_hook(lambda *_: calls.append(1))
    model.out_proj.note = "mine"
    model.out_proj.weight.requires_grad_(False)
    step(fp8.convert(model), peaked(1, "cpu"))
    assert (calls, model.out_proj.note, model.out_proj.weight.grad) == ([1], "mine", None)


def test_a_head_is_found_by_its_tie_and_a_filter_brings_it_in():
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 64))
    model[2].weight = model[0].weight
    assert reasons(fp8.convert(model)) == {"2": "language-model head"}
    assert fp8.summary(model).coverage == 16 / 80
    assert converted(fp8.convert(model, filter_fn=lambda module, name: True)) == {"1", "2"}


def test_a_filter_sees_each_module_and_name():
    model = Stack(2)
    fp8.convert(
        model, skip="layers.0", filter_fn=lambda module, name: module is model.get_submodule(name) and "." in name
    )
    assert converted(model) == {"layers.1"} and "filter_fn" in reasons(model)["out_proj"]


def test_a_router_is_left_but_not_a_gated_feed_forward():
    def gated():
        return nn.ModuleDict({"gate": nn.Linear(16, 16), "up": nn.Linear(16, 16)})

    model = nn.ModuleDict({"gate": nn.Linear(16, 2), "experts": nn.ModuleList([gated(), gated()])})
    assert reasons(fp8.convert(model)) == {"gate": "MoE router"}


def test_skipped_experts_are_listed_and_not_counted():
    model = fp8.convert(language_model("mixtral", num_local_experts=4), skip="experts")
    logits(model)
    assert_summary_is_true(model)
    attention = sum(weight.numel() for name, weight in model.named_parameters() if "self_attn" in name)
    matrices = sum(
        weight.numel() for name, weight in model.named_parameters() if weight.dim() > 1 and "embed" not in name
    )
    assert fp8.summary(model).coverage == attention / matrices
    assert sum("skip pattern" in reason for reason in reasons(model).values()) == 4


def test_multihead_attention_is_listed_and_not_counted(device):
    model = fp8.convert(nn.TransformerEncoderLayer(16, 2, 32, device=device))
    step(model, peaked(1, device))
    assert_summary_is_true(model)
    assert set(reasons(model)) == {"self_attn.out_proj", "self_attn.in_proj_weight"}
    assert all("MultiheadAttention" in reason for reason in reasons(model).values())
    assert fp8.summary(model).coverage == 0.5


def test_layers_with_their_own_arithmetic_are_listed_and_not_counted(device):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Plain(nn.Linear):
        pass

    patched = nn.Linear(16, 16)
    patched.forward = torch.neg
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    model = fp8.convert(nn.Sequential(Doubling(16, 16), Plain(16, 16), patched, normed, nn.LazyLinear(16)).to(device))
    found = reasons(model)
    assert [
        "own forward" in found["0"],
        "own forward" in found["2"],
        "parametrized" in found["3"],
        "lazy" in found["4"],
    ] == [True] * 4
    step(model, peaked(1, device))
    assert_summary_is_true(model)
    assert isinstance(model[1], Plain) and converted(model) == {"1"}


def test_a_forward_replaced_after_conversion_is_not_counted():
    model = fp8.convert(Stack(1))
    layer = model.out_proj
    layer.forward = lambda x: nn.functional.linear(x, layer.weight, layer.bias)
    inner = model.layers[0].forward
    model.layers[0].forward = functools.wraps(inner)(lambda x: inner(x))
    step(model, peaked(1, "cpu"))
    assert_summary_is_true(model)
    assert fp8.summary(model).coverage == 0.5


@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", ["q_proj", "up_proj", "down_proj"]), ("gpt2", ["c_attn", "c_fc"])]
)
def test_lora_before_or_after_conversion(device, convert_first, kind, targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2"
    )
    base = language_model(kind, device)
    without_adapters = logits(base, enabled=False)
    model = peft.get_peft_model(fp8.convert(base) if convert_first else base, config).eval()
    model = model if convert_first else fp8.convert(model)
    want, got = logits(model, enabled=False), logits(model)
    got.square().sum().backward()
    assert_summary_is_true(model)
    assert set(reasons(model).values()) == {"LoRA adapter", "language-model head"}
    assert all((weight.grad is not None) == ("lora_" in name) for name, weight in model.named_parameters())
    model.merge_adapter()
    merged = logits(model)
    results = got, merged, logits(model.unload())
    assert all(1e-3 < error(result, want) < error(without_adapters, want) / 3 for result in results)


def test_the_summary_folds_repeated_layers_and_keeps_names_as_text():
    model = Stack()
    model.add_module("odd\x1b[2J", nn.Linear(16, 8))
    assert set(reasons(model).values()) == {"not converted"}
    text = str(fp8.summary(fp8.convert(model, skip="out_proj")))
    assert text.startswith("13 of 14 layers run in FP8: 92.6% of matrix weights.")
    assert "layers.* (12)" in text and "skip pattern 'out_proj'" in text and "odd\\x1b[2J" in text


def test_layers_frozen_for_inference_count_as_fp8():
    model = Stack(3)
    fp8.quantize_model_fp8(model, skip="out_proj")
    assert set(reasons(model)) == {"out_proj"} and fp8.summary(model).coverage == 0.75


def test_frozen_experts_count_and_so_does_the_input_gradient_of_frozen_layers():
    model = nn.ModuleDict({"wide": nn.Linear(32, 96, bias=False)})
    fp8.quantize_model_fp8(model)
    model["experts"] = frozen_experts(experts(count=2, width=32, hidden=16), "rowwise")
    model["adapter"] = nn.Linear(32, 64, bias=False)
    found = fp8.summary(model)
    shapes = {"wide": (96, 32), "experts.gate_up_proj": (2, 32, 32), "experts.down_proj": (2, 32, 16)}
    assert {layer.name: layer.shape for layer in found.layers if layer.fp8} == shapes
    # 6,144 frozen weights have two GEMMs each, and the adapter's 2,048 have three.
    assert found.coverage == 0.75 and found.flop_share == pytest.approx(2 / 3)


def test_a_token_meets_only_its_chosen_experts_also_inside_a_model_of_ones_own():
    inner = llama("Mixtral", num_hidden_layers=1, num_local_experts=8, num_experts_per_tok=2)
    attention, two_experts, router, head = 3 * 32 * 32, 2 * 3 * 32 * 64, 8 * 32, 96 * 32
    share = (attention + two_experts) / (attention + two_experts + router + head)
    assert fp8.summary(fp8.convert(nn.ModuleDict({"inner": inner}))).flop_share == pytest.approx(share)


def test_a_model_without_matrices_has_an_empty_summary():
    assert str(fp8.summary(fp8.convert(nn.ReLU()))).startswith("0 of 0 layers")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_leaves_its_fast_path_only_inside_a_block(device, padded):
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).to(device).eval()
    model, x = copy.deepcopy(fp8.convert(copy.deepcopy(plain))), torch.randn(2, 5, 32, device=device)
    mask = (torch.arange(5) >= torch.tensor([[3], [5]])).to(device) if padded else None
    with torch.no_grad():
        exact = plain(x, src_key_padding_mask=mask)
        with fp8.fp8_autocast():
            assert 1e-3 < error(model(x, src_key_padding_mask=mask), exact) < 0.05
        assert torch.equal(model(x, src_key_padding_mask=mask), exact)


class TwoReaders(nn.TransformerEncoderLayer):
    def forward(self, x):
        return self.linear1(x) + self.linear2(x)


def test_a_module_changed_twice_pickles():
    model, x = fp8.convert(TwoReaders(16, 2, 16)), torch.randn(4, 16)
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded) is type(model) and torch.equal(loaded(x), model(x))


def test_the_class_of_a_converted_module_builds_an_ordinary_one():
    model = fp8.convert(nn.Sequential(nn.LayerNorm(16), Gated(16, 32)))
    norm, ffn = type(model[0])(16), type(model[1])(16, hidden=48)
    assert type(norm) is nn.LayerNorm and type(ffn) is Gated and ffn(norm(torch.ones(16))).shape == (16,)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("position", torch.zeros(()))

    def advance(self):
        self.position += 1


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.cache, self.seen = nn.Linear(16, 16), nn.Linear(16, 16), Cache(), []
        self.gain = nn.Parameter(torch.ones(16))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        self.gain.data.mul_(0.5)
        self.seen.append(x)
        self.cache.advance()
        return self.a(x) + self.b(x)


def test_conversion_does_not_advance_a_modules_state():
    model = Counting()
    before = copy.deepcopy(model.state_dict())
    assert "in place" in fp8.summary(fp8.convert(model)).not_fused[""] and not model.seen
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_summary_says_from_how_many_tokens_fp8_is_faster():
    with torch.device("meta"):
        narrow, wide = (fp8.summary(fp8.convert(nn.Sequential(nn.Linear(n, n)))) for n in (1024, 4096))
    assert (narrow.fewest_tokens, wide.fewest_tokens) == (99_000, 6_200) and "under about 6,200 tokens" in str(wide)
    assert "slower than bf16" not in str(fp8.summary(nn.Linear(64, 64)))
