"""Lowers methods that hand each other their results through state, such as a cache."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from delegate.export.half_range import find_ranges, find_wide_calls
from delegate.export.lowering.partition import partition
from delegate.export.pipelines.parts import Options
from delegate.export.prepare import Prepared
from delegate.export.weights import Weights, written_tensors
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Method


def lowered(
    graphs: Mapping[str, Prepared],
    options: Options,
    other_calls: Mapping[str, Sequence[Sequence[Tensor]]],
) -> list[Method]:
    """fp16 finds its ranges with the state as it is. The state is then zeroed, as in the file.

    A method with state cannot repeat an overflowing call in float32, hence the `other_calls`.
    """
    programs = {name: graph.functional for name, graph in graphs.items()}
    store = Weights(programs.values(), options.precision, options.weights)
    ranges = {name: find_ranges(program, store) for name, program in programs.items()}
    for name, calls in other_calls.items():
        for inputs in calls:
            ranges[name].wide |= find_wide_calls(programs[name], store, inputs).wide
    for program in programs.values():
        for state in written_tensors(program).values():
            state.zero_()
    methods = []
    for name, graph in graphs.items():
        method, reports = partition(
            name, graph.functional, graph.expansions, store, ranges[name], graph.refused
        )
        if reports:
            listing = "".join(f"\n  {op}: {why}" for op, why in dict.fromkeys(reports))
            raise UnsupportedError(f"these ops of `{name}` cannot run on the GPU:{listing}")
        methods.append(method)
    return methods
