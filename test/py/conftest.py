import pytest
import torch

from standin import StandIn


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=1, metavar="N", help="run the fuzz tests N times as long")


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def standin(monkeypatch):
    """For this test, the machine has two stand-in GPUs."""
    return StandIn().install(monkeypatch.setattr)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device type that a test's placements should be tried on."""
    if request.param == "cuda":
        request.getfixturevalue("standin")
    return request.param
