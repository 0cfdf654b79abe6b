"""The named workloads: a model and an input, each in bfloat16."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import os
import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.quantized import round_up
from .options import ProfileError, require, require_count

LINEAR, LN_LINEAR, FEED_FORWARD, LLAMA = "linear", "ln_linear", "norm_ffn_norm", "llama"
SIZES = ("batch", "tokens", "width", "hidden", "heads", "kv_heads", "layers")
MAX_SIZE, MAX_LAYERS = 1 << 24, 1024
CPU_SHRINK = 16


class NormFeedForwardNorm(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm_in = nn.RMSNorm(width, eps=1e-6)
        self.feed_forward = SwiGLU(width, hidden)
        self.norm_out = nn.RMSNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm_out(x + self.feed_forward(self.norm_in(x)))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(width, hidden, bias=False)
        self.w3 = nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.w1(x))
        return self.w2(gate * self.w3(x))


class LlamaStack(nn.Module):
    """Hugging Face's LlamaModel from embeddings to the last norm."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        import transformers

        config = transformers.LlamaConfig(
            hidden_size=workload.width,
            intermediate_size=workload.hidden,
            num_hidden_layers=workload.layers,
            num_attention_heads=workload.heads,
            num_key_value_heads=workload.kv_heads,
            max_position_embeddings=workload.tokens,
            vocab_size=8,
            attn_implementation="sdpa",
            use_cache=False,
        )
        self.llama = transformers.LlamaModel(config)
        self.for_capture = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.for_capture:
            return self.llama(inputs_embeds=x)[0]
        # Under capture LlamaModel builds a dense mask, which would change the attention kernel.
        positions = torch.arange(x.shape[1], device=x.device)[None]
        shared = {"position_embeddings": self.llama.rotary_emb(x, positions), "position_ids": positions}
        for layer in self.llama.layers:
            x = layer(x, attention_mask=None, **shared)
        return self.llama.norm(x)


@dataclass(frozen=True)
class Workload:
    """`hidden` is a linear layer's output width, or a feed-forward block's inner one. `tokens` is per sequence."""

    kind: str
    batch: int
    tokens: int
    width: int
    hidden: int
    heads: int = 1
    kv_heads: int = 1
    layers: int = 1

    def __post_init__(self) -> None:
        for name in SIZES:
            require_count(name, getattr(self, name), MAX_LAYERS if name == "layers" else MAX_SIZE)
        if self.kind == LLAMA:
            remedy = f"pass a multiple of twice the {self.heads} heads"
            require(self.width % (2 * self.heads) == 0, "width", self.width, remedy)
            require(self.heads % self.kv_heads == 0, "kv_heads", self.kv_heads, f"pass a divisor of {self.heads} heads")
        for name in () if self.kind == LLAMA else ("heads", "kv_heads", "layers"):
            require(getattr(self, name) == 1, name, getattr(self, name), "only the Llama workloads have this size")

    def __str__(self) -> str:
        text = f"{self.batch} x {self.tokens:,} tokens, width {self.width}, hidden {self.hidden}"
        return text + f", {self.heads}/{self.kv_heads} heads, {self.layers} layers" * (self.kind == LLAMA)

    def shrunk(self, factor: int) -> Workload:
        """Tokens and widths divided by about `factor`."""
        require_count("shrink", factor, MAX_SIZE)
        if factor == 1:
            return self
        steps = {"tokens": 16, "width": math.lcm(16, 2 * self.heads), "hidden": 16}
        sizes = {name: round_up(max(getattr(self, name) // factor, 1), step) for name, step in steps.items()}
        return dataclasses.replace(self, **sizes)  # type: ignore[arg-type]

    def require_fits(self, device: torch.device) -> None:
        """Refuses at once what could not fit even the weights, their gradients and one copy of the activations."""
        matrices = 1 if self.kind in (LINEAR, LN_LINEAR) else 3
        weights = matrices * self.width * self.hidden
        activations = self.batch * self.tokens * (self.width + self.hidden)
        needed = 4 * self.layers * (weights + activations)
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
        else:
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > total:
            raise ProfileError(
                f"A workload of {self} needs over {needed / 2**30:,.0f} GiB, and {device} has {total / 2**30:.0f}; "
                "pass smaller sizes."
            )

    def _model(self) -> nn.Module:
        if self.kind == LLAMA:
            if importlib.util.find_spec("transformers") is None:
                raise ProfileError("The Llama workloads need transformers; run `pip install transformers`.")
            return LlamaStack(self)
        if self.kind == FEED_FORWARD:
            return NormFeedForwardNorm(self.width, self.hidden)
        norm = [nn.LayerNorm(self.width, elementwise_affine=False)] * (self.kind == LN_LINEAR)
        return nn.Sequential(*norm, nn.Linear(self.width, self.hidden, bias=False))

    def build(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        self.require_fits(device)
        rows = (self.batch * self.tokens,) if self.kind in (LINEAR, LN_LINEAR) else (self.batch, self.tokens)
        with device:
            model = self._model().bfloat16()
            model.__dict__["_fp8_workload"] = self  # by which a peer rebuilds it in its own layers
            return model, torch.randn(*rows, self.width, dtype=torch.bfloat16, requires_grad=True)


WORKLOADS = {
    "linear": Workload(LINEAR, 1, 2048, 4096, 8192),
    "ln_linear": Workload(LN_LINEAR, 1, 16384, 8192, 7168),
    "norm_ffn_norm": Workload(FEED_FORWARD, 1, 8192, 4096, 14336),
    "norm_ffn_norm_small": Workload(FEED_FORWARD, 1, 2048, 4096, 3072),
    "llama_8b_x4": Workload(LLAMA, 4, 2048, 4096, 14336, heads=32, kv_heads=8, layers=4),
    "llama_1b_x8": Workload(LLAMA, 4, 2048, 2048, 8192, heads=32, kv_heads=8, layers=8),
    "llama_135m_x8": Workload(LLAMA, 16, 1024, 576, 1536, heads=9, kv_heads=3, layers=8),
}


def workload_from_name(name: str) -> Workload:
    """A named workload, or one linear layer given as TOKENSxINPUTSxOUTPUTS."""
    if shape := re.fullmatch(r"(\d{1,12})x(\d{1,12})x(\d{1,12})", name):
        return Workload(LINEAR, 1, *map(int, shape.groups()))
    others = "a shape such as 512x1024x4096, a model's folder, or its hub name as OWNER/NAME"
    require(name in WORKLOADS, "workload", name, f"pass one of {', '.join(WORKLOADS)}, or {others}")
    return WORKLOADS[name]
