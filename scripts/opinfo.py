"""Runs PyTorch's own op tests (the OpInfo database) through placedc, and writes the table of supported ops.

    python scripts/opinfo.py --write docs/ops.md    every op, whole and split over three ranks
    python scripts/opinfo.py 'nn.functional.conv*'  some of them
    python scripts/opinfo.py --interpret            the front end alone, in the reference interpreter

It fails if any op gives a wrong answer or crashes. Each op runs in a process of its own.
"""

import argparse
import collections
import contextlib
import io
import logging
import multiprocessing
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import placedc as pc
from placedc import dtypes
from placedc.errors import CompileError
from placedc.frontend.interpreted import Interpreted

PLACEMENT = "cpu:0,1,2"
SAMPLES = 4
# Of the largest finite value in the expected result.
TOLERANCE = 1e-4
SECONDS_PER_OP = 300
FAILURES = ("wrong", "crash")


@dataclass(frozen=True)
class Case:
    """One call of an op, with its first tensor split along `dim`, if that is not None."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    expected: Any = None
    has_fixed_values: bool = True
    dim: int | None = None

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def copies(self) -> list[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def call(self, op: Any, tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return op(*args, **kwargs)

    def __str__(self) -> str:
        shapes = [f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.tensors]
        return f"{self.call(lambda *args, **kwargs: (args, kwargs), shapes)}, split along {self.dim}"


class Program(torch.nn.Module):
    """Many calls of one op, so that they cost one compile."""

    def __init__(self, op: Any, cases: Sequence[Case]) -> None:
        super().__init__()
        self.calls = [lambda tensors, case=case: case.call(op, tensors) for case in cases]

    def forward(self, inputs: list[list[torch.Tensor]]) -> list[Any]:
        return [call(tensors) for call, tensors in zip(self.calls, inputs, strict=True)]


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, refused, unexported, wrong or crash
    is_core: bool = False
    detail: str = ""


class RandomWatch(TorchDispatchMode):
    """Notes whether any op draws random numbers. OpInfo's wrappers hide that from outside."""

    has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= not torch.equal(before, torch.get_rng_state())
        return result


def name_of(op: Any) -> str:
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def operators(globs: Sequence[str], dtype: torch.dtype) -> list[Any]:
    named = [op for op in op_db if any(fnmatchcase(name_of(op), glob) for glob in globs)]
    return sorted((op for op in named if op.supports_dtype(dtype, "cpu")), key=name_of)


def samples_of(op: Any, count: int, dtype: torch.dtype) -> list[Case]:
    """The last sample, and others evenly spaced before it: the first ones are often a single element."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    picked = sorted({len(samples) - 1 - len(samples) * i // count for i in range(count)}) if samples else []
    cases = []
    for sample in (samples[i] for i in picked):
        case = Case(*pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs)))
        # A few samples are of layouts or devices that eager PyTorch itself rejects here.
        with contextlib.suppress(RuntimeError, AssertionError), RandomWatch() as watch:
            expected = case.call(op, case.copies())
            is_fixed = not watch.has_drawn and "empty" not in op.name
            cases.append(replace(case, expected=expected, has_fixed_values=is_fixed))
    return cases


def exported_ops(op: Any, cases: Sequence[Case]) -> set[Any] | None:
    """What PyTorch alone makes of the calls, or None if it cannot export them with static shapes."""
    try:
        program = torch.export.export(Program(op, cases), ([case.copies() for case in cases],))
        nodes = program.run_decompositions().graph.nodes
    except Exception:
        return None
    results = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    if any(isinstance(size, torch.SymInt) for x in results if isinstance(x, torch.Tensor) for size in x.shape):
        return None
    return {node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)}


def run_compiled(program: Program, cases: Sequence[Case]) -> list[Any]:
    inputs = [case.copies() for case in cases]
    sbp = {f"inputs.{i}.0": pc.split(case.dim) for i, case in enumerate(cases) if case.dim is not None}
    with pc.load(pc.compile(program, (inputs,), placement=PLACEMENT, sbp=sbp), threads=3) as run:
        return run(inputs)


def run_interpreted(program: Program, cases: Sequence[Case]) -> list[Any]:
    inputs = [case.copies() for case in cases]
    return Interpreted(program, (inputs,))(inputs)


def allowed_error(expected: torch.Tensor) -> float:
    if not expected.is_floating_point() or not expected.numel():
        return 0
    # 16-bit results may be a few roundings apart. The floor is for results that cancel to nothing.
    relative = max(TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
    return max(relative * float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-6)


def compare(actual: Any, case: Case) -> None:
    for got, expected in zip(pytree.tree_leaves(actual), pytree.tree_leaves(case.expected), strict=True):
        if not isinstance(expected, torch.Tensor):
            assert got == expected, f"{got} is not {expected}"
            continue
        got = torch.as_tensor(got)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"got {got.dtype}{list(got.shape)}"
        if case.has_fixed_values:
            torch.testing.assert_close(got, expected, rtol=0, atol=allowed_error(expected), equal_nan=True)


def try_op(op: Any, samples: int, dtype: torch.dtype, interpret: bool) -> Outcome:
    cases = samples_of(op, samples, dtype)
    targets = exported_ops(op, cases) if cases else None
    if targets is None:
        cases = [case for case in cases if exported_ops(op, [case]) is not None]
        targets = exported_ops(op, cases) if cases else None
    if targets is None:
        return Outcome("unexported")
    is_core = all(torch.Tag.core in target.tags or "assert" in target.name() for target in targets)
    if not interpret:
        cases += [replace(case, dim=dim) for case in cases if case.tensors for dim in range(case.tensors[0].ndim)]
    try:
        results = (run_interpreted if interpret else run_compiled)(Program(op, cases), cases)
    except Exception as error:
        if isinstance(error, CompileError) and "cannot lower" not in str(error):
            return Outcome("refused", is_core, reasons(str(error)))
        return Outcome("crash", is_core, traceback.format_exc(limit=-4))
    for actual, case in zip(results, cases, strict=True):
        try:
            compare(actual, case)
        except AssertionError as error:
            return Outcome("wrong", is_core, f"{case}: {error}")
    return Outcome("passed", is_core)


def reasons(message: str) -> str:
    """A refusal without its source lines, which here are all the same."""
    found = re.findall(r"^\S+: (\w+\.\w.*)", message, re.MULTILINE)
    return "; ".join(dict.fromkeys(found)) or re.sub(r"^`[^`]*`", "an input", message.splitlines()[0])


def isolated(task: Callable[[], Outcome]) -> Outcome:
    """Survives a task that aborts or hangs."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=lambda: sender.send(quietly(task)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS_PER_OP) else Outcome("crash", detail="timed out")
    except EOFError:
        child.join()
        return Outcome("crash", detail=f"the process ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()


def quietly(task: Callable[[], Outcome]) -> Outcome:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        return task()


def summary(outcomes: dict[str, Outcome]) -> str:
    rows = ["| Ops | In all | Pass | Refused | Wrong | Crash |", "| --- | --- | --- | --- | --- | --- |"]
    for title, is_core in (("Export to Core ATen", True), ("Export to other ATen ops", False)):
        statuses = [x.status for x in outcomes.values() if x.is_core == is_core and x.status != "unexported"]
        counts = collections.Counter(statuses)
        passed = f"{counts['passed']} ({counts['passed'] / max(len(statuses), 1):.0%})"
        rows.append(
            f"| {title} | {len(statuses)} | {passed} | {counts['refused']} | {counts['wrong']} | {counts['crash']} |"
        )
    return "\n".join(rows)


def page(outcomes: dict[str, Outcome], samples: int, dtype: str) -> str:
    def listed(*statuses: str) -> str:
        return ", ".join(f"`{name}`" for name, x in outcomes.items() if x.status in statuses) or "None."

    refused = [
        f"| `{name}` | {'yes' if x.is_core else 'no'} | {x.detail} |"
        for name, x in outcomes.items()
        if x.status == "refused"
    ]
    template = Path(__file__).with_name("opinfo.md").read_text()
    return template.format(
        torch=torch.__version__,
        total=len(outcomes),
        samples=samples,
        dtype=dtype,
        tolerance=TOLERANCE,
        summary=summary(outcomes),
        passed=listed("passed"),
        refused="\n".join(refused),
        failed=listed(*FAILURES),
        unexported=listed("unexported"),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("globs", nargs="*", default=["*"], help="names of ops; all by default")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="how many to take of each op")
    parser.add_argument("--dtype", choices=dtypes.NAMES, default="float32")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--interpret", action="store_true", help="import and interpret, without compiling or splitting")
    mode.add_argument("--write", type=Path, metavar="FILE", help="write the table of supported ops")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    if not (ops := operators(options.globs, dtype)):
        parser.error(f"no op matches {' '.join(options.globs)}")
    logging.disable(logging.CRITICAL)
    # A pool of threads would not survive the forks.
    torch.set_num_threads(1)
    # The first op loads much that the forks can then share.
    quietly(lambda: try_op(operators(["add"], dtype)[0], 1, dtype, options.interpret))
    outcomes = {}
    for op in ops:
        outcome = outcomes[name_of(op)] = isolated(lambda op=op: try_op(op, options.samples, dtype, options.interpret))
        print(name_of(op), "(core)" * outcome.is_core, outcome.status, outcome.detail, flush=True)
    print(summary(outcomes))
    if options.write:
        options.write.write_text(page(outcomes, options.samples, options.dtype))
    return any(outcome.status in FAILURES for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
