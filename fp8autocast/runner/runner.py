"""One training call of a module: how much of it is recomputed, and whether it is replayed."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..errors import FP8Warning
from ..frames import local
from ..graphs.call import Call
from ..graphs.capturable import NotCapturable
from ..graphs.pool import GraphPool
from ..graphs.training import TrainingGraphs
from ..nn.class_swap import Mixin
from ..runtime import memory
from ..runtime.memory import MemoryBudget, Size
from ..scaling.reduction import wire_device
from ..torch_private import has_global_readers, tensors_in
from .survey import Survey, take_survey

UNPAD, CUDA_GRAPHS, RECOMPUTE = "unpad", "cuda_graphs", "recompute"
ALWAYS, IF_NEEDED = "always", "if_needed"
NO_GPU = "the model is not on a GPU with FP8"


@dataclass
class Options:
    """None means wherever it is safe."""

    unpad: bool | None = False
    cuda_graphs: bool | None = False
    recompute: str = ALWAYS
    own_loss: bool = False  # a trainer computes a loss of its own, which may read any position
    compares_log_probs: bool = False  # with those of calls without gradients, which must then round alike


def in_training_call() -> bool:
    frame = local.frame
    trains = frame.enabled and torch.is_grad_enabled() and frame.update is not None and frame.update.recording
    return trains and not (frame.calibrating or local.checkpointed or local.on_capture_stream)


class Runner:
    """Serves any module. decoder.py adds what is particular to the models of transformers."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.off: dict[str, str | None] = {}  # for each feature, why the latest training call went without it
        self.kept = 0  # checkpoints that it did not recompute
        self.graphs: TrainingGraphs | None = None
        self.survey = Survey()
        self.partner: Callable[[], nn.Module | None] = lambda: None  # a policy's reference model, or the reverse
        self._budget: MemoryBudget | None = None
        self._warned: set[str] = set()
        self._other_calls: set[tuple[bool, bool]] = set()

    def __reduce__(self) -> Any:
        return type(self), (self.options,)  # graphs read the original's weights

    @property
    def checkpoints(self) -> int:
        return 0 if self._budget is None else self._budget.checkpoints

    def pair_with(self, module: nn.Module) -> None:
        self.partner = weakref.ref(module)

    def outside(self, module: nn.Module) -> Collection[nn.Module]:
        """The submodules that run before the part that is packed and captured."""
        return ()

    def note(self, feature: str, reason: str | None, passing: bool = False) -> None:
        self.off[feature] = reason
        if reason and not passing and getattr(self.options, feature) is True and feature not in self._warned:
            self._warned.add(feature)
            warnings.warn(f"{feature}=True has no effect here, since {reason}.", FP8Warning, stacklevel=2)

    def why_padded(self, module: nn.Module) -> str | None:
        """Whatever the batch; from the latest survey."""
        return "only the decoders of transformers can run without padding"

    def why_no_graphs(self, device: torch.device) -> str | None:
        """From the latest survey."""
        survey = self.survey
        if self.options.cuda_graphs is False:
            return "cuda_graphs=False"
        if not GraphPool.serves(device):
            return NO_GPU
        unproved = (survey.unknown or survey.compiled_unknown) if self.options.cuda_graphs is None else None
        return survey.sharded or survey.hooked or (unproved and f"{unproved}; cuda_graphs=True tries it")

    def look_at(self, module: nn.Module) -> torch.device:
        """Before a training call. It may run while the GPU is still busy, so it comes before anything that waits."""
        device = device_of(module)
        if self._budget is None or self._budget.device != device:
            self._budget, self.graphs = MemoryBudget(device), None
        outside = self.outside(module)
        if self.graphs is None or not self.graphs.follow(module, device, outside) or has_global_readers():
            self.survey = take_survey(module, outside)
        if reason := self.why_no_graphs(device):
            self.graphs = None
            self.note(CUDA_GRAPHS, reason, passing=reason == NO_GPU)
        elif self.graphs is None:
            self.graphs = TrainingGraphs(self._budget)
            self.graphs.follow(module, device, outside)
        return device

    def _why_recomputes_all(self) -> str | None:
        if self.options.recompute == ALWAYS:
            return f"recompute={ALWAYS!r}"
        if self._budget is None or memory.usage(self._budget.device) is None:
            return "the free memory is known only on a GPU"
        # Such code may communicate as it is recomputed, which all ranks would then have to do.
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return self.survey.unknown or self.survey.hooked
        return None

    def _agreed(self, keep: int) -> int:
        if not (self.checkpoints and self.survey.gathers_when_recomputed and dist.is_initialized()):
            return keep
        least = torch.tensor(keep, device=wire_device(dist.group.WORLD))  # type: ignore[arg-type]
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def run(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        size: Size,
        bucketed: bool = False,
        why_eager: str | None = None,
    ) -> Any:
        """A training call, after `look_at`."""
        budget, graphs = self._budget or MemoryBudget(device_of(module)), self.graphs
        self.off[RECOMPUTE] = recomputes_all = self._why_recomputes_all()
        room = math.inf
        if memory.usage(budget.device) and (graphs is not None or (budget.checkpoints and not recomputes_all)):
            unknown = 0 if self.options.cuda_graphs and (recomputes_all or not budget.checkpoints) else math.inf
            room = budget.room(size, self.survey.trained, graphs.gradient_bytes if graphs else 0, unknown)

        def keep(size: Size, room: float) -> int:
            return 0 if recomputes_all else budget.checkpoints_that_fit(size, room)

        result = replayed = None
        if graphs is not None:
            try:
                if why_eager:
                    raise NotCapturable(why_eager)
                call = Call.of(function, args, kwargs, budget.device)
                graph = graphs.graph_for(module, call, size, bucketed, room, keep)
            except NotCapturable as refusal:
                self.note(CUDA_GRAPHS, str(refusal), passing=refusal.passing)
                if graphs.pool_bytes and graphs.pool_bytes + budget.need(size, 0) > room:
                    graphs.release()
                room -= graphs.pool_bytes
            else:
                self.note(CUDA_GRAPHS, None)
                self.kept, result, replayed = graph.kept, graphs.replay(module, call, graph), True
        if not replayed:
            self.kept = 0 if recomputes_all else self._agreed(keep(size, room))
            with budget.measuring(size, self.kept):
                result = function(*args, **kwargs)
        budget.watch_caller(tensors_in(result), size)
        return result

    def before_other_call(self, module: nn.Module) -> None:
        """Evaluation or generation cannot use the graphs' memory, and how much it needs is unknown at first."""
        kind, graphs = (module.training, torch.is_grad_enabled()), self.graphs
        is_new = kind not in self._other_calls
        self._other_calls.add(kind)
        if graphs is None or not graphs.pool_bytes or local.checkpointed or local.on_capture_stream:
            return
        if is_new or not graphs.budget.leaves_room_for_peak(graphs.pool_bytes):
            graphs.release()

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not in_training_call():
            self.before_other_call(module)
            return forward(*args, **kwargs)
        self.look_at(module)
        return self.run(module, forward, args, kwargs, size_of(args, kwargs))


def size_of(*arguments: Any) -> Size:
    elements = max((tensor.numel() for tensor in tensors_in(arguments)), default=1)
    return Size(elements, elements)


def device_of(module: nn.Module) -> torch.device:
    with contextlib.suppress(StopIteration):
        return next(module.parameters()).device
    return next(module.buffers()).device


class RunsThroughRunner(Mixin):
    stays_outermost = True
    _fp8_runner: Runner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return super().forward(*args, **kwargs)
        return self._fp8_runner(self, super().forward, args, kwargs)
