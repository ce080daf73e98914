"""Plans of format 1, whose exchanges become commands when they are opened."""

import sys

import msgspec
import numpy as np
import pytest
import xxhash

import placedc as pc
from placedc.plan import file as plan_file
from placedc.plan.program import Await, Receive, Release, Send
from test_formats import SAMPLES, runs_samples
from test_mpi import MPIEXEC, launch

# A training step over two stages with ZeRO, and a value that roams over cpus and stand-in GPUs. The .npz beside each
# has the arguments, and what three calls gave in the release that wrote it.
TRAINING, CUDA = SAMPLES / "version-1-training.plan", SAMPLES / "version-1-cuda.plan"
JOB = """
import sys, numpy as np, placedc as pc
from mpi4py import MPI
x, expected = np.load(sys.argv[2]).values()
with pc.load(sys.argv[1], comm=MPI.COMM_WORLD) as run:
    np.testing.assert_allclose([run(x) for _ in expected], expected, rtol=1e-6)
"""


@runs_samples
@pytest.mark.parametrize("path", [TRAINING, CUDA], ids=["training", "cuda"])
def test_an_old_plan_gives_what_it_gave_and_is_saved_in_the_new_format(path, standin, tmp_path):
    *args, expected = np.load(path.with_suffix(".npz")).values()
    (opened := pc.Plan.open(path)).save(tmp_path / "new.plan")
    assert opened.fingerprint() == plan_file.PlanFile(path).fingerprint
    assert int.from_bytes((tmp_path / "new.plan").read_bytes()[8:16], "little") == plan_file.VERSION
    kinds = {(type(x), getattr(x, "side", "")) for program in opened.manifest.programs for x in program.steps}
    assert kinds >= {(Send, "send"), (Receive, "receive"), (Await, "send"), (Await, "receive"), (Release, "")}
    for plan in (path, tmp_path / "new.plan"):
        with pc.load(plan) as run:
            np.testing.assert_allclose([run(*args) for _ in expected], expected, rtol=1e-6)
    assert not standin.driver.overlapping_launches


@runs_samples
def test_an_old_plan_runs_under_mpi():
    job = launch(MPIEXEC, "-n", 3, sys.executable, "-m", "mpi4py", "-c", JOB, TRAINING, TRAINING.with_suffix(".npz"))
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize(
    ("field", "value"), [(1, "one"), (3, [[4, [0], 7]]), (4, [999]), (5, 0), (5, 10**6), (slice(None), [])]
)
def test_a_malformed_old_exchange_is_refused(field, value, tmp_path):
    data = TRAINING.read_bytes()
    end = 32 + int.from_bytes(data[16:24], "little")
    index = msgspec.json.decode(data[32:end])
    steps = index["manifest"]["entries"][0]["programs"][0]["steps"]
    next(step for step in steps if step[0] == "Exchange" and step[3])[field] = value
    text = msgspec.json.encode(index)
    header = data[:16] + np.array([len(text), xxhash.xxh3_64_intdigest(text)], "<u8").tobytes()
    (tmp_path / "old.plan").write_bytes(header + text + data[end:])
    with pytest.raises(pc.PlanError, match="malformed manifest"):
        pc.Plan.open(tmp_path / "old.plan")
