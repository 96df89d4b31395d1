"""Keeps FXC, the Direct3D compiler that wgpu uses, from miscompiling integer arithmetic.

Its optimiser gets bit fields wrong. It folds `(6 * x + 3) % 4 * 2` to a constant, and merges
`x / 4 % 4 / 2` into one extraction that is too wide. wgpu cannot turn it off, so the constants of
masks, shifts and remainders are tied to a 1 that is known only at run time.
"""

import re

from delegate.runtime.backends.flat_arrays import with_flat_arrays

_LITERAL = r"(?:0x[0-9a-f]+|\d+)u\b"
# After another literal, the expression is a constant, and may have to stay one.
_MASK_OR_SHIFT = re.compile(rf"(\b\d+u? *)?(&|<<|>>)(=? *)({_LITERAL})")
# The divisor stays a constant, as dividing by a variable is slow. The result is hidden instead.
_REMAINDER = re.compile(rf"% *{_LITERAL}")
# A load of one element, as in `shaders/parts/binding.wgsl`. Four neighbours would become one load,
# which gives zeros for all of them if the first is padding, from before the start of the buffer.
_ELEMENT_LOAD = re.compile(r"\bfn word_\d+\(i: u32\)[^{]*\{\s*let j = i\b")
# A size that `shaders/custom.wgsl` gives to a registered kernel.
_RETURNED = re.compile(rf"\{{ return {_LITERAL}(?=;)")
_CONSTANT = re.compile(r"(\bconst +\w+ *[:=][^;]*;)")
_ENTRY = re.compile(r"\bfn main\([^{]*\{")


def adapted(code: str) -> str:
    return with_hidden_bit_fields(with_flat_arrays(code))


def with_hidden_bit_fields(code: str) -> str:
    """`code` has the entry point of `shaders/parts/entry.wgsl`. Its line numbers do not change."""
    for pattern in (_ELEMENT_LOAD, _RETURNED):
        code = pattern.sub(r"\g<0> * fxc_one", code)
    pieces = _CONSTANT.split(code)
    pieces[::2] = (
        _REMAINDER.sub(r"\g<0> * fxc_one", _MASK_OR_SHIFT.sub(_hidden, piece))
        for piece in pieces[::2]
    )
    code = _ENTRY.sub(r"\g<0> fxc_one = id.z + 1u;", "".join(pieces))
    return f"{code}\nvar<private> fxc_one: u32;\n"


def _hidden(match: re.Match[str]) -> str:
    return match[0] if match[1] else f"{match[2]}{match[3]}({match[4]} * fxc_one)"
