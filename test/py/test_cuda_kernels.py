"""Each kind of CUDA kernel on the stand-in device, and the stand-in's own eye for faults."""

import os
import re
import subprocess
import sys

import gpu_cases
import gpu_pack
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import placedc as pc
from compare import Function, assert_matches, check
from launches import kernels_of, kinds_of
from placedc.targets.cuda import gemm


@pytest.mark.parametrize("name", gpu_cases.KERNELS)
def test_the_cases_that_are_packed_for_a_gpu(standin, name):
    standin.assembles = False  # the tests below, `make ptx` and packing see to that
    case = gpu_cases.KERNELS[name]
    assert case.check(case.compile()) <= 1


def test_a_pack_runs_without_the_compiler(tmp_path):
    """As far as it can here: to the plan's request for a GPU."""
    gpu_pack.pack(tmp_path, {"rows-fp32": gpu_cases.KERNELS["rows-fp32"]}, "sm_90")
    program = "import sys, placedc; print(placedc.__file__); placedc.load(sys.argv[1])"
    site = [path for path in sys.path if path.endswith("site-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(site), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-S", "-c", program, "plans/rows-fp32.plan"]
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert finished.stdout.startswith(str(tmp_path))
    assert "PlanError: running on cuda needs an NVIDIA GPU" in finished.stderr


def test_bias_residual_and_layer_norm_are_one_kernel(library):
    model = gpu_cases.Function(
        lambda x, linear, norm: norm(linear(x) + x), linear=nn.Linear(64, 64), norm=nn.LayerNorm(64)
    )
    plan = check(model, [torch.randn(10, 64)], placement="cuda:0")
    assert kinds_of(plan) == ["gemm", "rows"]
    assert (kernels_of(plan)[0].rhs.row_stride, plan.manifest.entries[0].programs[0].init) == (1, None)


def gpt2_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + cubic * x**3)))


@pytest.mark.parametrize(
    ("activation", "dtype", "is_taken"),
    [
        (lambda x: F.gelu(x, approximate="tanh"), torch.bfloat16, True),
        (gpt2_gelu, torch.float16, True),
        (lambda x: gpt2_gelu(x, 0.05), torch.float16, False),
        (gpt2_gelu, torch.float32, False),
        (F.gelu, torch.bfloat16, False),
        (F.relu, torch.bfloat16, False),
    ],
)
def test_the_library_only_takes_epilogues_that_are_the_same_function(library, monkeypatch, activation, dtype, is_taken):
    monkeypatch.setattr(gemm, "SHALLOW", 0)
    model = gpu_cases.Function(lambda x, linear: activation(linear(x)), linear=nn.Linear(32, 48)).to(dtype)
    plan = check(model, [torch.randn(2, 5, 32).to(dtype)], gpu_cases.TOLERANCES[dtype], placement="cuda:0")
    assert kinds_of(plan) == ["gemm"] + ["rows"] * (not is_taken)
    assert kernels_of(plan)[0].has_gelu == is_taken


def test_few_rows_take_any_epilogue_and_narrow_weights(standin):
    model = nn.Sequential(nn.Linear(256, 40), nn.SiLU())
    assert kinds_of(check(model, [torch.randn(2, 256)], 2e-2, placement="cuda:0", precision="int8")) == ["matmul"]


def test_many_reductions_of_different_lengths_in_one_kernel(standin):
    def columns(*parts):
        return sum(x.sum(0) for x in parts)

    def rows(short, long, middling):
        return short - long.amax(-1, keepdim=True) + middling.sum(-1, keepdim=True)

    assert kinds_of(check(columns, list(torch.randn(26, 8, 512)), placement="cuda:0")).count("rows") <= 2
    check(rows, [torch.randn(3, size) for size in (7, 9000, 200)], placement="cuda:0")


@pytest.mark.parametrize(("depth", "dtype"), [(1, torch.bfloat16), (600, torch.float64), (256, torch.float16)], ids=str)
def test_attention_of_unusual_depths(standin, depth, dtype):
    q, k, v = (torch.randn(1, 1, length, depth).to(dtype) for length in (5, 40, 40))
    inputs = [q, k, v, torch.randn(5, 40) > 0]
    check(F.scaled_dot_product_attention, inputs, gpu_cases.TOLERANCES[dtype], placement="cuda:0")


def test_a_convolution_reorders_its_weight_once_at_load(standin):
    plan = check(nn.Conv2d(4, 8, 3), [torch.randn(1, 4, 6, 6)], placement="cuda:0")
    assert len(plan.manifest.entries[0].programs[0].init.results) == 1
    assert kinds_of(plan).count("matmul") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_under_extreme_masks(standin, dtype):
    q, k, v = (torch.randn(1, 1, 80, 16).to(dtype) for _ in range(3))
    mask = torch.zeros(80, 80, dtype=dtype)
    mask[0], mask[1], mask[2, :70], q[0, 0, 3, 0] = -torch.inf, torch.finfo(dtype).min, -torch.inf, torch.nan
    with pc.load(pc.compile(Function(F.scaled_dot_product_attention), (q, k, v, mask), placement="cuda:0")) as run:
        got = run(q, k, v, mask)
    expected = ((q.float() @ k.float().mT / 4 + mask.float()).softmax(-1) @ v.float()).to(dtype)
    expected[0, 0, 0] = 0
    assert_matches(got, expected, gpu_cases.TOLERANCES[dtype])


def without_barriers(llvm_ir):
    return re.sub(r"  call void @llvm.nvvm.barrier.*\n", "", llvm_ir)


def off_by_a_vector(llvm_ir):
    return re.sub(r"(getelementptr .*?)float(, ptr %0,)", r"\1<2 x float>\2", llvm_ir)


def off_by_a_word(llvm_ir):
    return re.sub(r"(getelementptr .*?)float(, ptr %0,)", r"\1i8\2", llvm_ir)


@pytest.mark.parametrize(
    ("fault", "report"),
    [(without_barriers, "race in shared memory"), (off_by_a_vector, "out of bounds"), (off_by_a_word, "misaligned")],
)
def test_the_stand_in_catches_a_planted_fault(standin, fault, report):
    standin.edit = fault
    with pytest.raises(pc.RankError, match=report):
        check(lambda x: x.softmax(-1), [torch.randn(3, 1024)], placement="cuda:0")
    standin.edit = str
    check(lambda x: x.softmax(-1), [torch.randn(3, 1024)], placement="cuda:0")


def test_the_stand_in_poisons_fresh_memory(standin):
    standin.edit = lambda llvm_ir: re.sub(r"  store .*\n", "", llvm_ir)
    with pc.load(pc.compile(Function(torch.exp), (torch.ones(8),), placement="cuda:0")) as run:
        assert run(torch.ones(8)).isnan().all()


@pytest.mark.parametrize("gpu", ["sm_75", "h100", [], 90, ["sm_90", "sm90"], "sm_99"])
def test_an_unknown_gpu_is_refused(gpu):
    with pytest.raises(pc.CompileError, match=r"unknown gpu|sm_99"):
        pc.compile(Function(torch.exp), (torch.ones(8),), placement="cuda:0", gpu=gpu)


def test_explain_gives_each_kernel_its_grid_registers_and_bytes():
    plan = pc.compile(Function(torch.exp), (torch.ones(1024, 256),), placement="cuda:0", gpu="sm_90")
    assert "Launches: 1 a call, moving 2.0 MiB" in plan.explain()
    assert re.search(r"1 x +rows_0 +512 x 128 +[1-9]\d? +2.0 MiB", plan.explain())
