"""An entry with fixed sizes takes the trace of one whose sizes vary, where that holds for it."""

import pytest
import torch
from torch.export import Dim

import placedc as pc
from compare import Function
from placedc.frontend.capture import repeat


def scaled(x, factor=1):
    return x * x.shape[0] * factor if x.shape[0] != 3 else -x


@pytest.mark.parametrize(
    ("args", "traces"),
    [
        ((torch.ones(1, 2), 2), 1),
        ((torch.ones(3, 2), 2), 2),  # the other path
        ((torch.ones(9, 2), 2), 2),  # past the bound
        ((torch.ones(1, 3), 2), 2),
        ((torch.ones(1, 2), 5), 2),
        ((torch.ones(1, 2).double(), 2), 2),
    ],
)
def test_only_an_instance_of_the_varying_entry_shares_its_trace(args, traces, monkeypatch):
    calls, trace = [], repeat.Call
    monkeypatch.setattr(repeat, "Call", lambda *given: calls.append(given) or trace(*given))
    varying = (torch.ones(8, 2), 2), None, [({0: Dim("n", min=1, max=8)}, None)]
    plan = pc.compile(Function(scaled), entries={"fixed": (args, None), "any": varying})
    assert len(calls) == traces and not plan.manifest.entries[0].symbols
    with pc.load(plan) as run:
        assert run.entries["fixed"](*args).equal(scaled(*args))
