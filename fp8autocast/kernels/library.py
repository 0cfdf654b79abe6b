"""Defines a torch op from its schema, reference and fake. The CUDA library registers kernels under the same names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import extension

Op = Callable[..., Any]
_library = torch.library.Library("fp8autocast", "DEF")


def define(schema: str, reference: Op, fake: Op, has_kernel: bool = True) -> Op:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.fp8autocast, name).default

    def run_reference(*args: Any) -> Any:
        device = (args[0][0] if isinstance(args[0], list) else args[0]).device
        # The first call on a GPU loads the library, whose kernel then takes precedence over this one.
        if has_kernel and extension.backend(device).name == extension.CUDA:
            return op(*args)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return reference(*args)

    _library.impl(name, run_reference, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake, lib=_library)
    return op


def in_place(*_: object) -> None:
    """The fake of an op that only changes its arguments."""
