"""What users store, and what each stored object must go on computing.

    python -m tests.support.stored FOLDER

writes it all with the installed release. Each tests/fixtures/stored_* came from its release: never write one again.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fp8autocast as fp8
from fp8autocast.distributed import ScalingState, enable_fp8_all_gather
from tests.support import stored_mixtures
from tests.support.zoo import Layer, SpelledOut, loss_of

WIDTH = 16
RECIPE = fp8.DelayedScaling(amax_history_len=4)


def batch(seed):
    return torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(seed))


def step(model, seed=9):
    model.zero_grad()
    with fp8.fp8_autocast(RECIPE):
        y = model(batch(seed))
    if y.requires_grad:
        loss_of(y).backward()
    gradients = [one.grad for one in model.parameters() if one.grad is not None]
    return [one.detach().clone() for one in (y, *gradients)]


def trained(model):
    for seed in range(2):
        step(model, seed)
    model.zero_grad()
    return model


def frozen(model, scheme):
    fp8.quantize_model_fp8(model, scheme)
    return model.requires_grad_(False)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True), 1).eval()


def mixture():
    import transformers

    sizes = dict(vocab_size=32, hidden_size=WIDTH, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=4)
    return fp8.convert(transformers.MixtralForCausalLM(config))


MODELS = {
    "unfused": lambda: trained(fp8.convert(Layer(WIDTH, True), fuse=False, skip="out")),
    "fused": lambda: trained(fp8.convert(Layer(WIDTH, True))),
    "low_memory": lambda: trained(fp8.convert(Layer(WIDTH), low_memory=True)),
    "own_recipes": lambda: trained(
        fp8.set_recipe(fp8.set_recipe(fp8.convert(Layer(WIDTH)), "out", "rowwise_with_gw_hp"), "ffn", "tensorwise")
    ),
    "our_modules": lambda: trained(nn.Sequential(fp8.MLP(WIDTH, 32, norm="rmsnorm"), fp8.NormLinear(WIDTH, 16))),
    "always": lambda: trained(fp8.always_fp8(Layer(WIDTH), RECIPE)),
    "encoder": lambda: trained(fp8.convert(encoder())),
    "all_gather": lambda: trained(enable_fp8_all_gather(fp8.convert(Layer(WIDTH), fuse=False))),
    "frozen_rowwise": lambda: frozen(Layer(WIDTH, True), "rowwise"),
    "frozen_static": lambda: frozen(trained(fp8.convert(Layer(WIDTH))), "static"),
    "frozen_encoder": lambda: frozen(encoder(), "rowwise"),
    "hand_written": lambda: trained(fp8.convert(SpelledOut(WIDTH), cuda_graphs=None)),
    "exact_scales": lambda: trained(
        fp8.set_recipe(fp8.convert(Layer(WIDTH)), "ffn", fp8.RowwiseScaling(power_of_two=False, fast_accum_fprop=True))
    ),
}


def write(folder):
    expected = {}
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model = make()
        torch.save(model, folder / f"{name}.pt")
        if name == "fused":
            dcp.save({"model": model, "fp8": ScalingState(model)}, checkpoint_id=folder / "distributed")
            torch.save([RECIPE, model.ffn.w1.fp8_meta["scaling_fwd"]], folder / "recipe_and_meta.pt")
            expected["scale"] = model.ffn.w1.fp8_meta["scaling_fwd"].scale.clone()
        if name == "frozen_static":
            torch.save(model.state_dict(), folder / "frozen_state_dict.pt")
        expected[name] = step(model)

    tensors = [fp8.Float8Tensor.from_tensor(batch(0), axis=axis) for axis in (None, -1)]
    torch.save(tensors, folder / "float8_tensors.pt")
    expected["float8_tensors"] = [one.dequantize() for one in tensors]

    model = mixture()
    with fp8.fp8_autocast(RECIPE):
        model(torch.arange(16).view(2, 8))
    fp8.save_meta(model, folder / "mixture.npz")
    expected["mixture"] = model.model.layers[0].self_attn.o_proj.fp8_meta["scaling_fwd"].scale.clone()
    torch.save(expected | stored_mixtures.write(folder), folder / "expected.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
