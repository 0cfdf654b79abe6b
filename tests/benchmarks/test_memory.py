import importlib

import pytest
import torch

pytest.importorskip("peft")
pytest.importorskip("torchao")
memory = importlib.import_module("memory")


@pytest.mark.parametrize("waste", [-30, 0, 1, 45])
def test_the_largest_is_one_that_fits_when_the_next_does_not(waste):
    tried = []

    def attempt(layers):
        tried.append(layers)
        return {"layers": layers, "peak bytes": 100 + 10 * layers} if 100 + 10 * layers + waste <= 600 else None

    assert memory.largest(attempt, 600)["layers"] == (500 - waste) // 10 and len(tried) <= 9


def test_bytes_for_each_weight_are_what_the_formats_say():
    shape = memory.Shape(256, 64)
    assert memory.bytes_per_weight(shape, torch.optim.AdamW, dtype=torch.float32) == pytest.approx(4 * 4, rel=0.01)
    assert memory.bytes_per_weight(shape, memory.eight_bit) == pytest.approx(2 + 2 + 2 * (1 + 4 / 256), rel=0.01)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_small_model_trains(lora):
    with torch.compiler.set_stance("force_eager"):
        result = memory.train(memory.Shape(64, 32), 2, lora, 16, 1, "cpu")
    assert result["weights"] == 2 * 32 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 224)
