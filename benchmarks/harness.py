"""What the benchmarks share: the worker process and the JSON's header.

Importing this file does not import torch, so a parent can start its workers before it pays for that.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import shlex
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

DIED, TIMED_OUT = "its process died", "its process did not answer in time"


class WorkerError(Exception):
    """A call raised, or its process died or ran out of time."""


def _serve(pipe: Connection, build: Callable[[], object]) -> None:
    build = functools.cache(build)  # runs within the first call, so that the parent hears of a failure
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            method, *args = pipe.recv()
            try:
                pipe.send((True, getattr(build(), method)(*args)))
            except Exception as error:
                traceback.print_exc()
                pipe.send((False, f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]))


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Keeps `build(*args)` in its own process, and calls its methods. Each `send` is answered by one `receive`."""

    def __init__(self, build: Callable[..., object], *args: Any) -> None:
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = spawn.Pipe()
        # Not a daemon, which could not start processes to compile in.
        self.process = spawn.Process(target=_serve, args=(far_end, functools.partial(build, *args)))
        self.process.start()
        far_end.close()  # or the pipe would stay open when the process dies
        self.lost: str | None = None

    def send(self, method: str, *args: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports it
            self.pipe.send((method, *args))

    def receive(self, seconds: float) -> Any:
        if self.lost is None:
            try:
                if self.pipe.poll(max(seconds, 0)):
                    succeeded, answer = self.pipe.recv()
                    if not succeeded:
                        raise WorkerError(answer)
                    return answer
                self.lost = TIMED_OUT
            except (EOFError, OSError):
                self.lost = DIED
            self.process.kill()  # a late process would disturb the others' timing
        raise WorkerError(self.lost)

    def call(self, method: str, *args: Any, seconds: float = 120) -> Any:
        self.send(method, *args)
        return self.receive(seconds)

    def stop(self) -> None:
        """Waits for the end of the process, so that its GPU memory is free."""
        self.process.kill()
        self.process.join()

    def __exit__(self, *_: object) -> None:
        self.stop()


def share_cores(compile_threads: int) -> None:
    """Many workers compile at once, and each would start pools as large as the machine."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def command_line(script: str, argv: Sequence[str], out: Path | None) -> str:
    """As the docs quote it: `out` loses its folder."""
    words = [out.name if out and Path(word) == out else word for word in argv]
    return shlex.join(["python", f"benchmarks/{script}", *words])


def header(command: str, device_name: str) -> dict[str, Any]:
    """What was run, where and with what. It takes the device's name, since asking for that would start CUDA."""
    import torch

    import fp8autocast

    versions = {"fp8autocast": fp8autocast.__version__, "torch": str(torch.__version__)}
    for package in ("torchao", "transformer_engine", "liger_kernel", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"command": command, "device": device_name, "torch": versions["torch"], "versions": versions}
