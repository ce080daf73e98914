"""A slice of the CUDA tests on the real PTX (`make ptx` runs them all so), and the interpreter's own instructions."""

import numpy as np
import pytest
import torch
from gpu_cases import KERNELS

from compare import check
from placedc.targets.cuda.lower import to_cubin
from standin import ptx
from standin.driver import Driver

THREADS = np.arange(128, dtype=np.int32)  # two blocks of 64


@pytest.mark.parametrize("name", ["attention-bf16", "state"])
def test_cases_that_are_packed_for_a_gpu(interpreter, name):
    assert KERNELS[name].check(KERNELS[name].compile()) <= 1


@pytest.mark.parametrize("shift", [torch.bitwise_left_shift, torch.bitwise_right_shift])
def test_a_shift_by_a_count_that_needs_more_than_32_bits(interpreter, shift):
    counts = torch.tensor([0, 3, 63, 64, 2**32, 2**32 + 1, -1])
    check(shift, [torch.full((7,), 5), counts], tolerance=0, placement="cuda:0")


def test_a_launch_counts_its_bytes(interpreter):
    check(lambda x, bias: x + bias, [torch.randn(300, 64), torch.randn(64)], placement="cuda:0")
    last = interpreter.driver.traffic[-1]
    assert (last.read, last.written, last.requested) == (301 * 256, 300 * 256, 600 * 256)


def launch(body):
    """A thread has its number in %r0, and stores %r1. %rd0 points at `THREADS`, and %rd1 at its own element."""
    text = f"""// A kernel for a test
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 dynamic_shared[];
.visible .entry test(.param .u64 given, .param .u64 taken)
{{
    .reg .b32 %r<8>; .reg .b64 %rd<8>; .reg .pred %p<2>;
    ld.param.u64 %rd0, [given]; ld.param.u64 %rd7, [taken];
    mov.u32 %r0, %ctaid.x; mov.u32 %r7, %tid.x; mad.lo.u32 %r0, %r0, 64, %r7; mad.wide.u32 %rd1, %r0, 4, %rd0;
    {body}
    mad.wide.u32 %rd7, %r0, 4, %rd7; st.global.u32 [%rd7], %r1;
    ret;
}}
"""
    to_cubin(text.encode(), 90)  # it is real PTX
    driver = Driver(1, 90, 1 << 20)
    addresses = [driver.allocate(THREADS.nbytes, 0) for _ in range(2)]
    given, taken = (driver.blocks[address][0].view(np.int32) for address in addresses)
    given[:] = THREADS
    return ptx.load_module(text, driver)["test"].run(2, 64, 1024, addresses) or taken


SLOT = "mov.u64 %rd2, dynamic_shared; mad.wide.u32 %rd3, %r7, 4, %rd2;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 %r1, %r0, 3, 0, -1;", np.where(THREADS % 32 < 3, THREADS, THREADS - 3)),
        ("shfl.sync.down.b32 %r1, %r0, 1, 0x181f, -1;", np.where(THREADS % 8 == 7, THREADS, THREADS + 1)),
        ("griddepcontrol.wait; shfl.sync.idx.b32 %r1, %r0, 5, 31, -1;", THREADS // 32 * 32 + 5),
        ("setp.lt.u32 %p0, %r7, 35; vote.sync.ballot.b32 %r1, %p0, -1;", np.where(THREADS % 64 < 32, -1, 7)),
        ("redux.sync.max.s32 %r1, %r0, -1;", THREADS | 31),
        ("prmt.b32 %r1, %r0, 0x8000, 0xd540;", THREADS - 0x800000),
        ("shl.b32 %r2, %r0, 4; bfe.s32 %r1, %r2, 5, 3;", (THREADS // 2 + 4) % 8 - 4),
        (
            f"{SLOT} and.b32 %r2, %r0, 1; shl.b32 %r2, %r2, 2; cp.async.ca.shared.global [%rd3], [%rd1], 4, %r2;"
            "cp.async.wait_all; bar.sync 0; xor.b64 %rd3, %rd3, 128; ld.shared.u32 %r1, [%rd3];",
            (THREADS ^ 32) * (THREADS % 2),
        ),
    ],
)
def test_an_instruction(body, expected):
    np.testing.assert_array_equal(launch(body), expected)


def test_atomics_give_each_thread_a_ticket_in_no_set_order():
    tickets = launch("atom.global.add.u32 %r1, [%rd0], 1;").tolist()
    assert sorted(tickets) == THREADS.tolist() != tickets


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("ld.global.u32 %r1, [%rd1+4];", "out of bounds"),
        ("ld.global.u32 %r1, [%rd0+2];", "misaligned"),
        (f"{SLOT} ld.shared.u32 %r1, [%rd3+772];", "shared memory is out of bounds"),
        ("setp.lt.u32 %p0, %r7, 32; @%p0 bra end; bar.sync 0; end: bar.sync 1;", "wait for each other"),
    ],
)
def test_a_fault(body, fault):
    assert fault in launch(body)
