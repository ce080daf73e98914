"""The CUDA kernels that are neither matmuls nor attention: that they fill the GPU, and keep their order."""

import gpu_cases
import pytest
import torch
import transformers
from gpu_kinds import Training
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import placedc as pc
from compare import Function, assert_matches, check
from launches import kinds_of, launches_of
from placedc.plan.program import Launch
from placedc.targets.cuda import split_ordered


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
    check(lambda *parts: torch.stack(parts), list(torch.randn(600, 1)), placement="cuda:0")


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


def test_a_stored_transpose_is_done_in_tiles(standin):
    ((kernel, _),) = launches_of(check(lambda x: x.T + 1, [torch.randn(92, 200)], placement="cuda:0"))
    assert kernel.blocks == 7 * 3


def test_odd_rows_of_padded_matrices_keep_whole_vectors(standin):
    """As for the logits of a vocabulary of 50,257."""

    def run(x):
        odd = x[:, :2053]
        total = odd.logsumexp(-1)
        return total, F.pad((odd - total[:, None]).exp(), (0, 3))

    plan = check(run, [torch.randn(3, 2056)], placement="cuda:0")
    assert kinds_of(plan) == ["rows"] and b"ld.global.v4" in plan.images[-1]


def test_run_time_sizes(standin):
    def run(x, ids, table):
        return (
            *(x.softmax(-1), x.sum(0), x.sum(), x.T.contiguous(), x.cumsum(-1), x[:, 1:].sum(-1)),
            *(ids.argsort(stable=True), table.index_add(0, ids, table[ids] * 2), ids.cumsum(0)),
        )

    def inputs(rows, columns, picks):
        return torch.randn(rows, columns), torch.randint(9, (picks,)), torch.randn(9, 8)

    shapes = ({0: Dim("rows", max=600), 1: Dim("columns", max=20000)}, {0: Dim("picks", max=9000)}, None)
    plan = pc.compile(Function(run), inputs(3, 5, 7), placement="cuda:0", dynamic_shapes=(shapes,))
    with pc.load(plan) as compiled:
        for sizes in ((1, 1, 1), (70, 33, 150), (2, 9001, 1100)):
            assert_matches(compiled(*(given := inputs(*sizes))), run(*given))


def test_an_optimizer_with_clipping_takes_a_few_launches(standin):
    def mlp():
        stack = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(40, 40), nn.LayerNorm(40), nn.GELU())))
        model = gpu_cases.Function(lambda x, labels, stack: F.cross_entropy(stack(x), labels), stack=stack)
        return model, (torch.randn(24, 40), torch.randint(40, (24,)))

    kinds = kinds_of(Training(mlp, options=(("clip_grad_norm", 0.1),)).compile())
    assert {"gemm", "matmul"} & {*kinds[-6:]}  # so at most five follow the last product


def bert():
    config = transformers.BertConfig(num_hidden_layers=1)
    return transformers.BertModel(config).bfloat16(), torch.zeros(8, 128, dtype=torch.long, device="cpu")


def llama():
    model, _ = gpu_cases.llama(128, layers=1)
    function = gpu_cases.Function(lambda ids, model: model(ids, use_cache=False).logits, model=model)
    return function.bfloat16(), torch.zeros(1, 512, dtype=torch.long, device="cpu")


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1, 1, 1, 1], num_labels=1000))
    return model.bfloat16(), torch.zeros(32, 3, 224, 224, dtype=torch.bfloat16, device="cpu")


def gpt2_training():
    config = transformers.GPT2Config(n_layer=1, use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = gpu_cases.Function(
        lambda ids, model: model(ids, labels=ids).loss, model=transformers.GPT2LMHeadModel(config)
    )
    return model, torch.zeros(8, 512, dtype=torch.long, device="cpu")


@pytest.mark.parametrize(
    "make", [bert, *(pytest.param(x, marks=pytest.mark.long) for x in (llama, resnet, gpt2_training))]
)
def test_every_large_kernel_of_a_model_fills_the_gpu_and_none_spills(make):
    with torch.device("meta"):
        model, example = make()
    options = {"placement": "cuda:0", "gpu": None if make is bert else "sm_90"}
    if make is gpt2_training:
        options |= {"optimizer": torch.optim.AdamW(model.parameters()), "precision": "bf16", "clip_grad_norm": 1.0}
        plan = pc.compile_training(model.train(), (example,), **options)
    else:
        plan = pc.compile(model.eval(), (example,), **options)
    architectures = [80, 89, 90, 100] if make is bert else [90]
    assert plan.manifest.cpu is None and plan.manifest.cuda.architectures == architectures
    assert [image[:4] == b"\x7fELF" for image in plan.images].index(False) == len(architectures)
    generated = [(kernel, usage) for kernel, usage in launches_of(plan) if isinstance(kernel, Launch)]
    large = [kernel for kernel, usage in generated if usage.moved > 2**20]
    assert large and all(kernel.blocks >= 128 for kernel in large), plan.explain()
    assert not any(usage.spilled for _, usage in generated), plan.explain()
