"""Calling a loaded plan: what it takes, what it gives back, and how it shares the process."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import placedc as pc
from compare import Function, assert_matches, check
from placedc.targets.cpu import backend


class Scale(torch.nn.Module):
    def forward(self, x, factor):
        return {"scaled": x * factor, "same": x}


# Small tensors are copied in and out, and large ones used where they are.
@pytest.fixture(scope="module", params=[((6, 5), "S(0)"), ((300, 70), "S(0)"), ((300, 70), "S(1)"), ((300, 70), "B")])
def scale(request):
    shape, sbp = request.param
    plan = pc.compile(Scale(), (torch.ones(shape), torch.ones(())), placement="cpu:0,1", sbp={"x": sbp})
    with pc.load(plan) as run:
        yield run, np.random.default_rng(0).standard_normal(shape, np.float32)


TWO = np.float32(2)


def test_inputs_are_read_as_their_values(scale):
    run, x = scale
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    variants = [
        np.asfortranarray(x),
        np.repeat(x, 2, 1)[:, ::2],
        x[::-1].copy()[::-1],
        x.astype(">f4"),
        unaligned,
        read_only,
    ]
    for variant in variants:
        np.testing.assert_array_equal(run(variant, TWO)["scaled"], x * 2)
    result = run(factor=TWO, x=torch.from_numpy(x.T.copy()).requires_grad_().T)
    assert torch.equal(result["scaled"], torch.from_numpy(x * 2))


def test_results_belong_to_the_caller(scale):
    run, x = scale
    first = run(x, TWO)
    run(x + 1, TWO)
    np.testing.assert_array_equal(first["scaled"], x * 2)
    np.testing.assert_array_equal(first["same"], x)
    assert not np.shares_memory(first["same"], x)


def test_wrong_arguments_are_named_and_the_runner_goes_on(scale):
    run, x = scale
    for arguments, keywords, message in [
        ((x[1:], TWO), {}, rf"`x` has the wrong shape.*float32\[{len(x)}, .*float32\[{len(x) - 1}, "),
        ((x.astype(np.float64), TWO), {}, "`x` has the wrong dtype.*float32.*float64"),
        ((x, "two"), {}, "`factor` must be a NumPy array"),
        ((x,), {}, "`factor` is missing"),
        ((x,), {"factr": TWO}, "no `factr`. Did you mean `factor`"),
        ((x, TWO, TWO), {}, "too many"),
        ((x, TWO), {"offset": TWO}, "unexpected argument `offset`"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            run(*arguments, **keywords)
    np.testing.assert_array_equal(run(x, TWO)["scaled"], x * 2)


def test_several_threads_share_a_runner(scale):
    run, x = scale
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: run(x, np.float32(i))["scaled"], range(200)))
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, x * np.float32(i))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_load_again(scale):
    run, x = scale
    if not (child := os.fork()):
        try:
            run(x, TWO)
        except pc.PlanError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_entries_are_chosen_by_shape_and_share_their_weights():
    model = torch.nn.Linear(6, 70).requires_grad_(False)
    inputs = {"one": torch.randn(1, 6), "many": torch.randn(9, 6)}
    plan = pc.compile(model, entries={name: ((x,), {}) for name, x in inputs.items()})
    assert len(plan.manifest.shards) == 2
    with pc.load(plan) as run:
        for name, x in inputs.items():
            assert_matches([run(x), run.entries[name](x)], [model(x)] * 2)
        with pytest.raises(pc.InputError, match=r"(?s)one\(input: float32\[1, 6\]\).*many\(input: float32\[9, 6\]\)"):
            run(torch.randn(2, 6))


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def is_asleep(thread):
    with open(f"/proc/self/task/{thread}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "S"


@pytest.mark.parametrize("ranks", [2, 16])
def test_many_ranks_make_progress_then_sleep_then_end(ranks):
    x = torch.randn(33, 40)
    plan = pc.compile(
        Function(lambda x: x.softmax(0)), (x,), placement=pc.placement("cpu", range(ranks)), sbp={"*": "S(0)"}
    )
    before = thread_ids()
    with pc.load(plan) as run:
        for _ in range(50):
            assert_matches(run(x), x.softmax(0))
        ours = thread_ids() - before
        assert len(ours) == ranks - 1
        for _ in range(1000):
            if all(map(is_asleep, ours)):
                break
            time.sleep(0.01)
        assert all(map(is_asleep, ours))
    with pytest.raises(pc.PlanError, match="closed"):
        run(x)


def test_ctrl_c_ends_a_long_call_and_the_runner_goes_on():
    def power(x):
        for _ in range(30):
            x = x @ x
        return x

    x = torch.eye(1200)
    with pc.load(pc.compile(Function(power), (x,))) as run:
        timer = threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(1000):
                run(x)
        assert torch.equal(run(x), x)


def test_ctrl_c_ends_a_compile_and_leaves_nothing_running(monkeypatch):
    def interrupted(*arguments, **options):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return compile_llvm_ir(*arguments, **options)

    x, compile_llvm_ir, before = torch.randn(4), backend.compile_llvm_ir, set(threading.enumerate())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, "compile_llvm_ir", interrupted)
        pc.compile(Function(torch.sin), (x,))
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    check(torch.sin, [x])
