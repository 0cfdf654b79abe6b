"""A transcribed forward does what the forward itself does, whatever Python that is written in."""

import contextlib
import gc
import inspect
import sys
import textwrap
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.fusions.decoder_layer import DecoderLayer
from fp8autocast.fusions.tracing import sandbox
from tests.support.language_models import llama, tokens
from tests.support.zoo import WIDTH, Layer, as_if_large, gradients, loss_of


class Helper(nn.Module):
    """A child that no fusion knows, with state and results of its own."""

    def __init__(self):
        super().__init__()
        self.calls, self.last, self.most = 0, None, torch.zeros(())

    def forward(self, x, into=None):
        self.calls, self.last, self.most = self.calls + 1, x.mean(), x.max()
        if isinstance(into, list):
            into.append(x.mean())
        if isinstance(into, dict):
            into["mean"] = x.mean()
        return x.sin(), None if self.calls % 2 else x.cos()


class Block(Layer):
    def __init__(self):
        super().__init__()
        self.helper, self.log, self.count, self.flag = Helper(), [], 0, False
        self.register_buffer("gain", torch.ones(()))

    def twice(self, h):
        return h * 2

    def remembers(self, h):
        self.count += 1
        self.gain = self.gain + 1
        return h


def block_with(middle):
    """The statements run between the two halves of a pre-norm block, and may change h or add to `more`."""
    source = f"""
def forward(self, x, extra=None, **kwargs):
    more = ()
    h = self.mixer(self.first(x))
{textwrap.indent(middle, "    ")}
    x = x + h
    return (x + self.ffn(self.second(x)), *more)
"""
    names = {"torch": torch, "F": nn.functional, "LOG": [1], "__name__": __name__}
    exec(source, names)
    torch.manual_seed(0)
    return fp8.convert(type("Written", (Block,), {"forward": names["forward"]})())


def outcomes(model, transcribed):
    """Of calls that differ in their data, their rank and their arguments; and how many ran a transcript."""
    found, generator = [], torch.Generator().manual_seed(1)
    with contextlib.ExitStack() as stack:
        runs = stack.enter_context(
            mock.patch.object(DecoderLayer, "forward", autospec=True, side_effect=DecoderLayer.forward)
        )
        if not transcribed:
            stack.enter_context(mock.patch.object(DecoderLayer, "can_run", lambda *_: False))
        for shape, shift, kwargs in (((8,), 1, {}), ((8,), -1, {}), ((2, 4), 1, {"extra": (None, 3.0), "other": 2})):
            x = (torch.randn(*shape, WIDTH, generator=generator) + shift).requires_grad_()
            torch.manual_seed(2)
            with fp8.fp8_autocast("rowwise"):
                y, *more = model(x, **kwargs)
            loss_of(y).backward()
            found.append({"y": y, "x": x.grad, **dict(enumerate(more)), **gradients(model)})
    return [
        {name: one.clone() if torch.is_tensor(one) else one for name, one in call.items()} for call in found
    ], runs.call_count


TRANSCRIBED = {
    "a branch on data": "h = h * 2 if x.mean() > 0 else -h",
    "a branch on a size": "if x.dim() == 3 and x.shape[0] > 1:\n    h = h.flip(0)",
    "a result that may be None": "h, other = self.helper(h)\nif other is not None:\n    h = h + other",
    "None, asked at once": "if self.helper(h)[1] is None:\n    h = -h",
    "None, asked by a walrus": "if (other := self.helper(h)[1]) is not None:\n    h = other",
    "None, asked of a container": "pair = [h, self.helper(h)[1]]\nh = h if pair[1] is None else pair[1]",
    "None, asked by a closure": "other = self.helper(h)[1]\nget = lambda: other\nh = h if get() is None else other",
    "None within an argument": "if extra is not None:\n    a, b = extra\n    h = h * (b if a is None else a)",
    "a child's new attribute": "self.helper(h)\nh = h + self.helper.most * self.helper.calls",
    "a child's attribute that was None": "self.helper(h)\nif self.helper.last is not None:\n    h = -h",
    "a method": "h = self.twice(h)",
    "a method that changes the module": "h = self.remembers(h) * self.count * self.gain",
    "the module's own list": "self.log.append(1)\nh = h * len(self.log)",
    "a global list": "LOG.append(2)\nh = h * LOG[-1] * len(LOG)",
    "in place": "h += 1\nh[..., :4] = 0\nh = F.relu(h, True)",
    "a buffer changed in place": "self.gain.add_(1)\nh = h * self.gain.clone()",
    "unpacked shapes": "h = h.view(*x.shape[:-1], 2, -1).flip(-2).reshape(x.size()[:-1] + (-1,))",
    "a shape of unknown length": "g = self.helper(h)[0]\nh = g.view(*g.shape[:-1], 2, -1).flip(-2).flatten(-2)",
    "keywords": "h = h * kwargs.pop('other', 1)\nmore = (len(kwargs),)",
    "a class": "both = self.helper(h)\nh = both[0] if isinstance(both, tuple) else both",
    "random numbers": "h = F.dropout(h, 0.5) + torch.rand_like(h)",
    "results of other kinds": "more = (None, 3, h.shape[-1], {'h': h}['h'])",
    "a norm without gradients": "turn = torch.set_grad_enabled\nturn(False)\nn = self.second(x)\nturn(True)\nh = h + n",
    "a check that passes": "if x.shape[-1] != 128:\n    raise ValueError(f'{x.shape} is wrong')",
}
LEFT = {
    "a list that a child fills": "found = []\nself.helper(h, found)\nh = h * len(found)",
    "a dictionary that a child fills": "found = {}\nself.helper(h, found)\nh = h + found.get('mean', 0)",
    "an attribute that it sets": "self.flag = not self.flag\nh = -h if self.flag else h",
    "another grad mode": "with torch.no_grad():\n    h = h * 2",
    "identity": "h = -h if h.contiguous() is h else h",
    "a loop over a tensor": "for row in x.detach():\n    h = h + row.mean()",
    "the length of such a shape": "g = self.helper(h)[0]\nh = h * len((*g.shape, 1))",
    "text": "more = (len(f'{x.shape}'),)",
    "a try": "try:\n    h = h.view(3, -1)\nexcept RuntimeError:\n    h = -h",
}


@pytest.mark.parametrize("name", TRANSCRIBED | LEFT)
def test_the_results_are_those_of_the_forward(name):
    (got, runs), (expected, _) = (outcomes(block_with((TRANSCRIBED | LEFT)[name]), one) for one in (True, False))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-7)
    assert runs == (3 if name in TRANSCRIBED else 0)


def test_the_forwards_own_exception_is_raised():
    model = block_with("if x.mean() < 0:\n    raise ValueError(f'the mean of {x.shape} is negative')")
    with fp8.fp8_autocast():
        model(torch.ones(4, WIDTH))
        with pytest.raises(ValueError, match=r"the mean of torch.Size\(\[4, 128\]\) is negative"):
            model(-torch.ones(4, WIDTH))


@pytest.mark.parametrize(
    "middle",
    [
        "self.helper(h)\nh = -h if self.flag else h",
        "self.helper(h)\nh = -h if hasattr(self, 'new') else h",
        "self.helper(h, {'h': h})",
    ],
)
def test_a_change_that_no_guard_can_foresee_is_an_error(middle):
    model = block_with(middle)
    model.helper.register_forward_hook(lambda *_: vars(model).update(flag=True, new=1))
    with fp8.fp8_autocast(), pytest.raises(fp8.StateError, match=r"changed (flag|new|a dictionary).*fuse=False"):
        model(torch.ones(4, WIDTH))


@pytest.mark.parametrize("child", ["first", "mixer", "mixer.b", "ffn"])
def test_recomputation_repeats_the_first_pass_after_a_hook_is_removed(child):
    results = []
    for removed in (False, True):
        torch.manual_seed(0)
        with as_if_large():
            model = fp8.convert(Layer())
        handle = model.get_submodule(child).register_forward_hook(lambda *_: None)
        with fp8.fp8_autocast():
            loss = loss_of(checkpoint(model, torch.randn(8, WIDTH, requires_grad=True), use_reentrant=False))
        if removed:
            handle.remove()
        loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_proof_keeps_no_replaced_child_alive():
    model = fp8.convert(Layer())
    with fp8.fp8_autocast(), torch.no_grad():
        model(torch.ones(4, WIDTH))
    old = [weakref.ref(one) for one in (model.second, model.second.weight)]
    model.second = nn.LayerNorm(WIDTH)
    gc.collect()
    assert [one() for one in old] == [None, None]


def test_an_unknown_opcode_is_refused(monkeypatch):
    monkeypatch.setattr(sandbox, "KNOWN_OPCODES", sandbox.KNOWN_OPCODES - {"UNARY_INVERT"})
    sandbox.is_containable.cache_clear()
    assert "" not in fp8.summary(block_with("h = h * ~(h > 0)")).fused
    sandbox.is_containable.cache_clear()
    monkeypatch.undo()
    assert "residual" in fp8.summary(block_with("h = h * ~(h > 0)")).fused[""]


def files_of_a_step(layers, lora):
    """One entry for each call of a function of ours outside the kernels, forward and backward."""
    model, files = llama(num_hidden_layers=layers, use_cache=False).bfloat16().train(), []
    if lora:
        peft = pytest.importorskip("peft")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    with as_if_large():
        fp8.convert(model)
    package = str(Path(fp8.__file__).parent)

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith((package, "<fp8autocast")):
            inside = frame
            while inside and inside.f_code.co_name != "run_reference":
                inside = inside.f_back
            files.extend([file.removeprefix(package)] * (inside is None and "/kernels/" not in file))

    for profile in (None, None, note):
        model.zero_grad()
        sys.setprofile(profile)
        try:
            with fp8.fp8_autocast():
                loss = model(input_ids=tokens(), labels=tokens()).loss
            loss.backward()
        finally:
            sys.setprofile(None)
    return files


@pytest.mark.parametrize("lora, limit", [(False, 713 // 2), (True, 1931 // 2)], ids=["plain", "checkpointed LoRA"])
def test_a_llama_layer_makes_half_the_python_calls_of_0_2_0(lora, limit):
    assert 100 < len(files_of_a_step(3, lora)) - len(files_of_a_step(2, lora)) <= limit


def test_the_architecture_page_names_code_that_runs():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    section = page[page.index("## One decoder layer") : page.index("## Transcribing")]
    named = {f"/{word}" for word in section.split("`")[1::2] if word.endswith(".py") and "/" in word}
    assert len(named) > 8 and {one for one in named if "/kernels/" not in one} <= set(files_of_a_step(1, False))


def test_the_generated_function_can_be_read():
    model = fp8.convert(Layer())
    with fp8.fp8_autocast():
        model(torch.ones(4, WIDTH))
    ((proof,),) = model._fp8.proofs.values()
    assert inspect.getsource(proof.match.forward).count("norm_(") == 2
