"""The programs that are checked and timed on a GPU. Weights and inputs come from a seed, so a pack needs to hold none.

KERNELS are small: the test suite runs them on the stand-in device too, and compute-sanitizer on a GPU. MODELS are
checked and timed, and STREAMING is only timed. `gpu_kinds.py` says what a case is.
"""

from functools import partial

import torch
from gpu_kinds import TOLERANCES, Case, Decoding, Given, Rounded, Training, TwoGpus  # noqa: F401
from gpu_models import Function, gpt2_loss, language_model, llama, resnet
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from placedc.plan.block_format import BlockFormat

# Of Q8_0, Q4_0, Q5_K and Q6_K.
GGUF_FORMATS = tuple(BlockFormat(*x) for x in ((8, 64, 32), (4, 64, 32), (5, 256, 256, 32, True), (6, 256, 256, 16)))
FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def rows():
    def run(x, y, odd, long, norm):
        shifted = x.flatten()[3:803].view(8, 100)  # its memory starts at an odd element
        return (
            *(F.gelu(x) * y + 1, norm(x + y), x.softmax(-1), odd.log_softmax(-1), long.softmax(-1)),
            *(x.sum(0), x.amax(-1), odd.mean(0), long.abs().sum(), x.mT + 1, shifted, shifted.tanh()),
            *(torch.cat([odd, odd.flip(1)], 1), F.pad(x, (1, 3)), odd.sin() / odd.abs().sqrt().add(1)),
        )

    inputs = torch.randn(37, 768), torch.randn(37, 768), torch.randn(19, 131), torch.randn(2, 20000)
    return Function(run, norm=nn.LayerNorm(768)), inputs


def matmuls():
    def run(x, residual, a, b, linear, odd):
        few = x[0, :3]
        return (
            *(linear(x), F.gelu(linear(x * 2), approximate="tanh"), F.gelu(linear(x * 3)), linear(-x) + residual),
            *(odd(x), a @ b, a.mT @ a, a[:, 1:, 1:] @ b[:, 1:], linear(few).relu(), few @ residual[0].T, x @ few[0]),
            linear(few) @ linear.weight,
        )

    inputs = torch.randn(2, 9, 64), torch.randn(2, 9, 64), torch.randn(3, 10, 24), torch.randn(3, 24, 17)
    return Function(run, linear=nn.Linear(64, 64), odd=nn.Linear(64, 31)), inputs


def tiled_matmuls():
    """Deep enough to go round the ring of tiles and to be split, with each operand lying either way."""

    def run(x, across, wide, image, query, key, norm, strided):
        merged = query(x).relu(), key(x).tanh()
        return *merged, norm(x @ wide), across.T @ wide, across.T @ key.weight.T, strided(image).relu()

    inputs = torch.randn(21, 1040), torch.randn(1040, 24), torch.randn(1040, 40), torch.randn(2, 16, 7, 9)
    layers = {"query": nn.Linear(1040, 24), "key": nn.Linear(1040, 16), "strided": nn.Conv2d(16, 24, 3, 2, (2, 1), 2)}
    return Function(run, norm=nn.LayerNorm(40), **layers), inputs


def varying_matmuls():
    """Its calls take each of the kernel's tilings."""

    def run(x, linear):
        return F.gelu(linear(x)), x.T @ x

    return Function(run, linear=nn.Linear(520, 768)), lambda call: (torch.randn((9, 4001, 1, 700, 130)[call], 520),)


def large_matmuls():
    """They go to cuBLASLt, with each of its epilogues."""

    def run(x, residual, linear):
        return F.gelu(linear(x), approximate="tanh"), linear(-x) + residual, x.T @ residual

    return Function(run, linear=nn.Linear(2560, 1024)), (torch.randn(1024, 2560), torch.randn(1024, 1024))


def attention():
    def run(q, k, v, bias, wide, odd):
        attend, is_open = partial(F.scaled_dot_product_attention, enable_gqa=True), bias > 0
        return (
            *(attend(q, k, v, is_causal=True), attend(q[:, :, :1], k, v, is_open[:1]), attend(q, k, v, bias)),
            *(attend(wide, wide, wide), attend(odd, odd, odd, is_open[:9, :9] & is_open[:9, :1])),
        )

    q, k, v = torch.randn(1, 2, 70, 64), torch.randn(1, 1, 70, 64), torch.randn(1, 1, 70, 64)
    return Function(run), (q, k, v, torch.randn(70, 70), torch.randn(1, 1, 20, 128) / 2, torch.randn(2, 1, 9, 21))


def few_rows():
    def run(x, long, table, norm, gated, odd):
        gate, up = gated(norm(x)).chunk(2, -1)
        return (
            *(F.silu(gate) * up, odd(x[:1]) + 1, long @ table, long[:1] @ table[:, :7], table.T @ long[0]),
            *(
                table @ x[0, :24],
                F.rms_norm(long[:2], [2304]) @ table.T.contiguous().T,
                x[:, None, :5] @ x[..., None][:, :5],
            ),
        )

    inputs = torch.randn(3, 72), torch.randn(4, 2304), torch.randn(2304, 24)
    return Function(run, norm=nn.LayerNorm(72), gated=nn.Linear(72, 600), odd=nn.Linear(72, 4099)), inputs


def quantized(rows):
    """Many rows go through tensor cores in bf16, and a few are multiplied in fp32."""

    def run(ids, table, gate, up, down):
        x = table(ids)
        return x, down(F.silu(gate(x)) * up(x))

    layers = {"gate": nn.Linear(576, 96), "up": nn.Linear(576, 96), "down": nn.Linear(96, 37)}
    return Function(run, table=nn.Embedding(50, 576), **layers), (torch.randint(50, (rows,)),)


def each_format(rows):
    def run(x, layers):
        return [layer(x) for layer in layers]

    layers = nn.ModuleList(nn.Linear(512, 24, bias=False) for _ in GGUF_FORMATS)
    return Function(run, layers=layers), (torch.randn(rows, 512),)


def few_queries():
    """One text sees a window of its keys, and the other none."""

    def run(q, k, v, end, bias):
        attend, at = partial(F.scaled_dot_product_attention, enable_gqa=True), torch.arange(300, device=q.device)
        is_open = ((at < end) & (at > end - 150))[:, None, None]
        return attend(q[:, :, :1] * 2, k, v, is_open), attend(
            q[:1, :2, :, :20], k[:1, :, :, :20], v[:1, :, :, :3], bias
        )

    q, k, v = torch.randn(2, 3, 2, 32), torch.randn(2, 1, 300, 32), torch.randn(2, 1, 300, 32)
    return Function(run), (q, k, v, torch.randint(1, 301, (1, 1)) * torch.tensor([[1], [0]]), torch.randn(2, 300))


def attention_training():
    def loss(x, linear):
        q, k, v = linear(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return (F.scaled_dot_product_attention(q, k, v, is_causal=True) - q).square().mean()

    return Function(loss, linear=nn.Linear(8, 96)), (torch.randn(1, 140, 8),)


def few_of_any_size():
    def run(x, weight, q, k):
        return x @ weight, x @ weight.T.contiguous().T, F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    def draw(call):
        rows, depth, columns, keys = [(4, 600, 40, 400), (1, 1, 1, 1), (3, 263, 13, 331), (4, 600, 40, 400)][call]
        shapes = (rows, depth), (depth, columns), (rows, 2, 1, 16), (rows, 1, keys, 16)
        return tuple(map(torch.randn, shapes))

    return Function(run), draw


def ordered():
    def run(x, ids, table):
        return (
            *(x.cumsum(-1), *x.sort(stable=True), *x[:, :5].sort(stable=True, descending=True), x.argmax(-1)),
            *(table(ids), table.weight.index_add(0, ids, table(ids)), ids.cumsum(0), ids[:, None] @ ids[None]),
        )

    return Function(run, table=nn.Embedding(50, 40)), (torch.randn(3, 1500), torch.randint(50, (77,)))


def experts():
    """Many rows are sorted into blocks, and a few are not."""

    def run(x, ends, up):
        weight, ends = up.weight.view(4, 64, 64).mT, torch.cat([ends.sort().values, ends.new_tensor([len(x)])])
        groups = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
        if x.dtype == torch.float64:  # the expected values, for which PyTorch has no such op
            y = (x[:, None] @ weight[groups])[:, 0]
            return y, y[:2]
        return F.grouped_mm(x, weight, offs=ends.int()), F.grouped_mm(x[:2], weight, offs=ends.clamp(max=2).int())

    return Function(run, up=nn.Linear(64, 256, bias=False)), (torch.randn(70, 64), torch.randint(71, (3,)))


def sized_encoder():
    shapes = [(3, 10), (1, 1), (5, 70), (2, 33), (2, 40)]
    return encoder()[0], lambda call: (torch.randn(*shapes[call], 64),)


def spread():
    """Large enough to be split into steps."""

    def run(long, tall, ids, rows, table):
        image, hot = tall[:288].view(2, 12, 12, 260), ids % 7 // 5
        return (
            *(long.sum(), long.softmax(-1), long.cumsum(-1), tall.sum(0), tall.amax(0), tall.T.contiguous()),
            *(image.permute(0, 3, 1, 2).contiguous(), image.var((0, 2)), *long[0, :6001].sort(stable=True)),
            *(table.weight.index_add(0, ids, rows), table.weight.index_add(0, hot, rows)),
        )

    inputs = torch.randn(2, 20003), torch.randn(521, 260), torch.randint(50, (150,)), torch.randn(150, 40)
    return Function(run, table=nn.Embedding(50, 40)), inputs


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers), (torch.randn(2, 3, 16, 16),)


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 96, 0.0, batch_first=True), (torch.randn(3, 10, 64),)


class Running(nn.Module):
    """It keeps a sum and the last few rows, and changes an input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(48))
        self.register_buffer("recent", torch.zeros(5, 48))

    def forward(self, x, slot):
        self.total += x.sum(0)
        self.recent.index_copy_(0, slot, x[:1])
        return x.mul_(2) @ self.recent.T, self.total + 1


def state():
    return Running(), (torch.randn(6, 48), torch.randint(5, (1,)))


def classifier():
    def loss(ids, labels, table, layer):
        return F.cross_entropy(layer(table(ids)).mean(1) @ table.weight.T, labels)

    model = Function(
        loss, table=nn.Embedding(37, 32), layer=nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", 1e-5, True)
    )
    return model, (torch.randint(37, (4, 9)), torch.randint(37, (4,)))


def streaming(function, count):
    """Its inputs are 2 GiB each. They have no values until they are timed."""
    return Function(function), lambda call: [torch.empty(1 << 18, 4096, dtype=torch.bfloat16) for _ in range(count)]


SPLIT = {"linear1.weight": "S(0)", "linear2.weight": "S(1)", "*.in_proj_weight": "S(0)"}
ANY_SIZE = "dynamic_shapes", {"src": {0: Dim("batch", max=8), 1: Dim("length", max=128)}}
ANY_ROWS = "dynamic_shapes", [({0: Dim("rows", min=1, max=8192)},)]
ROWS, DEPTH = Dim("rows", min=1, max=4), Dim("depth", min=1, max=600)
FEW_SIZES = (
    "dynamic_shapes",
    [
        (
            {0: ROWS, 1: DEPTH},
            {0: DEPTH, 1: Dim("columns", min=1, max=40)},
            {0: ROWS},
            {0: ROWS, 2: Dim("keys", min=1, max=400)},
        )
    ],
)
KERNELS = {
    **{
        f"{make.__name__}-{name}": Case(make, dtype)
        for make in (rows, matmuls, attention, ordered, convolutions)
        for name, dtype in FLOATS.items()
    },
    "few-rows-fp32": Case(few_rows),
    "few-rows-int8": Case(few_rows, torch.bfloat16, (("precision", "int8"),)),
    **{
        f"{name}-{precision}": Rounded(partial(quantized, rows), options=(("precision", precision),), slack=slack)
        for name, rows, slack in (("few-rows", 2, 1), ("tiled-matmuls", 21, 100))
        for precision in ("int4", "w8a8")
    },
    "few-rows-gguf": Given(partial(each_format, 1), formats=GGUF_FORMATS),
    "tiled-matmuls-gguf": Given(partial(each_format, 21), slack=100, formats=GGUF_FORMATS),
    "few-queries-fp32": Case(few_queries),
    "few-of-any-size": Case(few_of_any_size, torch.bfloat16, (FEW_SIZES,)),
    "tiled-matmuls-fp32": Case(tiled_matmuls),
    "tiled-matmuls-bf16": Case(tiled_matmuls, torch.bfloat16),
    "tiled-matmuls-int8": Case(tiled_matmuls, torch.bfloat16, options=(("precision", "int8"),)),
    "experts-bf16": Case(experts, torch.bfloat16),
    "state": Case(state),
    "training": Training(classifier, options=(("clip_grad_norm", 1.0),), slack=10),
    "attention-training": Training(attention_training, slack=10),
    "attention-training-bf16": Training(attention_training, options=(("precision", "bf16"),)),
    "decoding": Decoding(partial(llama, 12, 1, 64, 4, 96), options=(("cache_length", 16), ("chunk_sizes", (8,)))),
    "spread-fp32": Case(spread),
    "matmuls-fp64": Case(matmuls, torch.float64),
    "tensor-parallel": TwoGpus(encoder, options=(("placement", "cuda:0,1"), ("sbp", SPLIT))),
    "sizes": Case(sized_encoder, torch.bfloat16, (ANY_SIZE,), calls=4),
    "sizes-parallel": TwoGpus(sized_encoder, options=(("placement", "cuda:0,1"), ("sbp", SPLIT), ANY_SIZE), calls=4),
    "data-parallel": Case(encoder, options=(("placement", "cuda:0,1"), ("sbp", {"src": "S(0)"}))),
}
BF16 = {"dtype": torch.bfloat16, "slack": 2, "is_large": True}
MODELS = {
    "bert-1x128-bf16": Case(partial(language_model, "bert", 1), **BF16),
    "llama-1b-bf16": Decoding(partial(llama, 132), options=(("cache_length", 8192), ("chunk_sizes", (128,))), **BF16),
    "gpt2-training-8x512": Training(
        partial(gpt2_loss, 8, 512), options=(("precision", "bf16"),), slack=2, is_large=True
    ),
    "resnet50-32-bf16": Case(partial(resnet, 32), **BF16),
    "bert-32x128-bf16": Case(partial(language_model, "bert", 32), **BF16),
    "varying-matmuls": Case(varying_matmuls, torch.bfloat16, (ANY_ROWS,), calls=4, is_large=True),
    "large-matmuls-fp32": Case(large_matmuls, is_large=True),
    "large-matmuls-bf16": Case(large_matmuls, torch.bfloat16, is_large=True),
    "minilm-1x128-fp32": Case(partial(language_model, "minilm", 1), is_large=True),
}
STREAMING = {
    "add": Case(partial(streaming, torch.add, 2), torch.bfloat16),
    "softmax": Case(partial(streaming, partial(torch.softmax, dim=-1), 1), torch.bfloat16),
    "residual-layer-norm": Case(partial(streaming, lambda x, y: F.layer_norm(x + y, [4096]), 2), torch.bfloat16),
}
