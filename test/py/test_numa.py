"""Ranks on cores and NUMA nodes. The topologies are described, so no test needs a machine that has them."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from placedc.cli.main import main
from placedc.runtime import affinity, node_memory
from placedc.runtime.capacity import Capacity
from topologies import cores_by_thread, cores_while_calling, describe

CORES = sorted(os.sched_getaffinity(0))[:2]
X = torch.randn(64, 256)
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def use(nodes, allowed=None, **process):
        for name, folder in zip(("NODES", "PROCESS"), describe(tmp_path, nodes, **process), strict=True):
            monkeypatch.setattr(affinity, name, folder)
        if allowed:
            monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))

    return use


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)).requires_grad_(False)


@pytest.fixture(scope="module")
def plan(model):
    """Both ranks read the first weight, and each has half of the second."""
    return pc.compile(model, (X,), placement="cpu:0,1", sbp={"0.weight": "B", "1.weight": "S0"})


@pytest.mark.parametrize(
    ("nodes", "allowed", "ranks", "expected"),
    [
        (["0-3,8-11", "4-7,12-15"], range(16), 2, [("0-3,8-11", 8, 0), ("4-7,12-15", 8, 1)]),
        (["0-3", "4-7"], range(8), 4, [("0-3", 2, 0), ("0-3", 2, 0), ("4-7", 2, 1), ("4-7", 2, 1)]),
        (["0-5", "6-11"], range(12), 3, [("0-5", 4, 0), ("0-11", 4, None), ("6-11", 4, 1)]),
        (["0-1", "2-3", "4-5", "6-7"], range(8), 2, [("0-3", 4, None), ("4-7", 4, None)]),
        (["0-15", "16-31"], range(2, 32), 2, [("2-15", 14, 0), ("16-31", 15, 1)]),
        (["0", "", "1"], range(2), 3, [("0", 1, 0), ("0", 1, 0), ("1", 1, 2)]),
        (["0-3", "4-7"], range(4), 2, []),
        (["0-3", "4-7"], range(8), 1, []),
        (["0-7"], range(8), 2, []),
    ],
)
def test_ranks_are_dealt_over_the_nodes(machine, nodes, allowed, ranks, expected):
    machine(nodes, allowed)
    dealt = affinity.dealt_affinities(range(ranks)).values()
    assert [(affinity._list_text(x.cores), x.share, x.node) for x in dealt] == expected


@pytest.mark.parametrize(
    ("process", "nodes"), [({"memory": "1"}, [None, 1]), ({"policy": "interleave:0-1"}, [None] * 2)]
)
def test_memory_stays_where_a_container_or_numactl_wants_it(machine, process, nodes):
    machine(["0-3", "4-7"], range(8), **process)
    assert [x.node for x in affinity.dealt_affinities([0, 1]).values()] == nodes


def test_threads_follow_the_given_cores(machine):
    machine(["0-3", "4-7"], range(8))
    given = affinity.given_affinities("0-3/4-7/4-7", [0, 2, 5], [0, 2, 5], [0, 2, 5])
    assert affinity.Threads(8, given).by_rank([0, 2, 5]) == [4, 2, 2]


@two_cores
@pytest.mark.parametrize("cpus", [None, CORES[::-1], "any"])
def test_threads_are_bound_and_the_caller_only_during_a_call(machine, model, plan, cpus):
    machine(CORES)
    before = cores_by_thread()
    with pc.load(plan, cpus=cpus, threads=2) as run:
        (worker,) = (cores for thread, cores in cores_by_thread().items() if thread not in before)
        if cpus == "any":
            assert worker == os.sched_getaffinity(0)
        else:
            assert [cores_while_calling(lambda: run(X)), worker] == [{core} for core in cpus or CORES]
        torch.testing.assert_close(run(X), model(X))


@two_cores
@pytest.mark.parametrize(("can_move", "has_room"), [(True, True), (False, True), (True, False)])
def test_each_node_has_the_weights_that_it_reads(machine, monkeypatch, model, plan, can_move, has_room):
    machine(CORES)
    nodes, reserve = {}, node_memory.reserve  # by the addresses that were put there

    def note(array, node):
        nodes[range(array.ctypes.data, array.ctypes.data + array.nbytes)] = node
        return array

    monkeypatch.setattr(node_memory, "move_pages", lambda array, node: can_move and note(array, node) is array)
    monkeypatch.setattr(node_memory, "reserve", lambda size: note(reserve(size), CORES.index(*os.sched_getaffinity(0))))
    monkeypatch.setattr(node_memory, "memory_capacity", lambda: Capacity(2**40 * has_room, ""))
    with pc.load(plan) as run:
        for sign in (1, -1):
            found = [
                [next(node for span, node in nodes.items() if x.address in span) for x in binding.buffers["parameter"]]
                for binding in run._calls[None][0].schedule.bindings
            ]
            assert found == [[0, 0], [has_room, 1]]
            torch.testing.assert_close(run(X), sign * model(X))
            nodes.clear()
            run.load_state_dict(run.state_dict() | {"0.weight": -model[0].weight})


def test_linux_moves_the_pages():
    if not os.path.exists("/proc/self/numa_maps") or not node_memory.move_pages(np.ones(1), 0):
        pytest.skip("needs libnuma, and the right to move pages")
    assert node_memory.move_pages(np.ones(1 << 16)[1:], 0) and not node_memory.move_pages(np.ones(1 << 16), 1023)


@pytest.mark.parametrize(
    ("cpus", "message"),
    [
        ("0-3", r"each of the cpu ranks \[0, 1\]"),
        ({0: [0], 2: [0]}, r"each of the cpu ranks \[0, 1\]"),
        ([CORES, []], "rank 1 one or more cores"),
        ("0/3-1", "rank 1 one or more cores"),
        ([CORES, [8000]], "rank 1 the core 8000, .* may use"),
    ],
)
def test_bad_cores_are_refused(plan, cpus, message):
    with pytest.raises(pc.InputError, match=message):
        pc.load(plan, cpus=cpus)


def test_the_flag(plan, tmp_path, capsys):
    plan.save(tmp_path / "plan")
    np.savez(tmp_path / "inputs.npz", X)
    command = ["run", str(tmp_path / "plan"), str(tmp_path / "inputs.npz"), "--cpus"]
    assert main([*command, f"{CORES[0]}/{CORES[-1]}"]) == 0
    assert main([*command, "8000/8001"]) != 0 and "the core 8000" in capsys.readouterr().err
