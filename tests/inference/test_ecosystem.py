"""A frozen model under the tools that save, load, move and offload parameters."""

import copy
import io

import pytest
import torch

import fp8autocast as fp8
from tests.support.language_models import SCHEMES, frozen, llama, snapshot, tokens
from tests.support.zoo import error

accelerate = pytest.importorskip("accelerate")
both_schemes = pytest.mark.parametrize("scheme", SCHEMES)


def mixture(**changes):
    return llama("Mixtral", num_local_experts=4, **changes)


@torch.no_grad()
def logits(model, device="cpu"):
    return model(tokens(device=device)).logits


def test_the_weights_are_parameters_with_their_old_names_shapes_and_types():
    def described(model):
        return [(name, one.shape, one.dtype) for name, one in model.named_parameters()]

    model = mixture().bfloat16()
    before = described(model)
    assert described(frozen(model, "rowwise", None)) == before


@both_schemes
def test_accelerate_saves_all_and_loads_it_back(scheme, tmp_path):
    source, target = (frozen(mixture(initializer_range=size), scheme, tokens()) for size in (0.1, 0.3))
    accelerate.Accelerator(cpu=True).save_model(source, tmp_path)
    accelerate.load_checkpoint_in_model(target, str(tmp_path))
    assert snapshot(target)[1] == snapshot(source)[1]
    assert torch.equal(logits(target), logits(source))


def test_a_state_dict_shares_the_models_memory():
    model = frozen(llama(), "rowwise", None)
    for name, one in model.state_dict().items():
        if one.itemsize == 1:
            assert one.data_ptr() == model.get_parameter(name).fp8_data.data_ptr()


@pytest.mark.parametrize("dropped", ["weight", "weight_scale"])
def test_bytes_and_scales_load_only_together(dropped):
    model = frozen(llama(), "rowwise", None)
    state, before = frozen(llama(), "rowwise", None).state_dict(), snapshot(model)
    with pytest.raises(RuntimeError, match="load only together"):
        model.load_state_dict({name: one for name, one in state.items() if name.endswith(f"proj.{dropped}")}, False)
    layer = model.model.layers[0].mlp.up_proj
    with pytest.raises(fp8.InputError, match="change together"):
        setattr(layer, dropped, state[f"model.layers.0.mlp.up_proj.{dropped}"])
    assert snapshot(model) == before


def test_a_model_refuses_save_pretrained_once_any_part_is_frozen(tmp_path):
    model = llama()
    fp8.quantize_model_fp8(model.model.layers[1].mlp)
    with pytest.raises(fp8.StateError, match="export"):
        model.save_pretrained(tmp_path / "frozen", state_dict=model.state_dict())
    llama().save_pretrained(tmp_path / "plain")
    assert [one.name for one in tmp_path.iterdir()] == ["plain"]


def test_parameters_pickle_with_their_scales():
    weights, file = dict(frozen(mixture(), "rowwise", None).named_parameters()), io.BytesIO()
    torch.save(weights, file)
    for name, one in torch.load(io.BytesIO(file.getvalue())).items():
        assert type(one) is type(weights[name]) and torch.equal(one, weights[name])


@both_schemes
@pytest.mark.parametrize("how", ["cpu", "cpu with buffers", "dispatch"])
def test_accelerates_offloading(scheme, how, device, tmp_path):
    model = frozen(mixture(), scheme, tokens())
    expected = logits(copy.deepcopy(model).to(device), device)
    if how == "dispatch":
        places = {name: device.index or device.type for name, _ in model.model.named_children() if name != "layers"}
        places = {f"model.{name}": one for name, one in places.items()} | {"lm_head": places["norm"]}
        accelerate.dispatch_model(model, places | {"model.layers": "disk"}, offload_dir=tmp_path)
    else:
        accelerate.cpu_offload(model, device, offload_buffers=how != "cpu")
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    for _ in range(2):
        assert error(logits(model, device), expected) < (1e-5 if device.type == "cpu" else 0.05)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("streams", [False, True])
def test_diffusers_group_offloading(level, streams, device):
    diffusers = pytest.importorskip("diffusers")
    if streams and device.type == "cpu":
        pytest.skip("streams need a GPU")
    sizes = dict(attention_head_dim=32, in_channels=16, text_dim=64, freq_dim=32, ffn_dim=128, rope_max_seq_len=32)
    model = diffusers.WanTransformer3DModel(num_attention_heads=2, num_layers=2, **sizes).requires_grad_(False)
    inputs = [one.to(device) for one in (torch.randn(1, 16, 2, 8, 8), torch.tensor([500]), torch.randn(1, 8, 64))]
    fp8.quantize_model_fp8(model, blocks_only=True)
    expected = copy.deepcopy(model).to(device)(*inputs).sample
    model.enable_group_offload(device, offload_type=level, num_blocks_per_group=1, use_stream=streams)
    for _ in range(2):
        assert error(model(*inputs).sample, expected) < 0.01
    assert model.blocks[1].attn1.to_k.weight.fp8_data.is_cpu


def test_other_values_in_a_weights_place_are_used_as_they_are():
    torch.manual_seed(0)
    original = mixture()
    model = frozen(copy.deepcopy(original), "rowwise", None)
    got = torch.func.functional_call(model, dict(original.named_parameters()), tokens()).logits
    assert error(got, logits(original)) < 1e-5 < error(logits(model), logits(original))


def test_casting_through_data_keeps_the_bytes():
    model = frozen(llama().bfloat16(), "rowwise", None)
    before = snapshot(model.model.layers[0].mlp)
    for one in model.parameters():
        one.data = one.data.float()
    assert snapshot(model.model.layers[0].mlp) == before and logits(model).dtype == torch.float32
