"""`fp8autocast quantize`: from a Hugging Face causal language model and some text to an FP8 checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..calibration import calibrate, rank_sensitivity
from ..calibration.corpus import first_tokens, read_pieces
from ..calibration.observers import MAX, OBSERVERS
from ..checkpoints import export, huggingface, load
from ..checkpoints.folder import require_vacant
from ..checkpoints.layout import CheckpointError, plain_tensors
from ..errors import HardwareError
from ..hardware import is_fp8_available
from ..inference.encoding import ROWWISE, SCHEMES, STATIC
from ..inference.plan import CalibrationError, make_plan
from ..inference.quantize import LayerCount
from ..kernels import extension
from ..text import printable, some, table

FEWEST_TOKENS, MOST_TOKENS = 64, 10_000_000
HELD_OUT = 4  # the last quarter of the tokens


def _between(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return kind(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a local folder, with safetensors weights")
    add("--text", metavar="FILE", type=Path, required=True, help="plain text or JSON Lines")
    add("--out", metavar="FOLDER", required=True, help="a new or empty folder")
    add("--field", metavar="NAME", help="the field of JSON Lines that holds the text (default: text)")
    add("--scheme", choices=SCHEMES, default=STATIC, help="default: static")
    add("--observer", choices=OBSERVERS, default=MAX, help="how static input scales are chosen (default: max)")
    add("--tokens", type=_between(int, FEWEST_TOKENS, MOST_TOKENS), default=16384,
        help="how many to read; the last quarter is held out (default: 16384)")  # fmt: skip
    add("--length", type=_between(int, 8, MOST_TOKENS), default=512, help="tokens in one sequence (default: 512)")
    add("--skip", metavar="PATTERN", action="append", default=[], help="layers to leave alone; repeatable")
    add("--keep", metavar="SHARE", type=_between(float, 0, 1), default=0.0,
        help="leave the most sensitive layers alone, up to this share of the weights, such as 0.15")  # fmt: skip
    add("--kv-cache", action="store_true", help="add scales for an FP8 KV cache")
    add("--device", help="default: cuda if it has FP8, otherwise cpu")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if is_fp8_available()[0] else "cpu"))
    except RuntimeError:
        raise HardwareError(f"--device {name} is not a device; pass cpu, cuda or cuda:N.") from None
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise HardwareError(f"{is_fp8_available(device)[1]}. Pass --device cpu.")
    extension.backend(device)
    return device


def _pretrained(kind: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CheckpointError("This command needs transformers; run `pip install 'fp8autocast[hf]'`.") from error
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub client, tokenizers and safetensors each have their own
        raise CheckpointError(
            f"{kind} cannot open {name} ({' '.join(str(error).split())[:400]}). "
            "It must be a causal language model with a tokenizer and safetensors weights, and need no remote code."
        ) from error


def _config(name: str) -> Any:
    config = _pretrained("AutoConfig", name)
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{name} is already quantised; start from the unquantised original.")
    config._attn_implementation = config._experts_implementation = None  # these can name code on the hub
    return config


def _tokenizer(name: str) -> Any:
    tokenizer = _pretrained("AutoTokenizer", name)
    # Where its files are missing, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(f"{name} has no tokenizer files; save them there with tokenizer.save_pretrained.")
    return tokenizer


def _model(name: str, config: Any) -> Any:
    model, info = _pretrained(
        "AutoModelForCausalLM", name, config=config, use_safetensors=True, output_loading_info=True
    )
    if info["missing_keys"]:
        raise CheckpointError(f"{name} has no weights for {some(sorted(info['missing_keys']))}; they would be random.")
    return model


def _sequences(args: argparse.Namespace, tokenizer: Any, config: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Those to calibrate on, and those held out."""

    def tokenize(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    tokens = first_tokens(read_pieces(args.text, args.field), tokenize, args.tokens)
    if len(tokens) < FEWEST_TOKENS:
        found = f"is too short: it has {len(tokens)} tokens" if tokens else "is empty"
        raise CalibrationError(
            f"{args.text} {found}. It needs {FEWEST_TOKENS} tokens at least, and thousands are better."
        )
    settings = config.get_text_config()
    if max(tokens) >= getattr(settings, "vocab_size", sys.maxsize):
        raise CheckpointError(f"The tokenizer gives token {max(tokens)}, but the model has {settings.vocab_size}.")
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = min(args.length, getattr(settings, "max_position_embeddings", None) or args.length) - len(start)

    def cut(part: list[int]) -> list[Tensor]:
        return [torch.tensor([start + part[at : at + step]]) for at in range(0, len(part) - 1, step)]

    split = len(tokens) - len(tokens) // HELD_OUT
    return cut(tokens[:split]), cut(tokens[split:])


def perplexity(model: Any, sequences: list[Tensor]) -> float:
    total = torch.zeros((), dtype=torch.float64)
    with torch.no_grad():
        for ids in sequences:
            logits = model(ids.to(model.device), use_cache=False).logits[0, :-1].float()
            total += F.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="sum").cpu()
    return (total / sum(ids.shape[1] - 1 for ids in sequences)).exp().item()


@contextlib.contextmanager
def _at_full_speed(model: Any) -> Iterator[None]:
    """Most CPUs run 16-bit products many times slower than float32 ones. The round trip is exact."""
    dtypes = {parameter: parameter.dtype for parameter in model.parameters()} if model.device.type == "cpu" else {}
    for parameter in dtypes:
        parameter.data = parameter.data.float()
    yield
    for parameter, dtype in dtypes.items():
        parameter.data = parameter.data.to(dtype)


def _megabytes(model: nn.Module) -> float:
    return sum(tied.tensor.nbytes for tied in plain_tensors(model, ())) / 1e6


def _quantize(args: argparse.Namespace, model: Any, tokenizer: Any, batches: list[Tensor]) -> LayerCount:
    skip = list(args.skip)
    with _at_full_speed(model):
        if args.scheme == STATIC or args.kv_cache:
            calibrate(model, batches, observer=args.observer, kv_cache=args.kv_cache)
        if args.keep:
            skip += rank_sensitivity(model, batches, args.scheme, skip=skip).worst(args.keep)
    return export(model, args.out, args.scheme, skip=skip, kv_cache=args.kv_cache, tokenizer=tokenizer)


def _measure(model: Any, held_out: list[Tensor]) -> tuple[float, float]:
    size = _megabytes(model)
    with _at_full_speed(model):
        return size, perplexity(model, held_out)


def run(args: argparse.Namespace) -> int:
    # The quick checks come before the weights are fetched.
    require_vacant(args.out)
    device = _device(args.device)
    config, tokenizer = _config(args.model), _tokenizer(args.model)
    batches, held_out = _sequences(args, tokenizer, config)
    model = _model(args.model, config).to(device)
    huggingface.require_expressible(model, make_plan(model, ROWWISE, args.skip, for_engines=True))
    before, count = _measure(model, held_out), _quantize(args, model, tokenizer, batches)
    del model
    gc.collect()
    after = _measure(load(args.out, device=device), held_out)

    print(f"Wrote {printable(args.out)}: {count} layers in FP8 ({args.scheme}), {len(count.kept)} kept.")
    print(table(("kept", "why"), count.kept.items()), end="\n\n")
    tokens = sum(ids.shape[1] for ids in held_out)
    rows = [
        (label, f"{old:.{digits}f}", f"{new:.{digits}f}", f"{new / old - 1:+.2%}")
        for label, old, new, digits in zip(
            ("size (MB)", f"perplexity ({tokens} held-out tokens)"), before, after, (1, 3), strict=True
        )
    ]
    print(table(("", "before", "after", "change"), rows, right=(1, 2, 3)))
    return 0
