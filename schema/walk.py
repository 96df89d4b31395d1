"""Iterates over a method's arguments, and checks that each value is defined before its use."""

from collections.abc import Iterable, Iterator

from delegate.schema.errors import FormatError
from delegate.schema.graph import Argument, Block, Method, Node, Ref, TensorInfo


def leaves(args: Iterable[Argument]) -> Iterator[Argument]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from leaves(arg)
        else:
            yield arg


def refs(args: Iterable[Argument]) -> list[Ref]:
    """The values that these arguments refer to, without those inside blocks."""
    return [arg for arg in leaves(args) if isinstance(arg, Ref)]


def check_order(method: Method) -> None:
    """Refuses a method that reads a value before it is written, or that writes a constant."""
    states = {state.value.id for state in method.states}
    constants = {
        index
        for index, info in enumerate(method.values)
        if isinstance(info, TensorInfo) and info.data is not None and index not in states
    }

    def check_block(given: Iterable[Ref], nodes: Iterable[Node], results: list[Argument]) -> None:
        known: set[int] = set()
        for ref in given:
            if ref.id in constants:
                raise FormatError("an input is also a constant")
            known.add(ref.id)
        for index, node in enumerate(nodes):
            for arg in leaves(node.args):
                if isinstance(arg, Ref):
                    if arg.id not in known and arg.id not in constants:
                        raise FormatError(
                            f"node {index} ({node.name[:80]}) reads a value before it is written"
                        )
                elif isinstance(arg, Block):
                    check_block(arg.inputs, arg.nodes, list(arg.outputs))
            for ref in node.outputs:
                if ref.id in constants:
                    raise FormatError(f"node {index} ({node.name[:80]}) writes to a constant")
                known.add(ref.id)
        for index, result in enumerate(results):
            if any(ref.id not in known and ref.id not in constants for ref in refs([result])):
                raise FormatError(f"output {index} is never written")

    given = refs(item.value for item in method.inputs) + [state.value for state in method.states]
    if len(set(given)) != len(given):
        raise FormatError("one value is listed twice among the inputs and states")
    check_block(given, method.nodes, [*method.outputs, *(state.update for state in method.states)])
