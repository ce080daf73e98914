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

import placedc as pc

LIMIT = 60 << 20
WHEELS = ("ml_dtypes", "msgspec", "safetensors", "transformers", "xxhash")  # the machine has PyTorch and NumPy


def compile_case(case, gpu=None):
    return pc.compile(*case.build(), **{"placement": "cuda:0", "gpu": gpu, **dict(case.options)})


def pack(folder, cases, gpu=None):
    """Everything but the wheels."""
    (folder / "plans").mkdir(parents=True)
    for name, case in cases.items():
        print(f"compiling {name}", flush=True)
        compile_case(case, gpu).save(folder / "plans" / f"{name}.plan", weights=False)
    package, scripts = Path(pc.__file__).parent, Path(__file__).parent
    shutil.copytree(package, folder / "placedc", ignore=shutil.ignore_patterns("__pycache__"))
    for script in ("gpu_cases.py", "gpu_check.py"):
        shutil.copy(scripts / script, folder)


def download_wheels(folder, python):
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in ("manylinux_2_28", "manylinux2014")]
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *pinned], check=True)
    for wheel in folder.glob("numpy-*"):
        wheel.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the file to write, such as gpu-check.tar.gz")
    parser.add_argument("--gpu", help="such as sm_90 (default: all that placedc compiles for)")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: 3.12)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "gpu-check")
        download_wheels(folder / "wheels", arguments.python)
        pack(folder, KERNELS | MODELS | STREAMING, arguments.gpu)
        shutil.move(shutil.make_archive(str(folder), "gztar", temporary, folder.name), arguments.archive)
    size = arguments.archive.stat().st_size
    print(f"{arguments.archive}: {size / 2**20:.1f} MiB")
    print(f"On the GPU machine: tar xf {arguments.archive.name} && python gpu-check/gpu_check.py")
    return "that is over the limit of 60 MiB" if size > LIMIT else 0


if __name__ == "__main__":
    sys.exit(main())
