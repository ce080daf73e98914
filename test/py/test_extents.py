"""Arithmetic on extents, and indices over them, against the same arithmetic on integers."""

import itertools
import operator
import random

import pytest

from placedc.ir.index import Index, Quotient, Variable, flatten, unflatten
from placedc.sizes import (
    SizeError,
    ceil_div,
    evaluate,
    gcd,
    lower,
    maximum,
    minimum,
    parse_size,
    size_text,
    symbol,
    upper,
)

B, T = symbol("b", 0, 5), symbol("t", 1, 9)
CALLS = [{"b": b, "t": t} for b in range(6) for t in range(1, 10)]


def random_expression(rng, depth):
    """A function of the symbols' values."""
    if not depth:
        leaf = rng.choice(["b", "t", rng.randint(-3, 7)])
        return lambda values: values.get(leaf, leaf)
    x, y = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    if rng.random() < 0.4:
        divisor, divide = rng.choice([2, 3, 4, -2, "t"]), rng.choice([operator.floordiv, operator.mod])
        return lambda values: divide(x(values), values.get(divisor, divisor))
    combine = rng.choice([operator.add, operator.sub, operator.mul, maximum, minimum])
    return lambda values: combine(x(values), y(values))


def test_an_extent_has_the_value_of_the_expression_and_stays_within_its_bounds():
    rng = random.Random(0)
    for _ in range(400):
        expression = random_expression(rng, 5)
        size = expression({"b": B, "t": T})
        assert parse_size(size_text(size)) == size
        for call in rng.sample(CALLS, 12):
            assert lower(size) <= evaluate(size, call) == expression(call) <= upper(size), size


def test_equal_sizes_have_one_form():
    assert ceil_div(T, 2) == ((T + 2 - 3) // 2 + 1)
    assert ceil_div(ceil_div(T, 2), 2) == ceil_div(T, 4)
    assert (T + 2) * (B + 1) * 8 // (B + 1) == 8 * T + 16
    assert T - T == 0 and maximum(T, 1) == T and minimum(T, 4) + maximum(T, 4) == T + 4
    assert gcd(12 * B * T, 8 * T) == 4 * T


def test_a_bound_in_bytes_is_a_whole_number_of_elements():
    every_third = ceil_div(T - T // 2, 3)
    assert upper(4 * every_third) == 4 * upper(every_third) == 8


def test_an_order_is_answered_only_if_every_call_agrees():
    assert T % 4 < 4 and minimum(T, 4) <= 4 and ceil_div(T, 4) * 4 >= T and (B + 1) * T >= T
    for question in (lambda: T < 5, lambda: int(T), lambda: range(T), lambda: T * 0.5, lambda: 1 / T):
        with pytest.raises(SizeError, match="varies from call to call"):
            question()


def value_of(index, call, variables):
    def atom_value(atom):
        if isinstance(atom, Variable):
            return variables[atom]
        dividend = value_of(atom.dividend, call, variables)
        assert dividend >= 0
        return divmod(dividend, evaluate(atom.divisor, call))[not isinstance(atom, Quotient)]

    terms = (atom_value(atom) * evaluate(factor, call) for atom, factor in index.terms.items())
    return evaluate(index.constant, call) + sum(terms)


@pytest.mark.parametrize("shape", [(B, T, 4), (T + 2, B, 3), (2, ceil_div(T, 2), T), (T % 3, 2, B)])
def test_a_reshape_between_extents_reads_the_right_element(shape):
    variables = [Variable(size) for size in shape]
    position = tuple(map(Index.of, variables))
    assert unflatten(flatten(position, shape), shape) == position
    turned = unflatten(flatten(position, shape), shape[::-1])
    for call in CALLS[::5]:
        sizes = [evaluate(size, call) for size in shape]
        elements, expected = (itertools.product(*map(range, each)) for each in (sizes, sizes[::-1]))
        for element, wanted in zip(elements, expected, strict=True):
            assert (
                tuple(value_of(index, call, dict(zip(variables, element, strict=True))) for index in turned) == wanted
            )
