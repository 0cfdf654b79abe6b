"""Builds the CUDA extension where nvcc is at hand; without it the package installs all the same.

docs/install.md lists the FP8AUTOCAST_* variables that steer the build.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cu", ".cpp"))
HEADERS = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cuh"))
WANTED = os.environ.get("FP8AUTOCAST_CUDA", "")
EVERY_ARCH = ["89", "90", "100", "120"]
OLDEST_CUDA = (12, 9)  # the first with row and block scales in cuBLASLt
OLDEST_TORCH = (2, 11)
TORCH_ABI = "0x020b000000000000"  # the stable ABI of torch 2.11
TORCH_FOR_HEADERS = "torch>=2.11"  # as in pyproject.toml, so that pip fetches the same file for both
# pip's build environment hides the installed packages from import. Their headers save a download of several GB.
PACKAGE_ROOTS = [Path(folder) for folder in (*sys.path, sysconfig.get_path("platlib"))]


def default_archs() -> list[str]:
    """Those of this machine's GPUs with FP8, which compiles several times as fast. If it has others or none, all."""
    if not (program := shutil.which("nvidia-smi")):
        return EVERY_ARCH
    listed = subprocess.run(
        [program, "--query-gpu=compute_cap", "--format=csv,noheader"], capture_output=True, text=True
    )
    found = {one for one in listed.stdout.replace(".", "").split() if one.isdecimal() and int(one) >= 89}
    return sorted(found, key=int) if found and found <= set(EVERY_ARCH) else EVERY_ARCH


ARCHS = re.findall(r"[^\s,;]+", os.environ.get("FP8AUTOCAST_ARCHS", "").replace(".", "")) or default_archs()
# For later generations. Not from Ada's code, whose guard does not wait for the cast, nor from Hopper's own.
PTX = sorted(arch for arch in ARCHS if len(arch) > 2)[-1:]


def find_torch() -> Path | None:
    for version in (root / "torch" / "version.py" for root in PACKAGE_ROOTS):
        found = version.is_file() and re.search(r"__version__ = .(\d+)\.(\d+)", version.read_text())
        if found and (int(found[1]), int(found[2])) >= OLDEST_TORCH:
            return version.parent
    return None


class Toolchain:
    """Finds nvcc and the headers. `problem` says why nvcc will not do, and `missing` what pip must fetch for it."""

    def __init__(self) -> None:
        home = os.environ.get("CUDA_HOME")
        self.nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc") or ""
        self.version, self.toolkit = (0, 0), Path()
        self.problem = self._inspect_nvcc()
        self.torch, self.cublas = find_torch(), self._find_cublas()
        major = self.version[0]
        cublas = "nvidia-cublas-cu12>=12.9" if major == 12 else f"nvidia-cublas=={major}.*"
        self.missing = [name for name, found in ((TORCH_FOR_HEADERS, self.torch), (cublas, self.cublas)) if not found]

    def _inspect_nvcc(self) -> str | None:
        if sys.platform != "linux":
            return "it needs Linux"
        if not self.nvcc:
            return "nvcc is not on PATH"
        # nvcc may be a wrapper script, so ask it where its toolkit lies.
        plan = subprocess.run([self.nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True)
        facts = [
            re.search(pattern, plan.stderr) for pattern in (r"TOP=(.*)", r"VER_MAJOR__=(\d+)", r"VER_MINOR__=(\d+)")
        ]
        if not all(facts):
            return f"{self.nvcc} does not run: {plan.stderr.strip()[-200:]}"
        toolkit, major, minor = (fact[1] for fact in facts if fact)
        self.version, self.toolkit = (int(major), int(minor)), Path(toolkit)
        if self.version < OLDEST_CUDA:
            return f"nvcc is {major}.{minor}; the extension needs {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later"
        return None

    def _find_cublas(self) -> Path | None:
        name = "cublas" if self.version[0] == 12 else f"cu{self.version[0]}"
        folders = [self.toolkit / "include", *(root / "nvidia" / name / "include" for root in PACKAGE_ROOTS)]
        return next((folder for folder in folders if (folder / "cublasLt.h").exists()), None)

    def run(self, *arguments: object) -> None:
        if subprocess.run([self.nvcc, *map(str, arguments)]).returncode:
            raise SystemExit("fp8autocast: nvcc failed; set FP8AUTOCAST_CUDA=0 to install without the CUDA extension")


class BuildKernels(build_ext):
    """A plain shared library: torch and cuBLASLt symbols resolve at load time, against the user's torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def _compile(self, source: str) -> Path:
        """Objects are named by all that they depend on, so any folder can keep them between builds."""
        flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-DTORCH_TARGET_VERSION={TORCH_ABI}"]
        # The grouped GEMM needs instructions that only Hopper has.
        flags += ["-gencode=arch=compute_{0},code=sm_{0}".format("90a" if arch == "90" else arch) for arch in ARCHS]
        flags += [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in PTX]
        inputs = [Path(path).read_bytes() for path in (source, *HEADERS, TOOLCHAIN.torch / "version.py")]
        key = hashlib.sha256(repr((inputs, flags, TOOLCHAIN.version)).encode()).hexdigest()[:16]
        target = Path(os.environ.get("FP8AUTOCAST_BUILD_CACHE") or self.build_temp, f"{Path(source).name}.{key}.o")
        if self.force or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_suffix(f".{os.getpid()}.o")
            includes = TOOLCHAIN.torch / "include", TOOLCHAIN.toolkit / "include", TOOLCHAIN.cublas
            TOOLCHAIN.run(*flags, *(f"-I{folder}" for folder in includes), "-c", source, "-o", partial)
            partial.replace(target)
        return target

    def build_extension(self, ext: Extension) -> None:
        if TOOLCHAIN.missing:
            raise SystemExit(f"fp8autocast: the CUDA extension needs the headers of {' and '.join(TOOLCHAIN.missing)}")
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))) as pool:
            objects = list(pool.map(self._compile, sorted(SOURCES, key=lambda source: "cast.cu" not in source)))
        facts, library = Path(self.build_temp, "facts.cpp"), Path(self.get_ext_fullpath(ext.name))
        for path in (facts, library):
            path.parent.mkdir(parents=True, exist_ok=True)
        record = json.dumps({"cuda": TOOLCHAIN.version, "archs": [*map(int, ARCHS)], "ptx": [*map(int, PTX)]})
        facts.write_text(f'extern "C" {{ const char* fp8autocast_facts = R"(FP8AUTOCAST_BUILD{record})"; }}\n')
        TOOLCHAIN.run("-shared", "-Xcompiler=-fPIC", facts, *objects, "-o", library)
        # Python started in the checkout imports the checkout, not what was installed, so it needs the library too.
        Path(shutil.copy(library, "fp8autocast/kernels/_cuda.partial.so")).replace(self.get_ext_filename(ext.name))


class AnyPythonWheel(bdist_wheel):
    """The library does not use Python's C API, so one wheel serves every Python 3."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if WANTED not in ("", "0", "1"):
    raise SystemExit(f"fp8autocast: FP8AUTOCAST_CUDA={WANTED!r} is not valid; set it to 0 or 1, or unset it")
if not all(arch.isdecimal() and int(arch) >= 89 for arch in ARCHS):
    raise SystemExit(f"fp8autocast: FP8AUTOCAST_ARCHS has {ARCHS}; list numbers from 89 on, such as 90,100")
TOOLCHAIN = Toolchain()
if TOOLCHAIN.problem and WANTED == "1":
    raise SystemExit(f"fp8autocast: cannot build the CUDA extension: {TOOLCHAIN.problem}")
if TOOLCHAIN.problem:
    print(f"fp8autocast: installing without the CUDA extension: {TOOLCHAIN.problem}")
BUILDING = WANTED != "0" and not TOOLCHAIN.problem

setup(
    ext_modules=[Extension("fp8autocast.kernels._cuda", SOURCES, depends=HEADERS)] if BUILDING else [],
    setup_requires=TOOLCHAIN.missing if BUILDING else [],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
