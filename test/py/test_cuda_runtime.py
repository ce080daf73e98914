"""The CUDA runtime on the stand-in device: loading, graphs, checks and the caller's device arrays."""

import importlib.metadata
import subprocess
import sys
import types
from pathlib import Path

import gpu_headers
import numpy as np
import pytest
import torch

import placedc as pc
from compare import Function, assert_matches
from placedc import native
from placedc.runtime.transports.cuda import device_buffers, driver, schedule
from standin import StandIn
from standin.driver import HOST
from standin.tensors import Tensor


def affine(x):
    return x * 2 + 1


def random(*shape):
    return torch.randn(shape).numpy()


def compile_affine(shape=(8, 64), **options):
    return pc.compile(Function(affine), (torch.empty(shape),), **{"placement": "cuda:0", **options})


def test_the_declarations_agree_with_the_header(monkeypatch):
    folder = importlib.metadata.distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include")
    assert gpu_headers.mismatches("cuda.h", [folder]) == ""
    monkeypatch.setitem(driver.DECLARATIONS, "cuMemFree_v2", driver.DECLARATIONS["cuInit"])
    assert "cuMemFree_v2" in gpu_headers.mismatches("cuda.h", [folder])


@pytest.mark.parametrize(
    ("machine", "message"),
    [({"gpus": 0}, "needs an NVIDIA GPU"), ({"architecture": 75}, "needs sm_80"), ({"memory": 3000}, "too little")],
)
def test_a_machine_that_cannot_run_the_plan_says_why(monkeypatch, machine, message):
    standin = StandIn(**machine).install(monkeypatch.setattr)
    with pytest.raises(pc.PlanError, match=message):
        pc.load(compile_affine())
    assert not (standin.driver.objects or standin.driver.blocks or any(standin.driver.retained))


def test_each_gpu_gets_the_closest_cubin_or_else_the_ptx(standin, monkeypatch, tmp_path):
    compile_affine(gpu=["sm_90", "sm_80", "sm_89"]).save(tmp_path / "a.plan")
    plan = pc.Plan.open(tmp_path / "a.plan")
    for architecture, number in {80: 0, 86: 0, 89: 1, 90: 2, 120: 3}.items():
        machine = StandIn(architecture=architecture).install(monkeypatch.setattr)
        pc.load(plan).close()
        assert machine.driver.images == [plan.images[number].partition(b"\0")[2][:64]]
    assert "sm_80, sm_89, sm_90" in plan.explain()


def test_a_cubin_that_does_not_load_gives_way_to_the_ptx(standin):
    standin.driver.refuses, x = {"cubins"}, random(8, 64)
    with pc.load(compile_affine()) as run:
        np.testing.assert_array_equal(run(x), affine(x))
    assert [image[:2] for image in standin.driver.images] == [b"\x7fE", b"//"]


def test_all_checks_come_to_the_host_in_one_copy_and_the_first_that_fails_is_named(standin):
    def look_up(x, rows, columns):
        x = x[rows].cumsum(0)
        return x[:, columns]

    x, good = torch.randn(4, 4), torch.arange(4)
    with pc.load(pc.compile(Function(look_up), (x, good, good + 0), placement="cuda:0")) as run:
        assert_matches(run(x, good, good), look_up(x, good, good))
        assert standin.calls["cuMemcpyDtoHAsync_v2"] == 2  # with the result
        for rows, line in ((good + 1, 1), (good, 2)):
            with pytest.raises(pc.InputError, match=f":{look_up.__code__.co_firstlineno + line}: an index"):
                run(x, rows, good + 1)


@pytest.mark.parametrize(
    ("devices", "error"),
    [({0: 0}, pc.InputError), ("0,1", pc.InputError), ([0, 2], pc.PlanError), ([0, -1], pc.PlanError)],
)
def test_bad_devices_are_refused(standin, devices, error):
    with pytest.raises(error, match=r"rank|devices"):
        pc.load(compile_affine(placement="cuda:0,1"), devices=devices)


def test_large_device_arrays_that_come_again_are_used_where_they_lie(standin, monkeypatch):
    monkeypatch.setattr(device_buffers, "IN_PLACE_BYTES", 1024)
    monkeypatch.setattr(schedule, "MAX_IN_PLACE_GRAPHS", 2)
    given, *results = (standin.arrays.empty((8, 64), np.dtype("f4"), 0) for _ in range(4))
    with pc.load(compile_affine()) as run:
        # As a caching allocator does, give the same few addresses again and again. The third gets no graph of its own.
        for result, copies in zip(results, ([0, 0, 0], [2, 0, 0], [2, 2, 2]), strict=True):
            monkeypatch.setattr(standin.arrays, "empty", lambda *_, result=result, **__: result, raising=False)
            for count in copies:
                given.memory[...], standin.driver.copied = random(8, 64), 0
                np.testing.assert_array_equal(run(given).memory, affine(given.memory))
                assert standin.driver.copied == count * given.memory.nbytes
        assert (standin.calls["cuGraphLaunch"], standin.calls["cuGraphInstantiateWithFlags"]) == (8, 3)
        assert not standin.calls["cuMemHostAlloc"]


@pytest.mark.parametrize(("step_bytes", "replays"), [(schedule.STEP_BYTES, 4), (4095, 0)])
def test_a_caller_that_keeps_its_results_gets_graphs_unless_copies_cost_more(standin, monkeypatch, step_bytes, replays):
    monkeypatch.setattr(device_buffers, "IN_PLACE_BYTES", 1024)
    monkeypatch.setattr(schedule, "STEP_BYTES", step_bytes)
    values = [torch.randn(8, 64) for _ in range(5)]
    with pc.load(compile_affine()) as run:
        assert_matches([run(Tensor.of(standin.arrays, x)).array.memory for x in values], list(map(affine, values)))
    assert standin.calls["cuGraphLaunch"] == replays


@pytest.mark.parametrize(("placement", "sbp"), [("cuda:0", "B"), ("cuda:1,0", "S0"), ("cuda:0,1", "S1")])
def test_torch_tensors_wait_for_their_stream_and_stay_on_their_gpu(standin, placement, sbp):
    x = torch.randn(8, 64)
    with pc.load(compile_affine(placement=placement, sbp={"*": sbp})) as run:
        for gpu in (0, 1):
            for given in (Tensor.of(standin.arrays, x, gpu), Tensor.of(standin.arrays, x.T.contiguous(), gpu).T):
                result = run(given)
                np.testing.assert_array_equal(result.array.memory, affine(x))
                assert result.get_device() == gpu
        assert bool(standin.calls["cuMemHostAlloc"]) == (sbp == "S1")
        with pytest.raises(pc.InputError, match="not supported"):
            run(Tensor.of(standin.arrays, x.to(torch.complex64)))


@pytest.mark.parametrize(
    ("placement", "sbp"), [("cuda:0", "B"), ("cuda:0,1", "S0"), ("cuda:0,1", "S1"), ("cuda:1,0", "P")]
)
def test_device_arrays_of_any_strides_alignment_and_gpu(standin, monkeypatch, placement, sbp):
    monkeypatch.setattr(device_buffers, "IN_PLACE_BYTES", 0)
    x, put = random(16, 64), standin.arrays.asarray
    with pc.load(compile_affine(placement=placement, sbp={"*": sbp})) as run:
        shifted = put(x.ravel())[1:513]
        shifted.memory = shifted.memory.reshape(8, 64)
        for given in (put(x)[:8], put(x, device=1)[8:], put(x)[::-2], shifted):
            result = run(given)
            np.testing.assert_array_equal(result.memory, affine(given.memory))
            assert result.device == given.device and given.memory.any()
        np.testing.assert_array_equal(run.sharded(put(x[:8])).numpy(), affine(x[:8]))
        with pytest.raises(pc.InputError, match="wrong shape"):
            run(put(x))
        with pytest.raises(pc.InputError, match="not supported"):
            run(put(x.astype(np.complex64)))


def test_one_graph_serves_all_sizes_and_copies_follow_them(standin):
    rows = torch.export.Dim("rows", max=4096)
    with pc.load(compile_affine(dynamic_shapes=[({0: rows},)])) as run:
        for count in (3, 70, 1, 9):
            x, standin.driver.copied = torch.randn(count, 64), 0
            assert_matches([run(x), run(Tensor.of(standin.arrays, x)).array.memory], [affine(x)] * 2)
            assert standin.driver.copied == 4 * x.nbytes
        pinned = [array.size for array, where in standin.driver.blocks.values() if where == HOST]
        assert max(pinned) <= 2 * 70 * 256
    assert (standin.calls["cuGraphInstantiateWithFlags"], standin.calls["cuGraphLaunch"]) == (1, 7)


def test_a_result_whose_size_comes_from_data_stays_on_the_gpu(standin):
    def positive(x):
        return x[x > 0], x + 1

    with pc.load(pc.compile(Function(positive), (torch.randn(40),), placement="cuda:0")) as run:
        for x in (*torch.randn(2, 40), -torch.ones(40)):
            assert_matches(run(x), positive(x))
            assert_matches([y.array.memory for y in run(Tensor.of(standin.arrays, x))], positive(x))


def offering(array, *names):
    """An array of a library that has only these parts of DLPack and the array API."""
    return types.SimpleNamespace(**{name: getattr(array, name) for name in names})


DLPACK = ("__dlpack__", "__dlpack_device__")


def test_a_device_array_whose_library_cannot_make_the_result_gets_it_on_the_host(standin):
    x, put = random(8, 64), standin.arrays.asarray
    lacks_the_dtype = offering(put(x), *DLPACK, "device")
    lacks_the_dtype.__array_namespace__ = lambda: types.SimpleNamespace(empty=standin.arrays.empty)
    with pc.load(pc.compile(Function(lambda a, b: a + b), (x, x), placement="cuda:0")) as run:
        for given in (offering(put(x), *DLPACK), offering(put(x), *DLPACK, "__array_namespace__"), lacks_the_dtype):
            np.testing.assert_array_equal(run(given, x), x + x, strict=True)
            np.testing.assert_array_equal(run(given, put(x)).memory, x + x)
        with pytest.raises(pc.InputError, match="must be a NumPy array"):
            run(offering(put(x), "__dlpack_device__"), x)


def test_a_dlpack_array_on_the_host_is_read_and_mutated(device):
    total = np.ones(4, np.float32)
    with pc.load(pc.compile(Function(lambda x: x.add_(1) * 2), (total,), placement=f"{device}:0")) as run:
        np.testing.assert_array_equal(run(offering(total, *DLPACK)), [4] * 4)
        np.testing.assert_array_equal(total, [2] * 4)
        with pytest.raises(pc.InputError, match="cannot be read"):
            run(offering(total.astype(">f4"), *DLPACK))


def test_a_device_array_that_the_model_mutates(standin):
    def bump(total, x, ids):
        total += x[ids]
        return x + 1

    x, ids, put = random(4), np.arange(4), standin.arrays.asarray
    plan = pc.compile(Function(bump), (torch.zeros(4), torch.zeros(4), torch.arange(4)), placement="cuda:0")
    with pc.load(plan) as run:
        whole = put(np.zeros(8, np.float32))
        run(whole[:4], x, ids), run(whole[::2], x, ids)
        with pytest.raises(pc.InputError, match="ind"):
            run(whole[4:], x, ids + 1)
        with pytest.raises(pc.InputError, match="cannot share memory"):
            run(whole[:4], whole[3:7], ids)
        with pytest.raises(pc.InputError, match="expanded"):
            run(Tensor.of(standin.arrays, torch.zeros(1)).expand(4), x, ids)
    np.testing.assert_array_equal(whole.memory, np.pad(x, (0, 4)) + np.stack([x, 0 * x], 1).ravel())


def test_a_plan_with_only_cuda_ranks_needs_no_compiled_part(standin, monkeypatch):
    plan, x = compile_affine(placement="cuda:0,1", sbp={"*": "P"}), random(8, 64)
    monkeypatch.setattr(pc, "__path__", [str(Path(pc.__file__).parent)])
    native.runtime_library.cache_clear()
    with pytest.raises(pc.PlanError, match="compiled part"):
        native.runtime_library()
    with pc.load(plan) as run:
        np.testing.assert_array_equal(run(x), affine(x))


def test_a_cpu_plan_loads_without_the_cuda_runtime(tmp_path):
    compile_affine(placement="cpu:0").save(tmp_path / "a.plan")
    program = "import sys, placedc; placedc.load(sys.argv[1]); sys.exit(any('cuda' in name for name in sys.modules))"
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.plan"], check=True)
