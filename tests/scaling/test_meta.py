"""FP8TensorMeta on its own, and the update against a numpy model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8autocast as fp8
from tests.support.layer_steps import assert_same, forward_state, input_history, peaked, step, two_layers


def prepared(device, is_forward=True, gemms=1, length=4):
    meta = fp8.FP8TensorMeta(is_forward)
    meta.prepare(gemms, length, device=device)
    return meta


def feed(meta, *amaxes, **fields):
    for amax in amaxes:
        meta.amax_history[0] = amax
        fp8.amax_and_scale_update(meta, fp8.DelayedScaling(amax_history_len=len(meta.amax_history), **fields))


class SlotModel:
    def __init__(self):
        self.scale, self.past = np.float32(1), []

    def update(self, amax, fp8_max, margin, length, algo):
        self.past = ([0.0] * length + self.past)[len(self.past) + 1 :]
        if amax > 0 and np.isfinite(amax):
            chosen = max([amax, *self.past]) if algo == "max" else amax
            with np.errstate(over="ignore", under="ignore"):
                scale = np.float32(fp8_max / 2**margin) / np.float32(chosen)
            self.scale = np.float32(np.clip(scale, 2.0**-126, 2.0**126))
            self.past = [*self.past, amax][1:]


AMAXES = st.one_of(
    st.floats(2.0**-10, 2.0**10, width=32), st.floats(0, width=32), st.sampled_from([0.0, np.inf, np.nan])
)
LENGTHS = st.sampled_from([1, 2, 3, 5, 33, 1025])
UPDATES = st.tuples(st.lists(AMAXES, min_size=6, max_size=6), st.integers(0, 20), st.none() | st.none() | LENGTHS)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("algo", ["max", "most_recent", "callable"])
@given(st.booleans(), st.sampled_from(fp8.Format), LENGTHS, st.lists(UPDATES, min_size=1, max_size=12))
def test_the_update_follows_a_numpy_model(where, algo, is_forward, fp8_format, length, updates):
    meta, slots = prepared(where, is_forward, 2 if is_forward else 3, length), [SlotModel() for _ in range(6)]
    fp8_max = 57344 if fp8_format is fp8.Format.HYBRID and not is_forward else 448
    pick = (lambda history: history.amax(0)) if algo == "callable" else algo
    for amaxes, margin, new_length in updates:
        length = new_length or length
        meta.amax_history[0] = torch.tensor(amaxes)
        fp8.amax_and_scale_update(meta, fp8.DelayedScaling(margin, fp8_format, length, pick))
        for slot, amax in zip(slots, amaxes, strict=True):
            slot.update(amax, fp8_max, margin, length, "max" if algo == "callable" else algo)
        state = meta.to_numpy()
        np.testing.assert_array_equal(state["scale"], [slot.scale for slot in slots])
        np.testing.assert_array_equal(state["scale_inv"], [np.float32(1) / slot.scale for slot in slots])
        np.testing.assert_array_equal(state["amax_history"].T, [[0, *slot.past] for slot in slots])


@pytest.mark.parametrize(("is_forward", "slots"), [(True, 6), (False, 4)])
def test_prepare_gives_unit_scales_and_an_empty_history(device, is_forward, slots):
    meta = fp8.FP8TensorMeta(is_forward)
    assert not meta.is_initialized
    meta.prepare(2, 16, device=device)
    assert meta.is_initialized and meta.scale.tolist() == meta.scale_inv.tolist() == [1] * slots
    assert torch.equal(meta.amax_history, torch.zeros(16, slots, device=device))


@pytest.mark.parametrize(
    "use",
    [lambda meta: meta.scale, fp8.FP8TensorMeta.to_numpy, lambda meta: fp8.amax_and_scale_update(meta, "delayed")],
)
def test_an_unprepared_meta_says_so(use):
    with pytest.raises(fp8.StateError, match="prepare"):
        use(fp8.FP8TensorMeta(True))


def test_preparing_again_keeps_the_newest_values(device):
    meta = prepared(device)
    feed(meta, 2, 8, 4)
    meta.prepare(2, 3)
    assert meta.amax_history.t().tolist() == [[0, 8, 4]] * 3 + [[0, 0, 0]] * 3
    assert meta.scale.tolist() == [56] * 3 + [1] * 3


@pytest.mark.parametrize("arguments", [(0, 4), (True, 4), (1.0, 4), (1, 0), (1, 10**12), (10**12, 4), (2**16, 2**16)])
def test_prepare_refuses_wrong_sizes(arguments):
    meta = fp8.FP8TensorMeta(True)
    with pytest.raises(fp8.RecipeError, match="not valid"):
        meta.prepare(*arguments)
    assert not meta.is_initialized


def test_the_update_checks_its_arguments():
    with pytest.raises(fp8.RecipeError, match="DelayedScaling"):
        fp8.amax_and_scale_update(prepared("cpu"), fp8.TensorwiseScaling())
    with pytest.raises(fp8.MetaError, match="scaling_fwd"):
        fp8.amax_and_scale_update(fp8.Linear(4, 4).fp8_meta, fp8.DelayedScaling())


def test_a_layers_meta_is_updated_alone(device):
    model = two_layers(device)
    step(model, peaked(2, device))
    before = forward_state(model[2])
    model[2].fp8_meta["scaling_fwd"].amax_history[0, 0] = before["amax_history"][0, 0] = 3
    feed(model[0].fp8_meta["scaling_fwd"], 8)
    assert input_history(model[0]) == [2, 8]
    assert_same(forward_state(model[2]), before)


def test_a_shorter_history_for_one_layer_cuts_no_other(device):
    model = two_layers(device)
    for amax in (1, 2, 4):
        step(model, peaked(amax, device))
    model[2].fp8_meta["scaling_fwd"].from_numpy(prepared("cpu", length=2).to_numpy())
    assert (input_history(model[0]), input_history(model[2])) == ([1, 2, 4], [])


def test_reading_the_history_inside_a_block_changes_nothing(device):
    layer = fp8.Linear(16, 16, device=device)
    with fp8.fp8_autocast():
        layer(peaked(8, device))
        assert layer.fp8_meta["scaling_fwd"].amax_history[0, 0] == 8
        layer(peaked(2, device))
    assert input_history(layer) == [8]


def test_to_numpy_copies_and_from_numpy_is_in_place(device):
    source, target = prepared(device), prepared(device)
    feed(source, 2, 8)
    data, views = source.to_numpy(), (target.scale, target.amax_history)
    feed(source, 64)
    target.from_numpy(data)
    assert_same(target.to_numpy(), data)
    data["scale"][:] = data["amax_history"][:] = 0
    assert (views[0].tolist(), views[1][:, 0].tolist()) == ([56] * 3, [0, 0, 2, 8])


def test_from_numpy_prepares_and_needs_only_three_arrays():
    meta = fp8.FP8TensorMeta(False)
    meta.from_numpy({"scale": np.full(4, 4.0), "scale_inv": np.full(4, 0.25), "amax_history": np.ones((5, 4))})
    assert meta.scale.tolist() == [4] * 4 and meta.amax_history.shape == (5, 4) and meta.scale.dtype == torch.float32


@pytest.mark.parametrize("guard", [True, False])
def test_a_layer_casts_with_the_scale_it_was_given(device, guard):
    layer = fp8.Linear(16, 16, bias=False, device=device)
    torch.nn.init.eye_(layer.weight)
    scale = np.array([64, 256, 1], np.float32)
    layer.fp8_meta["scaling_fwd"].from_numpy({"scale": scale, "scale_inv": 1 / scale, "amax_history": np.zeros((4, 3))})
    x = peaked(5, device)
    assert torch.equal(
        step(layer, x, recipe=fp8.DelayedScaling(guard=guard)).y, (x * 64).to(torch.float8_e4m3fn).float() / 64
    )


WRONG_ARRAYS = [
    ("scale", None, "missing"),
    ("scale", np.ones(2), r"shape \(2,\)"),
    ("scale", np.array([1, 0, 1.0]), "positive"),
    ("scale", np.array([1, 1e300, 1]), "finite"),
    ("scale", np.array([1, 2, 1.0]), "inverse"),
    ("scale", np.array(["1", "1", "1"]), "type"),
    ("scale", [[1.0], [1.0, 1.0]], "numpy arrays"),
    ("scale_inv", np.full(3, np.nan), "nan"),
    ("amax_history", np.zeros(3), "shape"),
    ("amax_history", np.zeros((0, 3)), "shape"),
    ("amax_history", np.full((9, 3), -1.0), "negative"),
    ("amax_history", np.full((9, 3), np.inf), "inf"),
    ("casts", np.array([0, -1, 0]), "negative"),
    ("casts", np.array([0, 2**40, 0]), "1099511627776"),
]


@pytest.mark.parametrize(("field", "value", "message"), WRONG_ARRAYS)
def test_from_numpy_checks_everything_first(field, value, message):
    meta, data = prepared("cpu"), prepared("cpu", length=9).to_numpy() | {field: value}
    feed(meta, 8)
    before = meta.to_numpy()
    with pytest.raises(fp8.MetaError, match=message):
        meta.from_numpy({name: array for name, array in data.items() if array is not None})
    assert_same(meta.to_numpy(), before)
