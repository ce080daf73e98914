"""Compares placedc with eager PyTorch on the samples of one op or module, in inference and in training."""

import functools
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.programs import Inference, Program, compile_gradients, compile_results, eager_gradients, eager_results
from conformance.samples import Sample
from conformance.subjects import Op, Subject
from placedc.errors import CompileError

# Of the largest finite value in the expected tensor.
TOLERANCE = 1e-4
_BOOKKEEPING = (torch.ops.aten.detach.default, torch.ops.aten.lift_fresh_copy.default)


@dataclass(frozen=True)
class Settings:
    samples: int  # of each op or module
    splits: int  # the most dimensions along which one sample is split
    dtype: str
    rounded: bool
    interpret: bool
    dynamic: bool = False


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, refused, wrong, crash, or untested where PyTorch has nothing to compare with
    detail: str = ""


@dataclass(frozen=True)
class Case:
    sample: Sample
    expected: Any
    has_fixed_values: bool
    exact: Any = None  # PyTorch's result in float64, for where its own rounding errors exceed the tolerance
    typical: Any = None  # the results of a larger call, which set the scale of errors where these are a few numbers


class _RandomWatch(TorchDispatchMode):
    """Notes whether any op draws random numbers."""

    has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= not torch.equal(before, torch.get_rng_state())
        return result


def check_inference(subject: Subject, settings: Settings) -> Outcome:
    return _check(cases_of(subject, settings, eager_results, training=False), compile_results, settings)


def check_training(subject: Subject, settings: Settings) -> Outcome:
    cases = [case for case in cases_of(subject, settings, eager_gradients, training=True) if case.expected]
    cases = [replace(case, exact=exact_gradients(case.sample)) for case in cases]
    return _check(cases, compile_gradients, settings)


def exact_gradients(sample: Sample, largest: Sample | None = None) -> dict[str, torch.Tensor] | None:
    try:
        return eager_gradients(sample.in_float64(), (largest or sample).in_float64())
    except (RuntimeError, ValueError):
        return None


def is_core(subject: Subject, settings: Settings) -> bool:
    """Whether PyTorch's default decompositions turn an op into the ops of Core ATen alone."""
    samples = [case.sample for case in cases_of(subject, settings, eager_results, training=False)]
    trace = make_fx(dispatch_functionalize(Inference(samples)), _core_decompositions(), tracing_mode="fake")
    try:
        with enable_python_dispatcher():
            nodes = trace([sample.copies() for sample in samples]).graph.nodes
    except Exception:
        return False
    ops = {node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)}
    return all(torch.Tag.core in op.tags or op in _BOOKKEEPING or "assert" in op.name() for op in ops)


def cases_of(subject: Subject, settings: Settings, eager: Callable[[Sample], Any], training: bool) -> list[Case]:
    cases = []
    for sample in subject.samples(settings.samples, getattr(torch, settings.dtype), training):
        sample = sample.rounded() if settings.rounded else sample
        try:
            with _RandomWatch() as watch:
                eager_results(sample)
            expected = eager(sample)
        except (RuntimeError, AssertionError, ValueError):
            continue  # a few samples are of layouts or devices that eager PyTorch itself rejects here
        is_uninitialized = isinstance(subject, Op) and "empty" in subject.name
        cases.append(Case(sample, expected, not watch.has_drawn and not is_uninitialized))
    return cases


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    return torch.export.default_decompositions().materialize()


def _is_static(sample: Sample) -> bool:
    """Whether PyTorch alone can export the call, with shapes that do not depend on the data."""
    try:
        nodes = torch.export.export(Inference([sample]), ([sample.copies()],)).graph.nodes
    except Exception:
        return False
    results = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return not any(isinstance(size, torch.SymInt) for x in results if isinstance(x, torch.Tensor) for size in x.shape)


def _check(cases: list[Case], compiled: Callable[..., Program], settings: Settings) -> Outcome:
    if not cases:
        return Outcome("untested")
    laid_out = cases if settings.interpret else cases + _split(cases, settings.splits)
    samples = [case.sample for case in laid_out]
    try:
        results = compiled(samples, samples, settings.interpret)(samples)
    except CompileError as error:
        # A sample whose shapes or control flow depend on its data says nothing about the others.
        static = [case for case in cases if _is_static(case.sample)]
        if len(static) < len(cases):
            return _check(static, compiled, settings)
        return refusal(error)
    except Exception:
        return Outcome("crash", traceback.format_exc(limit=-4))
    for actual, case in zip(results, laid_out, strict=True):
        try:
            compare(actual, case)
        except AssertionError as error:
            return Outcome("wrong", f"{case.sample}: {error}")
    return Outcome("passed")


def _split(cases: list[Case], most: int) -> list[Case]:
    """Each sample starts one dimension further on, so that few splits still reach every dimension."""
    split = []
    for start, case in enumerate(cases):
        rank = case.sample.tensors[0].ndim if case.sample.tensors else 0
        dims = [(start + step) % rank for step in range(min(most, rank))]
        split += [replace(case, sample=replace(case.sample, dim=dim)) for dim in dims]
    return split


def _allowed_error(expected: torch.Tensor) -> float:
    if not expected.is_floating_point() or not expected.numel():
        return 0
    # 16-bit results may be a few roundings apart. The floor is for results that cancel to nothing.
    relative = max(TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
    return max(relative * float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-6)


def compare(actual: Any, case: Case) -> None:
    named = pytree.tree_leaves_with_path(case.expected)
    exact = pytree.tree_leaves(case.exact) if case.exact else [x for _, x in named]
    typical = pytree.tree_leaves(case.expected if case.typical is None else case.typical)
    for got, (path, expected), truth, like in zip(pytree.tree_leaves(actual), named, exact, typical, strict=True):
        where = pytree.keystr(path)
        if not isinstance(expected, torch.Tensor):
            assert got == expected, f"{where} is {got}, not {expected}"
            continue
        got = torch.as_tensor(got)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"{where} is {got.dtype}{list(got.shape)}"
        close = {"rtol": 0, "atol": max(_allowed_error(expected), _allowed_error(like)), "equal_nan": True}
        if case.has_fixed_values and not (case.exact and torch.allclose(got, truth.to(got.dtype), **close)):
            torch.testing.assert_close(got, expected, **close, msg=lambda text, where=where: f"{where} {text}")


def refusal(error: CompileError) -> Outcome:
    return Outcome("crash", str(error)) if "cannot lower" in str(error) else Outcome("refused", _reasons(error))


def _reasons(error: CompileError) -> str:
    """A refusal without its source lines, which here are all the same."""
    found = re.findall(r"^\S+: (\w+\.\w.*)", str(error), re.MULTILINE)
    first_line = re.sub(r"^\S+:\d+: ", "", str(error).splitlines()[0])
    return "; ".join(dict.fromkeys(found)) or re.sub(r"^`[^`]*`", "an input", first_line)
