"""Packs what a GPU machine without MLIR or a network needs to check and time placedc. Run it there with Python."""

import argparse
import importlib.metadata
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_cases import KERNELS, MODELS, STREAMING
from gpu_check import chosen

import placedc as pc

# The machine has PyTorch and NumPy. With its own transformers, it has what that needs too.
WHEELS = {"all": ("ml_dtypes", "msgspec", "xxhash", "transformers"), "runtime": ("ml_dtypes", "msgspec", "xxhash")}


def pack(folder, cases, gpu=None):
    """Everything but the wheels. Plans that `folder` has for other cases stay."""
    (folder / "plans").mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        print(f"compiling {name}", flush=True)
        case.compile(gpu).save(folder / "plans" / f"{name}.plan", weights=False)
    shutil.rmtree(folder / "placedc", ignore_errors=True)
    shutil.copytree(Path(pc.__file__).parent, folder / "placedc", ignore=shutil.ignore_patterns("__pycache__"))
    for script in Path(__file__).parent.glob("gpu_*.py"):
        shutil.copy(script, folder)


def download_wheels(folder, names, python):
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in ("manylinux_2_28", "manylinux2014")]
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *pinned], check=True)
    for wheel in folder.glob("numpy-*"):
        wheel.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a folder, or an archive such as gpu-check.tar.xz")
    parser.add_argument("--cases", nargs="*", default=["*"], metavar="GLOB", help="which to compile (default: all)")
    parser.add_argument("--gpu", help="such as sm_90 (default: all that placedc compiles for)")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: 3.12)")
    parser.add_argument(
        "--wheels",
        choices=[*WHEELS, "none"],
        default="all",
        help="with `runtime` the machine's own transformers is used, and with `none` all its own packages",
    )
    arguments = parser.parse_args()
    is_archive = arguments.target.name.endswith(".tar.xz")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "gpu-check") if is_archive else arguments.target
        if arguments.wheels in WHEELS:
            download_wheels(folder / "wheels", WHEELS[arguments.wheels], arguments.python)
        pack(folder, chosen(KERNELS | MODELS | STREAMING, arguments.cases), arguments.gpu)
        if is_archive:
            shutil.move(shutil.make_archive(str(folder), "xztar", temporary, folder.name), arguments.target)
            print(f"{arguments.target}: {arguments.target.stat().st_size / 2**20:.1f} MiB")
    print(f"On the GPU machine: python {folder.name}/gpu_check.py")


if __name__ == "__main__":
    main()
