"""From the shapes of a call's inputs to the values of its entry's size symbols."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placedc.errors import InputError
from placedc.formatting import tensor_text
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.sizes import Extent, Size, Symbol, evaluate, parse_size
from placedc.sizes.extent import terms_of

RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


class Condition(NamedTuple):
    """`size relation 0`"""

    size: Size
    relation: str

    @staticmethod
    def parse(text: str) -> "Condition":
        size, relation, _ = text.rsplit(" ", 2)
        return Condition(parse_size(size), relation)

    def __str__(self) -> str:
        """With no negative term, as in `n == 4*(n // 4)`."""
        terms = (
            Extent({monomial: factor}) if monomial else factor
            for monomial, factor in terms_of(self.size).items()
            if factor > 0
        )
        left = sum(terms)
        return f"{left} {self.relation} {left - self.size}"

    def holds(self, values: Mapping[str, int]) -> bool:
        return RELATIONS[self.relation](evaluate(self.size, values), 0)


def sizes_of_call(entry: Entry, inputs: Sequence[PlacedTensor], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Raises InputError if the plan was not compiled for these shapes."""
    values: dict[str, int] = {}
    for tensor, shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(tensor.sizes):
            raise _refusal(tensor, shape, values)
        for size, given in zip(tensor.sizes, shape, strict=True):
            if (solution := _solve(size, given)) and solution[0].name not in values:
                symbol, value = solution
                if not symbol.low <= value <= symbol.high:
                    raise _refusal(tensor, shape, {})
                values[symbol.name] = value
    for tensor, shape in zip(inputs, shapes, strict=True):
        if tuple(shape) != tuple(evaluate(size, values) for size in tensor.sizes):
            raise _refusal(tensor, shape, values)
    require_conditions(entry, values)
    return values


def require_conditions(entry: Entry, values: Mapping[str, int]) -> None:
    for condition in map(Condition.parse, entry.conditions):
        if not condition.holds(values):
            raise InputError(f"the model was traced for sizes with {condition}, and this call has {sizes_text(values)}")


def sizes_text(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _solve(size: Size, given: int) -> tuple[Symbol, int] | None:
    """If the size is a * symbol + b: the symbol, and the value that comes nearest to `given`."""
    match [term for term in size.terms.items() if term[0]] if isinstance(size, Extent) else []:
        case [((Symbol() as symbol,), factor)]:
            return symbol, (given - evaluate(size, {symbol.name: 0})) // factor
    return None


def _refusal(tensor: PlacedTensor, shape: Sequence[int], values: Mapping[str, int]) -> InputError:
    bounds = " and ".join(f"{x.name} from {x.low} to {x.high}" for x in tensor.symbols)
    wanted = tensor_text(tensor.sizes, tensor.dtype_name) + (f" with {bounds}" if bounds else "")
    known = sizes_text({x.name: values[x.name] for x in tensor.symbols if x.name in values})
    found = f"got the shape {list(shape)}" + (f" in a call with {known}" if known else "")
    return InputError(f"`{tensor.name}` has the wrong shape: the plan was compiled for {wanted}, and {found}")
