import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8autocast as fp8
from fp8autocast.inference.plan import CalibrationError
from tests.support.language_models import SCHEMES, chain, llama, rounded, snapshot, tokens
from tests.support.ranks import TWO
from tests.support.zoo import error


def state(layer):
    return layer.fp8_meta["scaling_fwd"].to_numpy()


def filled(value, device="cpu"):
    return torch.full((4, 16), float(value), device=device)


def calibrate(model, batches, **options):
    return fp8.calibrate(model, batches, progress=False, **options)


def frozen_amax(layer):
    layer = copy.deepcopy(layer)
    fp8.quantize_model_fp8(layer, "static")
    return pytest.approx(448 * layer.input_scale.item())


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("length", [1, 2, 1024])
def test_the_block_computes_exactly_and_keeps_the_whole_runs_maximum(gradients, length, device):
    layer = fp8.Linear(16, 16, device=device).eval()
    for value in (8, 2, 2, 2):
        x = filled(value, device)
        with (
            torch.set_grad_enabled(gradients),
            fp8.fp8_autocast(fp8.DelayedScaling(amax_history_len=length), calibrating=True),
        ):
            y = layer(x)
        assert torch.equal(y, nn.functional.linear(x, layer.weight, layer.bias))
        assert state(layer)["scale"][0] == 56
    assert frozen_amax(layer) == 8


def test_calibrating_while_training_changes_no_gradient():
    plain, ids = llama().train(), tokens()
    model = fp8.convert(copy.deepcopy(plain))
    plain(ids, labels=ids).loss.backward()
    with fp8.fp8_autocast(calibrating=True):
        model(ids, labels=ids).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    assert fp8.quantize_model_fp8(model, "static") == 14


def test_each_call_starts_afresh(device):
    layer = nn.Linear(16, 16, device=device)
    assert calibrate(layer, [filled(8), filled(2)]) is layer
    assert state(layer)["scale"][0] == 56
    calibrate(layer, (filled(2) for _ in range(2)))
    assert state(layer)["scale"][0] == 224 and frozen_amax(layer) == 2


@pytest.mark.parametrize("length", [1, 4])
def test_training_after_calibration_supplies_the_scale_from_its_history(length):
    layer, recipe = calibrate(nn.Linear(16, 16), [filled(100)]), fp8.DelayedScaling(amax_history_len=length, margin=1)
    for value in (1, 1, 1, 4, 2):
        with fp8.fp8_autocast(recipe):
            layer(filled(value)).sum().backward()
    assert frozen_amax(layer) == (2 if length == 1 else 4)
    calibrate(layer, [filled(1)])
    assert state(layer)["amax_history"].shape == (length, 3) and frozen_amax(layer) == 1


@pytest.mark.parametrize("percentile", [50, 99, 99.9, 100])
def test_the_percentile_is_numpys(percentile, device):
    batches = [(torch.randn(256, 16) * size).bfloat16() for size in (1, 5, 0.1)]
    layer = calibrate(
        nn.Linear(16, 16).to(device, torch.bfloat16), batches, observer="percentile", percentile=percentile
    )
    assert frozen_amax(layer) == np.percentile(torch.cat(batches).abs().float(), percentile, method="inverted_cdf")


def test_least_squared_error_beats_the_maximum_and_a_search_in_float64():
    x = torch.randn(512, 16).clamp(-3, 3).mul(4).round().bfloat16().float()  # few values, which a good scale can hit
    chosen = state(calibrate(nn.Linear(16, 16), [x], observer="mse"))["calibration_amax"][0].item()
    errors = [error(rounded(x, 12 * 2 ** (-step / 32)), x) for step in range(64)]
    assert error(rounded(x, chosen), x) <= 1.001 * min(errors) < errors[0]


def test_the_statistics_survive_a_file(tmp_path):
    model, options = llama(), {"observer": "percentile", "percentile": 99, "kv_cache": True}
    twin = fp8.convert(copy.deepcopy(model))
    fp8.save_meta(calibrate(model, [tokens()], **options), tmp_path / "meta.npz")
    fp8.load_meta(twin, tmp_path / "meta.npz")
    for name, one in (("a", model), ("b", twin)):
        fp8.export(one, tmp_path / name, kv_cache=True)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_batches_take_any_form_and_modes_and_hooks_are_restored():
    model, ids, found = llama().train(), tokens(), []
    model.lm_head.eval()
    forms = [(ids, None), ((ids,), None), ({"input_ids": ids}, None), ((ids, "label"), lambda m, batch: m(batch[0]))]
    for batch, forward in forms:
        calibrate(torch.compile(model, backend="eager"), [batch], forward=forward, observer="mse")
        found.append(state(model.model.layers[1].mlp.down_proj)["calibration_amax"][0])
    assert found[0] > 0 and len(set(found)) == 1
    assert model.training and not model.lm_head.training
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_it_shows_progress(capsys):
    fp8.calibrate(nn.Linear(16, 16), [filled(1)] * 3)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batches", "options", "kind", "message"),
    [
        ([], {}, CalibrationError, "empty"),
        (filled(1), {}, CalibrationError, r"\[batch\]"),
        (["text"], {}, CalibrationError, "tokenise"),
        ([filled(1), filled("nan")], {}, CalibrationError, "inf or NaN"),
        ([filled(1), torch.ones(3)], {}, fp8.InputError, "shape"),
        ([filled(1)], {"forward": lambda model, batch: None}, CalibrationError, "No FP8 layer ran"),
        ([filled(1)], {"observer": "mean"}, fp8.RecipeError, "observer='mean'"),
        ([filled(1)], {"percentile": 0.999}, fp8.RecipeError, "percentile=0.999"),
        ([filled(1)], {"kv_cache": True}, CalibrationError, "k_proj"),
        ([filled(1)], {"group": "world"}, fp8.RecipeError, "group"),
    ],
)
@pytest.mark.filterwarnings("ignore:No FP8 layer ran")
def test_a_failed_calibration_keeps_the_earlier_one(batches, options, kind, message):
    layer = calibrate(nn.Linear(16, 16), [filled(8)])
    before = state(layer)
    with pytest.raises(kind, match=message):
        calibrate(layer, batches, **options)
    np.testing.assert_equal(state(layer), before)


def test_a_frozen_model_is_refused():
    model = chain(16, 16, 16)
    fp8.quantize_model_fp8(model)
    for function in (fp8.calibrate, fp8.rank_sensitivity):
        with pytest.raises(CalibrationError, match="already frozen"):
            function(model, [filled(1)])


def _one_rank(device):
    rank = dist.get_rank()
    batches, layer = [[filled(1)] * 3, [filled(8)]], nn.Linear(16, 16)
    for mine, options, scale in (
        (batches[rank], {}, 56),
        (batches[rank], {"observer": "percentile", "percentile": 70}, 448),
        (batches[rank], {"observer": "percentile", "percentile": 80}, 56),
        ([filled(2)] * rank, {}, 224),
    ):
        assert state(calibrate(layer, mine, group=dist.group.WORLD, **options))["scale"][0] == scale
    with pytest.raises(CalibrationError, match="NaN"):
        calibrate(layer, [filled("nan" if rank else 1)], group=dist.group.WORLD)


def test_ranks_with_unequal_numbers_of_batches_agree():
    TWO.run(_one_rank)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip((1, 10, 3), self.branches, strict=True))


def with_only(model, layers, ranking, scheme):
    model = copy.deepcopy(model)
    fp8.quantize_model_fp8(
        model, scheme, skip=[name for row in ranking.rows for name in row.layers if name not in layers]
    )
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_ranking_predicts_what_quantising_one_layer_does(scheme, device):
    model, x = Branches().to(device), torch.randn(2048, 32, device=device)
    before = snapshot(calibrate(model, [x]))
    with torch.no_grad():
        ranking = fp8.rank_sensitivity(model, [x], scheme, progress=False)
    assert snapshot(model) == before and all(parameter.grad is None for parameter in model.parameters())
    assert [row.layers for row in ranking.rows] == [("branches.1",), ("branches.2",), ("branches.0",)]
    for row in ranking.rows:
        assert row.error == pytest.approx(
            error(with_only(model, row.layers, ranking, scheme)(x), model(x)) ** 2, rel=0.15
        )
    assert [ranking.worst(share) for share in (0, 0.5, 2 / 3)] == [[], ["branches.1"], ["branches.1", "branches.2"]]
    assert str(ranking).splitlines()[1].startswith("branches.1")


def test_for_a_language_model_it_predicts_kl_divergence_and_keeps_siblings_together():
    model, ids = llama(num_hidden_layers=1).requires_grad_(False), tokens(shape=(32, 24))
    ranking, exact = fp8.rank_sensitivity(model, [ids], progress=False), model(ids).logits.log_softmax(-1)
    assert sorted(len(row.layers) for row in ranking.rows) == [1, 1, 2, 3]
    for row in ranking.rows:
        changed = with_only(model, row.layers, ranking, "rowwise")(ids).logits.log_softmax(-1)
        assert row.error == pytest.approx((exact.exp() * (exact - changed)).sum(-1).mean().item(), rel=0.35)


def test_ranked_names_match_exactly():
    model = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 64)))
    ranking = fp8.rank_sensitivity(model, [torch.randn(8, 16)], progress=False)
    assert ranking.worst(0.3) == ["0"]
    assert fp8.quantize_model_fp8(model, skip=ranking.worst(0.3)).kept == {"0": "ranked as sensitive"}
    with pytest.raises(fp8.RecipeError, match="share=15"):
        ranking.worst(15)


@pytest.mark.parametrize(
    ("batches", "forward", "message"),
    [
        ([], None, "empty"),
        ([filled("inf")], None, "inf or NaN"),
        ([filled(1)], lambda model, x: model(x).argmax(), "no differentiable tensor"),
        ([filled(1)], lambda model, x: model[0](x), "never depended on '2'"),
    ],
)
def test_a_ranking_that_would_mislead_is_refused(batches, forward, message):
    with pytest.raises(CalibrationError, match=message):
        fp8.rank_sensitivity(chain(16, 16, 16), batches, forward=forward, progress=False)


def test_batches_with_labels_get_the_remedy():
    model, pairs = chain(16, 16), [(torch.randn(4, 16), torch.zeros(4))]
    with pytest.raises(CalibrationError, match=r"does not fit the model's forward.*labels"):
        fp8.calibrate(model, pairs, progress=False)
    with pytest.raises(TypeError, match="not callable"):  # the model's own fault stays its own
        model[0].forward = lambda x: x()
        fp8.calibrate(model, [pairs[0][0]], progress=False)


def input_amaxes(model):
    layers = {name: one for name, one in model.named_modules() if hasattr(one, "fp8_meta")}
    return {name: state(one)["calibration_amax"][[0, 2]].tolist() for name, one in layers.items()}


@pytest.mark.parametrize("options", [{"kv_cache": True}, {"observer": "percentile", "percentile": 90}])
def test_padding_does_not_count_and_dataset_rows_are_batches(options):
    model, ids = llama(), tokens()
    model.model.embed_tokens.weight.data[0] = torch.eye(32)[3]  # the largest value that a norm can give
    rows, mask = [ids[0], ids[1, :5]], torch.arange(24) < torch.tensor([[24], [5]])
    expected = input_amaxes(calibrate(model, [row[None] for row in rows], **options))
    for batches in (
        [{"input_ids": ids * mask, "attention_mask": mask.long()}],
        [{"input_ids": row.tolist(), "labels": row.tolist(), "text": "words", "id": 7} for row in rows],
        [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows],
        [{"input_ids": [row.tolist() for row in rows]}],
    ):
        torch.testing.assert_close(input_amaxes(calibrate(model, batches, **options)), expected, rtol=0.01, atol=0)
    unmasked = input_amaxes(calibrate(model, [ids * mask], **options))
    assert any(unmasked[name][0] != pytest.approx(one[0], rel=0.1) for name, one in expected.items())


def test_padding_does_not_count_in_a_ranking():
    model, mask = llama(), (torch.arange(24) < torch.tensor([[24], [5]])).long()
    batches = [{"input_ids": tokens().where(mask > 0, pad), "attention_mask": mask} for pad in (0, 7)]
    first, second = (fp8.rank_sensitivity(model, [batch], progress=False).rows for batch in batches)
    assert [row.error for row in first] == pytest.approx([row.error for row in second], rel=1e-3)


@pytest.mark.parametrize(("row", "message"), [({"text": "words"}, "tokenise"), ({"input_ids": []}, "no tokens")])
def test_a_row_without_tokens_is_refused(row, message):
    with pytest.raises(CalibrationError, match=message):
        calibrate(llama(), [row])
