"""Installs the last commit in each documented way, each in a fresh venv outside the checkout, and runs the main job.

Most of the time and 6 GB of disk go to torch.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "sdist", "git")
RUNTIME_LIMIT = 100e6  # bytes

# Follows the README's example, whose names it uses.
MORE_JOBS = """
import numpy as np

torch.export.save(torch.export.export(model, (x,)), "mlp.pt2")
np.save("input.npy", x.numpy())
np.save("expected.npy", model(x).detach().numpy())
assert pc.compile(model, (x,), placement="cuda:0", gpu="sm_90").images


class Loss(torch.nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean()
        return super().forward(x).square().mean() / scale


optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
step = pc.compile_training(Loss(model), (x,), optimizer=optimizer, placement="cpu:0,1", sbp={"x": "S(0)"})
with pc.load(step) as run:
    for _ in range(3):
        optimizer.zero_grad()
        (loss := Loss(model)(x)).backward()
        optimizer.step()
        torch.testing.assert_close(run(x), loss.detach())
"""
RUNTIME_JOB = """
import importlib.util
import numpy as np

assert not any(map(importlib.util.find_spec, ["torch", "mlir"]))
np.testing.assert_allclose(np.load("output.npz")["output"], np.load("expected.npy"), atol=1e-5)
"""


class Venv:
    """It has no pip of its own, so all that it holds is what the install brought."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)

    def install(self, *arguments: object) -> None:
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "bin" / "python"]
        subprocess.run([*pip, "install", "--quiet", *map(str, arguments)], check=True, cwd=self.folder)

    def run(self, program: str, *arguments: object, cwd: Path, status: int = 0) -> str:
        command = [self.folder / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode != status or "Traceback" in done.stdout:
            sys.exit(f"{program} {arguments} exited with {done.returncode}:\n{done.stdout}")
        return done.stdout


def build(folder: Path) -> dict[str, object]:
    """`build` makes the wheel from the sdist, so a file that the sdist lacks is missed."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    builder = Venv(folder / "builder")
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir", folder, cwd=folder / "clone")
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    if "placedc/py.typed" not in zipfile.ZipFile(wheel).namelist():
        sys.exit("the wheel has no py.typed")
    print(*(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB" for path in (wheel, sdist)), sep="\n", flush=True)
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{(folder / 'clone').as_uri()}"}


def check_whole(venv: Venv, source: object, work: Path) -> str:
    venv.install("--no-compile", source)
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[1]
    (work / "job.py").write_text(example + MORE_JOBS)
    venv.run("python", "job.py", cwd=work)
    for command in ("compile mlp.pt2 -o auto.plan --ranks 2", "verify mlp.pt2 auto.plan", "doctor compile-cpu"):
        venv.run("placedc", *command.split(), cwd=work)
    venv.run("placedc-opt", "--pipeline", "/dev/null", cwd=work)
    return venv.run("python", "-c", "import torch; print('torch', torch.__version__)", cwd=work).strip()


def check_runtime(venv: Venv, wheel: object, work: Path) -> str:
    """Runs the plan that an earlier case left in `work`."""
    venv.install("--no-deps", wheel, "-r", ROOT / "requirements-runtime.txt")
    size = int(subprocess.check_output(["du", "--summarize", "--block-size=1", venv.folder]).split()[0])
    for command in (
        "--version",
        "run mlp.plan input.npy -o output.npz",
        "explain mlp.plan --html page.html --save-layout layout.toml",
        "bench mlp.plan --seconds 0.1",
        "doctor run-cpu",
    ):
        venv.run("placedc", *command.split(), cwd=work)
    venv.run("python", "-c", RUNTIME_JOB, cwd=work)
    for command in ("placedc compile mlp.pt2 -o x.plan", "placedc doctor compile-cpu", "placedc-opt /dev/null"):
        venv.run(*command.split(), cwd=work, status=1)
    if size >= RUNTIME_LIMIT:
        sys.exit(f"the runtime alone takes {size / 1e6:.1f} MB")
    return f"{size / 1e6:.1f} MB on disk"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=SOURCES, default=SOURCES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        sources = build(folder)
        for name in arguments.cases:
            start = time.monotonic()
            with tempfile.TemporaryDirectory() as case:
                work = Path(case)
                found = check_whole(Venv(work / "whole"), sources[name], work)
                size = check_runtime(Venv(work / "runtime"), sources["wheel"], work)
            print(f"{name}: ok with {found}; the runtime alone: {size}; {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
