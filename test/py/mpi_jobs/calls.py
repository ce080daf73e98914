"""What every process of a healthy job of three does: `calls.py FOLDER`, where test_mpi.py has put the plans."""

import functools
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import placedc as pc
from placedc.plan.file import PlanFile
from placedc.runtime import affinity

sys.path.append(str(Path(__file__).parents[1]))
from topologies import cores_by_thread, describe

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[1])
RANK = COMM.rank


def load(name, **options):
    return pc.load(FOLDER / f"{name}.plan", comm=COMM, timeout=60, **options)


def alone(name, **options):
    return pc.load(FOLDER / f"{name}.plan", **options)


def same(actual, expected):
    np.testing.assert_equal(actual, expected)


def example(name):
    return list(np.load(FOLDER / f"{name}.inputs.npz").values())


def raises_everywhere(kind, text, action):
    with pytest.raises(kind, match=text) as caught:
        action()
    assert len(set(COMM.allgather(str(caught.value)))) == 1
    return str(caught.value)


def results_match_eager_and_one_process():
    for name in ("transformer", "pipeline", "relay", "layouts"):
        inputs, eager = example(name), np.load(FOLDER / f"{name}.outputs.npz").values()
        for threads in (1, 2):
            with load(name, threads=threads) as run, alone(name) as reference:
                for actual, expected in zip(run(*inputs), eager, strict=True):
                    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
                for _ in range(3):
                    inputs = [np.roll(x, 1) for x in inputs]
                    same(run(*inputs), reference(*inputs))
            inputs = example(name)


def sharded_results_stay_where_they_are():
    inputs = example("layouts")
    with load("layouts") as run, alone("layouts") as reference:
        results = run.sharded(*inputs)
        for actual, expected in zip(results, reference.sharded(*inputs), strict=True):
            assert actual.local_ranks == [rank for rank in expected.placement.ranks if rank == RANK]
            for rank in actual.local_ranks:
                same(actual.to_local(rank), expected.to_local(rank))
            same(run.gather(actual), expected.numpy())
            assert str(actual.placement) in repr(actual)
        with pytest.raises(pc.InputError, match=r"run\.gather"):
            results[0].numpy()


def each_process_gives_its_own_shard():
    x, y = example("layouts")
    rows, columns = np.array_split(x, 3), np.array_split(x, 3, axis=1)
    with load("layouts") as run:
        expected = run(x, y)
        for given in (
            pc.from_local({RANK: rows[RANK]}, "cpu:0,1,2", "S0", x.shape),
            pc.from_local({RANK: columns[RANK]}, "cpu:0,1,2", "S1"),
            pc.from_local({1: x} if RANK == 1 else {}, "cpu:1", "B", x.shape, x.dtype),
            pc.global_tensor(x, "cpu:2,0", "P"),
        ):
            same(run(given, y), expected)
        first_only = pc.from_local({0: rows[0]}, "cpu:0,1,2", "S0", x.shape)
        raises_everywhere(pc.InputError, "on rank 1: `x` lacks the shard of rank 1", lambda: run(first_only, y))


def state_and_random_values():
    with load("counter", seed=5) as run, alone("counter", seed=5) as reference:
        mine, theirs = example("counter"), example("counter")
        for _ in range(3):
            same(run(*mine), reference(*theirs))
            same(mine, theirs)
        assert not np.array_equal(mine[0], example("counter")[0])
        same(run.state_dict(), reference.state_dict())
    draws = []
    for _ in range(2):
        with load("counter") as run:
            draws.append(run(*example("counter"))[1])
            same(COMM.allgather(draws[-1]), [draws[-1]] * 3)
    assert not np.array_equal(*draws)
    raises_everywhere(pc.InputError, "rank 2: loads with seed=2", lambda: load("counter", seed=RANK))


def other_weights():
    for name in ("transformer", "pipeline", "relay"):
        inputs = example(name)
        with load(name) as run, alone(name) as reference:
            same(run.state_dict(), reference.state_dict())
            halved = {key: value / 2 for key, value in reference.state_dict().items()}
            before = run(*inputs)
            lacking = functools.partial(run.load_state_dict, {} if RANK == 1 else halved)
            raises_everywhere(pc.PlanError, "on rank 1: .* lack", lacking)
            same(run(*inputs), before)
            run.load_state_dict(halved)
            reference.load_state_dict(halved)
            same(run(*inputs), reference(*inputs))
            same(run.state_dict(), halved)


def only_its_own_weights_are_read():
    with alone("relay") as reference:
        expected, weights = reference(*example("relay")), reference.state_dict()
    own = {name: value for name, value in weights.items() if name.startswith(f"layers.{RANK}.")}
    with load("relay", weights=own) as run:
        same(run(*example("relay")), expected)

    # The last bytes of the file are weights of one rank. Only that rank minds if its copy of them is damaged.
    data = bytearray((FOLDER / "relay.plan").read_bytes())
    data[-1] ^= 1
    (FOLDER / f"damaged{RANK}.plan").write_bytes(data)
    message = raises_everywhere(pc.PlanError, r"on rank \d: .* is damaged", lambda: load(f"damaged{RANK}"))
    with load("relay" if message.startswith(f"on rank {RANK}") else f"damaged{RANK}") as run:
        same(run(*example("relay")), expected)


def bad_calls_fail_everywhere_and_do_no_harm():
    (ids,) = example("transformer")
    with load("transformer") as run, alone("transformer") as reference:
        expected, bad = run(ids), ids.copy()
        bad[-1, -1] = 1000
        with pytest.raises(pc.InputError) as in_one_process:
            reference(bad)
        for given in (bad, bad if RANK == 2 else ids):
            assert raises_everywhere(pc.InputError, None, functools.partial(run, given)) == str(in_one_process.value)
        raises_everywhere(pc.InputError, "^`ids` has the wrong shape", lambda: run(ids[1:]))
        raises_everywhere(pc.InputError, "^on rank 1: `ids` has the wrong", lambda: run(ids[RANK == 1 :]))
        raises_everywhere(pc.InputError, "rank 0: makes a sharded", lambda: (run if RANK else run.sharded)(ids))
        same(run(ids), expected)


def processes_check_their_plans_and_their_number():
    raises_everywhere(pc.PlanError, "ranks 0, 1: opens the plan", lambda: load("relay" if RANK == 2 else "layouts"))
    raises_everywhere(pc.PlanError, "on rank 1: cannot read", lambda: load("absent" if RANK == 1 else "layouts"))
    raises_everywhere(pc.PlanError, "is for 2 processes.* has 3", lambda: load("pair"))
    raises_everywhere(pc.InputError, "on rank 0: `threads`", lambda: load("layouts", threads=RANK))
    path = FOLDER / "layouts.plan"
    assert pc.Plan.open(path).fingerprint() == PlanFile(path).fingerprint
    pc.load(pc.Plan.open(path) if RANK else path, comm=COMM).close()


def the_communicator_stays_the_users():
    pair = COMM.Split(0 if RANK else MPI.UNDEFINED)
    if RANK:
        anything = pair.Irecv(note := np.zeros(1), MPI.ANY_SOURCE, MPI.ANY_TAG)
        with pc.load(FOLDER / "pair.plan", comm=pair) as run, alone("pair") as reference:
            same(run(*example("pair")), reference(*example("pair")))
        pair.Send(np.ones(1), 1 - pair.rank)
        anything.Wait()
        assert note == 1


def processes_share_the_cores():
    def threads():
        return len(os.listdir("/proc/self/task"))

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    before = threads()
    with load("relay"):
        assert threads() == before
    with load("relay", threads=2) as run:
        assert threads() == before + 1
        caller = threading.Thread(target=run, args=example("relay"))
        caller.start()
        caller.join()
    os.sched_setaffinity(0, cores)


def processes_that_no_launcher_has_bound_are_dealt_over_the_nodes():
    cores, folders = os.sched_getaffinity(0), (affinity.NODES, affinity.PROCESS)
    if len(pair := sorted(cores)[:2]) < 2:
        return
    (own := FOLDER / f"machine{RANK}").mkdir(exist_ok=True)
    affinity.NODES, affinity.PROCESS = describe(own, pair)
    for launched, expected in [([pair] * 3, [0, 0, 1]), ([pair, pair[:1], pair], [0, 0, 1]), ([pair[1:]] * 3, [1] * 3)]:
        os.sched_setaffinity(0, launched[RANK])
        before = cores_by_thread()
        with load("relay", threads=2):
            assert [x for thread, x in cores_by_thread().items() if thread not in before] == [{pair[expected[RANK]]}]
    os.sched_setaffinity(0, cores)
    affinity.NODES, affinity.PROCESS = folders


def sizes_and_loops():
    with load("shrinker") as run:
        (call,) = run._calls[None]
        for rows in (1, 2, 31):
            x = np.random.default_rng(rows).uniform(-1, 1, (rows, 8)).astype(np.float32)
            x[-1, -1] = 1
            same(run(x * 2**rows), (x, x[x[:, 0] > 0]))
            messages = [message for schedule in call.schedule.schedules.values() for message in sent(schedule)]
            assert 0 < COMM.allreduce(sum(message.size for message in messages)) < 8 * x.nbytes + 512  # for scalars
        raises_everywhere(pc.InputError, "rows=2", lambda: run(x[: 2 + RANK]))


def sent(schedule):
    return [message for message in schedule._transport._table if message.is_sent]


for case in (
    sizes_and_loops,
    results_match_eager_and_one_process,
    sharded_results_stay_where_they_are,
    each_process_gives_its_own_shard,
    state_and_random_values,
    other_weights,
    only_its_own_weights_are_read,
    bad_calls_fail_everywhere_and_do_no_harm,
    processes_check_their_plans_and_their_number,
    the_communicator_stays_the_users,
    processes_share_the_cores,
    processes_that_no_launcher_has_bound_are_dealt_over_the_nodes,
):
    case()
print(f"rank {RANK} passed")
