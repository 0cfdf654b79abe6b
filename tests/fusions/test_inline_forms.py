"""Forms that a block spells out itself: that they run in the kernels, in real models, eagerly and compiled.

test_properties.py has their near misses.
"""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.fusions import inline_merging
from fp8autocast.kernels.enums import ProducerKind
from tests.support.ops import counting_ops
from tests.support.zoo import as_if_large, error, gradients

WIDTH = 128
SIZES = dict(hidden_size=WIDTH, num_attention_heads=4, vocab_size=64, pad_token_id=0)
pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


class HandWritten(nn.Module):
    def __init__(self, bias=False, power=2):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)
        self.up, self.down, self.power = nn.Linear(WIDTH, 2 * WIDTH, bias), nn.Linear(2 * WIDTH, WIDTH, bias), power

    def forward(self, x):
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(norm(x)).view(batch, tokens, 3, -1, 32).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(norm(x))) ** self.power)


def noise(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def outcome(model, call, recipe="rowwise"):
    """The result and the gradients, and the ops that gave them."""
    model.zero_grad()
    torch.manual_seed(0)
    with counting_ops() as ops:
        with fp8.fp8_autocast(recipe):
            y = call(model)
        if y.requires_grad:
            y.backward(noise(*y.shape).to(y))
    return {"y": y.detach()} | gradients(model), ops


def assert_close(got, expected, tolerance):
    assert got.keys() == expected.keys()
    for name, one in expected.items():
        is_noise = name.endswith(("key.bias", "to_k.bias", "add_k_proj.bias"))  # zero, but for rounding
        assert is_noise or torch.equal(got[name], one) or error(got[name], one) < tolerance, name


def against_unfused(model, call, recipe="rowwise", tolerance=0.1):
    expected, _ = outcome(fp8.convert(copy.deepcopy(model), fuse=False), call, recipe)
    got, ops = outcome(fp8.convert(model), call, recipe)
    assert_close(got, expected, tolerance)
    return ops


def compile_blocks(blocks, **options):
    torch.compiler.reset()
    for block in blocks:
        block.compile(
            backend="inductor" if next(block.parameters()).is_cuda else "aot_eager", fullgraph=True, **options
        )


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", "rowwise_with_gw_hp"])
def test_a_hand_written_block(device, recipe):
    model, x = HandWritten(bias=True).to(device), noise(2, 48, WIDTH, device=device)
    exact = copy.deepcopy(model).double()
    exact(x.double()).backward(noise(*x.shape, device=device).double())
    with as_if_large():
        ops = against_unfused(model, lambda model: model(x), recipe)
    assert max(error(one, gradients(exact)[name]) for name, one in gradients(model).items()) < 0.2
    fused = recipe != "rowwise_with_gw_hp"
    assert (ops["fp8autocast::norm"], ops["_FeedForward"], ops["UnbindBackward0"]) == (2, fused, not fused)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_blocks_share_a_graph_only_while_they_are_alike(device, dynamic):
    model = nn.Sequential(*[HandWritten(power=power) for power in (2, 2, 1)]).to(device)
    plain, x = fp8.convert(copy.deepcopy(model), fuse=False), noise(2, 48, WIDTH, device=device).requires_grad_()
    compile_blocks(fp8.convert(model), dynamic=dynamic)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for hooked in (False, True):
        for one in (model, plain) if hooked else ():
            one[1].up.register_forward_hook(lambda module, inputs, y: -y)
        (got, _), (expected, _) = (outcome(one, lambda model: model(x)) for one in (model, plain))
        assert_close(got, expected, 0.15)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 2 + hooked


def test_compiled_casts_compute_the_norms_and_the_activation():
    casts = []

    def backend(graph, inputs):
        nodes = [node for part in graph.modules() for node in part.graph.nodes if "cast_tensor" in str(node.target)]
        casts.extend(node.args[1] for node in nodes)
        return graph

    torch.compiler.reset()
    model = torch.compile(fp8.convert(HandWritten()), backend=backend, fullgraph=True)
    outcome(model, lambda model: model(noise(2, 48, WIDTH)), "delayed")
    kinds = ProducerKind.NORM, ProducerKind.ACTIVATION, ProducerKind.ACTIVATION_GRAD, ProducerKind.COLUMNS
    assert [casts.count(kind) for kind in kinds] == [2, 1, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(device, reentrant):
    model, x = fp8.convert(HandWritten().to(device)), noise(2, 48, WIDTH, device=device).requires_grad_()
    expected, _ = outcome(model, lambda model: model(x))
    assert_close(outcome(model, lambda model: checkpoint(model, x, use_reentrant=reentrant))[0], expected, 0.01)


def test_copies_follow_their_own_module():
    model, x = fp8.convert(HandWritten()), noise(2, 48, WIDTH)
    for twin in (copy.copy(model), pickle.loads(pickle.dumps(model))):
        twin.power = 1
        expected, _ = outcome(twin, lambda model: model(x))
        compile_blocks([model, twin])
        outcome(model, lambda model: model(x))
        assert_close(outcome(twin, lambda model: model(x))[0], expected, 0.05)
        model._compiled_call_impl = None


def bert(**options):
    config = transformers.BertConfig(num_hidden_layers=1, intermediate_size=2 * WIDTH, **SIZES, **options)
    model = transformers.BertModel(config, add_pooling_layer=False)
    return model, model.encoder.layer, lambda model: model(torch.arange(96, device=model.device).view(2, 48) % 64)[0]


def whisper(**options):
    sizes = dict(d_model=WIDTH, encoder_layers=1, encoder_attention_heads=4, encoder_ffn_dim=2 * WIDTH)
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=48, **sizes, **options)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return model, model.layers, lambda model: model(noise(2, 8, 96, device=model.device))[0]


def decoder(family):
    sizes = SIZES | dict(num_hidden_layers=1, intermediate_size=2 * WIDTH, num_key_value_heads=4)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, use_cache=False, **sizes))
    layers = model.h if family == "gpt2" else model.layers
    return model, layers, lambda model: model(torch.arange(96, device=model.device).view(2, 48) % 64)[0]


@pytest.mark.parametrize(
    "build, feed_forwards, says",
    [
        (bert, 1, "GELU feed-forward of intermediate.dense, output.dense"),
        (lambda: bert(chunk_size_feed_forward=24), 0, None),
        (whisper, 1, "GELU feed-forward of fc1, fc2"),
        (lambda: whisper(activation_dropout=0.1), 0, None),
        (lambda: decoder("gpt2"), 1, "attn.c_attn in 3 parts"),
        (lambda: decoder("nemotron"), 1, "squared ReLU feed-forward"),
    ],
    ids=["BERT", "BERT in chunks", "Whisper", "Whisper with dropout", "GPT-2", "Nemotron"],
)
def test_models_of_transformers(device, build, feed_forwards, says):
    torch.manual_seed(0)
    model, _, call = build()
    ops = against_unfused(model.to(device).train(), call)
    assert ops["_FeedForward"] == feed_forwards
    assert says is None or (says in str(fp8.summary(model)) and not ops["SplitBackward0"])


@pytest.mark.parametrize("build", [bert, whisper, lambda: decoder("gpt2")], ids=["BERT", "Whisper", "GPT-2"])
def test_they_compile_whole(build):
    model, blocks, call = build()
    expected, _ = outcome(fp8.convert(model.eval()), call)
    compile_blocks(blocks)
    assert_close(outcome(model, call)[0], expected, 0.1)


def diffusion_block(name, device):
    """With its call, and how many of its norms are modulated."""
    names = "attention", "transformers.transformer_wan", "transformers.transformer_flux"
    attention, wan, flux = (pytest.importorskip(f"diffusers.models.{one}") for one in names)
    x, text, time = (noise(*shape, WIDTH, device=device).bfloat16() for shape in ((2, 24), (2, 8), (2,)))
    if name == "Wan":
        block = wan.WanTransformerBlock(WIDTH, 2 * WIDTH, 2, cross_attn_norm=True)
        tables, time = (noise(1, 24, 1, 64, device=device).cos(),) * 2, noise(2, 6, WIDTH, device=device)
        return block, lambda block: block(x, text, time, tables), 2
    if name == "PixArt":
        block = attention.BasicTransformerBlock(
            WIDTH, 2, 64, norm_type="ada_norm_single", norm_elementwise_affine=False, activation_fn="gelu-approximate"
        )
        return block, lambda block: block(x, timestep=time.repeat(1, 6)), 2
    kinds = {"Flux": flux.FluxTransformerBlock, "Flux, single": flux.FluxSingleTransformerBlock}
    block = kinds.get(name, attention.JointTransformerBlock)(WIDTH, 2, 64)
    return block, lambda block: torch.cat(block(x, text, time), 1), 1 if "single" in name else 4


@pytest.mark.parametrize(
    "name, how",
    [
        *itertools.product(["Wan", "Flux", "Flux, single", "SD3", "PixArt"], ["training", "frozen"]),
        ("Wan", "compiled"),
        ("Flux, single", "compiled"),
    ],
)
def test_diffusion_transformers(device, name, how):
    torch.manual_seed(0)
    block, call, modulated = diffusion_block(name, device)
    plain = copy.deepcopy(block.to(device, torch.bfloat16))
    for one, fuse in ((block, True), (plain, False)):
        with as_if_large():
            fp8.quantize_model_fp8(one.requires_grad_(False), fuse=fuse) if how == "frozen" else fp8.convert(
                one, fuse=fuse
            )
    said = str(fp8.summary(block))
    assert said.count("a scale and a shift") == modulated and "one cast for to_q, to_k, to_v" in said
    if how == "compiled":
        compile_blocks([block])
    (got, ops), (expected, plain_ops) = outcome(block, call), outcome(plain, call)
    assert_close(got, expected, 0.15)
    if how != "compiled":  # where tracing counts too
        assert ops["fp8autocast::cast_lines"] < plain_ops["fp8autocast::cast_lines"]
        assert not ops["aten::native_layer_norm"] and ops["_Unwritten"] == (name == "Flux, single")


def test_a_long_chain_tries_each_layer_with_its_neighbour_alone(monkeypatch):
    searches, between = [], inline_merging.between
    monkeypatch.setattr(inline_merging, "between", lambda *args: searches.append(args[0]) or between(*args))
    model = fp8.convert(nn.Sequential(*[one for _ in range(40) for one in (nn.Linear(16, 16), nn.ReLU())]))
    assert len(searches) < 80 and "ReLU feed-forward" in fp8.summary(model).fused[""]
