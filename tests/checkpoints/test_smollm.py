"""A real model on real text: 4,096 tokens to calibrate, and the next 8,192 held out."""

import copy

import pytest
import torch

import fp8autocast as fp8
from tests.support.language_models import in_transformers
from tests.support.paths import FIXTURES

pytestmark = [pytest.mark.hub, pytest.mark.timeout(1200)]
transformers = pytest.importorskip("transformers")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def losses(model, sequences):
    """One for each pair of sequences."""
    return torch.stack([model(ids, labels=ids).loss for ids in sequences.split(2)])


@torch.no_grad()
def predictions(model, ids):
    return model(ids).logits.log_softmax(-1)


def without_head(model, ids):
    return model.model(ids)


def divergence(p, q):
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def smol():
    text = (FIXTURES / "export_text.txt").read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids
    batches, held_out = ids[0, : 24 * 512].view(24, 512).split([8, 16])
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    fp8.calibrate(model, batches.split(4), forward=without_head, progress=False)
    return model, batches, held_out, losses(model, held_out)


@pytest.mark.parametrize(("scheme", "target", "count"), [("static", 0.025, 10), ("rowwise", 0.02, 16)])
def test_the_export_loads_in_transformers_and_keeps_perplexity(smol, scheme, target, count, tmp_path):
    original, batches, held_out, baseline = smol
    model = copy.deepcopy(original)
    if scheme == "static":  # with the nearest values, last bits that differ between CPUs would decide the test
        fp8.round_weights(model, batches.split(4), scheme, forward=without_head, progress=False)
    assert fp8.export(model, tmp_path, scheme, max_shard_bytes=150_000_000) == 210
    loaded = fp8.load(tmp_path)
    models = original, loaded, in_transformers(tmp_path)
    exact, ours, theirs = (predictions(one, held_out[:1, :256]) for one in models)
    rise = (losses(loaded, held_out[:count]) - baseline[: count // 2]).mean().expm1().item()
    print(f"{scheme}: {rise:+.2%}; KL {divergence(ours, theirs):.4f} to theirs, {divergence(exact, ours):.4f} to exact")
    # One activation rounded the other way changes later roundings, so only the weights' share of the error is common.
    assert divergence(ours, theirs) < divergence(exact, ours)
    assert rise <= target


def test_static_scales_with_the_nearest_weights_keep_the_predictions(smol):
    """On these 2,048 tokens, last bits move the divergence between 0.0255 and 0.0263."""
    original, _, held_out, _ = smol
    model, parts = copy.deepcopy(original), held_out[:8, :256].split(2)
    fp8.quantize_model_fp8(model, "static")
    assert sum(divergence(predictions(original, ids), predictions(model, ids)) for ids in parts) / len(parts) < 0.029


def test_keeping_the_most_sensitive_layers_avoids_more_than_their_share_of_the_error(smol):
    model, batches, held_out, _ = smol
    ranking = fp8.rank_sensitivity(model, [batches[:2, :256]], progress=False)
    exact, errors = predictions(model, held_out[:2, :256]), []
    for share in (0, 0.15):
        trial = copy.deepcopy(model)
        fp8.quantize_model_fp8(trial, skip=ranking.worst(share))
        errors.append(divergence(exact, predictions(trial, held_out[:2, :256])))
    print(f"KL: {errors}; predicted {sum(row.error for row in ranking.rows):.4f}")
    assert fp8.summary(trial.model.layers).coverage >= 0.85
    assert errors[1] < 0.7 * errors[0]
    assert sum(row.error for row in ranking.rows) == pytest.approx(errors[0], rel=0.4)


def test_rollouts_from_export_tensors_agree_with_the_rl_trainers_default(smol):
    original, _, held_out, _ = smol
    policy, engine, ids = copy.deepcopy(original), copy.deepcopy(original), held_out[:1, :256]
    fp8.quantize_model_fp8(engine)
    engine.load_state_dict(dict(fp8.export_tensors(policy)), strict=False)  # the tied head is not among them
    with fp8.fp8_autocast(fp8.RowwiseScaling(power_of_two=False)):
        trained = predictions(policy, ids)
    found = divergence(predictions(engine, ids), trained)
    print(f"KL {found:.2g}; to float32 {divergence(predictions(engine, ids), predictions(original, ids)):.2g}")
    assert found < 0.0245
