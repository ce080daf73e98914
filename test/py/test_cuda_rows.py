"""The CUDA kernels that are neither matmuls nor attention: that they fill the GPU, and keep their order."""

import gpu_cases
import pytest
import torch
from gpu_kinds import Training
from torch import nn
from torch.nn import functional as F

import placedc as pc
from compare import Function, check
from placedc.plan.program import Run
from placedc.targets.cuda import split_ordered


def launches_of(plan):
    code, steps = plan.manifest.cuda, plan.manifest.entries[0].programs[0].steps
    return [(code.kernels[step.kernel], code.usage[step.kernel]) for step in steps if isinstance(step, Run)]


def kinds_of(plan):
    return [getattr(kernel, "symbol", "gemm").partition("_")[0] for kernel, _ in launches_of(plan)]


def on_gpu(function, *inputs):
    with pc.load(pc.compile(Function(function), inputs, placement="cuda:0")) as run:
        return run(*inputs)


def test_shifts_by_any_count_in_the_real_ptx(interpreter):
    def shifts(*pairs):
        # The guards that a user may write must not bring the back end's fault back.
        guarded = [torch.where((n >= 0) & (n < 64), x << n, 0) for x, n in pairs[-1:]]
        positive = [torch.where((n >= 0) & (n < 64), (x & 0xFFFF) >> n, 0) for x, n in pairs[-1:]]
        return [y for x, n in pairs for y in (x << n, x >> n)] + guarded + positive

    counts = torch.tensor(
        [0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 65, 256, 2**16 + 1, 2**32, 2**32 + 1, -1, -(2**32), -(2**63)]
    )
    values = torch.cartesian_prod(torch.tensor([5, -5]), counts).T
    pairs = [values.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)]
    assert all(map(torch.equal, on_gpu(shifts, *pairs), shifts(*pairs)))


def test_600_operands(standin):
    def run(*parts):
        pairs = list(parts)
        while len(pairs) > 1:
            pairs = [sum(pairs[n : n + 2]) for n in range(0, len(pairs), 2)]
        return torch.stack(parts), pairs[0]

    check(run, list(torch.randn(600, 1)), placement="cuda:0")


def test_updates_keep_their_order(standin):
    def run(table, rows, columns, updates):
        wide = updates[:, None].expand(-1, 8)
        return (
            table.index_add(0, rows, wide),
            table.index_put((rows,), wide),
            table.index_put((rows, columns), updates, accumulate=True),
            table.scatter_reduce(1, torch.stack([columns] * 5), torch.stack([updates] * 5), "sum"),
        )

    inputs = torch.randn(5, 8), torch.randint(3, (90,)) * 2, torch.randint(2, (90,)), torch.randn(90).mul(5).exp()
    table, rows, columns, updates = inputs
    expected = [table.clone() for _ in range(4)]
    for row, column, update in zip(rows, columns, updates, strict=True):
        expected[0][row] += update
        expected[1][row] = update
        expected[2][row, column] += update
        expected[3][:, column] += update
    assert all(map(torch.equal, on_gpu(run, *inputs), expected))


@pytest.mark.parametrize("descending", [False, True])
def test_a_merge_sort_is_stable_beside_its_padding(standin, monkeypatch, descending):
    for name, value in (("FIRST_RUN", 4), ("MAX_WAYS", 4), ("MAX_COMPARISONS", 0)):
        monkeypatch.setattr(split_ordered, name, value)
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.0, 1.0])[torch.randint(6, (2, 131))]
    limits = torch.tensor([-128, 127, 0], dtype=torch.int8)[torch.randint(3, (77,))]

    def run(*tensors):
        return [y.argsort(stable=True, descending=descending) for y in tensors]

    assert all(map(torch.equal, on_gpu(run, x, limits), run(x, limits)))


def test_a_stored_transpose_asks_for_whole_sectors(interpreter):
    check(lambda x: x.T + 1, [torch.randn(96, 200)], placement="cuda:0")
    (traffic,) = interpreter.driver.traffic
    assert traffic.blocks == 7 * 3


def mlp(layers):
    def loss(x, labels, stack):
        return F.cross_entropy(stack(x), labels)

    blocks = [part for n in range(layers) for part in (nn.Linear(40, 40), nn.LayerNorm(40), nn.GELU())]
    return gpu_cases.Function(loss, stack=nn.Sequential(*blocks)), (torch.randn(24, 40), torch.randint(40, (24,)))


def test_the_launches_of_an_optimizer_do_not_grow_with_the_parameters(standin):
    def update_launches(layers):
        plan = Training(lambda: mlp(layers), options=(("clip_grad_norm", 0.1),)).compile()
        kinds = kinds_of(plan)
        return len(kinds) - max(n for n, kind in enumerate(kinds) if kind in ("gemm", "matmul")) - 1

    assert update_launches(1) <= 5 and update_launches(6) <= 5
