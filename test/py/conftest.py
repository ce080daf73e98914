import gc

import pytest
import torch

from sampling import left_out
from standin import StandIn


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=1, metavar="N", help="run the fuzz tests N times as long")
    parser.addoption("--ptx", action="store_true", help="run only the tests that use the stand-in, on the real PTX")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in left_out(items):
        item.add_marker("long")
    if config.getoption("ptx"):
        StandIn.runs_ptx = True
        items[:] = [x for x in items if "standin" in x.fixturenames or "cuda" in x.nodeid]


def pytest_collection_finish():
    """Full collections would walk all of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def standin(monkeypatch):
    """For this test, the machine has two stand-in GPUs."""
    return StandIn().install(monkeypatch.setattr)


@pytest.fixture
def interpreter(standin):
    """The stand-in GPUs run the real PTX, and count its bytes."""
    standin.runs_ptx = True
    return standin


@pytest.fixture
def library(standin, monkeypatch):
    """The stand-in, with small products going to cuBLASLt as large ones do."""
    monkeypatch.setattr("placedc.targets.cuda.gemm.LARGE", {2: 0, 4: 0})
    monkeypatch.setattr("placedc.targets.cuda.gemm.WIDE", 0)
    return standin


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device type that a test's placements should be tried on."""
    if request.param == "cuda":
        request.getfixturevalue("standin").assembles = False  # test_cuda_*.py and `make ptx` see to that
    return request.param
