"""The player's arithmetic is the runtime's."""

import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import delegate.web
from delegate.compiler.codegen.parameters import words_of
from delegate.ops.ir.evaluation import OPERATORS, evaluator
from delegate.ops.ir.sizes import Real, symbol
from delegate.schema.dtypes import DType
from delegate.web.numbers import Numbers, spelled

INTEGERS = [0, 1, -1, 2, 7, -7, 255, 2**31, 2**53 + 1, -(2**63)]
FLOATS = [0.0, 0.1, 1.0, 2.5, 3.5, -0.5, -7.0, 1e300, math.inf, -math.inf, math.nan]
VALUE_OF_ROW = """async (cases) => {
    const { evaluator } = await import("./player/numbers.js");
    return cases.map(([rows, row]) => {
        try { return evaluator(rows)([])[row]; } catch (error) { return error.name; }
    }).map((value) => `${typeof value} ${value}`).join("\\n");
}"""


@pytest.fixture(scope="module", autouse=True)
def modules(browser):
    shutil.copytree(Path(delegate.web.__file__).with_name("player"), browser.root / "player")


def in_browser(browser, numbers, symbols=()):
    cases = []
    for number in numbers:
        table = Numbers()
        for index, value in enumerate(symbols):
            table.define(index, value)
        row = table.row(number)
        cases.append((table.rows, row))
    answers = browser.page.evaluate(f"x => ({VALUE_OF_ROW})(JSON.parse(x))", json.dumps(cases))
    kinds = {"bigint": int, "number": float, "string": str}
    return [kinds[kind](text) for kind, text in map(str.split, answers.splitlines())]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(browser, name):
    arity = sum(f"{{{position}}}" in OPERATORS[name] for position in range(3))
    pools = [INTEGERS + FLOATS] * arity
    if name in ("select", "and", "not"):
        pools = [[0, 1], *[[0, 1] if name == "and" else [7, 0.5]] * (arity - 1)]
    numbers = [Real(name, operands) for operands in itertools.product(*pools)]
    for number, found in zip(numbers, in_browser(browser, numbers), strict=True):
        try:
            (wanted,) = evaluator([number])([])
        except (OverflowError, ValueError):
            wanted = "InputError"
        if isinstance(wanted, float):  # pow is not rounded exactly
            wanted = pytest.approx(wanted, rel=1e-15 * (name == "pow"), abs=0, nan_ok=True)
            assert isinstance(found, float), number
        assert found == wanted, number


def test_polynomials(browser):
    a, b = (symbol(index, -(2**40), 2**40) for index in range(2))
    numbers = [a * b * b - 3 * a + 5, -a, (a - b) // 7 % (b + 1), a * b]
    values = [-(2**39) - 1, 2**35 + 3]
    assert in_browser(browser, numbers, values) == evaluator(numbers)(values)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.UINT4], ids=str)
def test_the_words_of_a_parameter(browser, dtype):
    edges = [65504.0, 65519.9, 65520.0, 2049.0, 2051.0, 257.0, 259.0, 2.0**-25, 3e-8, 6e-5, 1e-40]
    values = [*INTEGERS, *FLOATS[:-1], -0.0, *edges, *np.random.default_rng(0).normal(size=20)]
    wanted = [list(words_of(value, dtype)) for value in values]
    script = """async ([texts, dtype, count]) => {
        const { wordOf } = await import("./player/dtypes.js");
        const { parseNumber } = await import("./player/numbers.js");
        const words = (value) => Array.from({ length: count }, (_, at) => wordOf(value, dtype, at));
        return texts.map(parseNumber).map(words);
    }"""
    texts = [*map(spelled, values)]
    assert browser.page.evaluate(script, [texts, str(dtype), len(wanted[0])]) == wanted
