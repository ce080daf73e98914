"""Random modules from a grammar of what people write in forward. Each must act as in eager PyTorch, or be refused.

`python test/py/random_modules.py 2000` is the long run.
"""

import argparse
import collections
import contextlib
import io
import linecache
import random
import textwrap
import warnings
from dataclasses import dataclass

import numpy as np
import torch

import placedc as pc

CALLS = 3
HEADER = """
import random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w
    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return -g * w, 3 * (g * x).sum(0)

class Holder:
    pass

STEPS = 0

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.b, self.last = (nn.Linear(4, 4) for _ in range(4))
        self.w = nn.Parameter(torch.rand(4) + 0.5)
{members}

    def forward(self, x, y):
        global STEPS
        h = self.first(x)
{statements}
        scores = self.last(h.float().tanh()) + self.first(x)
        return {result}
"""


@dataclass(frozen=True)
class Statement:
    """`h` is the running value, `L` stands for a layer, and `$` for a number that no other statement has."""

    code: str
    members: str = ""
    is_refusable: bool = False
    needs_values: bool = False  # its members are tensors that a model on the meta device could not be given


def buffer(value, saved=True):
    return f"self.register_buffer('s$', {value}, persistent={saved})"


PURE = [
    Statement("h = L(h).tanh()"),
    Statement("h = h * self.w + L(h).detach()"),
    Statement("h = h + F.linear(h, L.weight.data)"),
    Statement("h = h + (h.sin() - h).detach()"),
    Statement("h = F.layer_norm(h.float(), [4], self.w)"),
    Statement("h = Scaled.apply(h.float(), self.w)"),
    Statement("h = h + torch.arange(4, device=h.device) / 4"),
    Statement("h = h * (2 if torch.ones(3, 3).tril().sum() > 5 else 3)"),
    Statement("h = h * self.w[torch.tensor([2, 0]).tolist()[0]]"),
    Statement("t = h * 1; t[:, 1].mul_(self.w[0]); t.t()[2].zero_(); h = t"),
    Statement("h = F.scaled_dot_product_attention(*[L(h)[None]] * 3, is_causal=True)[0]"),
    Statement("h = h + F.linear(h, self.s$)", "self.s$ = nn.Parameter(L.weight.detach(), requires_grad=False)"),
    Statement("h = h + F.linear(h, self.s$)", buffer("L.weight.detach()")),
    Statement("h = h + h @ self.s$", "self.s$ = L.weight.detach().t()"),
    Statement("h = h + self.s$[0]", "self.s$ = [L.weight.data[1]]"),
    Statement("h = self.s$(h)", "self.s$ = nn.Linear(4, 4); self.s$.weight = L.weight"),
    Statement("h = self.s$(h)", "self.s$ = nn.Linear(4, 4).requires_grad_(False)"),
    Statement("h = self.s$(h)", "self.s$ = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))"),
    Statement("h = self.s$(h.float())[0]", "self.s$ = nn.LSTM(4, 4)"),
]
HOOKS = [
    Statement("h = h * 1\nif h.requires_grad: h.register_hook(lambda g: g * 3)"),
    Statement("h = h * 2\nif h.grad_fn: h.grad_fn.register_prehook(lambda gs: (-gs[0],))"),
    Statement("h = h.sin()\nif h.grad_fn: h.grad_fn.register_hook(lambda gs, _: (gs[0].clamp(-0.01, 0.01),))"),
    Statement("h = L(h)", "L.bias.register_hook(lambda g: g * 4)"),
    Statement("h = L(h)", "L.register_forward_hook(lambda m, i, o: o * 0.5)"),
    Statement("h = self.s$(h)", "self.s$ = nn.Tanh(); self.s$.register_full_backward_hook(lambda m, i, o: (-o[0],))"),
    Statement("h = L(h)", "L.register_forward_hook(lambda m, i, o: setattr(m, 'seen', o.detach()))"),
    Statement("L.requires_grad_(False); h = L(h); L.requires_grad_(True)"),
    Statement("L.requires_grad_(False); h = L(h)", is_refusable=True),
    Statement("h = h * 1; h.data = h.data.sin()"),
]
STATE = [
    Statement("self.s$.mul_(0.5).add_(h.detach().mean(0)); h = h + self.s$", buffer("torch.ones(4)")),
    Statement("self.s$ = self.s$ + h.detach().mean(0); h = h + self.s$", buffer("torch.ones(4)")),
    Statement("t = self.s$.data; self.s$.data = t + h.detach().mean(0); h = h + t", buffer("torch.ones(4)")),
    Statement("h = h * self.s$; self.s$.data = self.s$ * 0.5", buffer("torch.ones(4)")),
    Statement("self.s$ += 1; h = h / self.s$", buffer("torch.tensor(0)", False), needs_values=True),
    Statement("self.s$ = self.s$ * 0.5 + h.detach().mean(); h = h + self.s$", buffer("torch.tensor(1)"), True),
    Statement("self.s$ = torch.cat([self.s$, h.detach()]); h = h + self.s$.mean()", buffer("torch.ones(1, 4)"), True),
    Statement("self.s$ = self.s$ + h.detach().mean(0); h = h + self.s$", "self.s$ = torch.ones(4)", False, True),
    Statement("self.s$[0].add_(1); h = h / self.s$[0]", "self.s$ = (torch.ones(4),)", False, True),
    Statement(
        "h = h + self.s$['old']; self.s$['old'], self.s$['new'] = self.s$['new'], h.detach().mean(0).float()",
        "self.s$ = {'old': torch.ones(4), 'new': torch.zeros(4)}",
        needs_values=True,
    ),
    Statement("h = h + self.s$[0]; self.s$ = self.s$[::-1]", "self.s$ = torch.ones(4), torch.zeros(4)", False, True),
    Statement("h = self.s$(h.float())", "self.s$ = nn.BatchNorm1d(4, eps=0.1)"),
    Statement("h = self.s$(h.float())", "self.s$ = nn.utils.spectral_norm(nn.Linear(4, 4))"),
    Statement("h = h + self.s$(y)", "self.s$ = nn.Embedding(4, 4, max_norm=0.7)", True),
    Statement("self.w.data.clamp_(0.7, 1.2); h = h * self.w"),
    Statement("self.w.data = self.w.data * 0.9; h = h * self.w", is_refusable=True),
    Statement("self.s$ = h.detach()"),
    Statement("if self.s$ is None: self.s$ = torch.arange(4.0).cos(),\nh = h * self.s$[0]", "self.s$ = None"),
    Statement("if self.s$ is None: self.s$ = self.w.detach() * 2\nh = h * self.s$", "self.s$ = None", True),
    Statement("if self.s$ is None: self.s$ = h.detach() * 1\nh = h + self.s$", "self.s$ = None", True),
    Statement("h = h * (2 if self.s$ else 1); self.s$ = False", "self.s$ = True", True),
    Statement("self.s$ += 1; h = h * (2 if self.s$ > 2 else 1)", "self.s$ = 0", True),
    Statement("self.s$.n += 1; h = h / self.s$.n", "self.s$ = Holder(); self.s$.n = 0", True),
    Statement("self.s$.append(h.detach()); h = h + self.s$[0]", "self.s$ = []", True),
    Statement("self.s$ += 1; h = h / float(self.s$[0])", "self.s$ = np.ones(1)", True),
    Statement("h = h / next(self.s$)", "self.s$ = iter(range(1, 99))", True),
    Statement("STEPS += 1; h = h / STEPS", is_refusable=True),
    Statement("h = h * random.random()", is_refusable=True),
    Statement("h = h * np.random.rand()", is_refusable=True),
    Statement("h = h * self.s$.random()", "self.s$ = random.Random(1)", True),
]
REGIONS = [
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.set_grad_enabled(False)",
    "torch.inference_mode()",
    "torch.autocast('cpu', torch.bfloat16)",
    "torch.autocast('cpu', enabled=False)",
]
LOSSES = [
    "F.cross_entropy(scores, y)",
    "F.nll_loss(scores.log_softmax(1), y)",
    "F.cross_entropy(scores, y, label_smoothing=0.1)",
    "(scores - x).square().mean()",
]


class Case:
    def __init__(self, seed):
        self.seed, self.rng, self.used, self.members = seed, random.Random(seed), [], []
        self.is_training = self.rng.random() < 0.6
        code = "\n".join(self.block(2) for _ in range(self.rng.randint(1, 3)))
        members, result = "\n".join(self.members), self.rng.choice(LOSSES) if self.is_training else "scores"
        parts = {"members": members, "statements": code}
        self.source = HEADER.format(result=result, **{k: textwrap.indent(v, " " * 8) for k, v in parts.items()})
        self.form = self.rng.choice(["module", "module", "meta", "meta" if self.is_training else "pt2"])
        if self.form == "meta" and any(statement.needs_values for statement in self.used):
            self.form = "module"
        self.layout = self.rng.choice([{}, {}, {"placement": "cpu:0,1", "sbp": {"[xy]": "S(0)"}}])
        # Rounding to bf16 differs with the order of sums, and a fault here is never a matter of rounding.
        self.tolerance = 0.1 if "bfloat16" in code else 1e-3

    def block(self, depth):
        kind = self.rng.random()
        if depth and kind < 0.3:
            body = textwrap.indent("\n".join(self.block(depth - 1) for _ in range(self.rng.randint(1, 2))), "    ")
            return f"k{depth} = h\nwith {self.rng.choice(REGIONS)}:\n{body}\nh = (h.clone() + k{depth}).float()"
        if depth and kind < 0.4:
            body, is_reentrant = textwrap.indent(self.block(0), "    "), self.rng.random() < 0.5
            call = f"h = checkpoint(part, h, use_reentrant={is_reentrant})"
            return f"def part(h):\n    global STEPS\n{body}\n    return h * 1\n{call}"
        statement = self.rng.choice(self.rng.choice([PURE, PURE, HOOKS, STATE]))
        self.used.append(statement)
        layer, number = self.rng.choice(["self.a", "self.b"]), str(len(self.used))
        code, members = (
            text.replace("L(", f"{layer}(").replace("L.", f"{layer}.").replace("$", number)
            for text in (statement.code, statement.members)
        )
        self.members.append(members)
        return code

    def build(self, device="cpu"):
        """Each model has globals of its own."""
        file, variables = f"<case {self.seed}>", {"__name__": "case"}
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), variables)
        torch.manual_seed(self.seed), random.seed(self.seed), np.random.seed(self.seed)
        with torch.device(device):
            return variables["Net"]()

    def run_eagerly(self, model, batches):
        """The results of the calls, and the state_dict after them."""
        optimizer, results = sgd(model), []
        for batch in batches:
            with torch.set_grad_enabled(self.is_training):
                results.append(model(*batch))
            if self.is_training:
                optimizer.zero_grad(), results[-1].backward(), optimizer.step()
        return torch.stack(results).detach(), model.state_dict()

    def check(self):
        """How it went. A difference raises."""
        torch.manual_seed(self.seed)
        batches = [(torch.randn(5, 4), torch.randint(4, (5,))) for _ in range(CALLS)]
        model, eager = self.build("meta" if self.form == "meta" else "cpu"), self.build()
        start = {name: x.clone() for name, x in eager.state_dict().items()}
        try:
            if self.form == "pt2":  # the program is the model here, with whatever export has made of it
                file = exported(model, batches[0])
                model, eager = torch.export.load(io.BytesIO(file)), torch.export.load(io.BytesIO(file)).module()
            expected, state = self.run_eagerly(eager, batches)
        except Exception:
            return "invalid in PyTorch"
        try:
            if self.is_training:
                plan = pc.compile_training(model, batches[0], optimizer=sgd(model), **self.layout)
            else:
                plan = pc.compile(model, batches[0], **self.layout)
        except pc.CompileError as error:
            assert any(statement.is_refusable for statement in self.used), error
            return "refused"
        with pc.load(plan, weights=start if self.form == "meta" else None, threads=1) as run:
            assert_near("the results", torch.stack([run(*batch) for batch in batches]), expected, self.tolerance)
            changes = {name: torch.as_tensor(x) - start[name] for name, x in run.state_dict().items()}
        scale = max(float((state[name] - start[name]).abs().max()) for name in start)
        for name, change in changes.items():
            assert_near(name, change, state[name] - start[name], self.tolerance, scale / 10)
        return "same"


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, weight_decay=0.1)


def exported(model, batch):
    with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
        torch.export.save(torch.export.export(model, batch), file := io.BytesIO())
        return file.getvalue()


def assert_near(name, got, expected, tolerance, least_scale=0.0):
    """Relative to the largest value. What PyTorch leaves alone must be left alone."""
    scale = float(expected.abs().max())
    allowed = tolerance * max(scale, least_scale) if scale else 0
    assert (got - expected).abs().max() <= allowed, f"{name}: got\n{got}\nand PyTorch gives\n{expected}"


def check_module(seed):
    case = Case(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            return case.check()
    except Exception as error:
        kind = f"{case.form}, {'training' if case.is_training else 'inference'}, {case.layout}"
        error.add_note(f"seed {seed} ({kind}):\n{case.source.partition('+ 0.5)')[2]}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments, outcomes = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            outcomes[check_module(seed)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"{type(error).__name__}: {error}", *error.__notes__, sep="\n")
        if outcomes.total() % 100 == 0 or outcomes.total() == arguments.count:
            print(dict(outcomes))
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
