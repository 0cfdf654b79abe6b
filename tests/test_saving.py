"""Saving and loading scaling state."""

import errno
import io
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.layer_steps import assert_same, input_history, peaked, state_of, step, two_layers
from tests.support.paths import FIXTURES, ROOT

RECIPE = fp8.DelayedScaling(amax_history_len=4)


def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def trained(device="cpu", amaxes=(2, 8)):
    model = two_layers(device)
    for amax in amaxes:
        step(model, peaked(amax, device), peaked(amax / 2, device), RECIPE)
    return model


@pytest.fixture
def path(tmp_path):
    fp8.save_meta(trained(), tmp_path / "meta.npz")
    return tmp_path / "meta.npz"


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number in steps:
        torch.manual_seed(number)
        x, grad = (peaked(amax, "cpu").to(model[0].weight) for amax in (1 + number % 3, 7 - number % 5))
        step(model, x, grad, RECIPE)
        optimizer.step()


def resume(folder, device):
    model = two_layers(device).bfloat16()
    model.load_state_dict(torch.load(f"{folder}/weights.pt"))
    fp8.load_meta(model, f"{folder}/meta.npz")
    train(model, range(5, 10))
    torch.save(model.state_dict(), f"{folder}/weights.pt")
    fp8.save_meta(model, f"{folder}/meta.npz")


def test_resuming_in_a_new_process_changes_no_bit(device, tmp_path):
    model = two_layers(device).bfloat16()
    train(model, range(5))
    with torch.no_grad():
        model.eval()(peaked(1000, device).bfloat16())
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    fp8.save_meta(model, tmp_path / "meta.npz")
    child = python("import sys; from tests import test_saving; test_saving.resume(*sys.argv[1:])", tmp_path, device)
    assert child.returncode == 0, child.stderr

    torch.manual_seed(0)
    whole = two_layers(device).bfloat16()
    train(whole, range(10))
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), whole.state_dict(), rtol=0, atol=0)
    assert_same(dict(np.load(tmp_path / "meta.npz")), state_of(whole) | {"format_version": np.array(1)})


@pytest.mark.parametrize("amaxes", [(), (100, 200, 300)])
def test_loading_and_saving_again_gives_the_same_contents(device, path, amaxes):
    model = trained(device, amaxes)
    scale = model[0].fp8_meta["scaling_fwd"].scale
    fp8.load_meta(model, path)
    fp8.save_meta(model, path.with_name("again"))
    assert_same(np.load(path.with_name("again")), np.load(path))
    assert scale[0] == 56 and sorted(os.listdir(path.parent)) == ["again", "meta.npz"]


def test_a_model_that_has_not_run_stays_accurate_after_a_round_trip(device, path):
    fp8.save_meta(two_layers(device), path)
    model, x = trained(device), peaked(1e-4, device)
    fresh = two_layers(device)
    fresh.load_state_dict(model.state_dict())
    fp8.load_meta(model, path)
    assert torch.equal(step(model, x).dx, step(fresh, x).dx)


def test_the_file_of_the_first_release_loads(device):
    model = two_layers(device)
    fp8.load_meta(model, FIXTURES / "meta_v1.npz")
    assert input_history(model[0]) == [2, 8]
    step(model, peaked(4, device), recipe=RECIPE)
    assert model[0].fp8_meta["scaling_fwd"].scale[0] == 56 and model[2].fp8_meta["scaling_bwd"].scale[0] == 57344 / 4


def test_a_file_that_numpy_compressed_or_widened_loads(path):
    arrays, model = dict(np.load(path)), two_layers()
    wide = {key: np.asfortranarray(array, ">f8") for key, array in arrays.items() if array.dtype == np.float32}
    np.savez_compressed(path, **arrays | wide)
    fp8.load_meta(model, path)
    assert_same(state_of(model) | {"format_version": np.array(1)}, arrays)


@pytest.mark.parametrize("name", ["", "file", "a/scaling_fwd", "слой 1", "a\\b"])
def test_any_layer_name_makes_the_round_trip(path, name):
    layers = fp8.Linear(16, 16), fp8.Linear(16, 16)
    saved, loaded = (nn.ModuleDict({name: layer}) if name else layer for layer in layers)
    step(layers[0], peaked(8, "cpu"))
    fp8.save_meta(saved, path)
    fp8.load_meta(loaded, str(path))
    assert input_history(layers[1]) == [8]


@pytest.mark.parametrize("fuse", [True, False])
def test_files_load_across_fuse_settings(path, fuse):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return self.down(nn.functional.silu(self.gate(x)) * self.up(x))

    saved, loaded = fp8.convert(Gated(), fuse=fuse), fp8.convert(Gated(), fuse=not fuse)
    assert bool(fp8.summary(saved).fused) == fuse
    step(saved, peaked(8, "cpu"))
    fp8.save_meta(saved, path)
    fp8.load_meta(loaded, path)
    step(loaded, peaked(2, "cpu"))
    assert input_history(loaded.gate) == input_history(loaded.up) == [8, 2]


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "compiled": torch.compile,
    "both": lambda model: torch.compile(nn.parallel.DistributedDataParallel(model)),
    "compiled parts": lambda model: nn.Sequential(*map(torch.compile, model)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_leave_no_mark_on_the_file(one_rank, path, wrapper):
    model, bare, inner = trained(), two_layers(), two_layers()
    fp8.save_meta(WRAPPERS[wrapper](model), path)
    fp8.load_meta(bare, path)
    fp8.load_meta(WRAPPERS[wrapper](inner), path)
    assert_same(state_of(bare), state_of(model))
    assert_same(state_of(inner), state_of(model))


def with_arrays(changes):
    def damage(path):
        arrays = dict(np.load(path)) | changes
        np.savez(path, **{key: array for key, array in arrays.items() if array is not None})

    return damage


def without_last_layer(path):
    np.savez(path, **{key: array for key, array in np.load(path).items() if not key.startswith("2/")})


def with_a_repeated_array(path):
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("2/scaling_bwd/scale.npy", archive.read("2/scaling_bwd/scale.npy"))


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "not an .npz": lambda path: path.write_bytes(b""),
    "No such file": lambda path: path.unlink(),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
    "no format_version": lambda path: torch.save({"weight": torch.ones(1)}, path),
    "version is 2.*upgrade": with_arrays({"format_version": np.array(2), "new_thing": np.ones(1)}),
    "format_version has shape": with_arrays({"format_version": np.array("1")}),
    "no state for layer '2'": without_last_layer,
    "'3', which the model has not converted": with_arrays({"3/scaling_fwd/scale": np.ones(3)}),
    "unknown array, 'notes": with_arrays({"notes": np.ones(1)}),
    "twice": with_a_repeated_array,
    "'2/scaling_bwd', scale_target is missing": with_arrays({"2/scaling_bwd/scale_target": None}),
    r"scale has shape \(3,\)": with_arrays({"2/scaling_bwd/scale": np.ones(3)}),
    r"amax_history has shape \(2, 4\)": with_arrays({"2/scaling_bwd/amax_history": np.ones((2, 4))}),
    "scale holds nan": with_arrays({"2/scaling_bwd/scale": np.array([np.nan, 1])}),
    "scale holds -1": with_arrays({"2/scaling_bwd/scale": np.array([1, -1.0])}),
    "type object": with_arrays({"2/scaling_bwd/scale": np.array([1.0, None])}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_its_cause_and_changes_nothing(path, cause):
    model = trained(amaxes=[100])
    before = state_of(model)
    DAMAGE[cause](path)
    with pytest.raises(fp8.MetaError, match=cause) as caught:
        fp8.load_meta(model, path)
    assert str(path) in str(caught.value)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("function", [fp8.save_meta, fp8.load_meta])
def test_wrong_arguments(path, function):
    with pytest.raises(fp8.MetaError, match="convert"):
        function(nn.Linear(4, 4), path)
    for wrong in (None, io.BytesIO(), "", "a\0b", path.parent, path.parent / "absent" / "meta.npz"):
        with pytest.raises(fp8.MetaError):
            function(two_layers(), wrong)
    assert os.listdir(path.parent) == ["meta.npz"]


def test_saving_replaces_only_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fp8.MetaError, match="not a regular file"):
        fp8.save_meta(two_layers(), tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_saving_keeps_a_link_and_the_files_permissions(path):
    link = path.with_name("latest.npz")
    link.symlink_to(path)
    path.chmod(0o640)
    fp8.save_meta(trained(amaxes=[7]), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and np.load(path)["0/scaling_fwd/scale"][0] == 64


def test_a_full_disk_leaves_the_previous_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fp8.MetaError, match="No space left"):
        fp8.save_meta(two_layers(), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == ["meta.npz"]


KILLED_WHILE_SAVING = """
import resource, signal, sys, fp8autocast as fp8
layer = fp8.Linear(4, 4)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # the kernel kills the process at this byte
fp8.save_meta(layer, sys.argv[1])
"""


def test_being_killed_while_saving_leaves_the_previous_file(path):
    before = path.read_bytes()
    assert python(KILLED_WHILE_SAVING, path).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before and len(os.listdir(path.parent)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc")
def test_seeded_damage_ends_in_a_clear_error_or_a_right_load(tmp_path):
    child = python(
        "import sys; from tests.support import damaged_archives; damaged_archives.run_capped(sys.argv[1])",
        tmp_path / "damaged.npz",
    )
    assert child.returncode == 0, child.stderr
    refused, loaded = map(int, child.stdout.split())
    assert refused > 500 and loaded > 10
