"""`generate`: the fusions of a frozen model, a converted one's casts, and decoding as a graph."""

import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from fp8autocast.functional import weights
from fp8autocast.graphs.decoding import DecodingGraphs
from fp8autocast.kernels.enums import Granularity
from fp8autocast.kernels.gemm import gemm
from fp8autocast.kernels.quantized import Quantized
from fp8autocast.runner import generation, kv_cache
from fp8autocast.unpadding.decoding import FixedCache
from tests.support.language_models import frozen, gpt2, llama, tokens, with_lora
from tests.support.zoo import error

transformers = pytest.importorskip("transformers")


def generated(model, count=6, shape=(2, 9), masked=0, **options):
    """The logits along a fixed text, so that a tie between two tokens cannot make two runs part."""
    ids, model.generation_config.eos_token_id = tokens(device=model.device, shape=shape), None
    mask = torch.ones_like(ids)
    if masked is not None:
        mask[0, masked] = 0
    options |= dict(max_new_tokens=count, output_logits=True, return_dict_in_generate=True, do_sample=False)
    return torch.stack(model.generate(ids, attention_mask=mask, sequence_bias=[[[7], 100.0]], **options).logits)


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op._opname] += op.namespace == "fp8autocast"
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["Llama", "Qwen3"])
def test_a_frozen_model_has_the_decoders_fusions_without_a_block(kind):
    model = frozen(llama(kind), "rowwise", None)
    with OurOps() as seen:
        generated(model, 1)
    assert +seen.counts == {"norm": 5, "rotary": 2, "cast_lines": 8, "gemm_few_tokens": 8}


@pytest.mark.parametrize("tokens_count", [0, 1, 7, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gemm_for_few_tokens_against_float64(tokens_count, dtype, device):
    a, b = (torch.randn(rows, 272, device=device).to(torch.float8_e4m3fn) for rows in (tokens_count, 400))
    a_scale, b_scale, bias = (torch.rand(rows, device=device) for rows in (tokens_count, 400, 400))
    got = gemm(Quantized(a, a_scale, Granularity.ROW), Quantized(b, b_scale, Granularity.ROW), dtype, False, bias, True)
    exact = (a.double() * a_scale[:, None]) @ (b.double() * b_scale[:, None]).T + bias
    torch.testing.assert_close(got.double(), exact, rtol=0.01, atol=0.02)


@pytest.fixture
def weight_casts(monkeypatch):
    calls, quantize = [], weights.CastEachCall.quantize
    monkeypatch.setattr(weights.CastEachCall, "quantize", lambda *args: calls.append(None) or quantize(*args))
    return calls


MODELS = {"dense": (llama, 8), "Conv1D": (gpt2, 4), "experts": (lambda: llama("Mixtral"), 8)}


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_converted_model_casts_its_weights_once_and_computes_the_same(kind, recipe, weight_casts, monkeypatch):
    model, count = fp8.always_fp8(MODELS[kind][0](), recipe), MODELS[kind][1]
    for _ in range(2):
        weight_casts.clear()
        got = generated(model)
        assert len(weight_casts) == count
        with monkeypatch.context() as patch:
            patch.setattr(weights, "free_bytes", lambda device: 0)
            assert torch.equal(generated(model), got) and len(weight_casts) == 7 * count
        for one in model.parameters():
            one.data.mul_(1.5)


def test_a_weight_that_changes_between_two_tokens_is_cast_again(monkeypatch):
    def run():
        torch.manual_seed(0)
        model = fp8.always_fp8(llama(), "rowwise")

        def change(ids, scores):
            model.model.layers[0].mlp.up_proj.weight.mul_(-1)
            return scores

        return generated(model, logits_processor=[change])

    got = run()
    monkeypatch.setattr(weights, "free_bytes", lambda device: 0)
    assert torch.equal(run(), got)


@pytest.fixture(params=["dynamic", "static"])
def replayed(request, graphs, monkeypatch):
    """Generates with replayed steps, and checks them against the same steps run eagerly and the stock ones."""
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", lambda model, _: model.__call__)
    monkeypatch.setattr(kv_cache, "GROWTH", 4)
    monkeypatch.setattr(generation, "PROMPT_STEP", 8)

    def run(model, **options):
        options["cache_implementation"] = request.param
        got = generated(model, **options)
        with monkeypatch.context() as patch:
            patch.setattr(DecodingGraphs, "run", lambda _, __, call, ___: call.run(call.tensors))
            assert torch.equal(generated(model, **options), got)
        # FP8 magnifies the last bits of another attention kernel.
        assert error(got, generated(model, disable_compile=True, **options)) < (0.15 if got.is_cuda else 0.03)
        return got

    return run


@pytest.mark.parametrize("kind", ["Llama", "Qwen3Moe", "LoRA", "Gemma3Text", "GPT2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_decoding_replays_what_the_eager_steps_give(kind, mode, replayed, graphs):
    if kind == "Gemma3Text":
        sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=16, vocab_size=96)
        layers = ["sliding_attention", "full_attention"]
        model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(layer_types=layers, **sizes))
    else:
        sizes = dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=32) if "Moe" in kind else {}
        model = gpt2() if kind == "GPT2" else llama(kind.replace("LoRA", "Llama"), **sizes)
    model = frozen(model.to(graphs, torch.bfloat16 if graphs.type == "cuda" else None), "rowwise", None)
    model = (with_lora(model) if kind == "LoRA" else model).eval()
    with mode():
        replayed(model, count=12)
    for length in (9, 11, 13):  # on a dynamic cache, prompts of a similar length share a graph
        replayed(model, shape=(2, length), count=14 - length)
    replayed(model, shape=(1, 12))
    assert model._fp8_decoding.replays >= 12


@pytest.mark.parametrize(("heads", "groups", "width"), [(2, 4, 128), (3, 1, 64), (1, 2, 24)])
@pytest.mark.parametrize("length", [5, 2999])
def test_attention_on_a_fixed_cache_against_float64(heads, groups, width, length, device):
    keys, values = torch.randn(2, 3, heads, 3000, width, device=device).bfloat16()
    query, starts = torch.randn(3, heads * groups, 1, width, device=device).bfloat16(), [0, 4, length]
    cache = FixedCache([keys, values], torch.tensor([length], device=device), torch.tensor(starts, device=device))
    got = cache.attend(query, keys, values, 0.2, 0.0)
    for row, start in enumerate(starts):
        k, v = (one[row, :, start : length + 1].double().repeat_interleave(groups, 0) for one in (keys, values))
        assert error(got[row, 0], ((0.2 * query[row].double() @ k.mT).softmax(-1) @ v)[:, 0]) < 0.01


def test_a_change_of_the_model_reaches_the_next_step(replayed, graphs):
    model = frozen(llama().to(graphs), "rowwise", None)
    before, norm = replayed(model), model.model.norm
    norm.weight = torch.nn.Parameter(2 * norm.weight)
    assert error(replayed(model), 2 * before) < 1e-5

    def change(ids, scores):
        norm.variance_epsilon = 1e3 if 11 < ids.shape[1] < 14 else 1e-6
        return scores

    assert error(replayed(model, logits_processor=[change]), 2 * before) > 0.3


@pytest.mark.parametrize("obstacle", ["hook", "window", "beams", "holes", "one token"])
def test_what_cannot_be_replayed_runs_as_it_would(obstacle, replayed, graphs):
    model = frozen(llama("Mistral", sliding_window=12 if obstacle == "window" else None).to(graphs), "rowwise", None)
    calls, options = (
        [],
        {"beams": {"num_beams": 2}, "holes": {"masked": 3}, "one token": {"shape": (2, 1), "masked": None}},
    )
    if obstacle == "hook":
        model.model.norm.register_forward_hook(lambda *_: calls.append(None))
    replayed(model, **options.get(obstacle, {}))
    assert (model._fp8_decoding.replays > 2) == (obstacle == "one token") and len(calls) == 18 * (obstacle == "hook")
    assert fp8.summary(model).features["graphs in generate"].endswith("has a hook" if obstacle == "hook" else "on")


def test_the_returned_cache_goes_on_and_is_never_overwritten(graphs):
    model, ids = frozen(llama().to(graphs), "rowwise", None), tokens(device=graphs)
    options = dict(max_new_tokens=5, min_new_tokens=5, do_sample=False, return_dict_in_generate=True)
    result = model.generate(ids, **options)
    (cache,) = [one for one in result.values() if isinstance(one, transformers.Cache)]
    model.generate(tokens(1, graphs), **options)
    name = next(name for name, one in result.items() if one is cache)
    with torch.no_grad():
        got, expected = model(result.sequences[:, -1:], **{name: cache}).logits, model(result.sequences).logits[:, -1:]
    assert model._fp8_decoding.replays and error(got, expected) < 0.1


def test_prompts_of_a_similar_length_share_a_graph(graphs, monkeypatch):
    model, buffers, new_zeros = frozen(llama().to(graphs), "rowwise", None), {}, torch.Tensor.new_zeros

    def in_the_same_place(like, *shape, **options):
        """As the GPU's allocator mostly does."""
        zeros = new_zeros(like, *shape, **options)
        return buffers.setdefault(zeros.shape, zeros).zero_() if zeros.dim() == 5 else zeros

    expected = [generated(model, 1, (2, length), disable_compile=True) for length in (20, 33, 41, 64)]
    monkeypatch.setattr(torch.Tensor, "new_zeros", in_the_same_place)
    for length, stock in zip((20, 33, 41, 64), expected, strict=True):
        assert error(generated(model, 1, (2, length)), stock) < (0.15 if stock.is_cuda else 0.03)
    assert (model._fp8_decoding.captures, model._fp8_decoding.replays) == (1, 3)
