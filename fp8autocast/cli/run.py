"""`fp8autocast run`: a script, module or command, with FP8Callback added to each Trainer that it makes."""

from __future__ import annotations

import argparse
import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from ..errors import InputError
from ..recipe import RECIPES
from ..runner.runner import ALWAYS, IF_NEEDED
from .startup import sitecustomize

_SWITCHES = "fuse_loss", "unpad", "cuda_graphs", "keep_weights", "evaluate_in_fp8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", choices=RECIPES, help="default: delayed, or row-wise for preference and RL trainers")
    add("--recompute", choices=(IF_NEEDED, ALWAYS), help=f"default: {IF_NEEDED}")
    for name in _SWITCHES:
        add(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, help="as for FP8Callback")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("program", metavar="SCRIPT", help="a Python file, or a command such as trl")
    add("arguments", metavar="...", nargs=argparse.REMAINDER, help="its own arguments")


def _command(program: str, is_module: bool) -> list[str]:
    if is_module or (program.endswith(".py") and Path(program).is_file()):
        return [sys.executable, *["-m"] * is_module, program]
    if found := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        return [found]
    raise InputError(f"{program} is neither a Python file nor a command; check its path, or pass -m for a module.")


def run(args: argparse.Namespace) -> int:
    """Replaces this process, so that signals and the exit status are the program's own."""
    command = [*_command(args.program, args.is_module), *args.arguments]
    options = {name: vars(args)[name] for name in ("recipe", "recompute", *_SWITCHES) if vars(args)[name] is not None}
    sign = Path(tempfile.gettempdir(), f"fp8autocast-run-{secrets.token_hex(8)}")
    settings = json.dumps({"options": options, "first": os.getpid(), "sign": str(sign)})
    paths = os.pathsep.join(filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]))
    try:
        os.execve(command[0], command, os.environ | {sitecustomize.SETTINGS: settings, "PYTHONPATH": paths})
    except OSError as error:
        raise InputError(f"Cannot run {args.program}: {error.strerror}.") from None
