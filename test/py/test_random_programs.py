"""Random programs under random layouts give what eager PyTorch gives."""

import pytest

from random_programs import RandomProgram


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(device, seed):
    program = RandomProgram(seed, device)
    print(program)  # shown if the test fails
    program.check()
