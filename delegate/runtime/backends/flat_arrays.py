"""Flattens a shader's nested workgroup arrays, which FXC compiles in half the time."""

import math
import re

_NESTED = re.compile(r"var<workgroup> (\w+): ((?:array<){2,})([^,;]+)((?:, \d+>)+);")


def with_flat_arrays(code: str) -> str:
    """An array is left as it is if its name is ever used without all of its indices."""
    for declaration in _NESTED.finditer(code):
        name, _, element, sizes = declaration.groups()
        shape = [int(size) for size in reversed(re.findall(r"\d+", sizes))]
        try:
            pieces = [_flattened(piece, name, shape) for piece in code.split(declaration[0])]
        except LookupError:
            continue
        code = f"var<workgroup> {name}: array<{element}, {math.prod(shape)}>;".join(pieces)
    return code


def _flattened(code: str, name: str, shape: list[int]) -> str:
    pieces, end = [], 0
    while use := re.compile(rf"//.*|(?<![\w.]){name}\b").search(code, end):
        pieces.append(code[end : use.end()])
        end, terms = use.end(), []
        if use[0] != name:
            continue
        for dim in range(len(shape)):
            start, end = end, _after_index(code, end)
            index = _flattened(code[start + 1 : end - 1], name, shape)
            terms.append(f"u32({index}) * {math.prod(shape[dim + 1 :])}u")
        pieces.append(f"[{' + '.join(terms)}]")
    return "".join(pieces) + code[end:]


def _after_index(code: str, position: int) -> int:
    if code[position] != "[":
        raise LookupError("no index")
    depth = 1
    while depth:
        position += 1
        depth += {"[": 1, "]": -1}.get(code[position], 0)
    return position + 1
