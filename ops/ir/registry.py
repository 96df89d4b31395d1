"""The one table of ops.

An op is one function from its schema's arguments to lazy tensors. Because it runs on symbolic
sizes, that function is at once the exporter's support test, the check at load and the resize hook.
Its annotations say how each argument is read (`arguments.py`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    # Arguments that the op overwrites; the function returns their new values after its results.
    mutates: tuple[int, ...] = ()


OPS: dict[str, Op] = {}
# To torch these are custom ops, so they may also run on the host, or get an application's kernel.
TORCHVISION = "torchvision."


def op(*names: str, mutates: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Registers a function under each name, such as "aten.add.Tensor".

    It returns a tensor, a number, a sequence of them, or nothing. A result of None in a sequence
    is one that is not computed; a graph that uses it is unsupported.
    """

    def register(function: Function) -> Function:
        for name in names:
            assert name not in OPS, f"{name} is registered twice"
            OPS[name] = Op(function, mutates)
        return function

    return register
