"""The private parts of torch that the core relies on. A failure here names what a new torch has changed."""

import contextlib

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fp8autocast import torch_private as private
from fp8autocast.frames import local
from fp8autocast.runtime.checkpointing import watch_checkpoints
from fp8autocast.torch_private import dynamo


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
    private.bare_apply(Probe, x).backward()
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
    assert private.storage_users(x) == 1
    alias = x.data
    assert private.storage_users(x) == 2 and private.version(alias.add_(1)) == private.version(x) + 1
    y = private.shaped_like(x.view(4, 1), torch.empty(2, 2, 1))
    assert y.data_ptr() == x.data_ptr() and not y._is_view()


def test_hooks():
    module = nn.Identity()
    assert not private.has_hooks(module)
    with module.register_forward_hook(print):
        assert private.has_hooks(module) and not private.has_pre_hooks(module)
    with module.register_forward_pre_hook(print):
        assert private.has_pre_hooks(module)
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_global_hooks()
    module.forward = module.forward
    assert not private.has_hooks(module) and not private.has_global_hooks()


def test_what_dynamo_runs_once_and_never_traces():
    once, traced = [], []

    @dynamo.run_while_tracing
    def at_trace_time():
        once.append(1)
        return True

    @dynamo.never_traced
    def on_the_host(x):
        traced.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    compiled = torch.compile(lambda x: on_the_host(x * 2) * (3 if at_trace_time() else 0), backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [9] * 3
    assert (once, traced) == ([1], [False] * 3)


def test_both_passes_of_a_checkpoint_are_seen():
    watch_checkpoints()
    for reentrant in (False, True):
        passes = []

        def body(x, passes=passes):
            passes.append((len(local.first_passes), local.recomputing is not None))
            return x.sin()

        checkpoint(body, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
        assert passes == [(1, False), (0, True)]


def test_which_gradients_a_backward_pass_is_after():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, option, a, absent, b, constant):
            return a * b

        @staticmethod
        def backward(ctx, grad):
            seen.append(private.inputs_awaited(ctx))
            return None, grad, None, grad, None

    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    y = Probe.apply(1, a * 2, None, b, torch.ones(()))
    for wanted in (a, b):
        torch.autograd.grad(y, wanted, retain_graph=True)
    y.backward()
    assert seen == [[True, False, False], [False, True, False], None]


def test_transforms_are_noticed():
    seen = [private.in_transform()]
    torch.vmap(lambda x: seen.append(private.in_transform()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(private.in_transform())
    assert seen == [False, True, True]


def length_and(module, number):
    return len(module), number


def test_what_is_known_while_dynamo_traces():
    def function(module, x):
        before, again, y = dynamo.traced_position(), dynamo.traced_position(), x + 1
        return y, before == again, before == dynamo.traced_position(), dynamo.at_trace_time(length_and, module, 7)

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert compiled(nn.Sequential(nn.Identity()), torch.ones(()))[1:] == (True, False, (1, 7))


def test_marks_for_the_compiler():
    shapes = []

    def backend(graph, inputs):
        shapes.extend(node.meta["example_value"].shape for node in graph.graph.find_nodes(op="placeholder")[-1:])
        assert inputs[-1]._dynamo_static_input_type
        return graph

    torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(dynamo.static_address(torch.ones(5, 7)))
    assert [type(size) for size in shapes[0]] == [int, int]
