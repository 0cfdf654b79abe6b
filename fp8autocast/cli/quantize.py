"""`fp8autocast quantize`: from a Hugging Face model, and perhaps some text, to an FP8 checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..calibration import calibrate, rank_sensitivity, round_weights
from ..calibration.corpus import first_tokens, read_pieces
from ..calibration.observers import MAX, OBSERVERS
from ..checkpoints import load
from ..checkpoints.adapters import Merged
from ..checkpoints.contents import Contents
from ..checkpoints.exporting import MAX_SHARD_BYTES, ModelWeights, cache_scales, contents_of
from ..checkpoints.folder import require_vacant
from ..checkpoints.layout import CheckpointError
from ..checkpoints.shards import Shards, weight_files
from ..checkpoints.source import Origin, Source, StoredWeights, fetch, read_config
from ..checkpoints.writing import Weights, write
from ..errors import HardwareError
from ..hardware import is_fp8_available
from ..inference.choice import LayerName
from ..inference.plan import CalibrationError
from ..inference.quantize import LayerCount
from ..kernels import extension
from ..nn.layers import is_pretrained
from ..tensor.encoding import BLOCKWISE, ROWWISE, SCHEMES, STATIC
from ..text import library, one_line, printable, some, table
from .arguments import between

FEWEST_TOKENS, MOST_TOKENS = 64, 10_000_000
HELD_OUT = 4  # the last quarter of the tokens
Figure = tuple[str, str, float, float]  # a label, a format, and the values before and after


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model or an adapter: a hub name or a local folder, with safetensors weights")
    add("--text", metavar="DATA", type=Path, help="a file or a hub data set, to calibrate and to measure perplexity")
    add("--out", metavar="FOLDER", required=True, help="a new or empty folder")
    add("--field", metavar="NAME", help="the field or column that holds the text or the chat (default: as found)")
    add("--encoding", metavar="NAME", help="of that file (default: as found)")
    add("--scheme", choices=SCHEMES, help="default: static with --text, otherwise rowwise")
    add("--observer", choices=OBSERVERS, default=MAX, help="how static input scales are chosen (default: max)")
    add("--tokens", type=between(int, FEWEST_TOKENS, MOST_TOKENS), default=16384,
        help="how many to read; the last quarter is held out (default: 16384)")  # fmt: skip
    add("--length", type=between(int, 8, MOST_TOKENS), default=512, help="tokens in one sequence (default: 512)")
    add("--skip", metavar="PATTERN", action="append", default=[], help="layers to leave alone; repeatable")
    add("--blocks-only", action="store_true", help="leave the layers outside the numbered blocks alone")
    add("--keep", metavar="SHARE", type=between(float, 0, 1), default=0.0,
        help="leave the most sensitive layers alone, up to this share of the weights, such as 0.15")  # fmt: skip
    add("--round-weights", action="store_true", help="round the weights so that their errors cancel on the text")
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


@contextlib.contextmanager
def _opening(name: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot quantise {name}: {error}") from error


def _tokenizer(origin: Origin) -> Any:
    """The adapter's, if it has one."""
    kind = library("transformers", "--text", CheckpointError).AutoTokenizer
    folder = next(
        (folder for folder in origin.folders[::-1] if (folder / "tokenizer_config.json").exists()), origin.base
    )
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers has its own
        raise CheckpointError(f"AutoTokenizer cannot open it ({one_line(error, 400)}).") from error
    # Where its files are missing, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError("it has no tokenizer files; save them there with tokenizer.save_pretrained.")
    return tokenizer


def _tokens(args: argparse.Namespace, tokenizer: Any) -> list[int]:
    def tokenize(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    tokens = first_tokens(read_pieces(args.text, args.field, args.encoding, tokenizer), tokenize, args.tokens)
    if len(tokens) < FEWEST_TOKENS:
        found = f"is too short: it has {len(tokens)} tokens" if tokens else "is empty"
        raise CalibrationError(
            f"{args.text} {found}. It needs {FEWEST_TOKENS} tokens at least, and thousands are better."
        )
    return tokens


def _sequences(tokens: list[int], length: int, tokenizer: Any, model: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Those to calibrate on, and those held out."""
    if not is_pretrained(model) or not model.can_generate() or model.config.is_encoder_decoder:
        raise CheckpointError(
            f"--text serves causal language models, and this is a {type(model).__name__}; drop it, or use Python."
        )
    settings = model.config.get_text_config()
    if max(tokens) >= getattr(settings, "vocab_size", sys.maxsize):
        raise CheckpointError(f"The tokenizer gives token {max(tokens)}, but the model has {settings.vocab_size}.")
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = min(length, getattr(settings, "max_position_embeddings", None) or length) - len(start)

    def cut(part: list[int]) -> list[Tensor]:
        pieces = [part[at : at + step] for at in range(0, len(part) - 1, step)]
        return [
            torch.tensor([piece if piece[:1] == start else start + piece]) for piece in pieces
        ]  # a chat has its own start

    split = len(tokens) - len(tokens) // HELD_OUT
    return cut(tokens[:split]), cut(tokens[split:])


def perplexity(model: Any, sequences: list[Tensor]) -> float:
    total = torch.zeros((), dtype=torch.float64)
    with torch.no_grad():
        for ids in sequences:
            logits = model(input_ids=ids.to(model.device), use_cache=False).logits[0, :-1].float()
            total += F.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="sum").cpu()
    return (total / sum(ids.shape[1] - 1 for ids in sequences)).exp().item()


@contextlib.contextmanager
def _at_full_speed(model: Any) -> Iterator[None]:
    """Most CPUs run 16-bit GEMMs many times slower than float32 ones. The round trip is exact."""
    dtypes = {parameter: parameter.dtype for parameter in model.parameters()} if model.device.type == "cpu" else {}
    for parameter in dtypes:
        parameter.data = parameter.data.float()
    yield
    for parameter, dtype in dtypes.items():
        parameter.data = parameter.data.to(dtype)


def _megabytes(shards: Shards) -> float:
    return sum(spec.nbytes for spec in shards.specs.values()) / 1e6


def _perplexity_of(model: Any, held_out: list[Tensor]) -> float:
    with _at_full_speed(model):
        return perplexity(model, held_out)


def _write(
    args: argparse.Namespace, source: Source, contents: Contents, weights: Weights, cached: dict[str, Tensor]
) -> LayerCount:
    contents.config |= source.code
    return write(
        require_vacant(args.out),
        contents,
        weights,
        source.files.copy_to,
        max_shard_bytes=MAX_SHARD_BYTES,
        cache_scales=cached,
        unused=(source.shards, source.unused),
    )


def _from_memory(args: argparse.Namespace, source: Source, model: Any, sequences: list[Tensor]) -> LayerCount:
    skip, batches, merged = list(args.skip), [{"input_ids": ids} for ids in sequences], Merged(model)
    with _at_full_speed(model) if batches else contextlib.nullcontext():
        if args.scheme == STATIC or args.kv_cache:
            calibrate(model, batches, observer=args.observer, kv_cache=args.kv_cache)
        if args.keep:
            skip += rank_sensitivity(model, batches, args.scheme, skip=skip).worst(args.keep)
        if args.round_weights:
            kept = contents_of(merged, args.scheme, skip, None, args.blocks_only).choice.kept
            round_weights(model, batches, args.scheme, skip=[*map(LayerName, kept)])
    contents = contents_of(merged, args.scheme, skip, None, args.blocks_only)
    cached = cache_scales(contents, merged) if args.kv_cache else {}
    return _write(args, source, contents, ModelWeights(contents, merged), cached)


def _check_options(args: argparse.Namespace) -> None:
    args.scheme = args.scheme or (ROWWISE if args.text is None else STATIC)
    needs = {"--scheme static": args.scheme == STATIC, "--keep": args.keep, "--kv-cache": args.kv_cache}
    needs |= {"--field": args.field, "--encoding": args.encoding, "--observer": args.observer != MAX}
    needs |= {"--round-weights": args.round_weights}
    if args.text is None and (option := next((name for name, given in needs.items() if given), None)):
        raise CalibrationError(f"{option} needs text; pass --text DATA, or drop it.")
    if args.kv_cache and args.scheme == BLOCKWISE:
        raise CheckpointError(
            "The layout for blocks has no KV-cache scales; drop --kv-cache, or pass --scheme rowwise."
        )


def _print(args: argparse.Namespace, source: Source, count: LayerCount, figures: list[Figure]) -> None:
    print(f"Wrote {printable(args.out)}: {count} layers in FP8 ({args.scheme}), {len(count.kept)} kept.")
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in count.kept.items():
        names_by_reason.setdefault(reason, []).append(name)
    print(table(("why", "kept"), [(reason, some(names)) for reason, names in names_by_reason.items()]), end="\n\n")
    if source.origin.adapter is not None:
        print("The adapter is merged into the weights.\n")
    if source.files.left_out:
        print(f"Left out, as other forms of the weights or as training state: {some(source.files.left_out)}.\n")
    if source.unused:
        print(f"Copied as they are, since the architecture has no place for them: {some(source.unused)}.\n")
    rows = [(label, f"{old:{form}}", f"{new:{form}}", f"{new / old - 1:+.2%}") for label, form, old, new in figures]
    print(table(("", "before", "after", "change"), rows, right=(1, 2, 3)))


def run(args: argparse.Namespace) -> int:
    # The quick checks come before the weights are fetched.
    require_vacant(args.out)
    _check_options(args)
    device = _device(args.device)
    with _opening(args.model):
        read_config((origin := fetch(args.model, weights=False)).base)
        tokenizer = None if args.text is None else _tokenizer(origin)
        tokens = [] if args.text is None else _tokens(args, tokenizer)
        source = Source(fetch(args.model, weights=True))
    contents, figures = contents_of(Merged(source.model), args.scheme, args.skip, None, args.blocks_only), []
    if args.text is None and origin.adapter is None:
        count = _write(args, source, contents, StoredWeights(source, contents, device), {})
    elif args.text is None:
        with _opening(args.model):
            model = source.in_memory()
        count = _from_memory(args, source, model, [])
    else:
        batches, held_out = _sequences(tokens, args.length, tokenizer, source.model)
        with _opening(args.model):
            model = source.in_memory().to(device)
        before, count = _perplexity_of(model, held_out), _from_memory(args, source, model, batches)
        del model
        gc.collect()
        label = f"perplexity ({sum(ids.shape[1] for ids in held_out)} held-out tokens)"
        figures.append((label, ".3f", before, _perplexity_of(load(args.out, device=device), held_out)))
    sizes = _megabytes(source.shards), _megabytes(Shards(weight_files(Path(args.out), {})))
    _print(args, source, count, [("size (MB)", ".1f", *sizes), *figures])
    return 0
