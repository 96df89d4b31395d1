"""Turns run-time numbers into one Python function of the symbols' values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from delegate.ops.ir.sizes import Expr, Number, Real

Evaluator = Callable[[Sequence[Any]], list[Any]]

# Division by zero gives 0, so that the check which refuses such a call can still be evaluated.
OPERATORS = {
    "floordiv": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "select": "{1} if {0} else {2}",
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} and {1}",
    "not": "not {0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "truediv": "{0} / {1} if {1} else 0.0",
    "pow": "math.pow({0}, {1})",
    "float": "float({0})",
    "trunc": "math.trunc({0})",
    "floor": "math.floor({0})",
    "ceil": "math.ceil({0})",
    "round": "round({0})",
}


def evaluator(numbers: Sequence[Number]) -> Evaluator:
    """A function from the symbols' values, by index, to the values of `numbers`."""
    if not any(isinstance(number, Expr | Real) for number in numbers):
        values = list(numbers)
        return lambda symbols: values
    names: dict[int, str] = {}
    floats: list[float] = []

    def name(number: Number) -> str:
        if isinstance(number, float):
            floats.append(number)
            return f"floats[{len(floats) - 1}]"
        return f"({int(number)})" if isinstance(number, int) else names[id(number)]

    # The source holds only integers and the operators above, never text from a file.
    lines = ["def evaluate(symbols):"]
    for number in in_dependency_order(numbers):
        if number.op == "symbol":
            value = f"symbols[{int(number.operands[0])}]"
        elif number.op == "sum":
            terms = ((*factors, scale) for factors, scale in number.operands)
            value = " + ".join("*".join(map(name, term)) for term in terms)
        else:
            value = OPERATORS[number.op].format(*map(name, number.operands))
        names[id(number)] = f"v{len(names)}"
        lines.append(f" {name(number)} = {value}")
    lines.append(f" return [{', '.join(map(name, numbers))}]")
    scope: dict[str, Any] = {"math": math, "floats": floats}
    exec("\n".join(lines), scope)
    result: Evaluator = scope["evaluate"]
    return result


def in_dependency_order(numbers: Sequence[Number]) -> Iterator[Expr | Real]:
    """Every expression under `numbers`, once, after its operands."""
    seen: set[int] = set()
    stack: list[tuple[Any, bool]] = [(number, False) for number in reversed(numbers)]
    while stack:
        number, ready = stack.pop()
        if ready:
            yield number
        elif isinstance(number, Expr | Real) and id(number) not in seen:
            seen.add(id(number))
            stack.append((number, True))
            if number.op == "sum":
                stack += [(f, False) for factors, _ in number.operands for f in factors]
            else:
                stack += [(operand, False) for operand in number.operands]
