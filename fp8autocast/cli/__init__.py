"""The `fp8autocast` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import FP8Error
from ..text import printable

COMMANDS = {
    "doctor": "show versions, the device and the back end, and run a self-check",
    "profile": "time a model's fine-tuning in bf16 and FP8, or a workload kernel by kernel",
    "quantize": "calibrate a Hugging Face model and export an FP8 checkpoint",
    "report": "show the health of saved scaling state",
    "run": "run a script or a command with FP8Callback added to each Trainer that it makes",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="fp8autocast", description="FP8 training and inference for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except FP8Error as error:
        print(f"fp8autocast: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`; the last flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
