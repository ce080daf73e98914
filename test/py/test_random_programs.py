"""Random programs under random layouts give what eager PyTorch gives."""

import pytest

from random_programs import RandomProgram


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled("device", "seed")
def test_a_random_program(device, seed):
    program = RandomProgram(seed, device)
    print(program)  # shown if the test fails
    program.check()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sampled("device", "seed")
def test_a_random_program_with_run_time_sizes(device, seed):
    program = RandomProgram(seed, device, steps=15, is_dynamic=True)
    print(program)
    program.check()
