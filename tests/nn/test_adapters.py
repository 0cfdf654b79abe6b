"""LoRA adapters inside FP8 layers, against PEFT's own forward in float64."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.checkpoints import wan
from tests.support.language_models import frozen, gpt2, llama, prepared, tokens, with_lora
from tests.support.zoo import Ops, error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:No FP8 layer ran")
BASES = ["converted", "rowwise", "static"]


def step(model, x, recipe=None, run=None):
    """The output, and the gradients of the input and of all adapters."""
    dtype = next(model.parameters()).dtype
    x = x.to(dtype).requires_grad_() if x.is_floating_point() else x
    model.zero_grad()
    with fp8.fp8_autocast(recipe, enabled=dtype != torch.float64):
        y = (model if run is None else run)(x)
    y = getattr(y, "logits", y)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y))
    grads = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    return {"y": y.detach()} | ({"x": x.grad} if x.requires_grad else {}) | grads


def assert_close(got, exact, limit):
    assert got.keys() == exact.keys()
    errors = {name: error(got[name], exact[name]) for name in exact}
    assert max(errors.values()) < limit, errors


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(128, 256), nn.Linear(128, 256), nn.Linear(256, 128)
        self.last = nn.Parameter(torch.zeros(()), requires_grad=False)  # tells the type

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("targets", [["gate", "up", "down"], ["up"], ["down"]])
@pytest.mark.parametrize(
    ("base", "recipe"),
    [("converted", None), ("converted", "rowwise"), ("converted", "blockwise"), ("rowwise", None), ("static", None)],
)
def test_a_feed_forward_block_against_float64(base, recipe, targets, device):
    plain, x = Block().to(device), torch.randn(3, 35, 128, device=device)
    exact = step(with_lora(copy.deepcopy(plain), targets).double(), x.clone())
    model = with_lora(prepared(plain, base, x), targets)
    with Ops() as ops:
        got = step(model, x.clone(), recipe)
    assert_close(got, exact, 0.11)
    assert ops.count["thin_gemm"] == 4 * len(targets) and not ops.count["silu"]


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_a_decoder_keeps_its_fusions(base, adapters_first, targets, device):
    plain, ids = llama("Qwen3").to(device).train(), tokens(device=device)
    exact = step(with_lora(copy.deepcopy(plain), targets).double(), ids)
    model = prepared(with_lora(plain, targets) if adapters_first else plain, base, ids)
    model = model if adapters_first else with_lora(model, targets)
    with Ops() as ops:
        got = step(model, ids)
    assert_close(got, exact, 0.4)
    assert ops.count["thin_gemm"] == 2 * (len(exact) - 1) and ops.count["rotary"] == 2 and not ops.count["silu"]
    assert ops.count["norm"] == 5 and "SwiGLU" in str(fp8.summary(model))


@pytest.mark.parametrize("base", BASES)
def test_dropout_drops_the_same_values_in_both_passes(base, device, monkeypatch):
    plain, x, masks = Block().to(device), torch.randn(200, 128, device=device), []
    exact = with_lora(copy.deepcopy(plain), ["gate", "up", "down"], lora_dropout=0.5).double()
    model = with_lora(prepared(plain, base, x), ["gate", "up", "down"], lora_dropout=0.5)
    draw = torch.Tensor.bernoulli_
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda *args: masks.append(draw(*args)) or masks[-1])
    got = step(model, x.clone())
    assert [round(mask.float().mean().item(), 1) for mask in masks] == [0.5] * 3
    monkeypatch.setattr(nn.functional, "dropout", lambda x, *_: x * masks.pop(0) * 2)
    assert_close(got, step(exact, x.clone()), 0.11)


def hooked(model):
    model.up.lora_B.default.register_forward_hook(lambda module, args, y: 30 * y)


def merged_and_disabled(model):
    model.up.merge()
    model.up.enable_adapters(False)


def two_adapters(model):
    with_lora(model, ["up", "down"], "second", r=20)
    for layer in (model.gate, model.up, model.down):
        layer.set_adapter(["default", "second"])


CHANGES = {
    "hook": hooked,
    "disabled": lambda model: model.up.enable_adapters(False),
    "merged": lambda model: model.down.merge(),
    "merged and disabled": merged_and_disabled,
    "scaled": lambda model: model.gate.scale_layer(8),
    "two adapters": two_adapters,
    "DoRA": lambda model: with_lora(model, ["up"], "second", use_dora=True),
    "a bias": lambda model: with_lora(model, ["up"], "second", lora_bias=True),
    "the base trains": lambda model: model.gate.base_layer.bias.requires_grad_(),
    "all trains": lambda model: model.requires_grad_(),
}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_is_changed_later_is_followed(change):
    plain, x = with_lora(Block(), ["gate", "up", "down"]), torch.randn(105, 128)
    model = fp8.convert(copy.deepcopy(plain))
    step(model, x.clone())
    for one in (plain, model):
        CHANGES[change](one)
    assert_close(step(model, x.clone()), step(plain.double(), x.clone()), 0.11)


def test_outside_a_block_nothing_changes_and_a_pickle_goes_on():
    plain, x, file = with_lora(Block(), ["gate", "down"]), torch.randn(40, 128), io.BytesIO()
    model = fp8.convert(copy.deepcopy(plain))
    assert torch.equal(model(x), plain(x)) and list(model.state_dict()) == list(plain.state_dict())
    torch.save(model, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(step(again, x.clone()), step(model, x.clone()), 1e-12)


@pytest.mark.parametrize("base", ["converted", "rowwise"])
@pytest.mark.parametrize("way", ["checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_checkpointed_and_compiled_steps_equal_eager(base, way):
    device, dropout = "cuda" if way == "inductor" else "cpu", 0.2 * (way == "checkpoint")
    plain, ids = llama(num_hidden_layers=1).to(device).train(), tokens(device=device)
    model, outcomes = with_lora(prepared(plain, base, ids), lora_dropout=dropout), []
    for changed in (False, True):
        one = copy.deepcopy(model)
        if changed and way != "checkpoint":
            one.model.layers[0].compile(backend=way, fullgraph=True)
        torch.manual_seed(3)

        def run(ids, one=one, saves=changed and way == "checkpoint"):
            return checkpoint(one, ids, use_reentrant=False, use_cache=False) if saves else one(ids, use_cache=False)

        outcomes.append(step(one, ids, run=run))
    assert_close(*outcomes, {"checkpoint": 1e-12, "aot_eager": 0.02, "inductor": 0.1}[way])


@pytest.mark.parametrize("base", ["converted", "rowwise"])
def test_backward_keeps_no_16_bit_copy_of_the_activation(base):
    x, kept = torch.randn(512, 128, dtype=torch.bfloat16, requires_grad=True), []
    model = with_lora(prepared(Block().bfloat16(), base, x), ["gate", "up", "down"])
    noting = torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one)
    with noting, fp8.fp8_autocast():
        model(x)
    pre_activations, fp8_input, adapters = 2 * 2 * 256, 128, 3 * 2 * 8
    assert sum(one.nbytes for one in kept if 512 in one.shape and one.dim() == 2 and one.dtype != torch.float32) <= (
        512 * (pre_activations + fp8_input + adapters) + 2 * 512 * 128  # and the stack's weights, which have 512 rows
    )


@pytest.mark.parametrize("scheme", ["rowwise", "static"])
def test_an_adapter_merges_into_an_fp8_base(scheme):
    ids = tokens()
    base = frozen(llama(), scheme, ids)
    before = base(ids).logits
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    with torch.no_grad():
        tuned = model(ids).logits
        merged = model.merge_and_unload()
        assert error(merged(ids).logits, tuned) < 0.2 * error(before, tuned)
    assert merged.state_dict()["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


def test_an_adapter_on_a_transposed_layer_merges_after_freezing():
    config = peft.LoraConfig(target_modules=["attn.c_proj"], fan_in_fan_out=True, init_lora_weights=False)
    model, ids = peft.get_peft_model(gpt2(), config).eval(), tokens()
    fp8.quantize_model_fp8(model)
    with torch.no_grad():
        tuned = model(ids).logits
        with model.disable_adapter():
            before = model(ids).logits
        assert error(model.merge_and_unload()(ids).logits, tuned) < 0.3 * error(before, tuned)


def test_inductor_compiles_dropout_once_for_any_length(device):
    torch.compiler.reset()
    model = with_lora(fp8.convert(Block().to(device)), ["gate", "up", "down"], lora_dropout=1e-7)
    exact, run = copy.deepcopy(model).double(), torch.compile(model, fullgraph=True, dynamic=True)
    for count, stance in ((70, "default"), (201, "fail_on_recompile")):
        x = torch.randn(count, 128, device=device)
        with torch.compiler.set_stance(stance):
            assert_close(step(model, x.clone(), run=run), step(exact, x.clone()), 0.11)


@pytest.mark.parametrize("base", ["converted", "rowwise"])
def test_a_diffusion_transformer_takes_adapters_and_merges_them_its_own_way(base):
    (plain, inputs), outcomes = wan(), []
    before, latents = plain(**inputs).sample, inputs.pop("hidden_states")
    config = peft.LoraConfig(target_modules=["to_q", "to_v", "net.0.proj", "net.2"], init_lora_weights=False)
    for model in (copy.deepcopy(plain), prepared(plain, base, None, blocks_only=False)):
        torch.manual_seed(1)
        model.add_adapter(config)
        with Ops() as ops, warnings.catch_warnings():
            warnings.simplefilter("ignore", fp8.FP8Warning)  # the first model has no FP8 layer
            outcomes.append(step(model, latents.clone(), run=lambda x, model=model: model(x, **inputs).sample))
    exact, got = outcomes
    assert_close(got, exact, 0.2)
    assert ops.count["thin_gemm"] == 4 * 6 and not ops.count["gelu"]
    model.fuse_lora()
    model.unload_lora()
    with fp8.fp8_autocast():
        assert error(model(latents, **inputs).sample, exact["y"]) < 0.07 < error(before, exact["y"])
