"""Exports written by release 0.1.0, which every later release must open; and the same with seeded damage."""

import collections
import json
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.checkpoints.layout import CheckpointError, checksum
from tests.support.language_models import SCHEMES
from tests.support.paths import FIXTURES
from tests.support.zoo import error

pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
EXPORTS = FIXTURES / "export_0.1.0"
WILD = [
    None,
    -1,
    0,
    3,
    2**31,
    10**12,
    2**70,
    1.5,
    "",
    "F64",
    "../model.safetensors",
    [],
    [2**40, 2**40],
    [[]],
    {},
    True,
]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_first_releases_exports_compute_what_transformers_did(scheme, device):
    expected = safetensors.load_file(EXPORTS / "expected.safetensors")
    logits = fp8.load(EXPORTS / scheme, device=device).float()(expected["input_ids"].to(device)).logits
    assert error(logits.cpu(), expected[scheme]) < (0.02 if device.type == "cpu" else 0.04)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (0.0, "finite and positive"),
        (-1.0, "finite and positive"),
        (torch.nan, "finite and positive"),
        (None, "checksum"),
    ],
)
def test_a_scale_that_would_give_garbage_is_refused(scale, message, tmp_path):
    folder, name = shutil.copytree(EXPORTS / "static", tmp_path / "copy"), "model.layers.0.mlp.down_proj.input_scale"
    tensors, manifest = (
        safetensors.load((folder / "model.safetensors").read_bytes()),
        json.loads((folder / "fp8autocast.json").read_text()),
    )
    tensors[name] = tensors[name].reciprocal() if scale is None else torch.tensor([scale])
    manifest["checksums"] |= {} if scale is None else {name: checksum(tensors[name])}
    safetensors.save_file(tensors, folder / "model.safetensors")
    (folder / "fp8autocast.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        fp8.load(folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("fp8autocast.json", '"format_version": 1', '"format_version": 2', "upgrade"),
        ("config.json", '"compressed-tensors"', '"fp8"', "quant_method"),
        ("config.json", '"lm_head"', '"other"', "ignore"),
        ("config.json", '"num_hidden_layers": 1', '"num_hidden_layers": 1000000000', "num_hidden_layers"),
        ("model.safetensors.index.json", '"model-00001', '"../model-00001', "not a .safetensors file in the folder"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_edits_are_named(file, old, new, message, tmp_path):
    path = shutil.copytree(EXPORTS / "rowwise", tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=message):
        fp8.load(path.parent)


def with_a_wild_value(tree, rng):
    if not isinstance(tree, (dict, list)) or not tree or rng.random() < 0.05:
        return rng.choice(WILD)
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = with_a_wild_value(tree[key], rng)
    return tree


def damage(path, rng):
    data, kind = (
        bytearray(path.read_bytes()),
        rng.choice(["cut", "flip", "flip", "value", "value", "value", "size", "gone"]),
    )
    if kind == "gone":
        return path.unlink()
    if kind == "cut":
        del data[rng.randrange(len(data)) :]
    elif kind == "flip":
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    elif path.suffix == ".json":
        data = json.dumps(with_a_wild_value(json.loads(data), rng)).encode() if kind == "value" else b"[" * 100_000
    elif kind == "size":
        data[:8] = rng.choice([0, 2**26, 2**40, 2**64 - 1]).to_bytes(8, "little")
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(with_a_wild_value(json.loads(data[8:end]), rng)).encode()
        data[:end] = len(header).to_bytes(8, "little") + header
    path.write_bytes(data)


def fuzz(scratch, cases):
    import resource

    warnings.simplefilter("ignore")
    intact = {scheme: fp8.load(EXPORTS / scheme).state_dict() for scheme in SCHEMES}
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    outcomes = collections.Counter()
    for seed in range(cases):
        rng, scheme = random.Random(seed), SCHEMES[seed % 2]
        folder = shutil.copytree(EXPORTS / scheme, scratch / str(seed))
        damage(rng.choice(sorted(folder.iterdir())), rng)
        try:
            state = fp8.load(folder).state_dict()
        except CheckpointError as refusal:
            assert str(folder) in str(refusal) and "MemoryError" not in str(refusal), (seed, refusal)
            outcomes["refused"] += 1
        else:
            assert all(torch.equal(state[name].float(), one.float()) for name, one in intact[scheme].items()), seed
            outcomes["loaded"] += 1
        shutil.rmtree(folder)
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_seeded_damage_ends_in_a_clear_error_or_the_right_weights(tmp_path):
    code = f"import sys; sys.path[:0] = {sys.path!r}; from {__name__} import *; fuzz(Path(sys.argv[1]), 400)"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes["refused"] > 300 and outcomes["loaded"] > 10
