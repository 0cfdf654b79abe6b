"""Python imports this as it starts, in each process under `fp8autocast run`, launchers' children included.

It imports nothing heavy itself, since scripts set variables and patch libraries before they import torch.
"""

from __future__ import annotations

import atexit
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

SETTINGS = (
    "FP8AUTOCAST_RUN"  # JSON: the callback's `options`, the `first` process, and a `sign` file that a Trainer makes
)


def _add_callback_to(trainer: Any, settings: dict[str, Any]) -> None:
    import inspect

    original = trainer.__init__

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        from fp8autocast.integrations.huggingface import FP8Callback

        call = inspect.signature(original).bind(*args, **kwargs)
        callbacks = list(call.arguments.get("callbacks") or ())
        if not any(callback is FP8Callback or isinstance(callback, FP8Callback) for callback in callbacks):
            call.arguments["callbacks"] = [*callbacks, FP8Callback(**settings["options"])]
        Path(settings["sign"]).touch()
        original(*call.args, **call.kwargs)

    trainer.__init__ = __init__


class _TrainerFinder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "transformers.trainer":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            load(module)
            _add_callback_to(module.Trainer, self.settings)

        spec.loader.exec_module = exec_module
        return spec


def _say_if_no_trainer(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["first"]:
        return
    if not Path(settings["sign"]).exists():
        print("fp8autocast: no Hugging Face Trainer was made, so nothing was changed to FP8.", file=sys.stderr)
    Path(settings["sign"]).unlink(missing_ok=True)


def _run_hidden_namesake() -> None:
    others = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if SETTINGS in os.environ:
        sys.meta_path.insert(0, finder := _TrainerFinder(json.loads(os.environ[SETTINGS])))
        atexit.register(_say_if_no_trainer, finder.settings)
    _run_hidden_namesake()
