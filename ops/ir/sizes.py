"""Integers that are known only at run time: sizes, strides, grids and conditions.

Expressions are kept as polynomials in a normal form and interned, so `a == b` means "provably
equal". Anything provable folds to a plain int or bool. There is no branching on an `Expr`: choose
with `select`, and test a condition with `is True`.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from delegate.schema.errors import FormatError

LARGEST_SIZE = 2**31 - 1
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

# Limits on an expression's size. Without them, a file that squares a size a few times could demand
# unbounded work.
_MOST_TERMS, _HIGHEST_DEGREE, _MOST_BITS, _MOST_FLOAT_STEPS = 1000, 64, 8192, 256
_DESCRIBED_DEPTH = 4

memoized = lru_cache(maxsize=4096)  # a model's layers repeat the same few sizes and views

Monomial: TypeAlias = "tuple[Expr, ...]"
Polynomial: TypeAlias = "dict[Monomial, int]"


class Expr:
    """An integer in [low, high]. A condition is one that is 0 or 1."""

    __slots__ = ("__weakref__", "high", "last_symbol", "low", "op", "operands", "serial")
    op: str
    operands: tuple[Any, ...]
    low: int
    high: int
    # The highest symbol in it; symbols are bound in order, so this says when its value is known.
    last_symbol: int
    serial: int

    def __add__(self, other: Size) -> Size:
        return _combine(self, other, 1)

    def __sub__(self, other: Size) -> Size:
        return _combine(self, other, -1)

    def __rsub__(self, other: Size) -> Size:
        return _combine(other, self, -1)

    def __neg__(self) -> Size:
        return _combine(0, self, -1)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _times(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _mod(other, self)

    def __lt__(self, other: Size) -> Condition:
        return _is_negative(self - other)

    def __gt__(self, other: Size) -> Condition:
        return _is_negative(other - self)

    def __le__(self, other: Size) -> Condition:
        return _is_negative(self - other - 1)

    def __ge__(self, other: Size) -> Condition:
        return _is_negative(other - self - 1)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __repr__(self) -> str:
        return _described(self, _DESCRIBED_DEPTH)[:400]


def _described(number: Any, depth: int) -> str:
    if not isinstance(number, Expr):
        return repr(number)
    if number.op == "symbol":
        return f"s{number.last_symbol}"
    if not depth:
        return "..."
    if number.op != "sum":
        return f"{number.op}({', '.join(_described(x, depth - 1) for x in number.operands)})"
    terms = (factors if n == 1 and factors else (n, *factors) for factors, n in number.operands[:8])
    texts = ["*".join(_described(x, depth - 1) for x in term[:6]) for term in terms]
    return f"({' + '.join(texts + ['...'] * (len(number.operands) > 8))})"


def _limit(amount: int, most: int, what: str) -> None:
    if amount > most:
        raise FormatError(f"arithmetic on sizes is past the limit of {most} {what}")


@dataclass(frozen=True, slots=True)
class Real:
    """A float known only at run time. `evaluation.OPERATORS` lists the operators."""

    op: str
    operands: tuple[Any, ...]
    steps: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        steps = 1 + sum(x.steps for x in self.operands if isinstance(x, Real))
        _limit(steps, _MOST_FLOAT_STEPS, "steps for one float")
        object.__setattr__(self, "steps", steps)

    @property
    def last_symbol(self) -> int:
        return self.operands[0] if self.op == "symbol" else last_symbol(self.operands)


Size: TypeAlias = int | Expr
Condition: TypeAlias = bool | Expr
Number: TypeAlias = int | float | Expr | Real

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()


def _intern(op: str, operands: tuple[Any, ...], low: int, high: int, last: int) -> Size:
    if low == high:
        return low
    key = (op, operands, low, high)
    found = _interned.get(key)
    if found is None:
        _limit(max(-low, high).bit_length(), _MOST_BITS, "bits")
        found = _interned[key] = Expr()
        found.op, found.operands, found.low, found.high = key
        found.last_symbol, found.serial = last, next(_serials)
    return found


def opaque(op: str, *operands: Number, low: int = INT64_MIN, high: int = INT64_MAX) -> Size:
    """An integer result of one of `evaluation.OPERATORS`, about which only its range is known."""
    return _intern(op, operands, low, high, last_symbol(operands))


def symbol(index: int, low: int, high: int) -> Size:
    return _intern("symbol", (index,), low, high, index)


def last_symbol(numbers: Iterable[object]) -> int:
    return max((n.last_symbol for n in numbers if isinstance(n, Expr | Real)), default=-1)


def lowest(size: Size) -> int:
    return size.low if isinstance(size, Expr) else size


def highest(size: Size) -> int:
    return size.high if isinstance(size, Expr) else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def minimum(a: Size, b: Size) -> Size:
    if (a <= b) is True or highest(a) <= lowest(b):
        return a
    if (b <= a) is True or highest(b) <= lowest(a):
        return b
    return opaque("min", a, b, low=min(lowest(a), lowest(b)), high=min(highest(a), highest(b)))


def maximum(a: Size, b: Size) -> Size:
    if (a <= b) is True or highest(a) <= lowest(b):
        return b
    if (b <= a) is True or highest(b) <= lowest(a):
        return a
    return opaque("max", a, b, low=max(lowest(a), lowest(b)), high=max(highest(a), highest(b)))


def clamp(value: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(value, low), high)


def select(condition: Condition, a: Size, b: Size) -> Size:
    if not isinstance(condition, Expr):
        return a if condition else b
    if a == b:
        return a
    low, high = min(lowest(a), lowest(b)), max(highest(a), highest(b))
    return opaque("select", condition, a, b, low=low, high=high)


def condition(op: str, *operands: Number) -> Condition:
    result = opaque(op, *operands, low=0, high=1)
    assert isinstance(result, Expr)
    return result


def equal(a: Size, b: Size) -> Condition:
    if a == b:
        return True
    difference = a - b
    if not isinstance(difference, Expr) or not difference.low <= 0 <= difference.high:
        return False
    return condition("eq", a, b)


def negate(value: Condition) -> Condition:
    return condition("not", value) if isinstance(value, Expr) else not value


def all_of(*conditions: Condition) -> Condition:
    open_ones = [c for c in dict.fromkeys(conditions) if isinstance(c, Expr)]
    if not all(c for c in conditions if not isinstance(c, Expr)):
        return False
    result: Condition = True
    for each in open_ones:
        result = each if result is True else condition("and", result, each)
    return result


def any_of(*conditions: Condition) -> Condition:
    return negate(all_of(*map(negate, conditions)))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b provably divides a."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if a == b:
        return 1
    rest, divisor, quotient = _polynomial(a), _polynomial(b), {}
    if not divisor:
        return None
    lead = max(divisor, key=_degree)
    while rest:
        top = max(rest, key=_degree)
        factors = list(top)
        for factor in lead:
            if factor not in factors:
                return None
            factors.remove(factor)
        if rest[top] % divisor[lead]:
            return None
        step = {tuple(factors): rest[top] // divisor[lead]}
        quotient.update(step)
        rest = _add(rest, _multiply(step, divisor), -1)
    return _from_polynomial(quotient)


def divides(divisor: int, size: Size) -> bool:
    """Whether `size` is provably a multiple of `divisor`."""
    if isinstance(size, int):
        return size % divisor == 0
    return all(scale % divisor == 0 for scale in _polynomial(size).values())


def as_linear(size: Size) -> tuple[int, Expr, int] | None:
    """(scale, symbol, shift), if `size` is scale * symbol + shift."""
    terms = _polynomial(size)
    shift = terms.pop((), 0)
    if len(terms) != 1:
        return None
    ((factors, scale),) = terms.items()
    return (scale, factors[0], shift) if len(factors) == 1 and factors[0].op == "symbol" else None


def _degree(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [-factor.serial for factor in monomial]


def _polynomial(size: Size) -> Polynomial:
    if not isinstance(size, Expr):
        return {(): int(size)} if size else {}
    return dict(size.operands) if size.op == "sum" else {(size,): 1}


def _add(a: Polynomial, b: Polynomial, sign: int) -> Polynomial:
    total = dict(a)
    for factors, scale in b.items():
        total[factors] = total.get(factors, 0) + sign * scale
    return {factors: scale for factors, scale in total.items() if scale}


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    _limit(len(a) * len(b), 4 * _MOST_TERMS, "terms")
    total: Polynomial = {}
    for (left, x), (right, y) in itertools.product(a.items(), b.items()):
        factors = tuple(sorted(left + right, key=lambda factor: factor.serial))
        total[factors] = total.get(factors, 0) + x * y
    return {factors: scale for factors, scale in total.items() if scale}


@memoized
def _times(a: Size, b: Size) -> Size:
    return _from_polynomial(_multiply(_polynomial(a), _polynomial(b)))


@memoized
def _combine(a: Size, b: Size, sign: int) -> Size:
    return a if b == 0 else _from_polynomial(_add(_polynomial(a), _polynomial(b), sign))


def _from_polynomial(terms: Polynomial) -> Size:
    if len(terms) == 1:
        ((factors, scale),) = terms.items()
        if scale == 1 and len(factors) == 1:
            return factors[0]
    _limit(len(terms), _MOST_TERMS, "terms")
    low = high = 0
    for factors, scale in terms.items():
        _limit(len(factors), _HIGHEST_DEGREE, "factors")
        ends = [scale]
        for factor in factors:
            ends = [end * bound for end in ends for bound in (factor.low, factor.high)]
            ends = [min(ends), max(ends)]
        low, high = low + ends[0], high + ends[-1]
    ordered = tuple(sorted(terms.items(), key=lambda term: _degree(term[0]), reverse=True))
    return _intern("sum", ordered, low, high, last_symbol(itertools.chain(*terms)))


def _is_negative(size: Size) -> Condition:
    if highest(size) < 0 or lowest(size) >= 0:
        return highest(size) < 0
    return condition("lt", size, 0)


def _split(size: Size, divisor: int) -> tuple[Size, Size]:
    """(whole, rest) such that size = whole * divisor + rest."""
    terms = _polynomial(size)
    whole = {f: s // divisor for f, s in terms.items() if not f or s % divisor == 0}
    quotient = _from_polynomial({f: s for f, s in whole.items() if s})
    return quotient, size - quotient * divisor


@memoized
def _floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, Expr) or b <= 0:
        exact = exact_quotient(a, b)
        if exact is not None:
            return exact
        if lowest(a) >= 0 and lowest(b) > 0:
            low, high = lowest(a) // highest(b), highest(a) // lowest(b)
            return opaque("floordiv", a, b, low=low, high=high)
        reach = max(-lowest(a), highest(a))
        low = 0 if min(lowest(a), lowest(b)) >= 0 else -reach
        return opaque("floordiv", a, b, low=low, high=reach)
    whole, rest = _split(a, b)
    terms = _polynomial(rest)
    shift = terms.pop((), 0)
    common = math.gcd(b, *terms.values())
    if common > 1:
        reduced = _from_polynomial({factors: s // common for factors, s in terms.items()})
        return whole + (reduced + shift // common) // (b // common)
    inner = rest - shift
    if isinstance(inner, Expr) and inner.op == "floordiv":
        top, bottom = inner.operands
        if isinstance(bottom, int) and bottom > 0:  # (x // c + shift) // b
            return whole + (top + shift * bottom) // (bottom * b)
    return whole + opaque("floordiv", rest, b, low=lowest(rest) // b, high=highest(rest) // b)


def _mod(a: Size, b: Size) -> Size:
    if exact_quotient(a, b) is not None:
        return 0
    if isinstance(b, int) and b > 0:
        _, a = _split(a, b)
    if lowest(a) >= 0 and (a < b) is True:
        return a
    return opaque("mod", a, b, low=min(0, lowest(b) + 1), high=max(0, highest(b) - 1))
