"""Real processes on the loopback interface, shared between test cases, and a count of what they send."""

import contextlib
import faulthandler
import functools
import gc
import math
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fp8autocast as fp8
from fp8autocast.process import process as process_state
from tests.support.processes import fresh_processes, tune_process

TIMEOUT = 240  # seconds for one case, the start of the processes included


def _serve(rank, size, backend, device, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.freeze()
    tune_process()
    if device == "cuda":
        torch.cuda.set_device(0)
        # NCCL refuses two ranks on one GPU, unless each passes for another host.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NVLS_ENABLE="0")
        os.environ.update({f"NCCL_{path}_DISABLE": "1" for path in ("P2P", "SHM", "IB")})
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT))
    while True:
        try:
            case, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            faulthandler.dump_traceback_later(TIMEOUT - 5)  # shows where a hung rank waits
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("error", fp8.FP8Warning)
                case(device, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}:\n{traceback.format_exc()}")
        faulthandler.cancel_dump_traceback_later()
        process_state.reset()


class Ranks:
    def __init__(self, size, backend="gloo", device="cpu"):
        self.settings, self.size, self.processes = (size, backend, device), size, []

    def _start(self):
        context, self.folder = fresh_processes(), tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, *self.settings, self.folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    def run(self, case, *arguments):
        """Calls `case(device, *arguments)` on every rank. After a failure the next case gets new processes."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((case, arguments))
        waiting, deadline = list(self.pipes), time.monotonic() + TIMEOUT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            try:
                failure = ready[0].recv() if ready else f"no answer within {TIMEOUT} s"
            except (EOFError, ConnectionError):
                failure = "a rank died"
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])


TWO, FOUR = Ranks(2), Ranks(4)
NCCL, SHARING_THE_GPU = Ranks(1, "nccl", "cuda"), Ranks(2, "gloo", "cuda")
ON_CPU = pytest.param(TWO, id="gloo")
ON_NCCL = pytest.param(NCCL, id="nccl", marks=pytest.mark.gpu)
ON_TWO_NCCL_RANKS = pytest.param(Ranks(2, "nccl", "cuda"), id="nccl-2", marks=pytest.mark.gpu)
ON_ONE_GPU = pytest.param(SHARING_THE_GPU, id="gloo-cuda", marks=pytest.mark.gpu)


@functools.cache
def mesh_of(device, *shape):
    if not shape:
        return DeviceMesh.from_group(dist.group.WORLD, device)  # init_device_mesh would add NCCL on a GPU
    return init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))


def new_group():
    """One that no earlier case has bound a model to."""
    gc.collect()
    return dist.new_group()


_SIZES = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1, "long int": 8}


@contextlib.contextmanager
def traffic():
    """Gives lists, by kind, of the bytes that this rank put into each of gloo's collectives."""
    sent = {"all_gather": [], "all_reduce": [], "reduce_scatter": []}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield sent
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    scattering = 0  # gloo makes a reduce-scatter of an all-reduce
    for event in events:
        scattering += event.name().startswith("c10d::") and "reduce_scatter" in event.name()
        if event.name().startswith("gloo:"):
            kind, scattering = "reduce_scatter" if scattering else event.name()[5:], max(scattering - 1, 0)
            sent[kind].append(math.prod(event.shapes()[0]) * _SIZES[event.dtypes()[0]])


class Block(nn.Module):
    def __init__(self, width, hidden, bias):
        super().__init__()
        self.norm, self.ffn = nn.RMSNorm(width), FeedForward(width, hidden, bias)

    def forward(self, x):
        return x + self.ffn(self.norm(x))


class FeedForward(nn.Module):
    def __init__(self, width, hidden, bias):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias), nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def blocks(device, width=32, hidden=64, bias=False, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(width, hidden, bias), Block(width, hidden, bias)).to(device)


def batch(device, step, part=None, parts=None, width=32, tokens=8):
    """One of `parts` shares of a step's four sequences; by default, this rank's."""
    whole = torch.randn(4, tokens, width, generator=torch.Generator().manual_seed(step)).to(device)
    return whole.chunk(parts or dist.get_world_size())[dist.get_rank() if part is None else part]


def whole(tensor):
    """A DTensor's full value, through plain collectives on the CPU where the back end is gloo."""
    if not hasattr(tensor, "device_mesh"):
        return tensor.detach()
    if dist.get_world_size() == 1:
        return tensor.detach().to_local()
    if tensor.is_cuda and dist.get_backend() == "gloo":
        return torch.cat(gathered(tensor.detach().to_local().cpu()), tensor.placements[0].dim).cuda()
    return tensor.detach().full_tensor()


def gathered(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def scaling_state(model):
    """The scales and histories, as lists."""
    layers = [module for module in model.modules() if hasattr(module, "fp8_meta")]
    metas = [meta.to_numpy() for layer in layers for meta in layer.fp8_meta.values()]
    return [(meta["scale"].tolist(), meta["amax_history"].tolist()) for meta in metas]
