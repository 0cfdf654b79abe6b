"""Trains and exports a tiny model of every causal and vision-language family in transformers, and checks the results.

python benchmarks/families.py --out benchmarks/results/families.json
python benchmarks/families.py --render benchmarks/results/families.json    # the table in docs/models.md
python benchmarks/families.py --only MixtralForCausalLM --schemes rowwise
"""

from __future__ import annotations

import collections
import copy
import importlib.metadata
import json
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import family_training
import tables
import tiny_models
import torch
import transformers
from tiny_models import DisagreementError
from torch import Tensor
from tqdm import tqdm

import fp8autocast as fp8
from fp8autocast.conversion.selection import is_linear
from fp8autocast.nn.expert_forms import is_experts
from fp8autocast.tensor.encoding import SCHEMES

AGREES, REFUSED, UNCLEAR, FAILS, WRONG = "agrees", "refused", "unclear", "fails", "wrong"
TRAINING = "training"
IN_VLLM = Path(__file__).parent / "results/engines.json"  # which engines.py writes
WEIGHT_ERROR = 0.04  # rounding to E4M3 gives 0.027
LOGIT_ERROR = 0.25  # of the median token; rounding gives under 0.1, and a misplaced matrix or scale about 1


def short(error: BaseException) -> str:
    return " ".join(re.sub(r"\S*/tmp\w+\S*", "the folder", str(error)).split())[:300]


def error_of(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def _token_error(found: Tensor, expected: Tensor) -> float:
    """The median, since rounding may send a token to another expert."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median())


def _weights_in_transformers(model: Any) -> dict[str, Tensor]:
    state = model.state_dict()
    weights = {name: one.float() * state.get(f"{name}_scale", 1) for name, one in state.items()}
    for name, module in model.named_modules():
        if type(module).__name__ == "SequentialLlama4TextExperts":
            gate, up, down = (
                torch.stack([weights[f"{name}.{at}.{part}_proj.weight"].T for at in range(len(module))])
                for part in ("gate", "up", "down")
            )
            weights |= {f"{name}.gate_up_proj": torch.cat([gate, up], 2), f"{name}.down_proj": down}
    return weights


def _compare(model: Any, exact: Tensor | None, folder: str) -> dict[str, Any]:
    ours = fp8.load(folder)
    theirs, info = type(model).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if problems := {kind: sorted(map(str, names))[:2] for kind, names in info.items() if names}:
        raise DisagreementError(f"transformers reports {problems}")
    their_weights = _weights_in_transformers(theirs)
    for name, original in model.state_dict().items():
        path, _, attribute = name.rpartition(".")
        weight = getattr(ours.get_submodule(path), attribute).float().clone().nan_to_num()
        if not error_of(weight, original.float().nan_to_num()) < WEIGHT_ERROR:
            raise DisagreementError(f"load gives another {name}")
        if not error_of(their_weights[name].nan_to_num(), weight) < 1e-6:
            raise DisagreementError(f"transformers gives another {name}")
    if exact is None:
        return {}
    logits = tiny_models.logits(ours)
    errors = {
        "to_exact": _token_error(logits, exact),
        "to_transformers": _token_error(tiny_models.logits(theirs), logits),
    }
    if errors["to_transformers"] < LOGIT_ERROR <= errors["to_exact"]:
        matrices = [name for name, one in model.named_parameters() if one.dim() > 1]
        noise = _token_error(tiny_models.logits(family_training.with_noise(model, matrices, 0)), exact)
        if noise > LOGIT_ERROR / 2:  # so sensitive that a fault would not show
            return {"outcome": UNCLEAR, "under_noise": round(noise, 3)}
    if not max(errors.values()) < LOGIT_ERROR:
        raise DisagreementError(f"the logits differ: {errors}")
    return {name: round(error, 3) for name, error in errors.items()}


def export(model: Any, scheme: str, folder: str | Path, **options: Any) -> Any:
    if scheme == "static":
        model = fp8.calibrate(
            copy.deepcopy(model), [None], forward=lambda one, _: tiny_models.logits(one), progress=False
        )
    return fp8.export(model, folder, scheme, **options)


def _experts_kept(model: Any, kept: dict[str, str]) -> dict[str, bool]:
    """Empty for a model without experts. Those of a form that the package does not know are kept too."""
    stacks = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    in_fp8 = [
        f"{name}." for name, one in model.named_modules() if (is_experts(one) or is_linear(one)) and name not in kept
    ]
    return (
        {"experts_kept": not all(any(one.startswith(f"{stack}.") for one in in_fp8) for stack in stacks)}
        if stacks
        else {}
    )


def check(model: Any, exact: Tensor | None, scheme: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            count = export(model, scheme, folder)
        except fp8.FP8Error as refusal:
            return {"outcome": REFUSED, "why": short(refusal)}
        except Exception as error:
            return {"outcome": WRONG, "why": f"export raised {type(error).__name__}: {short(error)}"}
        kept = _experts_kept(model, count.kept)
        try:
            return {"outcome": AGREES, "layers": int(count), **kept, **_compare(model, exact, folder)}
        except Exception as error:
            return {"outcome": WRONG, "why": f"{type(error).__name__}: {short(error)}"}


def check_training(model: Any) -> dict[str, Any] | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = family_training.trains(model)
        except fp8.FP8Error as refusal:
            return {"outcome": REFUSED, "why": short(refusal)}
        except Exception as error:
            return {"outcome": WRONG, "why": f"{type(error).__name__}: {short(error)}"}
    return result and {"outcome": UNCLEAR if "worst_under_noise" in result else AGREES, **result}


def sweep_family(name: str, schemes: Sequence[str]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model, exact = tiny_models.tiny(name)
    except Exception as error:
        return {"not_built": short(error)}
    # A model that needs more than text to run cannot be calibrated here.
    row = {scheme: check(model, exact, scheme) for scheme in schemes if scheme != "static" or exact is not None}
    return row | ({TRAINING: training} if (training := check_training(model)) else {})


def _training_cells(training: dict[str, Any] | None) -> list[str]:
    if training is None:
        return ["not run", ""]
    if training["outcome"] != AGREES:
        return [training["outcome"], ", ".join(training.get("fused", ()))]
    return ["yes" if training["layers"] else "no FP8 layer", ", ".join(training["fused"])]


def _export_cell(row: dict[str, Any], schemes: Sequence[str]) -> str:
    agreeing = [scheme for scheme in schemes if scheme in row and row[scheme]["outcome"] == AGREES]
    experts = "; experts not in FP8" if any(row[scheme].get("experts_kept") for scheme in agreeing[:1]) else ""
    return ("all" if agreeing == list(schemes) else ", ".join(agreeing) or "none") + experts


def _vllm_cell(row: dict[str, Any] | None, schemes: Sequence[str]) -> str:
    if row is None or "no_control" in row:
        return "" if row is None else "no verdict"
    return _export_cell(row, schemes)


def _counts(label: str, rows: Iterable[dict[str, Any]], key: str) -> list[str]:
    outcomes = collections.Counter(row[key]["outcome"] for row in rows if key in row)
    share = f"{outcomes[AGREES]} ({outcomes[AGREES] / outcomes.total():.0%})"
    return [label, str(outcomes.total()), share, *(str(outcomes[one]) for one in (REFUSED, UNCLEAR, FAILS, WRONG))]


def _label(name: str, kind: str) -> str:
    family = re.sub(r"(For(CausalLM|ConditionalGeneration)|LMHeadModel)$", "", name)
    return family if kind == "causal" else f"{family} (vision)"


def markdown(report: dict[str, Any]) -> str:
    built = {name: row for name, row in report["families"].items() if "not_built" not in row}
    schemes, engine = report["schemes"], json.loads(IN_VLLM.read_bytes())
    counts = [_counts(TRAINING, built.values(), TRAINING)]
    counts += [_counts(f"{one} export", built.values(), one) for one in schemes]
    counts += [_counts(f"{one} export in vLLM", engine["families"].values(), one) for one in schemes]
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, row in built.items():
        cells = (
            *_training_cells(row.get(TRAINING)),
            _export_cell(row, schemes),
            _vllm_cell(engine["families"].get(name), schemes),
        )
        groups.setdefault(cells, []).append(_label(name, row["kind"]))
    alike = [
        [", ".join(sorted(names, key=str.lower)), *cells]
        for cells, names in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return "\n\n".join(
        [
            f"`python benchmarks/families.py` on the CPU, with {versions}. Of {len(report['families'])} classes, "
            f"{len(built)} could be built at a tiny size. `python benchmarks/engines.py` ran vLLM "
            f"{engine['versions']['vllm']} on the {len(engine['families'])} classes that it has too.",
            tables.table(["", "Tried", "Agree", "Refused", "Unclear", "Fails", "Wrong"], counts),
            tables.table(["Families", "Train", "Fused", "Export", "In vLLM"], alike, 5),
        ]
    )


def save(path: Path, rows: dict[str, Any], schemes: Sequence[str], packages: Sequence[str]) -> None:
    """With one line for each family."""
    versions = {name: importlib.metadata.version(name) for name in packages}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    head = json.dumps({"versions": versions, "schemes": schemes})[:-1]
    path.write_text(f'{head}, "families": {{\n{lines}\n}}}}\n', encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser, kinds = tables.parser_for(__doc__), tiny_models.families()
    parser.add_argument("--only", nargs="+", choices=kinds, metavar="CLASS", help="the other rows of --out stay")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    args = parser.parse_args(argv)
    if args.render:
        return print(markdown(tables.read(args.render, markdown)))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    rows = tables.read(args.out, markdown)["families"] if args.only and args.out and args.out.exists() else {}
    for name in tqdm(args.only or kinds, unit="family", disable=None):
        rows[name] = {"kind": kinds[name], **sweep_family(name, args.schemes)}
        tqdm.write(f"{name}: {json.dumps(rows[name])}")
        if args.out:
            save(
                args.out,
                {one: rows[one] for one in kinds if one in rows},
                args.schemes,
                ("torch", "transformers", "compressed-tensors"),
            )
    return None


if __name__ == "__main__":
    main()
