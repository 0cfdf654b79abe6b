"""A module's graphs: when one is captured, passed by or dropped. training.py and decoding.py say what they hold."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator

import torch
from torch import nn

from ..hardware import is_capturing
from ..torch_private import has_dispatch_modes, has_saved_tensor_hooks, in_transform
from .capturable import NotCapturable
from .capture import Capturer, Graph
from .module_state import ModuleState

NO_ROOM = "there is too little free memory to set aside for graphs"
MAX_GRAPHS = 96
MAX_SIGNATURES = 4096  # that have been seen without being captured
# Dropping graphs is allowed so many times, and once more for each so many replays. Beyond that, calls wait.
FREE_DROPS, REPLAYS_PER_DROP, LONGEST_WAIT = 8, 50, 1024


def why_no_replay_now() -> str | None:
    """What is under way that would miss the ops of a replay."""
    if is_capturing():
        return "it runs inside another CUDA graph's capture"
    if has_dispatch_modes() or has_saved_tensor_hooks() or in_transform() or torch.is_anomaly_enabled():
        return "a dispatch mode, a transform, anomaly detection or a hook on saved tensors is active"
    return None


class GraphCache:
    """Calls of one kind are checked once, and refused together."""

    def __init__(self) -> None:
        self.state: ModuleState | None = None
        self.captures = self.replays = self._drops = self._wait = 0
        self._forget()

    def _forget(self) -> None:
        self.release()
        self._seen: set[Hashable] = set()
        self._refused: dict[Hashable, str] = {}

    def release(self) -> None:
        """Frees the graphs, their pool and their gradient buffers, once any backward pass that is due has run."""
        self.graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._capturer: Capturer | None = None
        self._checked: set[Hashable] = set()

    def _note_drop(self) -> None:
        self._drops += 1
        if (excess := self._drops - FREE_DROPS - self.replays // REPLAYS_PER_DROP) > 0:
            self._wait = min(2**excess, LONGEST_WAIT)

    def _drop_all(self) -> None:
        self.release()
        self._note_drop()

    def follow(self, module: nn.Module, device: torch.device, ignored: Collection[nn.Module] = ()) -> bool:
        """Drops the graphs if the module has changed. Returns whether it is known to be as at the last call."""
        if self._wait:
            self._wait, self.state = self._wait - 1, None
            return False
        if self.state is not None and self.state.is_untouched():
            return True
        before, self.state = self.state, ModuleState(module, device, ignored)
        if before == self.state:
            return True
        self._forget()
        self._note_drop()
        return False

    def _require_capturable(self, kind: Hashable) -> None:
        if self._wait or self.state is None:
            raise NotCapturable("the model, its outputs in use or the free memory change too often")
        if reason := why_no_replay_now() or self._refused.get(kind):
            raise NotCapturable(reason)

    def _is_new(self, signature: Hashable) -> bool:
        """A first call runs eagerly, so that its plans exist, and a side effect shows as a changed module."""
        if is_new := signature not in self._seen:
            self._seen = self._seen | {signature} if len(self._seen) < MAX_SIGNATURES else {signature}
        return is_new

    def _add(self, module: nn.Module, signature: Hashable, kind: Hashable, capture: Callable[[bool], Graph]) -> Graph:
        """`capture(True)` checks each op. That is slow, and is only a trial."""
        if kind not in self._checked:
            self.graphs[signature] = capture(True)  # until the real one exists: CUDA frees a pool with its last graph
            if self.state is None or not self.state.still_describes(module):
                raise NotCapturable("its forward changes the model's attributes", passing=True)  # or a lazy import did
            self._checked.add(kind)
        graph = self.graphs[signature] = capture(False)
        self.captures += 1
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
            self._note_drop()
        return graph

    @contextlib.contextmanager
    def _capturing(self, kind: Hashable) -> Iterator[None]:
        """Any failure frees the graphs, and becomes NotCapturable."""
        passing = False
        try:
            yield
            return
        except torch.OutOfMemoryError:
            reason = NO_ROOM
        except NotCapturable as refusal:
            reason = self._refused[kind] = str(refusal)
            passing = refusal.passing
        except RuntimeError as error:  # if it is the model's own, the eager call raises it again
            reason = self._refused[kind] = f"capturing it failed: {str(error).splitlines()[0]}"
        self._drop_all()
        raise NotCapturable(reason, passing) from None
