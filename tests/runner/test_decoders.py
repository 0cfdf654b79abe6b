"""A decoder of transformers with packing, graphs and the fused loss together."""

import pytest
import torch
import transformers

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from fp8autocast.nn.layer_state import LayerState
from tests.support.chats import chats, counting, decoder, fit
from tests.support.graphs import replays, runner_of
from tests.support.language_models import with_lora
from tests.support.zoo import assert_same, error

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated", "error:(unpad|cuda_graphs)=True")
LENGTHS = [(23, 5, 11), (9, 30, 2), (40, 41, 3), (20, 8, 12), (3, 4, 5), (44, 7, 35), (12, 12, 15)]


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "llama": lambda device: decoder(device=device, dtype=torch.bfloat16),
    "float32": lambda device: decoder(device=device, tie_word_embeddings=True),
    "qwen3": lambda device: checkpointed(decoder("Qwen3", device, torch.bfloat16), reentrant=True),
    "window": lambda device: decoder("Mistral", device, torch.bfloat16, sliding_window=6),
    "experts": lambda device: decoder("Mixtral", device, torch.bfloat16, output_router_logits=True),
    "lora": lambda device: checkpointed(with_lora(decoder(device=device, dtype=torch.bfloat16), lora_dropout=0.2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_replays_equal_eager_calls(graphs, name):
    """Attention is deterministic here, since no sequence spans two of its blocks."""
    batches, runs = [chats(lengths, device=graphs, seed=at) for at, lengths in enumerate(2 * LENGTHS)], []
    for graphed in (False, True):
        model = fp8.convert(MODELS[name](graphs), fuse_loss=True, unpad=True, cuda_graphs=graphed)
        runs.append((model, fit(model, batches, accumulate=2, autocast=True)))
    assert runs[0][1] == runs[1][1]
    assert_same(runs[0][0], runs[1][0])
    assert replays(runs[1][0]) >= len(batches) - 2


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_large_model_keeps_its_fp8_weights_in_graphs_with_the_same_results(graphs, monkeypatch, low_memory):
    monkeypatch.setattr("fp8autocast.conversion.cost.should_recompute", lambda layers: True)
    recasts, decided, models = LayerState.recasts, [], []
    monkeypatch.setattr(LayerState, "recasts", lambda *args: decided.append(recasts(*args)) or decided[-1])
    for graphed in (False, True):
        model = decoder(device=graphs, dtype=torch.bfloat16)
        models.append(fp8.convert(model, unpad=True, cuda_graphs=graphed, low_memory=low_memory))
        fit(model, [chats(device=graphs, seed=seed) for seed in range(4)])
        assert decided[-1] == (low_memory or not graphed)
    assert_same(*models)


def test_whole_rows_are_replayed_by_shape(graphs):
    batches = [chats((128, 128), device=graphs, seed=at) for at in range(5)]
    models = [fp8.convert(decoder(device=graphs, dtype=torch.bfloat16), cuda_graphs=one) for one in (False, True)]
    assert fit(models[1], batches) == pytest.approx(fit(models[0], batches), rel=0.01)
    assert replays(models[1]) >= 3


@pytest.mark.filterwarnings("ignore:No FP8 layer ran")
def test_fifty_steps_agree_with_the_padded_eager_run(graphs):
    """Also with evaluation in between. The weights agree as closely as FP8's do with those of float32."""
    batches, held_out, runs = [counting(seed, graphs) for seed in range(50)], counting(50, graphs), {}
    everything = {"fuse_loss": True, "unpad": True, "cuda_graphs": True}
    for name, options in {"exact": None, "padded": {}, "packed": everything}.items():
        model = decoder(device=graphs) if options is None else fp8.convert(decoder(device=graphs), **options)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 4e-3), []
        for part in (batches[:25], batches[25:]):
            losses += fit(model.train(), part, optimizer)
            with torch.no_grad():
                losses.append(model.eval()(**held_out).loss.item())
        runs[name] = losses, torch.cat([one.detach().flatten() for one in model.parameters()])
    assert replays(model) > 40 and losses[-1] < losses[0] / 3
    assert losses == pytest.approx(runs["padded"][0], rel=0.05)
    assert error(runs["packed"][1], runs["padded"][1]) < 1.5 * error(runs["padded"][1], runs["exact"][1])


def test_hundreds_of_lengths_share_a_few_graphs(graphs):
    model = fp8.convert(decoder(device=graphs, num_hidden_layers=1), unpad=True, cuda_graphs=True)
    fit(model, [chats((length, 3), device=graphs) for length in range(2, 202)])
    assert replays(model) >= 198 and runner_of(model).graphs.captures <= 16


def interrupted(model, batch):
    with pytest.raises(KeyError), fp8.fp8_autocast():
        model(**batch)
        raise KeyError


def two_forwards(model, batch):
    with fp8.fp8_autocast():
        loss = model(**batch).loss + 2 * model(**batch).loss
    loss.backward()


def without_adapters(model, _):
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] = 0.0


CHANGES = {
    "an exception": interrupted,
    "two forwards": two_forwards,
    "another adapter": lambda model, _: with_lora(model, name="other"),
    "an adapter's scale": without_adapters,
    "eval mode": lambda model, _: model.eval(),
    "checkpointing": lambda model, _: checkpointed(model),
    "a batch ten times as long": lambda model, batch: fit(model, [chats((60,) * 7, device=model.device)]),
}


@pytest.mark.filterwarnings("ignore:Already found")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_gives_the_eager_result(graphs, change):
    batches, models = [chats(device=graphs, seed=at) for at in range(4)], []
    for graphed in (False, True):
        model = with_lora(decoder(device=graphs, dtype=torch.bfloat16), lora_dropout=0.1)
        models.append(fp8.convert(model, fuse_loss=True, unpad=True, cuda_graphs=graphed))
        fit(model, batches)
        CHANGES[change](model, batches[0])
        fit(model, batches)
    assert_same(*models)
    assert runner_of(model).off["cuda_graphs"] is None


def test_an_integration_turns_everything_on(graphs):
    model = always_fp8(decoder(device=graphs, dtype=torch.bfloat16))
    for _ in range(4):
        model(**chats(device=graphs)).loss.backward()
    assert list(fp8.summary(model).features.values())[:3] == ["on"] * 3 and replays(model) >= 2


@pytest.mark.parametrize(
    "family, mask, replayed",
    [("bert", None, True), ("bert", "padded", True), ("bert", "ones", False), ("opt", "ones", False)],
)
def test_a_replay_has_the_attention_of_the_eager_call(graphs, family, mask, replayed):
    sizes = dict(hidden_size=64, num_attention_heads=2, num_hidden_layers=1, intermediate_size=64, vocab_size=64)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    model = fp8.always_fp8(transformers.AutoModel.from_config(config).to(graphs, torch.bfloat16).eval(), "tensorwise")
    ids, results = torch.randint(64, (2, 32), device=graphs), []
    given = {None: None, "ones": torch.ones_like(ids), "padded": (ids > 8).long()}[mask]
    for _ in range(4):
        results.append(model(input_ids=ids, attention_mask=given).last_hidden_state)
        results[-1].sum().backward()
    assert torch.equal(results[0], results[-1]) and bool(replays(model)) == replayed
    assert replayed or "a slower attention" in fp8.summary(model).features["cuda_graphs"]
