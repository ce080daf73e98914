"""Plans with run-time sizes, compared with eager PyTorch call by call while unused memory is poisoned."""

import copy
import math
from dataclasses import dataclass, field

import numpy as np
import torch

import placedc as pc
from placed_models import assert_matches
from placedc.runtime.buffers import Buffer

POISON = 0xFF  # NaN in any float, and -1 in any integer


@dataclass(frozen=True)
class Varying:
    """A size that differs between the calls of a test. It prints as the Python that computes it."""

    values: tuple[int, ...]
    text: str = field(compare=False)

    def __repr__(self):
        return self.text

    def __mul__(self, other):
        return Varying(tuple(value * in_call(other, n) for n, value in enumerate(self.values)), f"{self} * {other}")

    __rmul__ = __mul__


def in_call(size, number):
    return size.values[number] if isinstance(size, Varying) else size


def least(size):
    return min(size.values) if isinstance(size, Varying) else size


def most(*sizes):
    """Elements."""
    size = math.prod(sizes)
    return max(size.values) if isinstance(size, Varying) else size


def poison(run):
    """Fills the host memory that is not kept from call to call: the arenas, and the buffers of inputs and outputs."""
    for call in run._calls[None]:
        arenas = (buffer.array for buffer in run._machine._arenas.values() if type(buffer) is Buffer)
        ports = [*(buffers for _, buffers in call.inputs), *call._outputs, *call.mutated.values()]
        for memory in (*arenas, *(shard.memory for buffers in ports for shard in buffers.of_rank.values())):
            memory.view(np.uint8).fill(POISON)


def amid_poison(x):
    """A copy of the tensor, so that a kernel that reads past either end of it goes wrong."""
    memory = torch.full(((x.numel() + 128) * x.itemsize,), POISON, dtype=torch.uint8).view(x.dtype)
    return memory[64 : 64 + x.numel()].view(x.shape).copy_(x)


def check_calls(model, calls, dynamic_shapes, tolerance=1e-5, threads=None, **options):
    """Compiles the model for the first tuple of inputs in `calls`, and makes them all. Gives the plan."""
    plan, eager = pc.compile(model, tuple(calls[0]), dynamic_shapes=dynamic_shapes, **options), copy.deepcopy(model)
    with pc.load(plan, threads=threads) as run, torch.no_grad():
        for inputs in calls:
            label = f"the call with {[tuple(x.shape) for x in inputs]}"
            ours, theirs = list(map(amid_poison, inputs)), [x.clone() for x in inputs]
            poison(run)
            assert_matches(run(*ours), eager(*theirs), tolerance, label)
            assert_matches(ours, theirs, tolerance, f"inputs after {label}")
            state, expected = run.state_dict(), dict(eager.state_dict())
            assert_matches({key: state[key] for key in expected}, expected, tolerance, f"state after {label}")
    return plan
