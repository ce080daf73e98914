"""A slice of PyTorch's op tests, compiled whole and split. `scripts/opinfo.py` runs them all."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "opinfo.py"
# One of each kind of lowering.
OPS = [
    "addmv",
    "argmax",
    "constant_pad_nd",
    "cumsum",
    "div.floor_rounding",
    "gather",
    "index_add",
    "matmul",
    "nn.functional.conv2d",
    "nn.functional.cross_entropy",
    "nn.functional.layer_norm",
    "nn.functional.max_pool2d",
    "topk",
]


def test_a_slice_of_the_database_passes():
    done = subprocess.run([sys.executable, SCRIPT, "--samples", "2", *OPS], capture_output=True, text=True)
    passed = [line.split()[0] for line in done.stdout.splitlines() if line.split()[-1:] == ["passed"]]
    assert passed == OPS and done.returncode == 0, done.stdout + done.stderr
