"""Any batch gives the padded call's loss and gradients."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from fp8autocast.unpadding.packing import bucket
from tests.support.chats import chats, decoder, in_high_precision, largest_error, outcome
from tests.support.graphs import runner_of
from tests.support.language_models import with_lora
from tests.support.zoo import error

pytestmark = pytest.mark.filterwarnings("ignore:No FP8 layer ran", "ignore:.*emulated", "ignore:unpad=True")


def changed(batch, name, place, value):
    batch[name][place] = value
    return batch


def flattened(lengths=(23, 5, 11), **more):
    """As TRL's padding_free makes it."""
    batch = chats([sum(lengths)])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    labels = batch["labels"].masked_fill(positions == 0, -100)
    return {"input_ids": batch["input_ids"], "position_ids": positions, "labels": labels} | more


def with_4d_mask():
    batch = chats()
    return batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None] & torch.ones(23, 23).tril().bool()}


def with_own_positions():
    batch = chats(side="left")
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def with_labels_on_padding(side):
    batch = chats(side=side)
    return batch | {"labels": batch["input_ids"]}


PACKED = {
    "right": chats,
    "left": lambda: chats(side="left"),
    "own positions": with_own_positions,
    "a row of padding": lambda: chats((9, 0, 4)),
    "a row of one token": lambda: chats((1, 6)),
    "labels on left padding": lambda: with_labels_on_padding("left"),
    "a mask of booleans": lambda: (batch := chats()) | {"attention_mask": batch["attention_mask"].bool()},
    "a mask of floats": lambda: (batch := chats()) | {"attention_mask": batch["attention_mask"].float()},
    "no mask": lambda: {name: one for name, one in chats().items() if name != "attention_mask"},
    "packed already": lambda: flattened(use_cache=False),
    "restarting positions beside a cache": flattened,
    "ten times as long": lambda: chats((300, 17)),
    "many rows": lambda: chats(range(1, 40)),
}
PADDED = {
    "holes": lambda: changed(chats(), "attention_mask", (0, 7), 0),
    "attention_mask is of shape": with_4d_mask,
    "labels count on the padding": lambda: with_labels_on_padding("right"),
    "KV cache": lambda: chats() | {"use_cache": True},
}


def on(device, batch):
    return {name: one.to(device) if torch.is_tensor(one) else one for name, one in batch.items()}


def compare(plain, batch, **options):
    """Returns what `summary` says."""
    padded, packed = in_high_precision(plain), in_high_precision(plain, unpad=True, **options)
    batch = on(plain.device, batch)
    assert largest_error(outcome(packed, batch), outcome(padded, batch)) < 1e-3
    return fp8.summary(packed).features["unpad"]


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("name", PACKED)
def test_batches_that_lose_their_padding(device, name, window):
    assert compare(decoder("Mistral", device, sliding_window=window), PACKED[name]()) == "on"


@pytest.mark.parametrize("reason", PADDED)
def test_batches_that_keep_it(device, reason):
    assert reason in compare(decoder(device=device), PADDED[reason]())


@pytest.mark.parametrize("lengths", [(1,), (0, 0)])
def test_a_batch_with_nothing_to_predict(device, lengths):
    batch = {name: one[:, :3] for name, one in chats((*lengths, 3), device=device).items()}
    batch = {name: one[:-1, : max(lengths) or 3] for name, one in batch.items()}
    got = outcome(fp8.convert(decoder(device=device), unpad=True), batch, num_items_in_batch=1)
    assert not any(one.any() for one in got.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_under_checkpointing(device, reentrant):
    plain = with_lora(decoder(device=device))
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compare(plain, chats(side="left")) == "on"


def test_frequencies_that_follow_the_longest_position():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    batch = {
        name: torch.nn.functional.pad(one, (0, 30), value=-100 * (name == "labels")) for name, one in chats().items()
    }
    assert compare(decoder(max_position_embeddings=16, rope_parameters=rope), batch) == "on"


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_in_fp8_it_is_as_near_to_float32_as_the_padded_call(device, kind, recipe):
    batch = chats((90, 20, 41), device=device)
    exact = outcome(in_high_precision(decoder(kind, device)), batch)
    padded, packed = (
        outcome(fp8.convert(decoder(kind, device), unpad=unpad), batch, recipe) for unpad in (False, True)
    )
    errors = [
        error(*(torch.cat([one[name].flatten() for name in exact]) for one in (got, exact))) for got in (padded, packed)
    ]
    assert errors[1] < 1.3 * errors[0]


def test_hidden_states_and_tuples_keep_their_shapes():
    plain, batch = decoder(), chats(side="left")
    options, results = {"output_hidden_states": True, "use_cache": False, "return_dict": False}, []
    for unpad in (False, True):
        model = in_high_precision(plain, unpad=unpad).model
        with fp8.fp8_autocast():
            results.append(model(batch["input_ids"], batch["attention_mask"], **options))
    real = batch["attention_mask"].bool()
    (last, states), (expected_last, expected_states) = results[::-1]
    for got, expected in zip((last, *states), (expected_last, *expected_states), strict=True):
        torch.testing.assert_close(got[real], expected[real], atol=1e-4, rtol=1e-4)


def test_the_saving_shows_in_the_flops():
    batch, flops = chats((120, 4, 4, 4)), []
    for unpad in (False, True):
        model = in_high_precision(decoder(), unpad=unpad)
        with FlopCounterMode(display=False) as counter, fp8.fp8_autocast():
            model.model(batch["input_ids"], batch["attention_mask"])
        flops.append(counter.get_total_flops())
    assert flops[1] / flops[0] == pytest.approx(bucket(132) / 480, rel=0.05)


def test_a_hook_sees_the_padded_batch():
    model, shapes = fp8.convert(decoder(), unpad=True), []
    outcome(model, chats())
    with model.model.layers[0].register_forward_hook(lambda _, args, y: shapes.append(y.shape)):
        outcome(model, chats())
        assert shapes == [(3, 23, 32)] and "hook" in fp8.summary(model).features["unpad"]
    outcome(model, chats())
    assert fp8.summary(model).features["unpad"] == "on"


def test_by_default_a_call_without_labels_keeps_its_padding():
    model, batch = always_fp8(decoder()), chats()
    model(batch["input_ids"], batch["attention_mask"])
    assert "no labels" in runner_of(model).off["unpad"]
    model(**batch)
    assert runner_of(model).off["unpad"] is None


def test_a_cache_that_was_not_kept_raises_and_generation_works():
    model, batch = fp8.convert(decoder(), unpad=True), chats(side="left")
    with fp8.fp8_autocast():
        cache = model(**batch).past_key_values
        with pytest.raises(fp8.StateError, match="use_cache=True"):
            model(batch["input_ids"][:, :1], past_key_values=cache)
    prompt = {"inputs": batch["input_ids"], "attention_mask": batch["attention_mask"], "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), decoder().generate(**prompt))


def test_buckets_are_few_and_close():
    sizes = {tokens: bucket(tokens) for tokens in range(1, 70_000)}
    assert len(set(sizes.values())) < 120
    assert all(tokens <= size <= tokens * 17 / 16 + 128 and size % 16 == 0 for tokens, size in sizes.items())
