"""Reads our .pte files, ExecuTorch's, and bare VK00 graphs. Nothing in a file is trusted."""

from collections.abc import Sequence

from delegate.schema.binary.container import Container, Weights, read_graph
from delegate.schema.building import located
from delegate.schema.content import Bytes, read
from delegate.schema.errors import FormatError
from delegate.schema.executorch.plan_reader import PlanReader, check_backends
from delegate.schema.executorch.vk_reader import read_bare_graph
from delegate.schema.graph import Method, TensorInfo
from delegate.schema.limits import Budget
from delegate.schema.native.reader import OwnMethodReader, is_ours, verified_record
from delegate.schema.recognise import HEAD_BYTES, explain_foreign_file
from delegate.schema.walk import check_order


def read_methods(
    content: Bytes, data: Sequence[Bytes] = (), *, verify_weights: bool = False
) -> dict[str, Method]:
    """The file's methods by name. Their constants are views of `content` and `data` (.ptd files).

    The graph's checksum is always checked, if the file has one; `verify_weights` adds the weights'.
    """
    head = bytes(read(content[:HEAD_BYTES]))
    identifier = head[4:8]
    if identifier not in (b"ET12", b"VH00", b"VK00"):
        raise FormatError(explain_foreign_file(head))
    weights = Weights(data)
    budget = Budget(len(content))
    if identifier != b"ET12":
        method = read_bare_graph(*read_graph(content), weights, budget)
        check_order(method)
        return {method.name: method}

    container = Container(content, weights)
    entries = verified_record(container, verify_weights) if is_ours(container) else None
    if entries is None:
        check_backends(container.program)
    methods: dict[str, Method] = {}
    for index, plan in enumerate(container.program.plans):
        with located(f"method {plan.name[:80]!r}"):
            if plan.name in methods:
                raise FormatError("the file has two methods of this name")
            if entries is None:
                methods[plan.name] = PlanReader(container, plan, budget).read()
            else:
                methods[plan.name] = OwnMethodReader(container, plan, entries[index], budget).read()
            check_order(methods[plan.name])
    if not methods:
        raise FormatError("the file has no methods")
    _check_shared_states(methods)
    return methods


def _check_shared_states(methods: dict[str, Method]) -> None:
    types: dict[str, object] = {}
    for method in methods.values():
        for state in method.states:
            info = method.values[state.value.id]
            assert isinstance(info, TensorInfo)
            if types.setdefault(state.name, (info.dtype, info.shape)) != (info.dtype, info.shape):
                raise FormatError(f"the state {state.name[:80]!r} has two shapes or dtypes")
