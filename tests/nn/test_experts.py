import copy
import inspect
import io
import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from fp8autocast.saving import meta_of
from tests.support.experts import FAMILIES, exact, experts, outcome, routed
from tests.support.language_models import llama, tokens
from tests.support.zoo import RECIPES, as_if_large, error, gradients, saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*one by one")
BF16, LIMIT = torch.bfloat16, 0.11


def assert_close(got, expected, limit=LIMIT):
    assert got.keys() == expected.keys()
    errors = {name: error(got[name], expected[name]) for name in got}
    assert max(errors.values()) < limit and errors["y"] > 0.01, errors


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_against_float64(device, family, recipe):
    module, inputs = experts(family, hidden=256, device=device, dtype=BF16), routed(300, device=device, dtype=BF16)
    assert_close(outcome(fp8.convert(module), inputs, recipe), exact(module, inputs), 0.13)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"low_memory": True}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float16], ids=str)
def test_each_expert_when_weights_and_loads_differ_100_fold(device, dtype, options):
    module = experts(count=3, device=device, dtype=dtype)
    for weight in module.parameters():
        weight.data *= torch.tensor([3, 0.3, 0.03], device=device, dtype=dtype).view(3, 1, 1)
    x, _, weights = routed(1700, choices=1, device=device, dtype=dtype)
    indices = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([84, 1600, 16]))[torch.randperm(1700), None]
    inputs = x, indices.to(device), weights
    got, expected = outcome(fp8.convert(module, **options), inputs), exact(module, inputs)
    for expert in range(2 if dtype == torch.float16 else 3):  # the smallest one's outputs are subnormal in float16
        own = inputs[1][:, 0] == expert
        parts = [{name: one[own if len(one) > 3 else expert] for name, one in all.items()} for all in (got, expected)]
        assert_close(*parts, 0.13)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_widths_that_are_no_multiple_of_16(device, family, recipe):
    module, inputs = experts(family, width=100, hidden=52, device=device), routed(width=100, device=device)
    assert_close(outcome(fp8.convert(module), inputs, recipe), exact(module, inputs), 0.13)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_expert_gets_all_and_the_others_zeros(device, family):
    module, (x, indices, weights) = fp8.convert(experts(family, device=device)), routed(200, choices=1, device=device)
    got = outcome(module, inputs := (x, torch.full_like(indices, 2), weights))
    assert_close(got, exact(module, inputs), 0.13)
    assert not any(got[name][[0, 1, 3]].any() for name, _ in module.named_parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_one_token_and_none(device, family):
    module = fp8.convert(experts(family, device=device))
    got, expected = outcome(module, inputs := routed(1, device=device)), exact(module, inputs)
    assert error(got["y"], expected["y"]) < 0.13 and error(got["down_proj"], expected["down_proj"]) < 0.13
    got = outcome(module, routed(0, device=device))
    assert got["y"].shape == got["x"].shape == (0, 128) and not got["down_proj"].any()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("skipped", [4, -1, 2**40])
def test_an_index_out_of_range_is_skipped(device, family, skipped):
    module, (x, indices, weights) = fp8.convert(experts(family, device=device)), routed(device=device)
    kept = torch.rand(indices.shape, device=device) < 0.6
    got, expected = (
        outcome(module, (x, indices.where(kept, skipped), weights)),
        exact(module, (x, indices, weights * kept)),
    )
    assert_close(got, expected | {"weights": expected["weights"] * kept}, 0.13)
    assert not got["weights"][~kept].any() and not got["y"][~kept.any(1)].any()


@pytest.mark.parametrize("fuse", [True, False])
def test_weights_of_zero_get_a_gradient_and_tokens_of_zeros_do_no_harm(device, fuse):
    module, (x, indices, weights) = fp8.convert(experts(device=device), fuse=fuse), routed(device=device)
    x, weights[:, 0] = x * 1e-5, 0
    x[::4] = 0
    assert_close(outcome(module, inputs := (x, indices, weights)), exact(module, inputs))


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "rowwise"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_nan_spoils_what_it_does_in_high_precision_and_no_more(device, family, recipe):
    module, inputs = fp8.convert(experts(family, device=device)), routed(device=device)
    inputs[0].mul_(1e-3)[5, 7] = torch.nan  # so small that a scale of one would lose the others
    got, expected = outcome(module, inputs, recipe), exact(module, inputs)
    assert got["y"][5].isnan().all()
    for name in ("y", "x", "weights", "gate_up_proj", "down_proj"):
        sound = expected[name].flatten(1).isfinite().all(1)  # tokens, or experts
        assert torch.equal(got[name].flatten(1).isfinite().all(1), sound), name
        assert error(got[name][sound], expected[name][sound]) < 0.13, name
    assert_close(outcome(module, inputs := routed(device=device)), exact(module, inputs))


def test_the_guard_repairs_a_jump_and_health_shows_it(device):
    module, (x, indices, weights) = fp8.convert(experts(device=device)), routed(device=device)
    for _ in range(2):
        outcome(module, (x / 100, indices, weights / 100))
    assert_close(outcome(module, inputs := (x, indices, weights)), exact(module, inputs), 0.13)
    state = meta_of(module)
    assert state["gate_up_proj"]["scaling_fwd"]["overflows"].tolist() == [1, 0, 0]
    assert state["down_proj"]["scaling_fwd"]["casts"].tolist() == [3, 3, 0]
    assert module.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(448 / x.abs().max().item())
    assert "gate_up_proj" in str(fp8.health(module))


def steps(module, device, run=None, **block):
    torch.manual_seed(2)
    return [outcome(module, routed(device=device), run=run, **block) for _ in range(3)]


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("way", ["reentrant", "checkpoint", "recast", "kept", "aot_eager"])
def test_ways_that_change_no_bit(device, family, way):
    plain = experts(family, device=device)
    expected, run, block = steps(fp8.convert(copy.deepcopy(plain)), device), None, {}
    with as_if_large(way == "recast"):
        module = fp8.convert(plain)
    if way in ("reentrant", "checkpoint"):
        run = lambda *inputs: checkpoint(module, *inputs, use_reentrant=way == "reentrant")  # noqa: E731
    elif way == "kept":
        block = {"is_first_microbatch": False}
    elif way == "aot_eager":
        torch.compiler.reset()
        run = torch.compile(module, backend=way, fullgraph=True)
    assert_equal(steps(module, device, run, **block), expected)
    assert meta_of(module)["down_proj"]["scaling_fwd"]["casts"].tolist() == [3, 1 if way == "kept" else 3, 0]


@pytest.mark.parametrize("first", [None, False], ids=["cast", "cached"])
def test_compiling_a_low_memory_module_changes_no_bit(device, first):
    torch.compiler.reset()
    eager = fp8.convert(experts(hidden=256, device=device), low_memory=True)
    module = copy.deepcopy(eager)
    run = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_equal(*(steps(one, device, how, is_first_microbatch=first) for one, how in ((module, run), (eager, None))))
    assert str(meta_of(module)) == str(meta_of(eager))


def test_the_flop_counter_counts_backward_with_its_padding(device):
    module, (x, *routing) = fp8.convert(experts(hidden=256, device=device)), routed(device=device)
    with fp8.fp8_autocast():  # outside the counter, whose hooks would turn the fusion off
        loss = module(x.requires_grad_(), *routing).square().sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    rows = 128 * (96 * 2 // 128 + 4 + 1)  # the tiles that the slots fill, one for each expert, and a spare one
    assert counter.get_total_flops() == 4 * rows * 3 * 128 * 256


@pytest.mark.parametrize("family, recipe", [("Qwen3Moe", "delayed"), ("GptOss", "delayed"), ("Qwen3Moe", "rowwise")])
def test_inductor_compiles_once_for_any_routing_and_length(device, family, recipe):
    torch.compiler.reset()
    module, counter = (
        fp8.convert(experts(family, device=device)),
        torch._dynamo.testing.CompileCounterWithBackend("inductor"),
    )
    run = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    for count in (96, 96, 301):
        assert_close(outcome(module, inputs := routed(count, device=device), recipe, run), exact(module, inputs), 0.13)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_replayed_graph_equals_eager_on_new_routings(family):
    eager = fp8.convert(experts(family, device="cuda", dtype=BF16))
    graphed, static = copy.deepcopy(eager), routed(device="cuda", dtype=BF16)

    def step(module, x, indices, weights):
        leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()
        with fp8.fp8_autocast():
            y = module(leaves[0], indices, leaves[1])
        return y.detach(), torch.autograd.grad(y, (*leaves, *module.parameters()), y.detach())

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(graphed, *static), step(eager, *static)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(graphed, *static)
    for odds in (None, torch.tensor([1, 0, 100.0, 1])):
        torch._foreach_copy_(list(static), list(routed(device="cuda", dtype=BF16, odds=odds)))
        graph.replay()
        assert_equal(results, step(eager, *static))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("trained", ["x", "weights", "gate_up_proj", "down_proj"])
def test_with_only_one_thing_to_train(device, trained, fuse):
    module, (x, indices, weights) = fp8.convert(experts(device=device), fuse=fuse), routed(device=device)
    expected = outcome(copy.deepcopy(module), (x, indices, weights))[trained]
    leaves = dict(module.requires_grad_(False).named_parameters()) | {"x": x, "weights": weights}
    leaves[trained].requires_grad_()
    with fp8.fp8_autocast():
        y = module(x, indices, weights)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    assert torch.equal(leaves[trained].grad, expected) and sum(one.grad is not None for one in leaves.values()) == 1


def test_float32_weights_under_autocast(device):
    module, inputs = fp8.convert(experts(device=device)), routed(device=device)
    expected = exact(module, inputs)
    with torch.autocast(device.type, BF16):
        got = outcome(module, inputs)
    assert_close(got, expected)
    assert {one.dtype for one in got.values()} == {torch.float32}


@pytest.mark.parametrize("low_memory, bytes_per_value", [(False, 2), (True, 1)])
def test_only_the_pre_activations_wait_for_backward(low_memory, bytes_per_value):
    with as_if_large():
        module = fp8.convert(experts(dtype=BF16), low_memory=low_memory)
    x, indices, weights = routed(4096, dtype=BF16)
    with fp8.fp8_autocast():
        kept = saved_bytes(lambda: module(x.requires_grad_(), indices, weights), [x, *module.parameters()])
    assert 1 < (kept - x.numel()) / (8192 * 256 * bytes_per_value) < 1.2  # beside x in FP8


@pytest.mark.parametrize("sharded", [False, True])
def test_a_large_model_keeps_the_first_projections_transpose_unless_it_is_sharded(sharded, monkeypatch):
    monkeypatch.setattr("fp8autocast.conversion.cost.RECOMPUTE_FROM_WEIGHTS", 0)
    module, (x, indices, weights) = (
        fp8.convert(experts(count=2, width=4096, dtype=BF16)),
        routed(4, 2, 1, 4096, dtype=BF16),
    )
    if sharded:
        module._is_fsdp_managed_module = True
    with fp8.fp8_autocast():
        kept = saved_bytes(lambda: module(x.requires_grad_(), indices, weights), [x, *module.parameters()])
    assert 0 < kept - (0 if sharded else module.gate_up_proj.numel()) < module.down_proj.numel()


def test_a_changed_or_watched_activation_is_obeyed():
    module, inputs, seen = fp8.convert(experts()), routed(), []
    module.act_fn = torch.nn.Tanh()
    assert_close(outcome(module, inputs), exact(module, inputs), 0.13)
    module.act_fn = torch.nn.SiLU()
    module.act_fn.register_forward_hook(lambda *_: seen.append(1))
    outcome(module, inputs)
    assert seen == [1]


def test_a_norm_after_each_expert():
    module, inputs = experts(), routed()
    if not hasattr(module, "has_post_expert_norm"):
        pytest.skip("this transformers has no such experts")
    module.has_post_expert_norm, module.config._experts_implementation = True, "batched_mm"
    module.post_expert_norm = torch.nn.RMSNorm(128, 1e-6, elementwise_affine=False)
    if "_apply_post_expert_norm" in inspect.getsource(sys.modules["transformers.integrations.moe"]):
        module._apply_post_expert_norm = lambda y, ids: module.post_expert_norm(y) * (ids[:, None] + 1)
    assert_close(outcome(fp8.convert(module), inputs), exact(module, inputs), 0.13)


def test_copies_are_independent_and_files_hold_the_state(tmp_path):
    module, inputs = fp8.convert(experts()), routed()
    outcome(module, inputs)
    torch.save(module, file := io.BytesIO())
    fp8.save_meta(module, tmp_path / "meta.npz")
    fresh = fp8.convert(experts())
    fresh.load_state_dict(module.state_dict())
    fp8.load_meta(fresh, tmp_path / "meta.npz")
    copies = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False), fresh]
    inputs = inputs[0] * 0.9, *inputs[1:]
    expected = outcome(module, inputs)
    del module
    for one in copies:
        assert_equal(outcome(one, inputs), expected)


@pytest.mark.parametrize(
    "change", [lambda x, i, w: (x[:, :64], i, w), lambda x, i, w: (x, i[:5], w), lambda x, i, w: (x, w, i)]
)
def test_bad_input_is_refused(change):
    with pytest.raises(fp8.InputError), fp8.fp8_autocast():
        fp8.convert(experts())(*change(*routed()))


def test_experts_with_a_forward_of_their_own_are_left_and_listed():
    module = experts()
    module.__class__ = type("Halved", (type(module),), {"forward": lambda self, x, *_: x / 2})
    reasons = {layer.reason for layer in fp8.summary(fp8.convert(module)).layers}
    assert reasons == {"Halved has its own forward"}


SMALL = dict(moe_intermediate_size=32, num_experts_per_tok=2, use_cache=False)
HYBRID = dict(num_experts=4, shared_expert_intermediate_size=32, layer_types=["full_attention"] * 2)
MODELS = {
    "Mixtral": dict(num_local_experts=4),
    "Qwen3Moe": dict(num_experts=4),
    "Qwen3Next": HYBRID,
    "DeepseekV3": dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=0, num_key_value_heads=2)
    | dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16),
    "GptOss": dict(num_local_experts=4),
    "Llama4Text": dict(num_local_experts=4, intermediate_size_mlp=64),
}


def language_model(family):
    if family != "Llama4Text":
        return llama(family, **SMALL | MODELS[family])
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    sizes |= dict(num_key_value_heads=1, head_dim=16, initializer_range=0.1, pad_token_id=0)
    return transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, **SMALL | MODELS[family]))


@pytest.mark.parametrize("family", MODELS)
def test_whole_models(device, family):
    plain, ids = language_model(family).to(device), tokens(device=device)
    model = fp8.convert(copy.deepcopy(plain), filter_fn=lambda *_: False)  # the experts alone
    assert model.config.to_dict() == plain.config.to_dict() and list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model(ids).logits, plain(ids).logits)
    plain(ids, labels=ids).loss.backward()
    with fp8.fp8_autocast():
        model(ids, labels=ids).loss.backward()
    got, expected = (torch.cat([one.flatten() for one in gradients(whose).values()]) for whose in (model, plain))
    assert 1e-3 < error(got, expected) < 0.25
    assert sum(layer.fp8 for layer in fp8.summary(model).layers) == len(meta_of(model)) == 4


def test_skip_leaves_experts_and_a_later_call_respects_that():
    model = fp8.convert(fp8.convert(language_model("Mixtral"), skip=["experts"]))
    reasons = {layer.reason for layer in fp8.summary(model).layers if "experts" in layer.name}
    assert reasons == {"skip pattern 'experts'"} and not any("experts" in name for name in meta_of(model))


def test_lora_trains_around_frozen_experts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    plain, ids = peft.get_peft_model(language_model("Qwen3Moe"), config), tokens()
    model = fp8.convert(copy.deepcopy(plain), filter_fn=lambda *_: False)
    for one in (plain, model):
        with warnings.catch_warnings(action="ignore"), fp8.fp8_autocast():
            one(ids, labels=ids).loss.backward()
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True) if a.requires_grad]
    assert 1e-3 < max(error(*pair) for pair in pairs) < 0.3


REAL = {
    "Mixtral": {},
    "Qwen3Moe": dict(num_hidden_layers=48, head_dim=128),
    "DeepseekV3": {},
    "GptOss": {},
}


@pytest.mark.parametrize("family", REAL)
def test_real_configs_are_nearly_all_in_fp8(family):
    """transformers' defaults are those of Mixtral-8x7B, Qwen3-30B-A3B, DeepSeek-V3 and gpt-oss-120b."""
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**REAL[family]))
    assert fp8.summary(fp8.convert(model, fuse=False)).coverage > 0.99


class WrittenOut(torch.nn.Module):
    gain = 1

    def forward(self, x):
        return self.gain * x * torch.sigmoid(x)


def test_an_activation_is_known_by_its_formula(device):
    module, inputs = fp8.convert(experts(device=device)), routed(device=device)
    same = copy.deepcopy(module)
    same.act_fn = WrittenOut()
    assert_equal(outcome(same, inputs), outcome(module, inputs))
    same.act_fn.gain = 2
    assert error(outcome(same, inputs)["y"], 2 * outcome(module, inputs)["y"]) < 0.1
