"""The evidence for the list of families: each gives its padded loss and gradients from a packed row."""

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.graphs.decoding import DecodingGraphs
from fp8autocast.graphs.pool import GraphPool
from fp8autocast.nn.class_swap import mix_in
from fp8autocast.runner.generation import Generates
from fp8autocast.unpadding.families import FAMILIES, WINDOW_ONLY_IN_MASK
from tests.support.chats import chats, in_high_precision, largest_error, outcome
from tests.support.graphs import runner_of
from tests.support.zoo import error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:No FP8 layer ran")


def tiny_decoder(family, windowed=True):
    """With a short window wherever its config can have one, and weights large enough for a leak to show."""
    import tiny_models

    name = tiny_models.KINDS["causal"].get(family) or pytest.skip("this release of transformers lacks it")
    small, _ = tiny_models.tiny(name)
    settings = small.config.to_dict()
    changes = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    if windowed and "sliding_window" in settings:
        changes |= {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}
        if settings.get("layer_types"):
            changes["layer_types"] = ["sliding_attention", *settings["layer_types"][1:]]
    settings |= {name: value for name, value in changes.items() if name in settings}
    torch.manual_seed(0)
    model = type(small)._from_config(type(small.config).from_dict(settings), attn_implementation="sdpa")
    for weight in model.parameters():
        weight.data.normal_(0, weight.shape[-1] ** -0.5) if weight.dim() > 1 else weight.data.normal_(0.5, 0.1)
    return model.eval()


@pytest.mark.filterwarnings("error:unpad=True")
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_a_packed_row_gives_the_padded_result(family):
    plain = tiny_decoder(family, windowed=family not in WINDOW_ONLY_IN_MASK)
    padded, packed = in_high_precision(plain), in_high_precision(plain, unpad=True)
    for side in ("left", "right"):
        batch = chats(side=side)
        assert largest_error(outcome(packed, batch), outcome(padded, batch)) < 1e-3
        assert runner_of(packed).off["unpad"] is None


@pytest.mark.filterwarnings("ignore:unpad=True")
@pytest.mark.parametrize("family", [*sorted(WINDOW_ONLY_IN_MASK), "lfm2", "opt", "bert", "llama4_text"])
def test_any_other_keeps_its_padding_and_summary_says_so(family):
    plain = tiny_decoder(family)
    padded, asked = in_high_precision(plain), in_high_precision(plain, unpad=True)
    assert largest_error(outcome(asked, chats()), outcome(padded, chats())) == 0
    assert fp8.summary(asked).features["unpad"].startswith("off: ")


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_steps_on_a_fixed_cache_give_the_stock_result(family, monkeypatch):
    steps, model, ids = [], tiny_decoder(family, windowed=False), torch.randint(5, 200, (2, 7))
    monkeypatch.setattr(GraphPool, "serves", staticmethod(lambda device: True))
    monkeypatch.setattr(DecodingGraphs, "run", lambda _, __, call, ___: steps.append(None) or call.run(call.tensors))
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", lambda model, _: model.__call__)
    model.config.output_router_logits = False
    vars(model)["_fp8_decoding"] = DecodingGraphs()
    mix_in(model, Generates)  # with no layer in FP8, so that only attention differs
    options = dict(
        max_new_tokens=4, min_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    options["attention_mask"] = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    expected = torch.stack(model.generate(ids, disable_compile=True, **options).logits)
    for cache in ("dynamic", "static"):
        assert error(torch.stack(model.generate(ids, cache_implementation=cache, **options).logits), expected) < 1e-4
    assert len(steps) == 8 or (len(steps) == 4 and hasattr(model.config, "kv_lora_rank"))  # keys and values differ
