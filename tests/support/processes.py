"""Processes that start and run quickly. Imports nothing of the package, so that they begin without it."""

import ctypes
import gc
import multiprocessing
import sys

import torch

SLOW_IMPORTS = ["pytest", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"]
# These ask for the GPU as they are imported, after which a forked process could not use it.
WITHOUT_A_GPU = ["transformers.trainer", "transformers.models.llama.modeling_llama"]
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_process():
    """Tracing makes many short-lived objects, and the CPU reference many large temporary tensors."""
    gc.set_threshold(50_000, 20)
    if sys.platform == "linux":  # or each such tensor's pages are mapped and cleared anew
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 512 << 20)


def fresh_processes():
    """A multiprocessing context whose processes start with the slow imports done, but nothing of ours."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS + ([] if torch.cuda.is_available() else WITHOUT_A_GPU))
    return context


def _execute(code, arguments):
    gc.freeze()
    tune_process()
    sys.argv = ["-c", *arguments]
    exec(compile(code, "<fresh process>", "exec"), {"__name__": "__main__"})


def run_fresh(code, *arguments):
    """As `python -c`, in a process where no earlier test has made an FP8 layer or installed anything else."""
    process = fresh_processes().Process(target=_execute, args=(code, list(map(str, arguments))))
    process.start()
    process.join()
    assert process.exitcode == 0
