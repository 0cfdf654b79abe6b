"""Builds the CUDA extension where nvcc is at hand; without it the package installs all the same.

FP8AUTOCAST_CUDA=1 makes a missing toolchain an error, and FP8AUTOCAST_CUDA=0 skips the extension.
FP8AUTOCAST_ARCHS lists the GPU generations to compile for.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cu", ".cpp"))
HEADERS = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cuh"))
ARCHS = os.environ.get("FP8AUTOCAST_ARCHS", "89,90,100,120").split(",")
OLDEST_CUDA = (12, 9)  # the first with row and block scales in cuBLASLt
TORCH_ABI = "0x020b000000000000"  # the stable ABI of torch 2.11


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


class Toolchain:
    """Finds nvcc and the headers of torch and cuBLASLt; `problem` says what is missing."""

    def __init__(self) -> None:
        home = os.environ.get("CUDA_HOME")
        self.nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc") or ""
        self.version = (0, 0)
        self.includes: list[Path] = []
        self.problem = self._inspect()

    def _inspect(self) -> str | None:
        if not self.nvcc:
            return "nvcc is not on PATH"
        # nvcc may be a wrapper script, so ask it where its toolkit lies.
        plan = subprocess.run([self.nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True)
        facts = [re.search(pattern, plan.stderr) for pattern in (r"TOP=(.*)", r"VER_MAJOR__=(\d+)", r"VER_MINOR__=(\d+)")]
        if not all(facts):
            return f"{self.nvcc} does not run: {plan.stderr.strip()[-200:]}"
        toolkit, major, minor = (fact[1] for fact in facts if fact)
        self.version = int(major), int(minor)
        if self.version < OLDEST_CUDA:
            return f"nvcc is {major}.{minor}; the extension needs {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later"
        torch = package_folders("torch")
        if not torch:
            return "torch is not installed in the build environment"
        folders = [Path(toolkit, "include")]
        folders += [root / name / "include" for root in package_folders("nvidia") for name in (f"cu{major}", "cublas")]
        cublas = [folder for folder in folders if (folder / "cublasLt.h").exists()]
        if not cublas:
            return "cublasLt.h was not found; install the nvidia-cublas package"
        self.includes = [torch[0] / "include", folders[0], cublas[0]]
        return None


class BuildKernels(build_ext):
    """A plain shared library: torch and cuBLASLt symbols resolve at load time, against the user's torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-DTORCH_TARGET_VERSION={TORCH_ABI}"]
        flags += [f"-I{folder}" for folder in TOOLCHAIN.includes]
        flags += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in ARCHS]
        objects = Path(self.build_temp, "-".join(ARCHS))
        objects.mkdir(parents=True, exist_ok=True)

        def compile_one(source: str) -> str:
            target = objects / (source.replace(os.sep, "_") + ".o")
            if self.force or not target.exists() or max(map(os.path.getmtime, [source, *HEADERS])) > target.stat().st_mtime:
                subprocess.run([TOOLCHAIN.nvcc, *flags, "-c", source, "-o", str(target)], check=True)
            return str(target)

        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            compiled = list(pool.map(compile_one, sorted(SOURCES, key=lambda source: "cast.cu" not in source)))
        facts = objects / "facts.cpp"
        record = json.dumps({"cuda": TOOLCHAIN.version, "archs": [int(arch) for arch in ARCHS]})
        facts.write_text(f'extern "C" {{ const char* fp8autocast_facts = R"(FP8AUTOCAST_BUILD{record})"; }}\n')
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([TOOLCHAIN.nvcc, "-shared", "-Xcompiler=-fPIC", str(facts), *compiled, "-o", str(library)], check=True)


class AnyPythonWheel(bdist_wheel):
    """The library does not use Python's C API, so one wheel serves every Python 3."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


WANTED = os.environ.get("FP8AUTOCAST_CUDA")
TOOLCHAIN = Toolchain()
if TOOLCHAIN.problem and WANTED == "1":
    raise SystemExit(f"fp8autocast: cannot build the CUDA extension: {TOOLCHAIN.problem}")
if TOOLCHAIN.problem:
    print(f"fp8autocast: installing without the CUDA extension: {TOOLCHAIN.problem}")
BUILDING = WANTED != "0" and not TOOLCHAIN.problem

setup(
    ext_modules=[Extension("fp8autocast.kernels._cuda", SOURCES, depends=HEADERS)] if BUILDING else [],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
