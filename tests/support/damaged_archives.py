"""Seeded damage to a saved .npz. test_saving.py runs this in a process of its own, because it caps memory."""

import io
import random
import resource
import struct
import zipfile
from pathlib import Path

from numpy.lib import format as npy

import fp8autocast as fp8
from tests.support.layer_steps import assert_same, state_of, two_layers
from tests.support.paths import FIXTURES

HEADROOM = 96 << 20
ORIGINAL = FIXTURES / "meta_v1.npz"


def zipped(members, compression):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression, compresslevel=1) as archive:
        for name, chunks in members.items():
            with archive.open(name, "w") as member:
                member.writelines(chunks)
    return file.getvalue()


def header(shape, descr):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"shape": shape, "descr": descr, "fortran_order": False})
    return file.getvalue()


def damaged_bytes(rng, data):
    at, directory = rng.randrange(len(data)), rng.randrange(data.index(b"PK\1\2"), len(data))
    yield data[:at]
    yield data[:at] + data[at + rng.randrange(1, 300) :]
    for place in (at, directory, len(data) - rng.randrange(1, 23)):
        yield data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
    yield data[:directory] + b"\xff\xff\xff\x7f" + data[directory + 4 :]


def damaged_members(rng, members):
    """Whole archives with right checksums, in which one array is wrong."""
    name = rng.choice(sorted(members))
    (data,) = members[name]
    shape = rng.choice([(2**40,), (2**31, 3), (2**62, 2**62), (-1,), (-1, 3), (0,), (60000, 3), (1,) * 70])
    at = rng.randrange(10, 60)
    for wrong in (
        header(shape, "<f4") + data[128:],
        header(rng.choice([(), (2,), (3,)]), rng.choice(["|O", "<U500000000", "|V2000000000", "<c8", "(9999999,)f4"])),
        data[:at] + rng.choice([b"(", b"\0", b"\xff", b"[[", b"\n"]) + data[at + 1 :],
        data[: rng.randrange(len(data))],
        data + b"\0",
    ):
        yield zipped(members | {name: [wrong]}, zipfile.ZIP_STORED)


def bombs(members):
    """Small files that unpack to more than the memory that is left."""
    size = 2 * HEADROOM
    filling = [b" " * (1 << 20)] * (size >> 20)
    long_header = [npy.magic(2, 0), struct.pack("<I", size), *filling]
    history = "0/scaling_fwd/amax_history.npy"
    for change in ({"format_version.npy": long_header}, {history: [header((size // 12, 3), "<f4"), *filling]}):
        yield zipped(members | change, zipfile.ZIP_DEFLATED)


def cases():
    rng = random.Random(0)
    with zipfile.ZipFile(ORIGINAL) as archive:
        members = {name: [archive.read(name)] for name in archive.namelist()}
    for data in (ORIGINAL.read_bytes(), zipped(members, zipfile.ZIP_DEFLATED)):
        for _ in range(40):
            yield from damaged_bytes(rng, data)
            yield from damaged_members(rng, members)
    yield from bombs(members)


def run_capped(path):
    model, path, counts = two_layers(), Path(path), [0, 0]
    fp8.load_meta(model, ORIGINAL)
    original = state_of(model)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + HEADROOM, in_use + HEADROOM))
    for data in cases():
        path.write_bytes(data)
        try:
            fp8.load_meta(model, path)
            counts[1] += 1
        except fp8.MetaError as error:
            assert str(path) in str(error) and len(str(error)) < 1000
            counts[0] += 1
        assert_same(state_of(model), original)
    print(*counts)
