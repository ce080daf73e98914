"""Random programs under random layouts. `python random_programs.py FIRST STOP [dynamic]` prints the seeds that fail.

A program is lines of Python. Most of its values are whole numbers, which add up exactly in any order; only those go
into comparisons, sorts and casts, where a rounding error would change the answer.

A dynamic program has two run-time sizes. Each value has an example for each call, which also shows what sizes vary.
"""

import copy
import math
import platform
import random
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

import placedc as pc
from placed_models import Model, assert_matches, check, layouts_on
from placedc.frontend.interpreted import Interpreted
from placedc.layout import Partial, Split, broadcast, sbp_text
from placedc.sizes import symbol
from varying_sizes import Varying, check_calls, in_call, least, most

MESHES = (
    "0",
    "0,1",
    "1,0",
    "0,1,2",
    "2,0,3",
    "0,1,2,3",
    "0,1/2,3",
    "3,1/0,2",
    "0,1/2,3/4,5",
    "0,1,2/3,4,5",
    "0,1//2,3",
)
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 17, 24, 37, 70)
BOUNDS, PRIMES = (6, 8, 12, 24, 40, 70), (2, 3, 5, 7, 11, 13, 17, 37, 67)
# Each has another width of vector.
CPUS = ("native", "x86-64") if platform.machine() == "x86_64" else ("native",)
MAX_ELEMENTS = 20_000
MAX_EXACT, MAX_INEXACT = 400, 20  # in magnitude, so that a sum of any of them is exact, or nearly


@dataclass
class Value:
    name: str
    examples: list[torch.Tensor]  # one for each call
    is_exact: bool
    home: str | None  # the placement that the program has put it on
    is_used: bool = False

    def __format__(self, _):
        return self.name

    @property
    def shape(self):
        along = enumerate(zip(*(example.shape for example in self.examples), strict=True))
        return tuple(n[0] if len(set(n)) == 1 else Varying(n, f"{self}.shape[{dim}]") for dim, n in along)

    @property
    def is_filled(self):
        return all(example.numel() for example in self.examples)


class NoFit(Exception):
    """The step cannot be applied to the value."""


def require(condition):
    if not condition:
        raise NoFit


class RandomProgram:
    def __init__(self, seed, device="cpu", steps=30, is_dynamic=False):
        self.rng, self.generator, self.device = random.Random(seed), torch.Generator().manual_seed(seed), device
        self.placement = self.any_placement()
        self.values, self.lines, self.inputs, self.members, self.sbp, self.writes = [], [], [], {}, {}, []
        self.symbols, self.dynamic_shapes, self.calls = {}, [], range(5 if is_dynamic else 1)
        if is_dynamic:
            self.add_symbols()
        self.leaf(self.any_shape())
        for _ in range(steps):
            recent = self.values[-1] if self.rng.random() < 0.6 else self.rng.choice(self.values)
            while not self.try_step(self.rng.choice(DYNAMIC_STEPS if is_dynamic else STEPS), recent):
                pass
        outputs = [x for x in self.values if not x.is_used or self.rng.random() < 0.08]
        self.lines.append(f"results = [{', '.join(f'{x}.clone()' for x in outputs)}]")
        self.lines += self.writes

    def __str__(self):
        shapes = {x.name: x.shape for x in self.inputs} | {name: tuple(x.shape) for name, x in self.members.items()}
        sizes = {size.text: size.values for size in self.symbols}
        return "\n".join([f"# {self.placement}, {self.sbp}, {shapes}, {sizes}, {self.dynamic_shapes}", *self.lines])

    def check(self, **options):
        def forward(model, *x):
            names = {"torch": torch, "F": nn.functional, "pc": pc, "self": model, "x": x}
            exec("\n".join(self.lines), names)
            return names["results"]

        options |= {"placement": self.placement, "sbp": self.sbp, "threads": self.rng.choice([1, 12])}
        options["cpu"] = self.rng.choice(CPUS)
        model, calls = Model(forward, **self.members), [[x.examples[n] for x in self.inputs] for n in self.calls]
        if not self.symbols:
            check(model, *calls[0], calls=2 if self.writes else 1, tolerance=1e-4, **options)
            return
        shapes = (tuple({dim: self.symbols[size] for dim, size in sizes.items()} for sizes in self.dynamic_shapes),)
        interpreted, eager = Interpreted(model, tuple(calls[0]), dynamic_shapes=shapes), copy.deepcopy(model)
        for inputs in calls:
            assert_matches(interpreted(*copy.deepcopy(inputs)), eager(*copy.deepcopy(inputs)), 1e-4, "interpreted")
        microbatches = self.rng.choice([1, 1, 2, 3])
        check_calls(model, calls, shapes, tolerance=1e-4, microbatches=microbatches, **options)

    def add_symbols(self):
        """The calls have primes, the bounds, ones, and two mixtures. Each symbol is the length of an input."""
        for name in "nm":
            high = self.rng.choice(BOUNDS)
            primes = [self.rng.choice([n for n in PRIMES if n < high]) for _ in range(2)]
            values = primes[0], high, 1, *((1, primes[1]) if name == "n" else (primes[1], 1))
            size = Varying(values, f"x[{len(self.inputs)}].shape[0]")
            self.symbols[size] = torch.export.Dim(name, max=high)
            self.leaf([size])

    def try_step(self, step, x):
        try:
            step(self, x)
        except NoFit:
            return False
        return True

    def any_placement(self):
        return f"{self.device}:{self.rng.choice(MESHES)}"

    def any_size(self):
        if self.symbols and self.rng.random() < 0.4:
            return self.rng.choice(list(self.symbols))
        return 0 if self.rng.random() < 0.01 else self.rng.choice(SIZES)

    def any_shape(self):
        shape = [self.any_size() for _ in range(self.rng.choice([1, 2, 2, 3, 3, 4]))]
        return shape if most(*shape) <= MAX_ELEMENTS else self.any_shape()

    def any_dim(self, x):
        require(x.shape)
        return self.rng.randrange(len(x.shape))

    def any_sbp(self, placement, shape):
        sbps = [broadcast, Partial(self.rng.choice(["sum", "sum", "max", "min"])), *map(Split, range(len(shape)))]
        sbps += [Split(dim, self.rng.randint(1, 3), self.rng.randint(1, 3)) for dim in range(len(shape))]
        sizes = tuple(symbol("any", 0, MAX_ELEMENTS) if isinstance(n, Varying) else n for n in shape)
        return sbp_text(self.rng.choice(layouts_on(placement, sizes, sbps)).sbp)

    def leaf(self, shape, indices_below=None):
        """A new input, parameter or buffer. For a size that is no symbol, it is the start of a longer one."""
        require(most(*shape) <= MAX_ELEMENTS and least(indices_below) != 0)
        whole = [size if size in self.symbols else most(size) for size in shape]
        require(most(*whole) <= 4 * MAX_ELEMENTS)
        varying = {dim: size for dim, size in enumerate(whole) if size in self.symbols}

        def draw(call):
            ends = (0, in_call(indices_below, call)) if indices_below else (-3, 4)
            data = torch.randint(*ends, [in_call(size, call) for size in whole], generator=self.generator)
            return data if indices_below else data.float()

        is_input = self.rng.random() < 0.5 or bool(varying) or isinstance(indices_below, Varying)
        key = f"x_{len(self.inputs)}" if is_input else f"w{len(self.members)}"
        examples = list(map(draw, self.calls)) if is_input else [draw(0)] * len(self.calls)
        value = Value(f"x[{len(self.inputs)}]" if is_input else f"self.{key}", examples, True, None, is_used=True)
        if is_input:
            self.inputs.append(value)
            self.dynamic_shapes.append(varying)
        else:
            self.members[key] = examples[0]
        if self.rng.random() < 0.6:
            self.sbp[key], value.home = self.any_sbp(self.placement, whole), self.placement
        if whole != list(shape):
            starts = [tuple(slice(in_call(size, call)) for size in shape) for call in self.calls]
            name = f"{value}[{', '.join(f':{size}' for size in shape)}]"
            return Value(name, [x[start] for x, start in zip(examples, starts, strict=True)], True, value.home)
        if not indices_below:
            self.values.append(value)
        return value

    def like(self, shape):
        """A value of this shape: mostly one that exists already."""
        known = [x for x in self.values if x.shape == tuple(shape)]
        return self.rng.choice(known) if known and self.rng.random() < 0.8 else self.leaf(shape)

    def evaluate(self, text, call):
        names = {value.name: value.examples[call] for value in self.values}
        names |= {"x": [x.examples[call] for x in self.inputs], "self": SimpleNamespace(**self.members)}
        return eval(text, {"torch": torch, "F": nn.functional, "pc": pc, **names})

    def emit(self, template, *operands, exact=True, needs_exact=False, home=None):
        """Adds `template`, with the operands in its braces, if the result is of a fitting size."""
        require(not needs_exact or all(x.is_exact for x in operands))
        results = [self.evaluate(template.format(*operands), call).float().clone() for call in self.calls]
        is_exact = exact and all(x.is_exact for x in operands)
        for result in results:
            require(result.numel() <= MAX_ELEMENTS and (result.abs() <= (MAX_EXACT if is_exact else MAX_INEXACT)).all())
        common = next((x.home for x in operands if x.home), None)
        moved = [x.name if x.home in (None, common) else f"pc.to_global({x}, '{common}')" for x in operands]
        value = Value(f"v{len(self.lines)}", results, is_exact, home or common)
        self.lines.append(f"{value} = ({template.format(*moved)}).float()  # {value.shape}")
        for x in operands:
            x.is_used = True
        self.values.append(value)
        return value


def simple(template, **options):
    """A step on one value. The template may name a dimension `d`."""

    def step(p, x):
        dim = p.any_dim(x) if "{d}" in template else None
        require(dim is None or least(x.shape[dim]) or "sum" in template)
        p.emit(template.replace("{d}", str(dim)), x, **options)

    return step


def relayout(p, x):
    placement = (x.home or p.placement) if p.rng.random() < 0.7 else p.any_placement()
    sbp = p.any_sbp(placement, x.shape) if p.rng.random() < 0.9 else None
    p.emit(f"pc.to_global({{}}, '{placement}', {sbp!r})", x, home=placement)


def binary(p, x):
    shape = x.shape if p.rng.random() < 0.6 else [p.rng.choice([n, 1]) for n in x.shape[p.rng.randint(0, 1) :]]
    operands = p.rng.sample([x, p.like(shape)], 2)
    template = p.rng.choice(
        ["{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "torch.where({0} > {1}, {0}, 1)"]
    )
    p.emit(template, *operands, needs_exact="where" in template)


def reshape(p, x):
    require(x.is_filled)
    varying = [size for size in x.shape if isinstance(size, Varying)]
    left, shape = math.prod(size for size in x.shape if size not in varying), []
    for _ in range(p.rng.randint(0, 3)):
        shape.append(p.rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    shape.append(left)
    for size in varying:
        shape[p.rng.randrange(len(shape))] *= size
    p.emit(f"{{}}.reshape({shape})", x)


def merge(p, x):
    dim = p.any_dim(x)
    p.emit(f"{{}}.flatten({max(dim - 1, 0)}, {dim})", x)


def permute(p, x):
    p.emit(f"{{}}.permute({p.rng.sample(range(len(x.shape)), len(x.shape))})", x)


def any_slice(p, x):
    dim = p.any_dim(x)
    if isinstance(size := x.shape[dim], Varying):
        start, stop = p.rng.choice([(0, -1), (1, size), (0, size), (-1, size), (0, 3), (f"{size} // 2", size)])
        step = p.rng.choice([1, 1, 2, 3])
        return dim, f"{start}, {stop}, {step}", f"{':, ' * dim}{start}:{stop}:{step}"
    start = p.rng.randint(0, max(x.shape[dim] - 1, 0))
    stop, step = p.rng.randint(start + 1, x.shape[dim] + 1), p.rng.choice([1, 1, 2, 3])
    return dim, f"{start}, {stop}, {step}", f"{':, ' * dim}{start}:{stop}:{step}"


def cut(p, x):
    p.emit(f"{{}}[{any_slice(p, x)[2]}]", x)


def assign(p, x):
    dim, bounds, text = any_slice(p, x)
    part = f"{x}[{text}]"
    new = p.like(Value(part, [p.evaluate(part, call) for call in p.calls], True, None).shape)
    # On windows that overlap, PyTorch would write through to the neighbours.
    p.emit(f"{{}}.contiguous().slice_scatter({{}}, {dim}, {bounds})", x, new)


def chunk(p, x):
    dim, count = p.any_dim(x), p.rng.randint(2, 3)
    require(least(x.shape[dim]) and all(example.shape[dim] % count == 0 for example in x.examples))
    for number in range(count):
        p.emit(f"{{}}.chunk({count}, {dim})[{number}]", x)


def concatenate(p, x):
    dim = p.any_dim(x)
    other = p.like([p.rng.choice([n, p.any_size()]) if d == dim else n for d, n in enumerate(x.shape)])
    p.emit(f"torch.cat([{p.rng.choice(['{0}, {1}', '{1}, {0}, {1}'])}], {dim})", x, other)


def expand(p, x):
    require(len(x.shape) < 5)
    dim, sizes = p.rng.randint(0, len(x.shape)), list(x.shape)
    p.emit(f"{{}}.unsqueeze({dim}).expand({[*sizes[:dim], p.any_size(), *sizes[dim:]]})", x)


def windows(p, x):
    dim = p.any_dim(x)
    require(least(x.shape[dim]) and len(x.shape) < 5)
    p.emit(f"{{}}.unfold({dim}, {p.rng.randint(1, min(3, least(x.shape[dim])))}, {p.rng.randint(1, 2)})", x)


def pad(p, x):
    require(x.shape)
    amounts = [p.rng.randint(0, 2) for _ in range(2 * p.rng.randint(1, min(2, len(x.shape))))]
    p.emit(f"F.pad({{}}, {amounts}, value=2.0)", x)


def matmul(p, x):
    require(x.shape)
    columns = p.any_size()
    if p.rng.random() < 0.5:
        p.emit("F.linear({}, {}, {})", x, p.like([columns, x.shape[-1]]), p.like([columns]))
    else:
        p.emit("{} @ {}", x, p.like([*x.shape[:-2], x.shape[-1], columns]))


def any_divisor(p, size):
    return size if isinstance(size, Varying) else p.rng.choice([n for n in range(1, size + 1) if size % n == 0])


def attend(p, x):
    require(len(x.shape) == 4 and x.is_filled)
    batch, heads, _, depth = x.shape
    require(not isinstance(depth, Varying))
    shape = [batch, any_divisor(p, heads), p.rng.choice([*SIZES, *list(p.symbols) * 8]), depth]
    options = f"is_causal={p.rng.random() < 0.5}, scale=2**-6, enable_gqa=True"
    template = f"F.scaled_dot_product_attention({{}}, {{}}, {{}}, {options})"
    p.emit(template, x, p.like(shape), p.like(shape), exact=False, needs_exact=True)


def convolve(p, x):
    require(len(x.shape) in (3, 4) and x.is_filled and not isinstance(x.shape[1], Varying))
    groups = any_divisor(p, x.shape[1])
    taps = [p.rng.randint(1, 3) for _ in x.shape[2:]]
    filters = p.like([groups * p.rng.randint(1, 3), x.shape[1] // groups, *taps])
    p.emit(f"F.conv{len(taps)}d({{}}, {{}}, None, {p.rng.randint(1, 2)}, 1, 1, {groups})", x, filters)


def in_another_dtype(p, x):
    dim, dtype = p.any_dim(x), p.rng.choice(["float64", "bfloat16", "float16", "int64", "int16", "int8", "bool"])
    require(x.is_filled)
    placement = x.home or p.placement
    moved = f"pc.to_global({{}}.clamp(-9, 9).to(torch.{dtype}), '{placement}', '{p.any_sbp(placement, x.shape)}')"
    then = p.rng.choice([f"flip({dim})", f"amax({dim})", f"repeat_interleave(2, {dim})"])
    p.emit(f"{moved}.{then}", x, needs_exact=True, home=placement)


def map_shards(p, x):
    placement = p.any_placement()
    sbp = p.any_sbp(placement, x.shape)
    require("P" not in sbp and x.shape and x.is_filled and not p.symbols)
    mapped = f"pc.local_map(lambda s: s.flip(-1), '{placement}', '{sbp}', '{sbp}')"
    p.emit(f"{mapped}(pc.to_global({{}}, '{placement}'))", x, home=placement)


def index(p, x):
    dim = p.any_dim(x)
    picked = [p.rng.choice([n, p.rng.choice(SIZES)]) if d == dim else n for d, n in enumerate(x.shape)]
    along, everywhere = (partial(p.leaf, shape, x.shape[dim]) for shape in ([picked[dim]], picked))
    match p.rng.randrange(4):
        case 0:
            p.emit(f"{{}}.index_select({dim}, {{}})", x, along())
        case 1:
            p.emit(f"{{}}.gather({dim}, {{}})", x, everywhere())
        case 2:
            p.emit(f"{{}}.index_add({dim}, {{}}, {{}})", x, along(), p.like(picked))
        case 3:
            p.emit(f"{{}}.scatter_add({dim}, {{}}, {{}})", x, everywhere(), p.like(picked))


def pick_rows(p, x):
    """A size from data, which a sum removes again on another placement."""
    require(len(x.shape) > 1 and x.is_filled)
    placement = p.any_placement()
    sbp = p.any_sbp(placement, [next(iter(p.symbols)), *x.shape[1:]])
    picked = "{0}[{0}.flatten(1).sum(1) > 0]"
    p.emit(f"pc.to_global({picked}, '{placement}', '{sbp}').cumsum(-1).sum(0)", x, needs_exact=True, home=placement)


def write_back(p, x):
    """At the end of the call, an input or a buffer takes a value. Clamping keeps the second call's values small."""
    targets = [other for other in p.values if other.shape == x.shape and other is not x and other.name[0] != "v"]
    require(targets and x.is_exact)
    target = p.rng.choice(targets)
    if any((example.abs() > 3).any() for example in x.examples):
        x = p.emit("{}.clamp(-3, 3)", x)
    x.is_used = True
    p.writes.append(f"{target}.copy_({x})")


STEPS = [
    *[relayout, binary] * 5,
    *[reshape, merge, permute, cut, concatenate, matmul, index, write_back] * 2,
    *[convolve, in_another_dtype, map_shards, assign, chunk, expand, windows, pad, attend, attend],
    *map(simple, ["-{}", "{} * 2", "{} + 5", "{}.relu()", "{}.sum()", "{}.sum({d})", "{}.sum({d}, True)"]),
    *map(simple, ["{}.amax({d})", "{}.amin({d}, True)", "{}.cumsum({d})", "{}.flip({d})", "{}.roll(2, {d})"]),
    *(
        simple(template, needs_exact=True)
        for template in ["{}.argmax({d})", "{}.argsort(dim={d}, stable=True)", "({} > 0).any({d})", "{}.long() // 2"]
    ),
    *(simple(template, exact=False) for template in ["{}.tanh()", "{}.mean({d})", "{}.softmax({d})", "{} / 3"]),
    simple("F.layer_norm({0}, {0}.shape[{d}:], eps=1.0)", exact=False, needs_exact=True),
]
DYNAMIC_STEPS = [*STEPS, pick_rows, pick_rows]

if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(*map(int, sys.argv[1:3])):
        program = RandomProgram(seed, is_dynamic="dynamic" in sys.argv)
        print("seed", seed, flush=True)
        try:
            program.check()
        except Exception:
            print(program, traceback.format_exc(limit=-3), sep="\n", flush=True)
