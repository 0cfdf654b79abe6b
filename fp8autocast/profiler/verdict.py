"""`fp8autocast profile MODEL`: one job in bf16 and with `FP8Callback()`, and whether FP8 pays."""

from __future__ import annotations

import contextlib
import copy
import gc
import io
from typing import Any

import torch
import transformers

from ..conversion.summary import summary
from ..integrations.huggingface import FP8Callback
from ..text import one_line, printable, table
from .jobs import STEPS, Job, random_model, time_job
from .options import ProfileError
from .run import device_name

NOISE = 1.05  # a smaller ratio is no verdict
_COLUMNS = {"ms": "ms a step", "tokens_s": "tokens/s", "gib": "peak GiB", "held_gib": "reserved", "first_s": "first s"}


def _config(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, json and each config class have their own
        raise ProfileError(
            f"Cannot read the config of {name} ({one_line(error)}); pass a model's folder or hub name."
        ) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ProfileError(f"{name} is a {config.model_type}, which is no causal language model; use profile() on it.")
    return config


def _side(config: Any, job: Job, device: torch.device, callbacks: list[Any]) -> dict[str, Any]:
    """Empty if it does not fit."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(torch.OutOfMemoryError), contextlib.redirect_stdout(io.StringIO()):
        figures = time_job(model := random_model(copy.deepcopy(config), job, device), job, callbacks)
        return figures | ({"features": summary(model).features} if callbacks else {})
    return {}


def _verdict(bf16: dict[str, Any], fp8: dict[str, Any], device: torch.device) -> str:
    if not (bf16 and fp8):
        fits = "Only FP8 fits" if fp8 else "Only bf16 fits" if bf16 else "Neither fits"
        return f"{fits} in this GPU's memory. For the other figures, try --checkpoint, --lora or a smaller batch."
    if device.type != "cuda":
        return "The CPU only emulates FP8, so these times say nothing of its speed. Run this on the GPU."
    ratio = bf16["ms"] / fp8["ms"]
    if ratio >= NOISE:
        return f"Use FP8: it is {ratio:.2f} times as fast."
    return f"Stay in bf16: FP8 {'is no faster' if ratio > 1 / NOISE else f'takes {1 / ratio:.2f} times as long'}."


def compare(name: str, job: Job, device: torch.device, recipe: str) -> dict[str, Any]:
    """Only the model's config is read. Its weights are random, since their values do not change a step's time."""
    config = _config(name)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and job.longest > limit:
        raise ProfileError(f"tokens={job.longest} is more than the {limit} positions of {name}; pass fewer.")
    bf16, fp8 = (_side(config, job, device, callbacks) for callbacks in ([], [FP8Callback(recipe)]))
    report = {"model": name, "job": vars(job), "device": device_name(device), "bf16": bf16, "fp8": fp8}
    return report | {"verdict": _verdict(bf16, fp8, device)}


def text(report: dict[str, Any]) -> str:
    job, sides = Job(**report["job"]), {name: report[name] for name in ("bf16", "fp8") if report[name]}
    shown = [key for key in _COLUMNS if any(key in figures for figures in sides.values())]
    rows = [(name, *(f"{figures[key]:,.1f}" for key in shown)) for name, figures in sides.items()]
    lengths = f"{'' if job.median is None else 'up to '}{job.longest} tokens"
    parts = [
        f"{printable(report['model'])} on {report['device']}, {job.accumulation} x {job.batch} rows of {lengths}. "
        f"The Trainer ran {STEPS} steps, and then the same ones again, which were timed.",
        table(("", *map(_COLUMNS.get, shown)), rows, range(1, len(shown) + 1)),  # type: ignore[arg-type]
        "\n".join(printable(f"{name}: {how}") for name, how in report["fp8"].get("features", {}).items()),
        report["verdict"],
    ]
    return "\n\n".join(filter(None, parts))
