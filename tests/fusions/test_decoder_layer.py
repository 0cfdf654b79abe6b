"""The fusion of a whole decoder layer, against the same model with only its single modules fused."""

import contextlib
import copy
import importlib
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.fusions import decoder_steps
from fp8autocast.fusions.decoder_layer import DecoderLayer
from tests.support.language_models import llama, tokens
from tests.support.ops import counting_ops
from tests.support.zoo import Layer, batches, error, gradients, loss_of


def results(model, run, fused=True):
    """The loss and the gradients of a copy, and the ops that it ran."""
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if not fused:
            stack.enter_context(mock.patch.object(DecoderLayer, "can_run", lambda *_: False))
        ops = stack.enter_context(counting_ops())
        with fp8.fp8_autocast():
            loss = run(model)
        loss.backward()
    return {"loss": loss.detach()} | gradients(model), ops


def assert_same_results(model, run, tolerance=0):
    (got, ops), (expected, _) = results(model, run), results(model, run, fused=False)
    assert got.keys() == expected.keys()
    for name in got:
        assert torch.equal(got[name], expected[name]) or error(got[name], expected[name]) <= tolerance, name
    return ops


def language_loss(model):
    ids = tokens(device=model.device)
    return model(input_ids=ids, labels=ids).loss


FAMILIES = {
    "Llama": {},
    "Qwen2": {},
    "Granite": {"residual_multiplier": 0.5},
    "Gemma2": {},
    "Phi": {"hidden_size": 64, "head_dim": 32},  # its attention turns half of each head
    "Phi3": {"hidden_size": 64, "head_dim": 32, "partial_rotary_factor": 0.5},  # its function does
    "GptOss": {"num_local_experts": 4},  # tables of half the width
}


@pytest.mark.parametrize("family", FAMILIES)
def test_bit_for_bit(device, family):
    model = fp8.convert(llama(family, **FAMILIES[family]).to(device, torch.bfloat16))
    ops = assert_same_results(model, language_loss, 0.1 if family == "GptOss" and device.type == "cuda" else 0)
    assert ops["fp8autocast::rotary"] == ops["fp8autocast::rotary_backward"] == 2
    assert ops["_ResidualNorm"] == (2 if family == "Phi" else 4)


def test_the_norms_of_queries_and_keys(device):
    model = llama("Qwen3").to(device, torch.bfloat16)
    for weight in (one for name, one in model.named_parameters() if "_norm" in name):
        nn.init.normal_(weight, 1, 0.3)
    ops = assert_same_results(fp8.convert(model), language_loss, 0 if device.type == "cpu" else 0.1)
    assert ops["fp8autocast::norm"] == 5 and "RoPE with q_norm, k_norm" in str(fp8.summary(model))
    seen = []
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, inputs, y: seen.append(type(y)))
    assert_same_results(model, language_loss, 0 if device.type == "cpu" else 0.1)
    assert seen == [torch.Tensor] * 2


def test_float32_weights_under_autocast(device):
    def run(model):
        with torch.autocast(device.type, torch.bfloat16):
            return language_loss(model)

    assert assert_same_results(fp8.convert(llama().to(device)), run, 0.1)["fp8autocast::rotary"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpoints(device, reentrant):
    model = fp8.convert(llama(use_cache=False).to(device, torch.bfloat16).train())
    expected, _ = results(model, language_loss)
    torch.manual_seed(0)
    first = llama(use_cache=False).to(device, torch.bfloat16).train()
    for one in (model, first):  # enabled after converting, and before
        one.gradient_checkpointing_enable({"use_reentrant": reentrant})
        got, ops = results(fp8.convert(one), language_loss)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        # A reentrant first pass has no gradients, and so passes no residual on.
        assert ops["fp8autocast::rotary"] == 4 and 8 - 2 * reentrant <= ops["_ResidualNorm"] <= 8


def test_with_only_the_queries_trained():
    model = llama().bfloat16().requires_grad_(False)
    model.model.layers[0].self_attn.q_proj.requires_grad_()
    assert assert_same_results(fp8.convert(model), language_loss)["fp8autocast::rotary_backward"] == 2


def halves(x, sign=-1):
    return torch.cat((sign * x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def interleaved(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rope_with(turn, extra=lambda x: x, swap=False):
    def rope(q, k, cos, sin):
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        return extra(q * cos + turn(q) * sin), (k * sin + turn(k) * cos if swap else k * cos + turn(k) * sin)

    return rope


CALLS = []
NEAR_MISSES = {
    "the other way round": ("rotate_half", lambda x: halves(x, 1)),
    "interleaved": ("rotate_half", interleaved),
    "scaled": ("apply_rotary_pos_emb", rope_with(lambda x: -halves(-x), lambda q: q * 2)),
    "detached": ("apply_rotary_pos_emb", rope_with(halves, lambda q: q.detach())),
    "tables swapped": ("apply_rotary_pos_emb", rope_with(halves, swap=True)),
    "side effect": ("rotate_half", lambda x: (CALLS.append(1), halves(x))[1]),
}


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_function_that_is_changed_later_is_obeyed(monkeypatch, name, family):
    model = fp8.convert(llama(family).bfloat16())
    with fp8.fp8_autocast():
        language_loss(model)
    monkeypatch.setattr(sys.modules[type(model).__module__], *NEAR_MISSES[name])
    CALLS.clear()
    assert "fp8autocast::rotary" not in assert_same_results(model, language_loss)
    assert len(CALLS) == 8 * (name == "side effect")
    monkeypatch.undo()
    assert results(model, language_loss)[1]["fp8autocast::rotary"] == 2


def test_tables_that_are_trained_get_their_gradient():
    model = fp8.convert(llama().bfloat16())
    model.model.rotary_emb.gain = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
    model.model.rotary_emb.register_forward_hook(
        lambda module, inputs, tables: tuple(one * module.gain for one in tables)
    )
    assert "fp8autocast::rotary" not in assert_same_results(model, language_loss)


def test_summary_says_why_interleaved_rope_is_left():
    reasons = fp8.summary(fp8.convert(llama("Cohere"), skip=["q_proj", "k_proj"])).not_fused
    assert "RoPE: apply_rotary_pos_emb uses" in reasons["model.layers.0.self_attn"]


def written(forward):
    return type("Block", (Layer,), {"forward": forward})


def reversed_sum(self, x):
    x = self.mixer(self.first(x)) + x
    return torch.add(x, self.ffn(self.second(x)))


def parallel(self, x):
    return self.mixer(self.first(x)) + self.ffn(self.second(x)) + x


def broadcast(self, x):
    x = x + self.mixer(self.first(x))[:1]
    return x + self.ffn(self.second(x))


def changed_before_it_is_read(self, x):
    h = self.mixer(self.first(x))
    x = x + h
    h.mul_(2)
    return x + self.ffn(self.second(x)) + h


def asks_for_its_class(self, x):
    return x + self.mixer(self.first(x)) if isinstance(x, torch.Tensor) else None


def scaled_stream(self, x):
    return x * 0.5 + self.mixer(self.first(x))


def shared_norm(self, x):
    x = x + self.mixer(self.first(x))
    return x + self.ffn(self.first(x))


@pytest.mark.parametrize(
    "forward, fused",
    [
        (Layer.forward, 2),
        (reversed_sum, 2),
        (parallel, 2),
        (broadcast, 1),
        (shared_norm, 2),
        (changed_before_it_is_read, 2),
        (asks_for_its_class, 1),
        (scaled_stream, 0),
    ],
)
def test_ways_to_write_a_residual(device, forward, fused):
    model, x = fp8.convert(written(forward)().to(device)), batches(device)[0]
    ops = assert_same_results(model, lambda model: loss_of(model(x.clone().requires_grad_())), 1e-6)
    assert ops["_ResidualNorm"] == fused


@pytest.mark.parametrize("forward", [Layer.forward, reversed_sum, parallel, broadcast, shared_norm])
@pytest.mark.parametrize("input_trains", [True, False])
def test_a_compiled_residual_loses_no_term_and_no_gradient(device, forward, input_trains):
    model, data, outcomes = fp8.convert(written(forward)().to(device)), batches(device)[0], []
    for compiled in (False, True):
        torch.compiler.reset()
        one, x = copy.deepcopy(model), data.clone().requires_grad_(input_trains)
        with fp8.fp8_autocast():
            y = (torch.compile(one, backend="aot_eager", fullgraph=True) if compiled else one)(x)
        loss_of(y).backward()
        outcomes.append({"y": y} | gradients(one) | ({"x": x.grad} if input_trains else {}))
    assert outcomes[0].keys() == outcomes[1].keys()
    assert max(error(outcomes[1][name], one) for name, one in outcomes[0].items()) < 0.02


@pytest.mark.parametrize("compiled", [False, True])
def test_under_autocast_a_float32_stream_takes_the_addition_too(device, compiled):
    def run(model):
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        with torch.autocast(device.type, torch.bfloat16):
            return loss_of(model(x.clone().requires_grad_()))

    model, x = fp8.convert(Layer().to(device)), batches(device)[0]
    assert_same_results(model, run, 1e-6)
    watching = mock.patch.object(decoder_steps, "add_and_normalize", wraps=decoder_steps.add_and_normalize)
    with watching as added, torch.autocast(device.type, torch.bfloat16), fp8.fp8_autocast():
        model(x)
    assert [one.dtype for one in added.call_args.args[:2]] == [torch.float32, torch.bfloat16]


def test_a_norms_hook_sees_a_tensor_and_the_input_gets_its_whole_gradient():
    model, seen = fp8.convert(Layer()), []

    def run(model):
        x = batches("cpu")[0].requires_grad_() * 1
        x.register_hook(seen.append)
        return loss_of(model(x))

    assert assert_same_results(model, run)["_ResidualNorm"] == 2 and torch.equal(*seen)
    model.second.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    assert assert_same_results(model, run)["_ResidualNorm"] == 1


@pytest.mark.parametrize(
    "statement",
    [
        "globals()['SEEN'].append(1)",
        "SEEN.append(int('hidden' in locals()))",
        "SEEN.append(int('hidden' in dir()))",
        "eval('SEEN').append(1)",
        "SEEN.append(int('hidden' in sys._getframe().f_locals))",
    ],
)
def test_a_forward_that_looks_at_its_own_frame_sees_its_own(statement):
    source = f"""
import sys
from torch import nn
SEEN = []
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.second, self.b = nn.RMSNorm(32), nn.Linear(32, 32), nn.RMSNorm(32), nn.Linear(32, 32)
    def forward(self, x):
        hidden = x + self.a(self.first(x))
        {statement}
        return hidden + self.b(self.second(hidden))
"""
    exec(source, names := {})
    with fp8.fp8_autocast():
        fp8.convert(names["Block"]())(torch.randn(2, 4, 32))
    assert names["SEEN"] == [1]


def test_the_summary_lists_rope_that_only_some_layers_get():
    pytest.importorskip("transformers.models.muse_glimmer")
    model, _ = importlib.import_module("tiny_models").tiny("MuseGlimmerForConditionalGeneration")
    assert "RoPE" in fp8.summary(fp8.convert(model)).fused["model.language_model.layers.0.self_attn"]
