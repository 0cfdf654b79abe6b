"""The layers that `convert` spares by default."""

import pytest
import torch
from torch import nn

import fp8autocast as fp8


def spared(model, **options):
    return {layer.name for layer in fp8.summary(fp8.convert(model, **options)).layers if not layer.fp8}


def stack(*names, width=32, **before):
    blocks = nn.ModuleList([nn.ModuleDict({"head": nn.Linear(32, 32), "fc": nn.Linear(32, 32)})])
    return nn.ModuleDict(before | {"blocks": blocks} | {name: nn.Linear(32, width) for name in names})


@pytest.mark.parametrize("name", ["lm_head", "head", "score", "classifier", "v_head", "output", "fc"])
def test_a_head_is_known_by_its_name(name):
    assert spared(stack("mixer", name)) == {name}
    assert not spared(stack("mixer", name), filter_fn=lambda *_: True)


def test_a_head_is_known_by_its_vocabulary():
    assert spared(stack("mixer", "last", width=96, embed=nn.Embedding(96, 32))) == {"last"}
    assert not spared(stack("mixer", "last", embed=nn.Embedding(32, 32)))


@pytest.mark.parametrize(
    "kind, heads", [("Llama", {"score"}), ("Roberta", {"classifier.dense", "classifier.out_proj"})]
)
def test_the_classifiers_of_transformers(kind, heads):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = getattr(transformers, f"{kind}Config")(**sizes)
    assert spared(transformers.AutoModelForSequenceClassification.from_config(config)) == heads


def test_a_diffusion_transformer_converts_only_its_blocks():
    def dit():
        return nn.ModuleDict({"dit": stack("final", t_embedder=nn.Linear(32, 32)), "adapter": nn.Linear(32, 32)})

    assert spared(dit()) == {"dit.t_embedder", "dit.final"}
    assert spared(dit(), blocks_only=True) == {"dit.t_embedder", "dit.final", "adapter"}
    assert not spared(dit(), blocks_only=False)
    with pytest.raises(fp8.ConversionError, match="blocks_only='yes'"):
        fp8.convert(dit(), blocks_only="yes")


def test_so_does_one_of_diffusers():
    sizes = dict(num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=8, norm_num_groups=2)
    layers = fp8.summary(fp8.convert(pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes))).layers
    assert {layer.name.split(".")[0] for layer in layers if layer.fp8} == {"transformer_blocks"}
    assert [layer.reason[:10] for layer in layers if layer.name.endswith("norm1.linear")] == ["modulation"]


def test_state_that_was_saved_with_the_head_in_fp8_still_loads(tmp_path):
    old, new = fp8.convert(stack("mixer", "score"), filter_fn=lambda *_: True), fp8.convert(stack("mixer", "score"))
    with fp8.fp8_autocast():
        old.score(old.mixer(torch.full((4, 32), 8.0)))
    fp8.save_meta(old, tmp_path / "old.npz")
    fp8.load_meta(new, tmp_path / "old.npz")
    assert new.mixer.fp8_meta["scaling_fwd"].scale[0] == 56
