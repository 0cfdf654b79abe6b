import json
import math

import pytest

pytest.importorskip("accelerate")
import real_text


def test_the_packed_run_learns_as_the_padded_one_does(tmp_path, device, capsys):
    sizes = "--steps=20 --batch=4 --length=48 --held-out=16 --layers=1 --heads=1 --seeds=2"
    real_text.main([f"--device={device.type}", f"--out={tmp_path / 'out.json'}", *sizes.split()])
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    padded, packed = ([row["loss"] for row in runs[name]] for name in ("bf16", "fp8"))
    assert packed != padded and packed == pytest.approx(padded, rel=0.01) and max(packed) < 0.9 * math.log(256)
    on = "`fuse_loss`, `unpad`" + ", `cuda_graphs`" * (device.type == "cuda")
    assert f"| `FP8Callback()` | {on} |" in capsys.readouterr().out
