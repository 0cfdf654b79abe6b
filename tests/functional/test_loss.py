"""`linear_cross_entropy` and `token_log_probs`, against float64."""

import contextlib

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from fp8autocast.functional import head
from tests.support.paths import FIXTURES
from tests.support.zoo import error

BF16 = torch.bfloat16


def problem(device, tokens=(3, 50), classes=203, width=40, dtype=BF16, ignored=0.3):
    hidden, weight, bias = torch.randn(*tokens, width), torch.randn(classes, width) * 0.3, torch.randn(classes)
    labels = torch.randint(classes, tokens).masked_fill(torch.rand(tokens) < ignored, -100)
    return *(one.to(device, dtype).requires_grad_() for one in (hidden, weight, bias)), labels.to(device)


def exact(hidden, weight, bias, labels, reduction="mean", logit_scale=1.0, softcap=None, temperature=1.0):
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double()) * logit_scale
    logits = (logits if softcap is None else (logits / softcap).tanh() * softcap) / temperature
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)
    return loss.view(labels.shape) if reduction == "none" else loss


def assert_alike(got, expected, leaves, tolerance):
    assert got.dtype == torch.float32 and got.shape == expected.shape and error(got, expected) < 3e-3
    grad = torch.rand_like(got) + 0.1
    pairs = zip(
        torch.autograd.grad(got, leaves, grad), torch.autograd.grad(expected, leaves, grad.double()), strict=True
    )
    assert max(error(*pair) for pair in pairs) < tolerance


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("CHUNK", "CHUNK_IN_PLAIN_TORCH"):
        monkeypatch.setattr(head, name, 203 * 32)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.25}, {"logit_scale": 2, "softcap": 3.0}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_against_float64(device, dtype, options, reduction, in_block):
    *leaves, labels = hidden, weight, bias, _ = problem(device, dtype=dtype)
    with fp8.fp8_autocast() if in_block else contextlib.nullcontext():
        loss = fp8.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction=reduction, **options)
    tolerance = 0.08 if in_block else 1e-5 if dtype == torch.float32 else 0.01
    assert_alike(loss, exact(*leaves, labels, reduction, **options), leaves, tolerance)


@pytest.mark.parametrize("tokens, classes, width", [((1,), 2, 3), ((700,), 4099, 64), ((2, 128), 9000, 48)], ids=str)
def test_token_log_probs_of_any_size(device, tokens, classes, width):
    hidden, weight, _, labels = problem(device, tokens, classes, width, ignored=0)
    with fp8.fp8_autocast():
        found = fp8.token_log_probs(hidden, weight, labels, temperature=0.7, softcap=5)
    expected = -exact(hidden, weight, None, labels, "none", softcap=5, temperature=0.7)
    assert_alike(found, expected, (hidden, weight), 0.15 if classes == 2 else 0.08)


@pytest.mark.usefixtures("small_chunks")
def test_many_chunks_are_summed_in_float32(device):
    hidden, weight, _, labels = problem(device, (1,), ignored=0)
    hidden, labels = hidden.detach().expand(32 * 300, -1), labels.expand(32 * 300)
    with fp8.fp8_autocast():
        whole, part = (fp8.linear_cross_entropy(hidden[:n], weight, labels[:n]) for n in (32 * 300, 32))
    assert error(*torch.autograd.grad(whole, weight), *torch.autograd.grad(part, weight)) < 0.005


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction, token_weight", [("sum", 1.0), ("none", 0.95)])
def test_rounding_the_labels_term_leaves_no_bias(device, reduction, token_weight):
    """A token's logit gradients sum to zero. A column of ones in either operand brings that sum out in the other's."""
    hidden, weight, _, labels = problem(device, (192,), ignored=0)
    hidden.data[:, 0], weight.data[:, 0] = 1, 1
    with torch.no_grad():  # unlikely labels, whose terms all round the same way
        labels = ((hidden.float() @ weight.float().t()).softmax(1) - 0.04).abs().argmin(1)
    with fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels, reduction=reduction)
    weights = torch.full_like(loss, token_weight)
    weights.view(-1)[0] = 1
    d_hidden, d_weight = torch.autograd.grad(loss, (hidden, weight), weights)
    assert d_hidden[:, 0].double().mean().abs() < 0.005 and d_weight[:, 0].double().sum().abs() / 192 < 0.005


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_what_is_trained_is_computed(device, trained):
    *leaves, labels = problem(device, (64,), 64, 32, ignored=0)
    hidden, weight, bias = (one.requires_grad_(at == trained) for at, one in enumerate(leaves))
    fp8.Linear(16, 16)  # tells the counter of the FP8 GEMM
    with FlopCounterMode(display=False) as counter, fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels, bias=bias)
    assert counter.get_total_flops() == 2 * 64 * 64 * 32 * (1 if trained == 2 else 2)
    assert_alike(loss, exact(*leaves, labels), [leaves[trained]], 0.08)


def test_ignored_tokens_cost_nothing_and_are_not_read(device):
    hidden, weight, _, labels = problem(device, (64,), ignored=0)
    labels[16:] = 7
    labels[:16].clamp_(min=8)
    hidden = hidden.detach().masked_fill((labels == 7)[:, None], torch.nan).requires_grad_()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        fp8.linear_cross_entropy(hidden, weight, labels, ignore_index=7)
    assert counter.get_total_flops() == 2 * 16 * 208 * 48
    with fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels, ignore_index=7)
    assert_alike(loss, exact(hidden[:16], weight, None, labels[:16]), (hidden, weight), 0.08)


@pytest.mark.parametrize("tokens", [0, 5])
def test_without_tokens_it_is_as_torch(device, tokens):
    *leaves, labels = hidden, weight, bias, _ = problem(device, (tokens,), ignored=2)
    for reduction in ("mean", "sum", "none"):
        with fp8.fp8_autocast():
            loss = fp8.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction=reduction)
        torch.testing.assert_close(loss.double(), exact(*leaves, labels, reduction), equal_nan=True)
        assert not any(one.any() for one in torch.autograd.grad(loss.sum(), leaves))


def test_float16_with_a_scaled_loss(device):
    hidden, weight, _, labels = problem(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.float16), fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden.half(), weight, labels)
    assert not torch.autograd.grad(loss * 2.0**40, hidden, retain_graph=True)[0].isfinite().all()  # GradScaler skips
    assert_alike(loss * 2.0**14, exact(hidden, weight, None, labels) * 2.0**14, (hidden, weight), 0.08)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so(device, value):
    hidden, weight, _, labels = problem(device, ignored=0)
    hidden.data[1, 2, 3] = value
    with fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels)
    assert not any(one.isfinite().all() for one in (loss, *torch.autograd.grad(loss, (hidden, weight))))


def test_a_bias_of_minus_infinity_rules_a_class_out(device):
    hidden, weight, bias, labels = problem(device, ignored=0)
    bias.data[:100] = -torch.inf
    with fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels.clamp_(min=100), bias=bias)
    assert_alike(loss, exact(hidden, weight, bias, labels), (hidden, weight, bias), 0.08)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"labels": torch.full((3, 50), 203)}, "label 203 is not one of the head's 203 classes"),
        ({"labels": torch.full((3, 50), -1)}, "label -1"),
        ({"labels": torch.zeros(3, 50)}, "pass integers"),
        ({"labels": torch.zeros(150).long()}, r"of shape \(3, 50\)"),
        ({"weight": torch.zeros(40, 203).bfloat16()}, r"\[classes, width\]"),
        ({"weight": torch.zeros(203, 40)}, "torch.autocast"),
        ({"bias": torch.zeros(5)}, "203 floats"),
        ({"hidden": [1.0]}, "hidden is a list"),
        ({"reduction": "avg"}, "'avg'"),
        ({"softcap": 0}, "softcap=0"),
        ({"logit_scale": float("nan")}, "logit_scale=nan"),
        ({"ignore_index": None}, "ignore_index=None"),
    ],
)
def test_bad_input(device, change, words):
    given = dict(zip(("hidden", "weight", "bias", "labels"), problem(device), strict=True))
    given |= {name: one.to(device) if isinstance(one, torch.Tensor) else one for name, one in change.items()}
    with pytest.raises(fp8.InputError, match=words):
        fp8.linear_cross_entropy(**given)


@pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(device, reduction):
    torch.compiler.reset()
    run = torch.compile(
        fp8.linear_cross_entropy, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for tokens in (20, 33):
        *leaves, labels = hidden, weight, bias, _ = problem(device, (2, tokens))
        with fp8.fp8_autocast():
            loss = run(hidden, weight, labels, bias=bias, reduction=reduction, softcap=9.0)
        assert_alike(loss, exact(*leaves, labels, reduction, softcap=9.0), leaves, 0.08)


@pytest.mark.gpu
def test_a_graph_replays_any_labels_and_gives_nan_for_a_wrong_one():
    hidden, weight, _, labels = problem("cuda")

    def step():
        with fp8.fp8_autocast():
            loss = fp8.linear_cross_entropy(hidden, weight, labels)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture may not depend on the default stream
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    labels.copy_(problem("cuda", ignored=0.6)[-1])
    graph.replay()
    expected = exact(hidden, weight, None, labels)
    assert max(map(error, replayed, (expected, *torch.autograd.grad(expected, (hidden, weight))))) < 0.08
    labels[0, 0] = 10**9
    graph.replay()
    assert all(one.isnan().any() for one in replayed)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple) else (result,)
        self.values = max([self.values, *(one.numel() for one in results if isinstance(one, torch.Tensor))])
        return result


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_holds_all_the_logits(device, reduction):
    hidden, weight, _, labels = problem(device, (320,), width=16)
    with LargestTensor() as largest, fp8.fp8_autocast():
        fp8.linear_cross_entropy(hidden, weight, labels, reduction=reduction).sum().backward()
    assert largest.values == 32 * 208


@pytest.mark.gpu
def test_memory_at_ten_times_the_tokens():
    peaks = []
    for tokens in (16384, 163840):
        hidden, weight, _, labels = problem("cuda", (tokens,), 128256, 256, ignored=0)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with fp8.fp8_autocast():
            fp8.linear_cross_entropy(hidden, weight, labels).backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    del hidden, weight
    torch.cuda.empty_cache()
    assert peaks[1] < 1.2 * peaks[0] < 3 * 2**30


@pytest.mark.hub
def test_on_a_real_models_hidden_states(device):
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (FIXTURES / "export_text.txt").read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        states = model.model(ids[:1024].view(2, 512)).last_hidden_state
    hidden, weight = (one.detach().to(device, BF16).requires_grad_() for one in (states, model.lm_head.weight))
    labels = ids[1:1025].view(2, 512).to(device)
    with fp8.fp8_autocast():
        loss = fp8.linear_cross_entropy(hidden, weight, labels)
    wide = [one.detach().double().requires_grad_() for one in (hidden, weight)]
    expected = exact(*wide, None, labels)
    (d_hidden, d_weight), (exact_hidden, exact_weight) = (
        torch.autograd.grad(loss, (hidden, weight)),
        torch.autograd.grad(expected, wide),
    )
    median_row = ((d_weight - exact_weight).norm(dim=1) / exact_weight.norm(dim=1)).median().item()
    errors = error(d_hidden, exact_hidden), error(d_weight, exact_weight), median_row
    print(error(loss, expected), errors)
    assert error(loss, expected) < 1e-3 and max(errors) < 0.07
