"""What docs/limits.md promises: up to each limit things work, and beyond it they are refused."""

import numpy as np
import pytest
import torch

import placedc as pc
from compare import Function, check
from placedc.cli import opt
from placedc.plan import file as plan_file
from placedc.plan.layout_file import LayoutFile
from placedc.runtime import capacity
from test_formats import PLANS


def test_the_largest_mesh_is_read_from_its_own_text():
    largest = pc.placement("cpu", np.arange(4096).reshape(4, 4, 4, 4, 2, 2, 2, 2))
    assert pc.placement(str(largest)) == pc.placement(f"cpu:{largest.nested()}") == largest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cpu", range(4097)), "at most 4096 ranks"),
        (("cpu", range(10**30)), "at most 4096 ranks"),
        (("cpu:4096",), "from 0 to 4095"),
        (("cpu:0" + "/" * 8 + "1",), "at most 8 axes"),
        (("cpu:" + "[" * 9 + "0" + "]" * 9,), "at most 8 axes"),
        (("cpu:" + "[" * 10**5,), "cannot read"),
        (("cpu:" + "0," * 10**7,), "cannot read"),
    ],
    ids=range(7),
)
def test_larger_meshes_are_refused_in_few_words(arguments, message):
    with pytest.raises(pc.CompileError, match=message) as refusal:
        pc.placement(*arguments)
    assert len(str(refusal.value)) < 200


def test_tensors_have_up_to_24_dimensions():
    x = torch.randn([2] * 6 + [1] * 17 + [3])
    check(lambda x: (x @ x.mT).transpose(0, 5).softmax(1), [x], placement="cpu:0,1/2,3", sbp={"*": "S0,S2"})
    for function, given in ((torch.sin, x[None]), (lambda x: x[None], x)):
        with pytest.raises(pc.CompileError, match="25 dimensions, and the limit is 24"):
            pc.compile(Function(function), (given,))


def test_positions_beyond_two_to_the_31():
    """Untouched pages cost nothing. scripts/check_large_tensors.py has the ops that read every element."""
    x, far = np.zeros(2**31 + 100, np.uint8), torch.tensor([2**31 - 1, 2**31, -1, 5])
    x[far], x[2**31 + 16] = [1, 2, 3, 4], 9
    function = Function(lambda x, far: (x[far], x[16 :: 2**26], x[-100:] + 1))
    with pc.load(pc.compile(function, (torch.from_numpy(x), far))) as run:
        np.testing.assert_equal(run(x, far.numpy()), function(x, far.numpy()))


def test_a_plan_that_needs_more_memory_than_there_is_fails_at_load():
    plan = pc.compile(Function(lambda x: x.expand(2**44) + 1), (torch.ones(1),))
    with pytest.raises(pc.PlanError, match=r"needs 65536\.0 GiB of memory, and .* is \d"):
        pc.load(plan)
    with pytest.raises(pc.CompileError, match=r"limit of 2\^56"):
        pc.compile(Function(lambda x: x.expand(2**57)), (torch.ones(1),))


@pytest.mark.parametrize(
    ("membership", "limit"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(membership, limit, tmp_path, monkeypatch):
    for name, text in (("own", f"5:cpu:/\n{membership}\n"), (limit, "1024\n"), ("job/step/memory.max", "max\n")):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "CONTROL_GROUPS", tmp_path)
    with pytest.raises(pc.PlanError, match=r"container or job is 1\.0 KiB"):
        pc.load(PLANS[-1])


def test_files_that_are_too_large_are_not_read(tmp_path):
    header = plan_file.MAGIC + np.array([plan_file.VERSION, 2**30 + 1, 0], "<u8").tobytes()
    (tmp_path / "large.plan").write_bytes(header)
    with pytest.raises(pc.PlanError, match=f"the limit is {2**30}"):
        pc.Plan.open(tmp_path / "large.plan")
    with pytest.raises(pc.CompileError, match="limit of 16 MiB"):
        LayoutFile.read("/dev/zero")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 10**5, "nest deeper than 100"),
        ('"placed.iota"() : () -> () loc("\\ff":1:1)', ":1: a string is not UTF-8"),
        ('\ufeff"placed.iota"() : () -> () loc("/dev/zero":1:1)\r\n', "requires one result"),
        ("%0 = placed.iota : tensor<72057594037927937xi64>", "2^56 elements"),
        ("module attributes {a.b = #placed.placement<cpu, [4096]>} {}", "limit of 4096"),
    ],
    ids=range(5),
)
def test_ir_beyond_the_limits_is_an_error(text, message, tmp_path, capsys):
    (tmp_path / "given.mlir").write_text(text)
    assert opt.main([str(tmp_path / "given.mlir")]) == 1
    assert message in capsys.readouterr().err
