"""The symbols that stand for sizes while a call is traced, and what the trace has assumed about them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from placedc.errors import CompileError
from placedc.frontend.capture.expressions import Expressions
from placedc.frontend.capture.guards import general_answer
from placedc.frontend.conditions import is_proved
from placedc.frontend.dynamic_shapes import Dimension, Variable, missing_bound
from placedc.frontend.frames import calling_frame, trace_location
from placedc.ir import source
from placedc.ir.source import SourceError
from placedc.layout import Shape
from placedc.plan.call_sizes import Condition
from placedc.sizes import Size, SizeError, maximum, symbol, symbols_in

# Stands for the bound of a size from data that has none. A shape may still name it, as in min(n, 10).
NO_BOUND = 2**40
# A condition on one symbol that has no more values than this is tried at each of them.
_MAX_TRIED = 2**12
_FIXING = (
    "int(), len(), range(), str(), loops over a tensor, and functions that take only plain numbers all fix a size. "
    "Write x.shape[0] for len(x), math.prod(x.shape) for x.shape.numel(), n ** 0.5 for sqrt(n), and "
    "torch.tensor(n).log() for math.log(n). Or leave this dimension out of `dynamic_shapes`."
)


class Symbols(ShapeEnv):
    """After `settle`, it gives the extent behind each traced size, and the `conditions` that a call must meet."""

    def __init__(self, failures: list[Exception]) -> None:
        super().__init__()
        self.conditions: list[Condition] = []
        self.example: dict[str, int] = {}  # the value of each symbol of the inputs
        self.remarks: dict[str, str] = {}  # for the user, on each whose bounds the model has narrowed
        self._failures = failures
        self._variables: dict[str, tuple[Variable, torch.SymInt]] = {}
        self._lines: list[str] = []  # for each guard, as a stack trace
        self._required: list[tuple[Any, str]] = []  # claims that PyTorch has not asked about, and their lines
        self._expressions: Expressions | None = None

    def shape(self, example: Sequence[int], varying: Mapping[int, Dimension]) -> list[Any]:
        shape = list[Any](example)
        for dim, (variable, scale, offset) in varying.items():
            if variable.low != variable.high:
                shape[dim] = self._variable(variable) * scale + offset
        return shape

    def _variable(self, variable: Variable) -> torch.SymInt:
        if variable.name not in self._variables:
            hint = max(variable.example, 2)  # at 1, PyTorch could not tell strides apart
            origin = ConstantSource(variable.name)
            root = self.create_symbol(hint, origin, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            self._variables[variable.name] = variable, self.create_symintnode(root, hint=hint, source=origin)
        size = self._variables[variable.name][1]
        self._update_var_to_range(size.node._expr, ValueRanges(variable.low, variable.high or int_oo))
        return size

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if any(type(x).__name__ == "OpaqueUnaryFn_sqrt" for x in sym_node.expr.atoms(sympy.Function)):
            # No condition can state a root, so a question about one fixes its sizes.
            for each in sym_node.expr.free_symbols & self.backed_var_to_val.keys():
                self.evaluate_expr(each)
        if (answer := general_answer(sym_node)) is not None:
            known = self._maybe_evaluate_static(sym_node.expr)
            return sympy.sympify(answer) if known is None else known
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def _check_frozen(self, expr: Any, concrete_val: Any) -> None:
        if self._expressions is not None:
            raise SizeError("this depends on a size that varies, in a way that a plan cannot follow")

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
        answer = super().evaluate_expr(*args, **kwargs)
        if missing := len(self.guards) - len(self._lines):
            self._lines += [calling_frame()] * missing
        return answer

    def _make_data_dependent_error(self, *args: Any, **kwargs: Any) -> Any:
        self._failures.append(super()._make_data_dependent_error(*args, **kwargs))
        return self._failures[-1]

    def require(self, claim: Any, line: str) -> None:
        """The plan takes only the sizes at which this holds."""
        if claim.free_symbols - self.backed_var_to_val.keys():
            self.guard_or_defer_runtime_assert(claim, line)
            return
        # Said of one symbol alone, it narrows the bounds.
        not_one = [sympy.Ne(each, 1) for each in claim.free_symbols if claim.subs(each, 1) is sympy.false]
        self._required += [(each, line) for each in (*sorted(not_one, key=str), claim)]

    def settle(self, graph: Graph) -> None:
        """Narrows the bounds to what the guards allow. Those guards that the bounds do not prove become conditions."""
        variables = dict(self._free_variables())
        from_data = {each: self._data_symbol(each) for each in _symbols_of_shapes(graph) - variables.keys()}
        while True:
            sizes = {root: symbol(x.name, x.low, x.high or NO_BOUND) for root, x in variables.items()}
            self._expressions = Expressions(sizes | from_data)
            guards = [x for x in self._conditions(self._expressions) if not is_proved(x[0])]
            narrowed = {root: _narrowed(variable, guards, self.remarks) for root, variable in variables.items()}
            if narrowed == variables:
                break
            variables = narrowed
        for variable in (variable for variable in variables.values() if variable.high is None):
            raise missing_bound(variable, f"`{variable.name}`")
        self.example = {variable.name: variable.example for variable in variables.values()}
        self.conditions = list({condition: None for condition, _ in guards if not _always_holds(condition)})

    def _free_variables(self) -> Iterator[tuple[sympy.Symbol, Variable]]:
        """Those that the model neither fixes nor ties to others."""
        for variable, size in self._variables.values():
            root, value = size.node._expr, size.node.expr
            if value.is_number and (not variable.may_be_fixed or value != variable.example):
                raise _fixed(variable, int(value), self._line_that_replaced(root))
            if value == root and any(x.has(root) for x in self.replacements.values()):
                # A size that is tied to this one has brought its own bounds.
                limits = self.var_to_range[root]
                high = None if limits.upper == int_oo else int(limits.upper)
                yield root, replace(variable, low=int(limits.lower), high=high)
            elif value == root:
                yield root, variable

    def _line_that_replaced(self, root: sympy.Symbol) -> str:
        """Later guards no longer name it."""
        named = [line for guard, line in zip(self.guards, self._lines, strict=True) if guard.expr.has(root)]
        return named[-1] if named else ""

    def _data_symbol(self, variable: sympy.Symbol) -> Size:
        limits = self.var_to_range[variable]
        low, high = int(max(limits.lower, -NO_BOUND)), int(min(limits.upper, NO_BOUND))
        return symbol(variable.name, low, high) if low >= 0 else symbol(variable.name, 0, high - low) + low

    def _conditions(self, expressions: Expressions) -> Iterator[tuple[Condition, str]]:
        for claim, line in (*zip((guard.expr for guard in self.guards), self._lines, strict=True), *self._required):
            try:
                yield from ((condition, line) for condition in expressions.conditions(self.replace(claim)))
            except SizeError as error:
                raise SourceError(trace_location(line), str(error)) from None

    @contextmanager
    def fixed(self, values: Mapping[str, int] | None) -> Iterator[None]:
        """Meanwhile the symbols of the inputs have these values, if there are any. They must meet the conditions."""
        general = self._expressions, self.conditions, self.example
        if values is not None and self._expressions is not None:
            self._expressions, self.conditions, self.example = self._expressions.at(values), [], {}
        try:
            yield
        finally:
            self._expressions, self.conditions, self.example = general

    def extent(self, expr: Any) -> Size:
        assert self._expressions is not None
        return self._expressions.size(self.replace(expr))

    def proves(self, claim: Any) -> bool:
        assert self._expressions is not None
        return all(map(is_proved, self._expressions.conditions(self.replace(claim))))


def hint_of(size: int | torch.SymInt) -> int:
    """Its value in the call that was traced, or any value if it comes from data."""
    return size if isinstance(size, int) else 2 if size.node.hint is None else size.node.hint


def traced_size(size: int | torch.SymInt) -> Size:
    """Raises SizeError if it comes from data and is in no shape, or if no extent says the same."""
    return size.node.shape_env.extent(size.node.expr) if isinstance(size, torch.SymInt) else size


def traced_shape(x: torch.Tensor) -> Shape:
    """No size is negative even by its bounds, which know nothing of conditions and checks."""
    return tuple(maximum(traced_size(size), 0) for size in x.shape)


def _symbols_of_shapes(graph: Graph) -> set[sympy.Symbol]:
    results = (x for node in graph.nodes for x in pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(x))
    sizes = {size.node.expr for x in results for size in x.shape if isinstance(size, torch.SymInt)}
    return {each for size in sizes for each in size.free_symbols if each.is_integer}


def _narrowed(variable: Variable, guards: Sequence[tuple[Condition, str]], remarks: dict[str, str]) -> Variable:
    """Without the values at each end that a guard rules out."""
    own = [x for x in guards if [each.name for each in symbols_in([x[0].size])] == [variable.name]]

    def objection(value: int) -> str | None:
        return next((line for condition, line in own if not condition.holds({variable.name: value})), None)

    if (line := objection(variable.example)) is not None:
        message = f"forward takes one path when {variable.name} is {variable.example}, and another for larger sizes"
        raise SourceError(trace_location(line), message, "Give a larger example, and `entries` if you need both.")
    low = next(value for value in itertools.count(variable.low) if objection(value) is None)
    high = variable.high
    if high is not None:
        high = next(value for value in range(high, 0, -1) if objection(value) is None)
    if own and low == high and not variable.may_be_fixed:
        raise _fixed(variable, low, objection(low + 1) or objection(low - 1) or "")
    if (low, high) != (variable.low, variable.high) and low != high:
        line = objection(low - 1 if low != variable.low else (high or 0) + 1) or ""
        message = f"because of this line, the plan takes {variable.name} from {low} to {high} only"
        remarks[variable.name] = source.describe(trace_location(line), message)
    return replace(variable, low=low, high=high)


def _always_holds(condition: Condition) -> bool:
    match symbols_in([condition.size]):
        case [only] if only.high - only.low < _MAX_TRIED:
            return all(condition.holds({only.name: value}) for value in range(only.low, only.high + 1))
    return False


def _fixed(variable: Variable, value: int, line: str) -> CompileError:
    example = f" to {value}" if value == variable.example else ""
    message = f"`dynamic_shapes` says that {variable.name} varies, and this fixes it{example}"
    return SourceError(trace_location(line), message, _FIXING)
