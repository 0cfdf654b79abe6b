"""`fp8autocast doctor`: what is installed, which back end runs and why, and whether it computes correctly."""

from __future__ import annotations

import argparse
import ctypes
import importlib.metadata
import platform
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import __version__
from ..autocast import fp8_autocast
from ..errors import FP8Warning, HardwareError
from ..kernels import extension
from ..kernels.grouped import why_one_by_one
from ..nn.linear import Linear
from ..text import printable

OPTIONAL = (
    *("transformers", "accelerate", "safetensors", "peft", "trl", "lightning", "torchtitan", "deepspeed"),
    *("liger-kernel", "torchao", "transformer-engine"),
)
# Rounding to FP8 alone costs 0.04 forward and 0.06 backward. Far less would mean that no FP8 ran.
EXPECTED_ERROR = 0.01, 0.08


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-cuda", action="store_true", help="fail unless every GPU runs the CUDA extension")


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{printable(text)}", flush=True)


def _installed() -> Iterator[str]:
    for name in OPTIONAL:
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def _extension() -> str:
    if (facts := extension.build_facts()) is not None:
        archs = ", ".join(f"sm_{arch}" for arch in facts["archs"])
        archs += " and, as PTX, later generations" if facts.get("ptx") else ""
        return f"built with CUDA {'.'.join(map(str, facts['cuda']))} for {archs}"
    nvcc = shutil.which("nvcc")
    return f"not built ({f'nvcc is {nvcc}' if nvcc else 'nvcc is not on PATH'}); {extension.how_to_build()}"


def _cublas() -> tuple[int, ...] | None:
    """Of the copy that torch has loaded, which is not always the one that it was built with."""
    if not torch.version.cuda:
        return None
    try:
        version = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}").cublasLtGetVersion()
    except OSError:
        return None
    return version // 10000, version // 100 % 100, version % 100


def _cudnn() -> tuple[int, ...] | None:
    try:
        version = torch.backends.cudnn.version()
    except RuntimeError:  # torch refuses one that is older than its own
        return None
    return (version // 10000, version // 100 % 100, version % 100) if version else None


def _libraries() -> str:
    versions = {"cuBLAS": _cublas(), "cuDNN": _cudnn()}
    return ", ".join(
        f"{name} {'.'.join(map(str, numbers)) if numbers else 'not loaded'}" for name, numbers in versions.items()
    )


def _known_fault(device: torch.device) -> str | None:
    if device.type != "cuda" or (_cublas() or ())[:2] != (13, 1) or "GeForce" not in torch.cuda.get_device_name(device):
        return None
    return (
        "cuBLAS 13.1 has known faults in FP8 GEMMs on GeForce cards, which the self-check may miss; "
        "install a torch that brings a later cuBLAS"
    )


def _errors(device: torch.device) -> Iterator[float]:
    """Each GEMM of a layer against float64: on a first step, a steady one, and one that the guard must repair."""
    generator = torch.Generator().manual_seed(0)
    layer = Linear(128, 128, bias=False, device=device, dtype=torch.bfloat16)
    weight = layer.weight.detach().cpu().double()
    for size in (1, 1, 100):
        x, grad = (torch.randn(2, 100, 128, generator=generator) * size).bfloat16()
        on_device = x.to(device).requires_grad_()
        with fp8_autocast():
            y = layer(on_device)
        results = y, *torch.autograd.grad(y, (on_device, layer.weight), grad.to(device))
        x, grad = x.detach().double(), grad.double()
        for got, want in zip(results, (x @ weight.T, grad @ weight, grad.T @ x), strict=True):
            yield float((got.detach().cpu() - want).norm() / want.norm())


def _self_check(device: torch.device) -> bool:
    try:
        errors = torch.tensor(list(_errors(device)))
    except Exception as error:  # a broken installation is what this command is for
        _show("  self-check", f"FAILED: {type(error).__name__}: {error}")
        return False
    low, high = EXPECTED_ERROR
    passed = bool(errors.min() > low and errors.max() < high)
    found = f"relative errors of {errors.min():.3f} to {errors.max():.3f} against float64"
    _show("  self-check", f"passed: {found}" if passed else f"FAILED: {found}; FP8 gives {low} to {high}")
    return passed


def _backend(device: torch.device) -> extension.Backend | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FP8Warning)  # the reason is shown anyway
            backend = extension.backend(device)
    except HardwareError as error:
        _show("  back end", f"none: {error}")
        return None
    _show("  back end", f"{backend.name}: {backend.reason}")
    return backend


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def run(args: argparse.Namespace) -> int:
    _show("fp8autocast", f"{__version__} in {Path(__file__).parent.parent}")
    _show("python", f"{platform.python_version()} on {platform.platform()}")
    _show(
        "torch",
        f"{torch.__version__}, built {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}",
    )
    if torch.version.cuda:
        _show("libraries", _libraries())
    _show("optional", ", ".join(_installed()) or "none")
    _show("extension", _extension())
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    healthy, native = True, bool(gpus)
    for device in (torch.device("cpu"), *gpus):
        _show(str(device), _describe(device))
        if fault := _known_fault(device):
            _show("  note", fault)
        backend = _backend(device)
        healthy &= backend is None or _self_check(device)
        if device.type == "cuda" and backend is not None:
            reason = why_one_by_one(device)
            _show("", "experts: " + (f"one GEMM for each, since {reason}" if reason else "one grouped GEMM"))
        native &= device.type == "cpu" or (backend is not None and backend.name == extension.CUDA)
    if not gpus:
        _show("cuda", "torch sees no GPU")
    return 0 if healthy and (native or not args.require_cuda) else 1
