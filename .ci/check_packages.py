"""Installs a wheel, the sdist and a git URL outside the checkout, with and without nvcc, and trains from each.

Run it where `.[hf]`, `build` and nvcc are installed. With FP8AUTOCAST_BUILD_CACHE set, it compiles at most once.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY_RUN = "--device=cpu", "--width=64", "--layers=1", "--steps=2", f"--text={ROOT / 'LICENSE'}"


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(f"check_packages: {problem}")


def run(*command: object, folder: Path, variables: dict[str, str]) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True)
    require(done.returncode == 0, f"{done.args} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Environment:
    """A new virtual environment that borrows every package of this one, except fp8autocast itself."""

    def __init__(self, folder: Path, with_nvcc: bool) -> None:
        self.folder, self.bin = folder, folder / "bin"
        venv.create(folder, symlinks=True)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        for entry in Path(sysconfig.get_path("platlib")).iterdir():
            if "fp8autocast" not in entry.name:
                (self.packages / entry.name).symlink_to(entry)
        hidden = "PYTHONPATH", "FP8AUTOCAST_CUDA", *(() if with_nvcc else ("CUDA_HOME",))
        self.variables = {name: value for name, value in os.environ.items() if name not in hidden}
        if not with_nvcc:
            for tool in ("git", "sh", "uname"):
                (self.bin / tool).symlink_to(shutil.which(tool))
            self.variables["PATH"] = str(self.bin)

    def run(self, program: str, *arguments: object) -> str:
        return run(self.bin / program, *arguments, folder=self.folder, variables=self.variables)


def build(folder: Path) -> tuple[Path, Path]:
    """The wheel is made from the sdist, which shows that the sdist is whole."""
    variables = os.environ | {"FP8AUTOCAST_CUDA": "1"}
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, folder=folder, variables=variables)
    (wheel,), (sdist,) = folder.glob("*-py3-none-linux_*.whl"), folder.glob("*.tar.gz")
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = {path for path in (ROOT / "fp8autocast").rglob("*") if path.is_file() and path.suffix != ".pyc"}
    wanted = {str(path.relative_to(ROOT)) for path in sources} | {
        "fp8autocast/py.typed",
        "fp8autocast/kernels/_cuda.so",
    }
    shipped = {name for name in names if ".dist-info/" not in name}
    require(shipped == wanted, f"the wheel and the package differ in {sorted(shipped ^ wanted)}")
    require(any(name.endswith("/LICENSE") for name in names), "the wheel has no licence")
    return wheel, sdist


def check(environment: Environment, source: object, has_extension: bool) -> None:
    # Without dependencies, since replacing a borrowed package would write through its link.
    environment.run("python", "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--no-compile", source)
    report = environment.run("fp8autocast", "doctor")
    extension = "built with CUDA" if has_extension else "not built (nvcc is not on PATH)"
    for expected in (str(environment.packages), extension, "passed"):
        require(expected in report, f"from {source}, doctor does not say {expected!r}:\n{report}")
    recipes = shutil.copytree(ROOT / "recipes", environment.folder / "recipes")
    log = environment.run("python", recipes / "train_llama.py", *TINY_RUN)
    require("Held-out loss at step 2" in log, f"from {source}, training did not finish:\n{log}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        os.environ.setdefault("FP8AUTOCAST_BUILD_CACHE", str(folder / "objects"))
        wheel, sdist = build(folder)
        cases = [("wheel", wheel, False)]
        for kind, source in (("sdist", sdist), ("git URL", f"git+{ROOT.as_uri()}")):
            cases += [(kind, source, True), (kind, source, False)]

        def check_case(number: int, kind: str, source: object, with_nvcc: bool) -> None:
            began = time.monotonic()
            check(Environment(folder / str(number), with_nvcc), source, with_nvcc or source is wheel)
            how = "with" if with_nvcc else "without"
            print(f"{kind}, {how} nvcc: installs and trains ({time.monotonic() - began:.0f} s)", flush=True)

        with ThreadPoolExecutor(2) as pool:
            for done in [pool.submit(check_case, number, *case) for number, case in enumerate(cases)]:
                done.result()


if __name__ == "__main__":
    main()
