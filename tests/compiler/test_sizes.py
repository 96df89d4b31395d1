"""Symbolic sizes and layouts against plain integers and numpy."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from delegate.ops.ir import layout, sizes
from delegate.ops.ir.evaluation import evaluator

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
RANGES = [(1, 64), (0, 9), (-20, 20)]
OPERATORS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.lt, operator.ge)),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.equal, operator.eq),
]
trees = st.recursive(
    st.integers(-8, 32) | st.sampled_from("012"),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=10,
)


def both_ways(tree, values):
    if isinstance(tree, int):
        return tree, tree
    if isinstance(tree, str):
        return sizes.symbol(int(tree), *RANGES[int(tree)]), values[int(tree)]
    (symbolic, plain), left, right = tree
    (a, x), (b, y) = both_ways(left, values), both_ways(right, values)
    if y == 0 and plain in (operator.floordiv, operator.mod):
        return a, x
    return symbolic(a, b), plain(x, y)


@quick
@given(trees, st.tuples(*(st.integers(*bounds) for bounds in RANGES)))
def test_simplifying_keeps_the_value_and_bounds_it(tree, values):
    expression, value = both_ways(tree, values)
    assert evaluator([expression])(values) == [value]
    assert sizes.lowest(expression) <= value <= sizes.highest(expression)


def offsets(where, shape):
    total = np.full(shape, where.offset)
    for dim, runs in enumerate(where.dims):
        index = np.indices(shape)[dim]
        for size, stride in reversed(runs[1:]):
            total, index = total + index % size * stride, index // size
        total = total + index * (runs[0][1] if runs else 0)
    return total


@quick
@given(st.data())
def test_views_address_what_numpy_does(data):
    array = np.arange(360).reshape(4, 6, 15)
    where = layout.dense(array.shape)
    for _ in range(5):
        kind = data.draw(st.sampled_from(["permute", "reshape", "slice"]))
        if kind == "permute":
            order = tuple(data.draw(st.permutations(range(array.ndim))))
            array, where = array.transpose(order), layout.permuted(where, order)
        elif kind == "reshape":
            shape = [array.size]
            for _ in range(data.draw(st.integers(0, 3))):
                factors = [n for n in range(1, shape[-1] + 1) if shape[-1] % n == 0]
                factor = data.draw(st.sampled_from(factors))
                shape[-1:] = [factor, shape[-1] // factor]
            array, where = array.reshape(shape), layout.reshaped(where, tuple(shape))
        else:
            start = data.draw(st.integers(0, len(array) - 1))
            step = data.draw(st.sampled_from([1, 2, -1]))
            array = array[start::step][: data.draw(st.integers(1, 12))]
            where = layout.restrided(where, 0, start, ((len(array), step),))
        if where is None:  # the compiler copies here
            return
        np.testing.assert_array_equal(offsets(where, array.shape), array)
