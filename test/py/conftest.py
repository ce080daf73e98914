import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu"])
def device(request):
    """Each device type that a test's placements should be tried on."""
    return request.param
