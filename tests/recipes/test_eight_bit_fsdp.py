"""torchao's 8-bit AdamW under FSDP2 and the FP8 all-gather, through the functions of recipes/train_fsdp.py."""

import argparse
import contextlib
import io
import re
import sys

import pytest
import torch

from tests.support.paths import ROOT
from tests.support.ranks import ON_CPU, ON_NCCL

pytest.importorskip("torchao")
pytest.importorskip("transformers")


def eight_bit_case(device, folder):
    sys.path.insert(0, str(ROOT / "recipes"))
    import train_fsdp

    def losses(optimizer, checkpoints=None, stop_at=None):
        sizes = {"width": 128, "layers": 1, "context": 16, "batch": 2, "steps": 6, "lr": 4e-3, "seed": 0}
        options = {"text": [ROOT / "LICENSE"], "encoding": None, "recipe": "delayed", "gather": "fp8", "compile": False}
        options |= {"optimizer": optimizer, "checkpoints": checkpoints, "stop_at": stop_at}
        with contextlib.redirect_stdout(io.StringIO()) as log:
            train_fsdp.train(argparse.Namespace(save_every=6, log_every=1, **sizes, **options), torch.device(device))
        return [float(loss) for loss in re.findall(r"loss (\S+)", log.getvalue())]

    with torch.compiler.set_stance("force_eager" if device == "cpu" else "default"):  # it compiles for each shape
        ours, plain = losses("adamw8bit"), losses("adamw")
        resumed = losses("adamw8bit", folder, stop_at=3) + losses("adamw8bit", folder)
    if torch.distributed.get_rank() == 0:
        assert ours != plain and ours == pytest.approx(plain, rel=0.02) and ours[5] < ours[0] - 0.5, (ours, plain)
        assert resumed == ours


@pytest.mark.parametrize("ranks", [ON_CPU, ON_NCCL])
def test_it_learns_as_adamw_does_and_resumes(ranks, tmp_path):
    ranks.run(eight_bit_case, tmp_path)
