"""Every way through a linear layer, reduced to digests of its FP8 bytes, results and scaling state.

    python -m tests.support.routes cpu

prints the record that tests/fixtures/routes_0.1.1.json holds for each platform. The CPU's needs PORTABLE in the
environment, so that the result does not depend on the processor's vector width.
"""

import contextlib
import functools
import hashlib
import json
import sys
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.zoo import RECIPES, WIDTH, Net, as_if_large, loss_of

PORTABLE = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OMP_NUM_THREADS": "1",
}
BF16 = torch.bfloat16


def platform(device):
    hardware = torch.backends.cpu.get_cpu_capability()
    if device == "cuda":
        hardware = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return f"{device} {hardware} torch {torch.__version__.split('+')[0]}"


def digest(tensors):
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:12]


def build(kind, bias):
    torch.manual_seed(1)
    if kind == "net":
        return Net(1, bias)
    if kind == "gelu":
        return nn.Sequential(nn.Linear(WIDTH, 256, bias), nn.GELU("tanh"), nn.Linear(256, WIDTH, bias))
    if kind == "modules":
        return nn.Sequential(fp8.MLP(WIDTH, 256, bias, norm="rmsnorm"), fp8.NormLinear(WIDTH, 64, bias))
    return nn.Sequential(nn.Linear(WIDTH, 50, bias), nn.Tanh(), nn.Linear(50, 24, bias))


def inputs(device, dtype):
    data = torch.randn(3, 2, 17, WIDTH, generator=torch.Generator().manual_seed(2))
    data[1] *= 100  # the guard must repair
    return data.to(device, dtype)


def training(
    device, kind="net", recipe="delayed", dtype=BF16, bias=False, large=False, prepare=None, call=None, **options
):
    cached, calibrating = (options.pop(name, False) for name in ("cached", "calibrating"))
    with as_if_large(large):
        model = fp8.convert(build(kind, bias).to(device, dtype), **options)
    run = prepare(model) if prepare else model
    outputs, gradients, saved = [], [], set()
    for weight in [one for one in model.parameters() if one.requires_grad]:
        weight.register_hook(lambda grad: None)  # or a GPU would add it to `.grad` before rounding it

    def pack(tensor):
        if tensor.itemsize == 1 and tensor.numel():
            saved.add(digest([tensor]))
        return tensor

    for index, x in enumerate(inputs(device, dtype)):
        x, first = x.clone().requires_grad_(), index == 0 if cached else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))
            stack.enter_context(fp8.fp8_autocast(recipe, is_first_microbatch=first, calibrating=calibrating))
            y = call(run, x) if call else run(x)
        loss_of(y).backward()
        outputs.append(y)
        gradients += [one.grad.clone() for one in (x, *model.parameters()) if one.grad is not None]
    metas = [meta.to_numpy() for layer in model.modules() for meta in getattr(layer, "fp8_meta", {}).values()]
    state = [torch.from_numpy(meta[field].astype("float64")) for meta in metas for field in sorted(meta)]
    return {
        "outputs": digest(outputs),
        "gradients": digest(gradients),
        "state": digest(state),
        "saved FP8 bytes": hashlib.sha256(repr(sorted(saved)).encode()).hexdigest()[:12],
    }


def frozen(device, scheme, kind="net", bias=False):
    model, data = build(kind, bias).to(device, BF16), inputs(device, BF16)
    if scheme == "static":
        fp8.calibrate(model, [data[1]], progress=False)
    fp8.quantize_model_fp8(model, scheme)
    with torch.no_grad():
        outputs = [model(data)]
    state, modules = model.state_dict(), list(dict(model.named_modules()))

    def place_in_the_release(name):
        owner, _, last = name.rpartition(".")
        return modules.index(owner), not (last == "bias" and f"{owner}.weight_scale" in state)

    saved = [state[name] for name in sorted(state, key=place_in_the_release)]
    return {"outputs": digest(outputs), "saved FP8 bytes": digest(saved)}


def only_down(model):
    model.requires_grad_(False)[2].requires_grad_()
    return lambda x: model(x.detach())


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


TRAINING = {
    **{f"{recipe}, bias {bias}": {"recipe": recipe, "bias": bias} for recipe in RECIPES for bias in (False, True)},
    **{f"{recipe}, ragged": {"recipe": recipe, "kind": "ragged", "bias": True} for recipe in RECIPES},
    **{f"{recipe}, large": {"recipe": recipe, "large": True} for recipe in RECIPES},
    **{f"{recipe}, low memory": {"recipe": recipe, "low_memory": True} for recipe in RECIPES},
    **{f"{recipe}, cached": {"recipe": recipe, "cached": True} for recipe in RECIPES[:2]},
    **{f"mixed with {back}": {"recipe": fp8.MixedRecipe("delayed", back)} for back in RECIPES[1:5]},
    "unguarded": {"recipe": fp8.DelayedScaling(guard=False, margin=1, fp8_format=fp8.Format.E4M3)},
    "unfused": {"fuse": False, "bias": True},
    "float32": {"dtype": torch.float32, "bias": True},
    "float16": {"dtype": torch.float16, "kind": "gelu", "bias": True},
    "our modules": {"kind": "modules", "bias": True},
    "our modules, large": {"kind": "modules", "large": True},
    "calibrating": {"calibrating": True},
    "own recipe": {"prepare": lambda model: fp8.set_recipe(model, ["w2", "b"], "rowwise")},
    "frozen weights": {"prepare": lambda model: model.requires_grad_(False)},
    "only the last weight": {"kind": "gelu", "prepare": only_down},
    "input in FP8": {"kind": "ragged", "call": lambda model, x: model(fp8.Float8Tensor.from_tensor(x))},
    "checkpoint": {"call": functools.partial(checkpoint, use_reentrant=False)},
    "reentrant checkpoint": {"call": functools.partial(checkpoint, use_reentrant=True)},
    "compiled": {"prepare": compiled},
    "compiled, large": {"prepare": compiled, "large": True},
}
FROZEN = {
    f"frozen {scheme}, {name}": {"scheme": scheme} | options
    for scheme in ("rowwise", "static")
    for name, options in {"plain": {}, "bias": {"bias": True}}.items()
}


def record(device):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*emulated")
        found = {name: training(device, **options) for name, options in TRAINING.items()}
        return found | {name: frozen(device, **options) for name, options in FROZEN.items()}


if __name__ == "__main__":
    print(json.dumps({platform(sys.argv[1]): record(sys.argv[1])}))
