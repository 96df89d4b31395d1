"""The graph as one HTML page: a row for each step, and beside the rows a lane for each live value.

Unlike a free layout, this stays readable and quick at thousands of nodes. The page has no script.
"""

import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import jinja2

from delegate.cli import summary
from delegate.cli.terminal import Report, plain, short_ops, tensor_type
from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Plan
from delegate.ops.ir.evaluation import evaluator
from delegate.schema.graph import Argument, Block, Method, Ref, TensorInfo
from delegate.schema.walk import leaves, refs

_MOST_LANES = 16  # further values are linked by number, and not drawn


@dataclass
class Row:
    kind: str  # input, op, host or output
    title: str
    result: str = ""
    # Text, or a value that an earlier row wrote. `_connect` turns those into that row's number.
    operands: list[Hashable] = field(default_factory=list)
    writes: Sequence[Hashable] = ()
    depth: int = 0
    route: str = ""
    readers: list[int] = field(default_factory=list)
    lane: int | None = None


def render_page(
    report: Report, heading: str, methods: Mapping[str, Method], plans: Mapping[str, list[Plan]]
) -> str:
    sections = []
    for facts in report["methods"]:
        name = facts["name"]
        graphs = {
            "Dispatches, after fusion": [row for p in plans[name] for row in _dispatch_rows(p)],
            "Ops, as in the file": list(_op_rows(methods[name], plans[name][0])),
        }
        sections.append(
            {
                "name": name,
                "signature": summary.signature_rows(facts),
                "totals": summary.totals(facts) if facts["ops"] else [],
                "graphs": [(t, rows, _connect(rows)) for t, rows in graphs.items() if facts["ops"]],
            }
        )
    environment = jinja2.Environment(
        autoescape=True, finalize=plain, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files("delegate.cli").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        file=report["file"], heading=heading, sections=sections
    )


def _op_rows(method: Method, plan: Plan) -> Iterator[Row]:
    def type_of(ref: Ref) -> str:
        info = method.values[ref.id]
        return tensor_type(info.dtype, info.shape) if isinstance(info, TensorInfo) else info.kind

    def operand(arg: Argument) -> Hashable:
        if isinstance(arg, Ref):
            info = method.values[arg.id]
            is_weight = isinstance(info, TensorInfo) and info.data is not None and arg not in given
            return f"weight {type_of(arg)}" if is_weight else arg
        if isinstance(arg, tuple):
            return f"[{', '.join(map(str, arg))}]"
        return "block" if isinstance(arg, Block) else str(arg)

    def operands(args: Sequence[Argument]) -> list[Hashable]:
        spread = (leaves([arg]) if refs([arg]) else [arg] for arg in args)
        return [operand(item) for items in spread for item in items]

    given = {item.value: f"input {item.name}" for item in method.inputs}
    given |= {state.value: f"state {state.name}" for state in method.states}
    for value, title in given.items():
        if isinstance(value, Ref):
            yield Row("input", title, type_of(value), writes=[value])
    on_host = {id(item.node) for item in plan.trace.fallbacks}
    for depth, node in summary.nested_nodes(method.nodes):
        inner = [ref for arg in node.args if isinstance(arg, Block) for ref in arg.inputs]
        kind = "host" if id(node) in on_host else "op"
        results = ", ".join(map(type_of, node.outputs))
        yield Row(kind, node.name, results, operands(node.args), [*node.outputs, *inner], depth)
    yield Row("output", "outputs", operands=operands(method.outputs))
    if method.states:
        yield Row("output", "new state", operands=operands([s.update for s in method.states]))


def _dispatch_rows(plan: Plan) -> Iterator[Row]:
    def operands(storages: Sequence[Storage | None]) -> list[Hashable]:
        lasting = {"weight": "weight", "constant": "weight", "state": "state"}
        return [lasting.get(s.role, s) for s in storages if s]

    running, planned = set(summary.running_dispatches(plan)), plan.trace.tracing.planning_values
    for storage in filter(None, plan.segments[0].uploads):
        yield Row("input", f"input {storage.name}", writes=[storage])
    for segment in plan.segments:
        for dispatch in filter(running.__contains__, segment.dispatches):
            written = [(port.target, port.shape) for port in dispatch.ports.values()]
            results = [tensor_type(t.element, evaluator(n)(planned)) for t, n in written if t]
            title, read = short_ops(dispatch.ops), operands(dispatch.reads)
            route = dispatch.launch.route
            yield Row("op", title, ", ".join(results), read, dispatch.writes, route=route)
        read = operands([load.storage for _, load in segment.results if load])
        if segment.host:
            yield Row("host", segment.host.call.source, "", read, segment.host.results)
        else:
            yield Row("output", "outputs", "", read)


def _connect(rows: Sequence[Row]) -> int:
    """Links each row to those that it reads, gives out lanes, and returns how many there are."""
    writer: dict[Hashable, int] = {}
    for number, row in enumerate(rows):
        row.operands = [x if isinstance(x, str) else writer.get(x, "?") for x in row.operands]
        for source in dict.fromkeys(x for x in row.operands if isinstance(x, int)):
            rows[source].readers.append(number)
        writer.update(dict.fromkeys(row.writes, number))
    free = list(range(_MOST_LANES))
    taken: list[tuple[int, int]] = []  # the last row that needs a lane, and that lane
    for number, row in enumerate(rows):
        while taken and taken[0][0] <= number:
            heapq.heappush(free, heapq.heappop(taken)[1])
        is_number = row.result in ("int", "float", "bool")  # sizes would crowd the tensors out
        if row.readers and free and not is_number:
            row.lane = heapq.heappop(free)
            heapq.heappush(taken, (row.readers[-1], row.lane))
    return 1 + max((row.lane or 0 for row in rows), default=0)
