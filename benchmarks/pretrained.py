"""What the studies on a pretrained model share: the model, real text, and the command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
import platform
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import tables
import torch
import transformers
from torch import Tensor, nn

from fp8autocast.cli.arguments import positive
from fp8autocast.profiler.run import device_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose() -> str:
    """The Python language reference, which comes with Python. Its topics overlap, so repeated paragraphs go."""
    paragraphs = [" ".join(one.split()) for _, topic in sorted(topics.items()) for one in topic.split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs))


def sequences(text: str, args: argparse.Namespace) -> Tensor:
    """[count, length] tokens, in an order that the seed fixes. No two rows overlap."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    rows = tokens[: len(tokens) // args.length * args.length].view(-1, args.length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(args.seed))].to(args.device)


def load_model(args: argparse.Namespace) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).train()


def loss_in_bf16(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return model(input_ids=tokens, labels=labels, use_cache=False).loss


def _widened(kernel: Any, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype == torch.bfloat16:
        return kernel.call_boxed(keys, left.float(), right.float()).bfloat16()
    return kernel.call_boxed(keys, left, right)


@contextlib.contextmanager
def quick_cpu_gemms() -> Iterator[None]:
    """bf16 GEMMs through float32, in which they are summed anyway. Some CPUs otherwise need minutes for a step."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        widened = functools.partial(_widened, torch.library.get_kernel("aten::mm", "CPU"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            library.impl("mm", widened, "CPU", with_keyset=True)
        yield


def parser_for(
    description: str | None, length: int | None, batch: int, takes_model: bool = True
) -> argparse.ArgumentParser:
    parser = tables.parser_for(description, required=True)
    if takes_model:
        parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    if length:
        parser.add_argument("--length", type=positive, default=length, help="tokens in a sequence")
    parser.add_argument("--batch", type=positive, default=batch, help="sequences in a step")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def run(
    parser: argparse.ArgumentParser,
    study: Callable[[argparse.Namespace], dict[str, Any]],
    markdown: Callable[[tables.Report], str],
    argv: Sequence[str],
) -> None:
    args = parser.parse_args(argv)

    def measure() -> tables.Report:
        settings = {name: value for name, value in vars(args).items() if name not in ("out", "render")}
        device = device_name(torch.empty(0, device=args.device).device)
        with quick_cpu_gemms():
            return {"device": device, "python": platform.python_version(), "settings": settings} | study(args)

    tables.publish(str(sys.modules[study.__module__].__file__), argv, args, measure, markdown)


def provenance(report: tables.Report) -> str:
    settings = report["settings"]
    unit = f"x {settings['length']} tokens" if "length" in settings else "examples"
    return (
        f"`{report['command']}` on the {report['device']}, with torch {report['torch']} and Python {report['python']}: "
        f"{settings['model']}, {settings['batch']} {unit} a step."
    )
