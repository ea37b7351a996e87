"""The index algebra, against plain integers. Bounds checks are dropped on its word, so it must never overclaim."""

import itertools
import operator

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from buildsys.ir.indexing import bounds_conditions, coordinates, flatten, invert, unflatten
from buildsys.ir.symbolic import Symbol, bounds, coordinate, evaluate, maximum, minimum, nonnegative, substitute

N, M = Symbol("n", 1, 5), Symbol("m", 1, 3)
ROW, LANE = coordinate("row", N * M), coordinate("lane", 4)
POINTS = [
    {N: n, M: m, ROW: row, LANE: lane}
    for n, m, lane in itertools.product(range(1, 6), range(1, 4), range(4))
    for row in range(n * m)
]
SYMBOLIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum, "max": maximum}
SYMBOLIC |= {"//": operator.floordiv, "%": operator.mod}
PLAIN = SYMBOLIC | {"min": min, "max": max}
# Positive extents whose only atom is negative, as rounding up makes them, or has either sign.
HALF_UP, SHRUNK = ("*", ("//", ("*", N, -1), 2), -1), ("+", ("min", ("-", N, 3), M), 3)
EXTENTS = st.sampled_from([2, 3, 4, 8, 12, N, M, ("+", N, M), HALF_UP, SHRUNK])
DIVISORS = EXTENTS | st.tuples(st.just("*"), EXTENTS, EXTENTS)
TREES = st.recursive(
    st.integers(-9, 13) | st.sampled_from([N, M, ROW, LANE, HALF_UP, SHRUNK]),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, DIVISORS)
    ),
    max_leaves=9,
)


def fold(tree, operators, point):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(fold(side, operators, point) for side in tree[1:]))
    return point.get(tree, tree)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(TREES)
@example(("//", ("*", ROW, HALF_UP), ("*", HALF_UP, HALF_UP)))
def test_simplifying_keeps_the_value_and_claims_are_true(tree):
    index = fold(tree, SYMBOLIC, {})
    values = [fold(tree, PLAIN, point) for point in POINTS]
    assert [evaluate(index, point) for point in POINTS] == values
    assert substitute(index, POINTS[-1]) == values[-1]
    assert bounds(index)[0] <= min(values) and max(values) <= bounds(index)[1]
    assert not nonnegative(index - min(values) - 1) and not nonnegative(max(values) - 1 - index)


@pytest.mark.parametrize("shape", [(N, M, 768), (N, 56, 56, 64), (N, N + M, 3)])
def test_a_reshape_and_its_inverse_cancel_and_need_no_bounds_check(shape):
    flat = coordinate("flat", flatten([extent - 1 for extent in shape], shape) + 1)
    assert flatten(unflatten(flat, shape), shape) == flat
    assert bounds_conditions(unflatten(flat, shape), shape) == ()


@pytest.mark.parametrize("divisor", range(2, 9))
def test_a_skewed_division_keeps_its_value(divisor):
    row, key = coordinates((divisor, divisor))
    for multiple, shift in itertools.product((1, 2, 3, -2), (0, 1, -3)):
        index = (multiple * divisor - 1) * row + key + shift
        for point in ({row: y, key: x} for y in range(divisor) for x in range(divisor)):
            found = evaluate(index // divisor, point), evaluate(index % divisor, point)
            assert found == divmod(evaluate(index, point), divisor)


def test_only_a_one_to_one_access_is_inverted():
    a, b = coordinates((N, 12))
    target = coordinate("target", N * 12)
    assert invert(b * N + a, (a, b), N * 12, target) == (target % N, target // N)
    for offset in (a * 12 + b // 2, a * 12, a * 13 + b, a * 12 + b + 1):
        assert invert(offset, (a, b), N * 12, target) is None
