"""The private parts of torch that the core relies on. A failure here names what a new torch has changed."""

import contextlib

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fp8autocast import torch_private as private
from fp8autocast.state import local


def test_where_code_runs():
    seen = {}

    def look(place):
        seen[place] = private.in_function_forward(), private.in_backward()

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            look("forward")
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            look("backward")
            return grad * 2

    x = torch.ones((), requires_grad=True)
    private.apply_function(Probe, x).backward()
    for context in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with context():
            look(context)
            assert seen[context] == (False, False)
    assert (seen["forward"], seen["backward"], x.grad) == ((True, False), (False, True), 2)


def test_bookkeeping_is_hidden_and_restores_the_modes():
    ops = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            ops.append(op)
            return op(*args, **kwargs)

    x = torch.ones(2, requires_grad=True)
    with Count(), private.bookkeeping():
        assert not (x + 1).requires_grad
    assert not ops and torch.is_grad_enabled()
    with torch.inference_mode():
        with private.bookkeeping():
            assert not torch.ones(1).is_inference()
        assert torch.ones(1).is_inference() and not torch.is_grad_enabled()


def test_versions_aliases_and_reshaping():
    x = torch.ones(4)
    assert not private.has_aliases(x)
    alias = x.data
    assert private.has_aliases(x) and private.version(alias.add_(1)) == private.version(x) + 1
    y = private.reshaped(x, (2, 2))
    assert y.data_ptr() == x.data_ptr() and not y._is_view()


def test_hooks():
    module = nn.Identity()
    assert not private.has_hooks(module)
    with module.register_forward_hook(print):
        assert private.has_hooks(module) and not private.has_pre_hooks(module)
    with module.register_forward_pre_hook(print):
        assert private.has_pre_hooks(module)
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_hooks(module)


def test_what_dynamo_runs_once_and_never_traces():
    once, traced = [], []

    @private.run_while_tracing
    def at_trace_time():
        once.append(1)
        return True

    @private.never_traced
    def on_the_host(x):
        traced.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    compiled = torch.compile(lambda x: on_the_host(x * 2) * (3 if at_trace_time() else 0), backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [9] * 3
    assert (once, traced) == ([1], [False] * 3)


def test_both_passes_of_a_checkpoint_are_seen():
    for reentrant in (False, True):
        passes = []

        def body(x, passes=passes):
            passes.append((len(local.regions), local.replay is not None))
            return x.sin()

        checkpoint(body, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
        assert passes == [(1, False), (0, True)]


def test_autocast_depth_counts_disabled_contexts_too():
    outside = private.autocast_depth()
    with torch.autocast("cpu", enabled=False):
        assert private.autocast_depth() == outside + 1
    assert private.autocast_depth() == outside


def test_a_versioned_view_counts_changes_in_inference_mode():
    with torch.inference_mode():
        x = torch.ones(4, 6)[1:, ::2]
        view = private.versioned_view(x)
        before = private.version(view)
        view[0].mul_(2)
    assert private.version(view) > before and torch.equal(view, x) and x[0, 0] == 2
