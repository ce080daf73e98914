"""A slice of PyTorch's tests of ops and modules, in inference and in training. `scripts/opinfo.py` runs them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "opinfo.py"
# One of each kind of lowering.
NAMES = [
    "addmv",
    "argmax",
    "constant_pad_nd",
    "cumsum",
    "div.floor_rounding",
    "gather",
    "index_add",
    "matmul",
    "nn.BatchNorm1d",
    "nn.functional.conv2d",
    "nn.functional.cross_entropy",
    "nn.functional.layer_norm",
    "nn.functional.max_pool2d",
    "topk",
]


@pytest.mark.parametrize(
    "names", [["addmv", "argmax", "nn.BatchNorm1d"], pytest.param(NAMES, marks=pytest.mark.long)], ids=len
)
def test_a_slice_of_the_databases_passes(names, tmp_path):
    record, page = tmp_path / "verdicts.jsonl", tmp_path / "ops.md"
    options = ["--samples", "2", "--splits", "1", "--record", record, "--write", page]
    done = subprocess.run([sys.executable, SCRIPT, *options, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = list(map(json.loads, record.read_text().splitlines()))
    assert [x["name"] for x in verdicts if x["inference"]["status"] == "passed"] == names
    assert [x["name"] for x in verdicts if x["training"]["status"] != "passed"] == ["argmax"]
    assert all(f"`{name}`" in page.read_text().partition("### Refused")[0] for name in names)
