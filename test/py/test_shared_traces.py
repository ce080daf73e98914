"""An entry with fixed sizes takes the trace of one whose sizes vary, where that holds for it."""

import torch
from torch.export import Dim

import placedc as pc
from compare import Function
from placedc.frontend.capture import repeat


def scaled(x, factor):
    return x * x.shape[0] * factor if x.shape[0] != 3 else -x


def test_only_an_instance_of_the_varying_entry_shares_its_trace(monkeypatch):
    fixed = {
        "instance": (torch.ones(1, 2), 2),
        "other_path": (torch.ones(3, 2), 2),
        "past_the_bound": (torch.ones(9, 2), 2),
        "other_size": (torch.ones(1, 3), 2),
        "other_constant": (torch.ones(1, 2), 5),
        "other_dtype": (torch.ones(1, 2).double(), 2),
    }
    jobs, trace = [], repeat.Call
    monkeypatch.setattr(repeat, "Call", lambda job, *rest: jobs.append(job) or trace(job, *rest))
    entries = {name: (args, None) for name, args in fixed.items()}
    entries["any"] = (torch.ones(8, 2), 2), None, [({0: Dim("n", min=1, max=8)}, None)]
    plan = pc.compile(Function(scaled), entries=entries)
    assert len(jobs) == len(entries) - 1 and not plan.manifest.entries[0].symbols
    with pc.load(plan) as run:
        assert all(run(*args).equal(scaled(*args)) for args in fixed.values())
