import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from fp8autocast.inference.plan import CalibrationError
from fp8autocast.tensor import encoding
from tests.support.language_models import SCHEMES, best_rounded, chain, frozen, gpt2, llama, rounded, snapshot, tokens
from tests.support.zoo import error

both_schemes = pytest.mark.parametrize("scheme", SCHEMES)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fp8autocast":
            self.names.append("cast" if "cast" in func.__name__ else "gemm" if "gemm" in func.__name__ else "other")
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def casts_and_gemms(model, ids):
    with Launches() as seen:
        model(ids)
    return seen.names.count("cast"), seen.names.count("gemm")


@torch.no_grad()
def logits(model, ids):
    return model(ids, use_cache=False).logits


@both_schemes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_layer_computes_what_float64_does_on_rounded_operands(scheme, dtype, device):
    layer, x = nn.Linear(64, 48).to(device, dtype), torch.randn(33, 64).to(device, dtype)
    x[0] *= 50
    weight = layer.weight.detach().clone()
    weight = best_rounded(weight) if scheme == "rowwise" else rounded(weight, weight.abs().double().max())
    amax = x.abs().double().amax(1 if scheme == "rowwise" else (0, 1), keepdim=True)
    expected = rounded(x, amax) @ weight.T + layer.bias.double()
    y = frozen(layer, scheme, x)(x)
    # 16-bit values often lie halfway between two FP8 numbers, where the float32 scale's last bit decides.
    assert y.dtype == dtype
    assert error(y, expected) < (0.012 if dtype != torch.float32 else 1e-6 if device.type == "cpu" else 3e-3)


def dequantized_after_freezing(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False, device=weight.device)
    layer.weight.data = weight.float()
    fp8.quantize_model_fp8(layer)
    return layer.encoded().weight.double() * layer.weight_scale.double()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_row_scales_round_better_than_the_amaxs_and_keep_it_exact(size, device, monkeypatch):
    monkeypatch.setattr(encoding, "VALUES_AT_ONCE", 1)
    weight = (torch.randn(288, 128, device=device) * size).double()
    weight[:144, 5] *= 30
    amax, got = weight.abs().amax(1, keepdim=True), dequantized_after_freezing(weight)
    ours, plain = ((one - weight).square().sum(1) for one in (got, rounded(weight, amax)))
    assert (ours <= plain * 1.0001).all() and ours.sum() < 0.85 * plain.sum()
    torch.testing.assert_close(got.abs().amax(1, keepdim=True), amax, rtol=1e-6, atol=0)
    torch.testing.assert_close(dequantized_after_freezing(got), got, rtol=1e-6, atol=0)


def test_rows_of_zeros_and_of_float32s_extremes_survive(device):
    weight = torch.randn(16, 32, device=device).sign()
    weight[:3] *= torch.tensor([[0], [2.0**-130], [3e38]], device=device)
    torch.testing.assert_close(dequantized_after_freezing(weight), weight.double(), rtol=1e-6, atol=0)


@both_schemes
@pytest.mark.parametrize("shape", [(32,), (0, 32), (1, 32), (7, 32), (2, 17, 32), (2, 0, 3, 32)])
def test_any_number_of_tokens_and_strides(scheme, shape, device):
    model = chain(32, 48, 16).to(device)
    x = torch.randn(*shape[:-1], 64, device=device)[..., ::2]
    expected = model(x)
    y = frozen(model, scheme, 2 * torch.randn(64, 32))(x)
    assert y.shape == expected.shape
    assert not y.numel() or error(y, expected) < 0.1


def test_it_counts_and_says_what_it_kept(caplog):
    model = chain(32, 32, 50, 32, 32, 32)
    with caplog.at_level("INFO", "fp8autocast"):
        count = fp8.quantize_model_fp8(model, skip="8")
    assert count == 2
    assert list(count.kept) == ["2", "4", "8"]
    assert "multiples of 16" in count.kept["2"] and "skip" in count.kept["8"] and "multiples of 16" in caplog.text
    assert [model.state_dict()[f"{i}.weight"].itemsize for i in (0, 2, 4, 6, 8)] == [1, 4, 4, 1, 4]
    assert fp8.quantize_model_fp8(model) == 1
    assert fp8.quantize_model_fp8(model) == 0
    with pytest.warns(fp8.FP8Warning, match="No layer"):
        fp8.quantize_model_fp8(nn.Linear(3, 3))


def test_summary_counts_frozen_layers():
    model = chain(32, 32, 32)
    fp8.quantize_model_fp8(model, skip="2")
    assert [layer.fp8 for layer in fp8.summary(model).layers] == [True, False]
    assert fp8.summary(model).coverage == 0.5


@pytest.mark.parametrize(
    ("spoil", "options", "kind", "message"),
    [
        (lambda last: last.weight.data[1].fill_(torch.nan), {}, fp8.ConversionError, "'4' is not finite"),
        (lambda last: last.weight.data[1].fill_(-torch.inf), {}, fp8.ConversionError, "'4' is not finite"),
        (lambda last: last.double(), {}, fp8.ConversionError, "'4' has a torch.float64"),
        (lambda last: None, {"skip": "nowhere"}, fp8.ConversionError, "matches no linear layer"),
        (lambda last: None, {"scheme": "int8"}, fp8.RecipeError, "scheme='int8'"),
        (lambda last: None, {"scheme": "static"}, CalibrationError, "never reached '0', '2', '4'"),
    ],
)
def test_an_error_on_the_last_layer_changes_nothing(spoil, options, kind, message):
    model = chain(16, 16, 16, 16)
    spoil(model[4])
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        fp8.quantize_model_fp8(model, **options)
    assert snapshot(model) == before


def test_devices_are_checked_first(monkeypatch):
    model = chain(16, 16, 16)
    model[2].to("meta")
    with pytest.raises(fp8.ConversionError, match="'2' is on the meta device"):
        fp8.quantize_model_fp8(model)

    def no_fp8(device):
        raise fp8.HardwareError("too old")

    monkeypatch.setattr("fp8autocast.kernels.extension.backend", no_fp8)
    with pytest.raises(fp8.HardwareError):
        fp8.quantize_model_fp8(model, skip="2")
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("x", [torch.ones(2, 15), torch.ones(2, 16).long(), torch.ones(2, 16).double(), torch.ones(())])
def test_a_wrong_input_is_refused(x):
    with pytest.raises(fp8.InputError):
        frozen(nn.Linear(16, 16), "rowwise", None)(x)


@both_schemes
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_token_stays_non_finite_and_alone(scheme, bad, device):
    x = torch.randn(3, 16, device=device)
    layer = frozen(nn.Linear(16, 16).to(device), scheme, x)
    x[1, 3] = bad
    assert layer(x).isfinite().sum(1).tolist() == [16, 0, 16]


@both_schemes
def test_no_high_precision_copy_remains(scheme):
    model = llama().bfloat16()
    old = [weakref.ref(weight) for weight in model.model.layers.parameters() if weight.dim() == 2]
    size = sum(ref().numel() for ref in old)
    frozen(model, scheme, tokens())
    gc.collect()
    assert not any(ref() is not None for ref in old)
    storages = [one.fp8_data.untyped_storage() for one in model.model.layers.parameters() if one.dim() == 2]
    held = {one.data_ptr(): one.nbytes() for one in storages}
    assert sum(held.values()) == size


@both_schemes
@pytest.mark.parametrize("kind", ["Llama", "Qwen2", "Gemma", "Phi3"])
def test_fused_modules_make_four_casts_and_change_no_number(scheme, kind, device):
    model, ids = llama(kind).to(device), tokens(device=device)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    exact = logits(model, ids)
    fused = logits(frozen(model, scheme, ids), ids)
    assert casts_and_gemms(model, ids) == (8, 8)
    assert 0.001 < error(fused, exact) < 0.15
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda *_: None)
    assert casts_and_gemms(model, ids) == ((8, 8) if kind == "Phi3" else (14, 14))
    assert error(logits(model, ids), fused) < (5e-3 if device.type == "cpu" else 0.05)


@both_schemes
def test_a_model_trained_in_fp8_freezes_with_its_fusions(scheme):
    model, ids = fp8.convert(llama()), tokens()
    with fp8.fp8_autocast():
        model(ids, labels=ids).loss.backward()
    exact = logits(model, ids)
    assert fp8.quantize_model_fp8(model, scheme) == 14
    assert casts_and_gemms(model, ids) == (8, 8)
    assert error(logits(copy.deepcopy(model), ids), exact) < 0.15


def test_one_sibling_can_be_skipped():
    model, ids = llama(), tokens()
    exact = logits(model, ids)
    assert fp8.quantize_model_fp8(model, skip=["k_proj", "up_proj"]) == 10
    assert casts_and_gemms(model, ids) == (8, 8)
    assert error(logits(model, ids), exact) < 0.15


class ReadsIndirectly(nn.Module):
    def __init__(self):
        super().__init__()
        self.typed, self.plain = nn.Linear(32, 32), nn.Linear(32, 32)
        self.blocks = nn.ModuleList(nn.ModuleDict({name: nn.Linear(32, 32) for name in ("out", "typed")}) for _ in "ab")

    def forward(self, x):
        x = self.typed(x.to(self.typed.weight.dtype).float())
        for block in self.blocks:
            x = block.typed(x) @ block.out.weight.float().t()
        return self.plain(x.to(self.plain.weight.device))


def test_a_layer_read_for_its_type_or_through_another_variable_gives_its_values():
    model, x = ReadsIndirectly(), 1000 * torch.randn(8, 32)
    exact, count = model(x), fp8.quantize_model_fp8(model)
    assert count == 6
    assert 0 < error(model(x), exact) < 0.1


def test_our_own_mlp_keeps_its_norm():
    model, x = fp8.MLP(32, 64, norm="rmsnorm"), 30 * torch.randn(5, 32)
    expected = model(x)
    assert fp8.quantize_model_fp8(model) == 3
    with torch.no_grad():
        assert error(model(x), expected) < 0.1


@both_schemes
def test_changing_type_device_or_copying_keeps_weights_scales_and_fusions(scheme, device):
    model, ids = frozen(llama().bfloat16().float(), scheme, tokens()), tokens(device=device)
    before = {name: one.clone() for name, one in model.model.layers.named_buffers()}
    model.to(device)
    for change in (model.half, model.bfloat16, model.double, lambda: model.type(torch.float32)):
        change()
        for name, one in model.model.layers.named_buffers():
            assert one.dtype == before[name].dtype and torch.equal(one.float().cpu(), before[name].float())
    expected, file = logits(model, ids), io.BytesIO()
    torch.save(model, file)
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        model.cpu().to(device),
    ):
        assert torch.equal(logits(twin, ids), expected)
        assert casts_and_gemms(twin, ids) == (8, 8)
    assert logits(model.bfloat16(), ids).dtype == torch.bfloat16


@both_schemes
@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_state_dict_reaches_stacks_and_scales(scheme, assign):
    ids = tokens()
    source, target = frozen(llama(initializer_range=0.3), scheme, ids), frozen(llama(), scheme, ids)
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert torch.equal(logits(target, ids), logits(source, ids))
    assert casts_and_gemms(target, ids) == (8, 8)
    with pytest.raises(RuntimeError, match="frozen in FP8"):
        target.load_state_dict(llama().state_dict(), strict=False)


def test_save_pretrained_is_refused(tmp_path):
    with pytest.raises(fp8.StateError, match="export"):
        frozen(llama(), "rowwise", None).save_pretrained(tmp_path)


def test_autocast_sets_the_output_type(device):
    layer = frozen(nn.Linear(16, 16).to(device), "rowwise", None)
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(torch.randn(2, 16, device=device)).dtype == torch.bfloat16


def test_gradients_reach_what_trains_below_a_frozen_layer():
    model, ids, grads = llama(), tokens(), []
    for _ in range(2):
        grads += torch.autograd.grad(model(ids, labels=ids).loss, model.model.layers[0].input_layernorm.weight)
        fp8.quantize_model_fp8(model)
    assert error(grads[1], grads[0]) < 0.25


@both_schemes
@pytest.mark.parametrize("make", [llama, gpt2])
def test_generate_agrees_with_whole_passes(scheme, make):
    model = frozen(make(), scheme, tokens())
    with torch.inference_mode():
        options = dict(max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        result = model.generate(tokens()[:, :5], do_sample=False, **options)
    assert error(torch.stack(result.logits, 1), logits(model, result.sequences)[:, 4:-1]) < 0.02


@both_schemes
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_does_not_take_its_fast_path_round_frozen_layers(scheme):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    batch = {"src": torch.randn(2, 6, 32), "src_key_padding_mask": padding}
    with torch.no_grad():
        exact = model(**batch)
        assert 1e-3 < error(frozen(model, scheme, batch)(**batch)[~padding], exact[~padding]) < 0.05


def test_conv1d_and_t5_stay_close():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    for model, extra, count in ((gpt2(), {}, 4), (t5, {"decoder_input_ids": tokens(1)}, 14)):
        with torch.no_grad():
            exact = model(tokens(), **extra).logits
            assert fp8.quantize_model_fp8(model) == count
            assert 0 < error(model(tokens(), **extra).logits, exact) < 0.1


@both_schemes
def test_all_layers_compile_to_one_graph_with_two_casts_of_its_own(scheme):
    torch.compiler.reset()
    model, ids, graphs = frozen(llama(), scheme, tokens()), tokens(), []
    expected = logits(model, ids)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(logits(model, ids), expected, rtol=0, atol=1e-4)
    (graph,) = graphs
    targets = [str(node.target) for node in graph.graph.nodes if str(node.target).startswith("fp8autocast.")]
    assert [sum(word in target for target in targets) for word in (".cast", "gemm")] == [2, 4]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@both_schemes
def test_inductor_agrees_with_eager(scheme, device):
    torch.compiler.reset()
    x = torch.randn(9, 64, device=device)
    model = frozen(Gated().to(device), scheme, x)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)
    with torch.no_grad():
        for _ in range(3):
            x = torch.randn_like(x)
            x[0, 0] = torch.inf
            y = compiled(x).clone()
            assert y[0].isnan().all()
            assert error(y[1:], model(x)[1:]) < 0.01


@pytest.mark.gpu
@both_schemes
@pytest.mark.parametrize("rows", [1, 32])
def test_a_cuda_graph_replays_on_new_input(scheme, rows):
    x = torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16)
    model, graph = frozen(Gated().to(x), scheme, x), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))
        assert error(y.cpu(), model.cpu()(x.cpu())) < 0.03


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(32, 32), nn.Linear(32, 32)
        self.inner = nn.ModuleDict({"read": nn.Linear(32, 32)})
        nn.init.normal_(self.called.weight, std=0.2)

    def _project(self, x):
        return x @ self.inner.read.weight.float().t()

    @torch.no_grad()
    def forward(self, x):
        x = self.called(x.to(self.called.weight.device))
        return self._project(nn.functional.linear(x, self.read.weight.to(x.dtype)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_that_calibration_finds_read_but_never_called_is_kept(scheme):
    model, x = ReadsWeights(), torch.randn(8, 32)
    exact = model(x)
    fp8.calibrate(model, [x], progress=False)
    count = fp8.quantize_model_fp8(model, scheme)
    assert count == 1 and set(count.kept) == {"read", "inner.read"} and "without calling" in count.kept["read"]
    assert 0 < error(model(x), exact) < 0.08


def test_forward_mode_derivatives_are_refused_not_zero():
    x = torch.randn(9, 64)
    model = frozen(Gated(), "rowwise", x)
    with torch.no_grad(), pytest.raises(RuntimeError, match="jvp"):
        torch.func.jvp(model, (x,), (x,))


def test_the_oracle_rounds_as_e4m3_does():
    values = torch.tensor([448.0, 500.0, 17.0, 19.0, -0.3, 2.0**-9, 2.0**-11])
    assert rounded(values, 448.0).tolist() == [448, 448, 16, 20, -0.3125, 2.0**-9, 0]
