"""Stands in for CUDA's graphs on the CPU: a list of ops on fixed storages, which runs no Python of the model's."""

import contextlib
import functools
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8autocast.graphs.pool import GraphPool
from fp8autocast.runner.setup import runners_in
from fp8autocast.scaling.tables import ScaleTable


class Address:
    def __init__(self, tensor):
        self.dtype, self.place = (
            tensor.dtype,
            (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(*self.place)


class Step(NamedTuple):
    op: object
    arguments: object
    results: list
    offset: object  # for a random op, where in the generator's sequence it was captured


def random_state():
    return torch.get_rng_state().numpy().tobytes()


class Recording(TorchDispatchMode):
    current = None
    draws = None  # the state at each offset of the latest forward graph, which its backward graph can go back to

    def __init__(self, is_forward):
        super().__init__()
        self.is_forward, self.steps, self.before = is_forward, [], {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = [one.untyped_storage() for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        self.before |= {one: one.clone() for one in given if one not in self.before}
        offset = torch.Tag.nondeterministic_seeded in op.tags and random_state()
        arguments, result = tree_map_only(torch.Tensor, Address, (args, kwargs or {})), op(*args, **(kwargs or {}))
        results = [
            isinstance(one, torch.Tensor) and one.is_cpu and one.untyped_storage() not in given and Address(one)
            for one in tree_leaves(result)
        ]
        self.before |= {one.place[0]: None for one in results if one}
        self.steps.append(Step(op, arguments, results, offset))
        return result

    def undo(self):
        """A real capture runs nothing."""
        for storage, before in self.before.items():
            if before is not None:
                storage.copy_(before)
        self.before = {}

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        draws = Recording.draws = {} if self.is_forward else Recording.draws
        for op, arguments, results, offset in self.steps:
            if offset:
                torch.set_rng_state(draws.setdefault(offset, torch.get_rng_state()))
            args, kwargs = tree_map_only(Address, Address.tensor, arguments)
            for place, value in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                if place and "empty" not in op.name():
                    place.tensor().copy_(value)


def capture(pool, work):
    Recording.current = recording = Recording(work.__name__ == "forward")
    try:
        with torch.random.fork_rng([]), recording:
            work()
    finally:
        Recording.current = None
        recording.undo()
    pool.size += 1
    return recording


def masked_attention(q, k, v, layout, scale, window, dropout):
    """The CPU's own reads the ends on the host."""
    places = torch.arange(len(q))
    sequence, distance = torch.searchsorted(layout.ends.long(), places, right=True), places[:, None] - places
    mask = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (window or len(q)))
    q, k, v = (one.transpose(0, 1)[None] for one in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def pretend_graphs(monkeypatch):
    snapshot = ScaleTable.snapshot
    monkeypatch.setattr(
        ScaleTable, "snapshot", lambda table: table.slots.clone() if Recording.current else snapshot(table)
    )
    monkeypatch.setattr("fp8autocast.unpadding.attention._reference", masked_attention)
    methods = {
        "serves": staticmethod(lambda device: True),
        "random_state": lambda pool: torch.get_rng_state(),
        "set_random_state": lambda pool, state: torch.set_rng_state(state),
        "on_capture_stream": lambda pool: contextlib.nullcontext(),
        "reserve": lambda pool, size, most: None,
        "capture": functools.partialmethod(capture),
    }
    for name, method in methods.items():
        monkeypatch.setattr(GraphPool, name, method)


def runner_of(model):
    (runner,) = runners_in(model).values()
    return runner


def replays(model):
    graphs = runner_of(model).graphs
    return 0 if graphs is None else graphs.replays
