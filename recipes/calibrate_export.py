"""Calibrates a Hugging Face language model, exports it in FP8, loads the export and compares perplexities.

    python recipes/calibrate_export.py --out smol-fp8
    python recipes/calibrate_export.py --out smol-fp8 --scheme rowwise --keep 0 0.05 0.15

With several values of --keep it prints the curve, and exports the last.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8autocast as fp8
from fp8autocast.calibration.corpus import first_tokens, read_pieces


@torch.no_grad()
def perplexity(model: torch.nn.Module, sequences: list[torch.Tensor]) -> float:
    return torch.stack([model(ids, labels=ids).loss for ids in sequences]).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--text", type=Path, help="a file or a data set; default: Python's language reference, from pydoc"
    )
    parser.add_argument("--out", required=True)
    parser.add_argument("--scheme", choices=["static", "rowwise", "blockwise"], default="static")
    parser.add_argument("--keep", type=float, nargs="+", default=[0.15], help="share of weights left unquantised")
    parser.add_argument("--round-weights", action="store_true", help="so that their errors cancel")
    parser.add_argument("--calibration", type=int, default=8, help="sequences to calibrate on")
    parser.add_argument("--held-out", type=int, default=16, help="sequences to measure perplexity on")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    # Most CPUs are far faster in float32. An export keeps the model's type for all that stays unquantised.
    device, dtype = ("cuda", torch.bfloat16) if fp8.is_fp8_available()[0] else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_safetensors=True).to(device)

    needed = (args.calibration + args.held_out) * args.length
    pieces = read_pieces(args.text, tokenizer=tokenizer) if args.text else (one + "\n\n" for one in topics.values())
    try:
        ids = first_tokens(pieces, lambda text: tokenizer(text, verbose=False).input_ids, needed)
    except fp8.CalibrationError as error:
        parser.error(str(error))
    if len(ids) < needed:
        parser.error(f"the text has {len(ids)} tokens; these options need {needed}")
    sequences = list(torch.tensor([ids], device=device).split(args.length, 1))
    batches, held_out = sequences[: args.calibration], sequences[args.calibration :]
    baseline = perplexity(model, held_out)

    fp8.calibrate(model, batches)
    ranking = fp8.rank_sensitivity(model, batches, args.scheme)
    print(*str(ranking).splitlines()[:6], f"\nperplexity unquantised: {baseline:.3f}", sep="\n")

    def show(share: float, quantized: torch.nn.Module) -> None:
        result = perplexity(quantized, held_out)
        print(f"{args.scheme}, {share:.0%} of weights kept: {result:.3f} ({result / baseline - 1:+.2%})", flush=True)

    def prepared(share: float, original: torch.nn.Module) -> torch.nn.Module:
        if args.round_weights:
            fp8.round_weights(original, batches, args.scheme, skip=ranking.worst(share))
        return original

    for share in args.keep[:-1]:
        trial = prepared(share, copy.deepcopy(model))
        fp8.quantize_model_fp8(trial, args.scheme, skip=ranking.worst(share))
        show(share, trial)

    prepared(args.keep[-1], model)
    fp8.export(model, args.out, args.scheme, skip=ranking.worst(args.keep[-1]), tokenizer=tokenizer)
    show(args.keep[-1], fp8.load(args.out, device=device))


if __name__ == "__main__":
    main()
