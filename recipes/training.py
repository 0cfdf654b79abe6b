"""A byte-level Hugging Face Llama and its training step: eager, compiled, checkpointed or in one CUDA graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from corpus import Refusal
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

import fp8autocast as fp8

HEAD_WIDTH = 64
STEPS_BEFORE_CAPTURE = 3
WARM_UP_SHARE = 0.1
OPTIMIZERS = "adamw", "adamw8bit"
BETAS = 0.9, 0.95

# transformers builds no mask for a name that it does not know, which leaves plain causal attention. Under its own
# name it would inspect the positions on the host at each step, or build a full mask when compiled or captured.
AttentionInterface.register("causal", AttentionInterface()["sdpa"])


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int  # sequences in one forward pass
    experts: int = 0  # each of half a dense block's width, of which a token takes two


def build_llama(size: Size, seed: int, device: torch.device) -> LlamaForCausalLM | MixtralForCausalLM:
    heads = size.width // HEAD_WIDTH
    shape = dict(
        vocab_size=256,
        hidden_size=size.width,
        intermediate_size=(2 if size.experts else 4) * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4 if heads % 16 == 0 else heads,
        max_position_embeddings=size.context,
        use_cache=False,
        attn_implementation="causal",
    )
    torch.manual_seed(seed)
    with device:
        if size.experts:
            return MixtralForCausalLM(MixtralConfig(**shape, num_local_experts=size.experts, num_experts_per_tok=2))
        return LlamaForCausalLM(LlamaConfig(**shape))


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Up in a straight line, then down to zero."""
    warm_up = max(1, round(steps * WARM_UP_SHARE))
    return peak * min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


def eight_bit_adamw(parameters: Iterable[Any], rate: float) -> torch.optim.Optimizer:
    """torchao's. It rounds bfloat16 weights at random, so that small updates count without a float32 copy."""
    try:
        from torchao.optim import AdamW8bit
    except ModuleNotFoundError as missing:
        raise Refusal(f'adamw8bit needs {missing.name}; run `pip install ".[optim]"` in the source.') from missing
    return AdamW8bit(parameters, rate, BETAS, bf16_stochastic_round=True)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """In place where it is a tensor, which a CUDA graph or compiled code holds."""
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def windows(text: bytes, context: int, device: torch.device) -> Tensor:
    """[count, context + 1] bytes, on the device. No two rows overlap."""
    count = len(text) // (context + 1)
    array = np.frombuffer(text, np.uint8, count * (context + 1)).reshape(count, context + 1)
    return torch.from_numpy(array.copy()).to(device)


class Batches:
    """Each pass takes every row once. A batch depends only on the seed and the step, so resuming needs no state."""

    def __init__(self, rows: Tensor, size: int, seed: int) -> None:
        self.rows, self.size, self.seed = rows, size, seed
        self._orders: dict[int, Tensor] = {}

    def __getitem__(self, step: int) -> Tensor:
        epoch, position = divmod(step, len(self.rows) // self.size)
        if epoch not in self._orders:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))
            self._orders = {epoch: torch.from_numpy(order).to(self.rows.device)}
        return self.rows[self._orders[epoch][position * self.size : (position + 1) * self.size]]


class Trainer:
    """Computes in bfloat16, or with a recipe in FP8. Plain AdamW works on float32 copies of the weights."""

    def __init__(
        self,
        model: LlamaForCausalLM | MixtralForCausalLM,
        recipe: fp8.Recipe | None,
        *,
        accumulate: int = 1,
        checkpointing: bool = False,
        compile: bool = False,
        cuda_graph: bool = False,
        low_memory: bool = False,
        fuse_loss: bool = False,
        optimizer: str = "adamw",
    ) -> None:
        self.model, self.recipe, self.accumulate, self.cuda_graph = model, recipe, accumulate, cuda_graph
        self.weights = list(model.parameters())
        self.has_copies = optimizer == "adamw"
        self.masters = [weight.detach() for weight in self.weights] if self.has_copies else self.weights
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.data = master.bfloat16()
            master.grad = torch.zeros_like(master) if self.has_copies else None
        if recipe is not None:
            fp8.convert(model, low_memory=low_memory, fuse_loss=fuse_loss)
        for layer in model.model.layers:
            if compile:
                layer.forward = torch.compile(layer.forward, fullgraph=True)
            if checkpointing:
                # Nothing here is random, and a graph cannot capture saving the generator's state.
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        if cuda_graph:
            fp8.FP8State.enable_cudagraph()
            self._stream = torch.cuda.Stream()
        groups = [
            {"params": [master for master in self.masters if master.dim() > 1], "weight_decay": 0.1},
            {"params": [master for master in self.masters if master.dim() == 1], "weight_decay": 0.0},
        ]
        if self.has_copies:
            rate = self.masters[0].new_zeros(())  # a tensor, so that a graph sees it change
            self.optimizer = torch.optim.AdamW(groups, rate, BETAS, fused=True, capturable=cuda_graph)
        else:
            self.optimizer = eight_bit_adamw(groups, 0.0)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._steps_run = 0

    def _loss(self, rows: Tensor, in_fp8: bool, first: bool | None = None) -> Tensor:
        inputs, targets = rows[:, :-1].long(), rows[:, 1:].long().contiguous()
        with fp8.fp8_autocast(self.recipe, enabled=in_fp8, is_first_microbatch=first):
            return self.model(inputs, labels=inputs, shift_labels=targets).loss

    def _step(self, batch: Tensor) -> Tensor:
        losses, sums = [], [master.grad for master in self.masters]
        for number, rows in enumerate(batch.chunk(self.accumulate)):
            first = number == 0 if self.accumulate > 1 else None
            loss = self._loss(rows, self.recipe is not None, first) / self.accumulate
            if self.has_copies:
                (torch._foreach_add_ if number else torch._foreach_copy_)(sums, torch.autograd.grad(loss, self.weights))
            else:
                loss.backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        self._publish()
        self.model.zero_grad()
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _publish(self) -> None:
        if self.has_copies:
            torch._foreach_copy_(self.weights, self.masters)

    def _warm_up(self, batch: Tensor) -> Tensor:
        """A real step on the stream that will be captured, so that all it needs exists by then."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            loss = self._step(batch)
        torch.cuda.synchronize()
        return loss

    def step(self, batch: Tensor, rate: float) -> Tensor:
        """One optimizer step over `accumulate` equal parts of the batch. The loss stays on the device."""
        set_rate(self.optimizer, rate)
        self._steps_run += 1
        if not self.cuda_graph:
            return self._step(batch)
        if self._steps_run <= STEPS_BEFORE_CAPTURE:
            return self._warm_up(batch)
        if self._graph is None:
            self._graph, self._graph_batch = torch.cuda.CUDAGraph(), batch.clone()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._graph_loss = self._step(self._graph_batch)
        self._graph_batch.copy_(batch)
        self._graph.replay()
        return self._graph_loss.clone()

    @torch.no_grad()
    def evaluate(self, rows: Tensor, batch: int, in_fp8: bool = False) -> float:
        """The mean loss in nats per byte. With gradients off, the block leaves the scales alone."""
        self.model.eval()
        with torch.compiler.set_stance("force_eager"):
            total = sum(self._loss(part, in_fp8).double() * len(part) for part in rows.split(batch))
        self.model.train()
        return float(total) / len(rows)

    def state_dict(self) -> dict[str, Any]:
        names = [name for name, _ in self.model.named_parameters()]
        weights = {name: master.detach() for name, master in zip(names, self.masters, strict=True)}
        return {"model": weights, "optimizer": self.optimizer.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call before the first step. The optimizer keeps this run's settings, which depend on its device."""
        for name, master in self.state_dict()["model"].items():
            master.copy_(state["model"][name])
        self._publish()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
