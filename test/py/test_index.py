"""The index algebra against plain integers."""

import math
import random

import numpy as np
import pytest

from placedc.ir.index import Index, Quotient, Variable, flatten, unflatten


def evaluate(index, values):
    """At every combination of the variables' values."""
    total = index.constant + 0 * sum(values.values())
    for atom, coefficient in index.terms.items():
        if isinstance(atom, Variable):
            total = total + coefficient * values[atom]
        else:
            dividend = evaluate(atom.dividend, values)
            assert dividend.min() >= 0, "generated code divides without a sign"
            total = total + coefficient * divmod(dividend, atom.divisor)[not isinstance(atom, Quotient)]
    return total


def random_expression(rng, values, depth):
    """An index, and the integers that it should stand for."""
    if not depth:
        variable = rng.choice(list(values))
        return Index.of(variable), values[variable]
    index, plain = random_expression(rng, values, depth - 1)
    number = rng.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
    match rng.randrange(7):
        case 0:
            return index // number, plain // number
        case 1:
            return index % number, plain % number
        case 2:
            return index + (offset := rng.randint(-20, 20)), plain + offset
        case 3:
            return index * -number, plain * -number
        case 4:
            factor = rng.choice([number, number * 2])
            return (index // number * factor + index % number).recombined(), plain // number * factor + plain % number
    other, other_plain = random_expression(rng, values, rng.randrange(depth))
    return (index * number + other).recombined(), plain * number + other_plain


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_alignment_and_strides(seed):
    rng = random.Random(seed)
    for _ in range(500):
        variables = [Variable(rng.choice([1, 2, 3, 4, 7, 8, 16])) for _ in range(3)]
        values = dict(zip(variables, np.indices([variable.extent for variable in variables]), strict=True))
        index, plain = random_expression(rng, values, rng.randint(1, 7))
        assert (evaluate(index, values) == plain).all()
        assert index.bounds[0] <= plain.min() and plain.max() <= index.bounds[1]
        assert not (plain % index.alignment if index.alignment else plain).any()
        for axis, variable in enumerate(variables):
            stride = index.stride(variable) if variable in index.variables else 0
            assert stride is None or (np.diff(plain, axis=axis) == stride).all()


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 1, 6), (4, 4, 4), (5, 3, 2, 7), (1, 1)])
def test_flattening_undoes_unflattening_without_a_division(shape):
    offset = Index.of(Variable(math.prod(shape)))
    assert flatten(unflatten(offset, shape), shape) == offset


def test_a_block_does_not_depend_on_the_lane():
    block, lane = Variable(12), Variable(16, 16)
    quotient, remainder = divmod(Index.of(block) * 16 + Index.of(lane), 64)
    assert quotient.variables == {block} and remainder.stride(lane) == 1
