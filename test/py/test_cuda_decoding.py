"""What a token costs on a GPU: its launches, its blocks and the bytes that it reads."""

import re

import gpu_cases
import numpy as np
import pytest
import torch

import placedc as pc
from compare import check
from placedc.plan.program import Run
from placedc.targets.cuda import overlap
from text_models import word_tokenizer

DECODE_ONLY = (("cache_length", 4096), ("chunk_sizes", ()))


def test_a_llama_layer_is_eight_launches_that_fill_the_gpu():
    with torch.device("meta"):
        model = gpu_cases.llama(1, 2)[0].eval().to(torch.bfloat16)
    plan = pc.compile_generator(model, word_tokenizer(), placement="cuda:0", gpu="sm_90", **dict(DECODE_ONLY))
    code, steps = plan.manifest.cuda, plan.manifest.entries[0].programs[0].steps
    launched = [code.kernels[step.kernel].symbol for step in steps if isinstance(step, Run)]
    first, second = (number for number, symbol in enumerate(launched) if symbol.startswith("attention"))
    assert second - first <= 8
    large = [kernel for kernel, usage in zip(code.kernels, code.usage, strict=True) if usage.moved > 1 << 20]
    assert len(large) >= 6 and min(kernel.blocks for kernel in large) >= 128
    assert not any(usage.spilled for usage in code.usage)


def test_a_kernel_does_not_spill_while_there_are_registers_to_spare():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.RMSNorm(4096), torch.nn.Linear(4096, 6144, bias=False)).bfloat16()
    plan = pc.compile(model, (torch.zeros(1, 4096).bfloat16(),), placement="cuda:0", gpu="sm_90")
    assert not any(usage.spilled for usage in plan.manifest.cuda.usage)


def test_decoding_reads_the_weights_once_and_only_the_live_cache(interpreter):
    case = gpu_cases.Decoding(lambda: gpu_cases.llama(1, 1, 256, 4, 96), torch.bfloat16, DECODE_ONLY)
    model, _ = case.build()
    weights, position = sum(x.nbytes for x in model.parameters()), 2 * 64 * 2  # a key and a value
    with pc.load(case.compile()) as run:
        for start in (0, 1000):
            interpreter.driver.traffic.clear()
            run(np.zeros((1, 1), np.int64), np.array(start))
            needed = weights + (start + 1) * position
            assert needed <= sum(launch.read for launch in interpreter.driver.traffic) <= 1.1 * needed


def test_a_gated_activation_and_a_norm_are_part_of_the_matmul(standin):
    def gated(x, norm, linear):
        gate, up = linear(norm(x)).chunk(2, -1)
        return gate.sigmoid() * up

    model = gpu_cases.Function(gated, norm=torch.nn.RMSNorm(48), linear=torch.nn.Linear(48, 20, bias=False))
    assert len(check(model, [torch.randn(2, 48)], placement="cuda:0").manifest.cuda.kernels) == 1


def test_a_long_product_with_few_results_is_shared_among_blocks(standin):
    plan = check(torch.matmul, [torch.randn(2**16), torch.randn(2**16)], placement="cuda:0")
    assert plan.manifest.cuda.kernels[0].blocks == 4


@pytest.mark.parametrize(("gpu", "overlaps"), [("sm_90", True), ("sm_80", False)])
def test_only_a_cubin_that_waits_is_started_early(standin, monkeypatch, gpu, overlaps):
    """For sm_80, this GPU takes the PTX, in which the wait is a comment."""
    monkeypatch.setattr(overlap, "OVERLAPS", True)
    check(torch.exp, [torch.randn(8)], placement="cuda:0", gpu=gpu)
    assert bool(standin.driver.overlapping_launches) == overlaps


def test_the_stand_in_catches_a_kernel_that_does_not_wait(standin):
    standin.edit = lambda llvm_ir: re.sub(r".*griddepcontrol.wait.*\n", "", llvm_ir)
    with pytest.raises(pc.RankError, match="does not wait for the kernel before it"):
        check(torch.exp, [torch.randn(8)], placement="cuda:0")
