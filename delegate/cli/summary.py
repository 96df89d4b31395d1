"""The facts about a program that `inspect` and `export` report."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from delegate.cli.calls import output_names
from delegate.cli.terminal import Report, counted, short_ops, size, table, tensor_type
from delegate.compiler.ir.plan import Dispatch, Plan
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.liveness import assign_slots, lifetimes
from delegate.ops.ir.evaluation import evaluator, in_dependency_order
from delegate.ops.ir.sizes import LARGEST_SIZE, Expr, Real
from delegate.ops.ir.tensor import Tensor
from delegate.schema.binary.container import byte_size
from delegate.schema.graph import Block, Method, Node, TensorInfo
from delegate.schema.walk import leaves

_MOST_PARTS = 6
_LONGEST_VALUE = 60  # a method may return a whole tokenizer


def signature(method: Method, trace: Trace) -> Report:
    """What a caller passes and gets. Sizes that vary are symbols, with their bounds."""
    dims = [n for _, x in trace.inputs for n in (x.shape if isinstance(x, Tensor) else [x])]
    varying = in_dependency_order([n for n in dims if isinstance(n, Expr)])
    symbols = [n for n in varying if isinstance(n, Expr) and n.op == "symbol"]
    return {
        "name": method.name,
        "precision": method.precision,
        "inputs": [_value(*pair) for pair in trace.inputs],
        "outputs": [_value(*pair) for pair in zip(output_names(method), trace.outputs)],
        "symbols": {
            repr(n): {
                "min": n.low if n.low > -LARGEST_SIZE else None,
                "max": n.high if n.high < LARGEST_SIZE else None,
            }
            for n in sorted(symbols, key=lambda n: n.last_symbol)
        },
        "fallbacks": [
            {"op": op, "reason": reason}
            for op, reason in dict.fromkeys((f.node.name, f.reason) for f in trace.fallbacks)
        ],
    }


def signature_rows(method: Report) -> list[tuple[str, str, str]]:
    rows = [
        (kind, value["name"], _type_of(value))
        for kind in ("input", "output")
        for value in method[f"{kind}s"]
    ]
    rows += [("where", name, _range(**bounds)) for name, bounds in method["symbols"].items()]
    rows += [("on host", item["op"], item["reason"]) for item in method["fallbacks"]]
    return rows


def signature_lines(method: Report) -> list[str]:
    return ["", f"method {method['name']}", *table(signature_rows(method), "<<<", indent=2)]


def is_constant(method: Report) -> bool:
    """Whether the method is a constant getter, such as get_max_seq_len."""
    kinds = {output["kind"] for output in method["outputs"]}
    return not method["inputs"] and kinds == {"fixed"}


def work(method: Method, plans: Sequence[Plan]) -> Report:
    """What a call does and takes at the sizes that memory is planned for."""
    running = [dispatch for plan in plans for dispatch in running_dispatches(plan)]
    states = [method.values[state.value.id] for state in method.states]
    fused = Counter(tuple(dispatch.ops) for dispatch in running if len(dispatch.ops) > 1)
    return {
        "ops": dict(Counter(node.name for _, node in nested_nodes(method.nodes)).most_common()),
        "dispatches": len(running),
        "host_calls": sum(len(plan.segments) - 1 for plan in plans),
        "fusions": [{"ops": ops, "count": count} for ops, count in fused.most_common()],
        "state_bytes": sum(_nbytes(info) for info in states if isinstance(info, TensorInfo)),
        "working_bytes": sum(map(_working_bytes, plans)),
    }


def totals(method: Report) -> list[tuple[str, str]]:
    ops, calls = sum(method["ops"].values()), method["host_calls"]
    host = f" and {calls:,} on the host" if calls else ""
    state = f" and {size(method['state_bytes'])} of state" if method["state_bytes"] else ""
    dispatches = counted(method["dispatches"], "dispatch", "dispatches")
    return [
        ("work", f"{counted(ops, 'op')}; {dispatches} on the GPU{host}"),
        ("memory", f"{size(method['working_bytes'])} of activations{state}"),
        ("precision", method["precision"]),
    ]


def fusion_counts(method: Report) -> list[tuple[int, str]]:
    counts: Counter[str] = Counter()
    for fusion in method["fusions"]:
        counts[short_ops(fusion["ops"])] += fusion["count"]
    return [(count, ops) for ops, count in counts.most_common()]


def weight_bytes(methods: Iterable[Method]) -> dict[str, int]:
    """By dtype. A weight that several methods share counts once."""
    stored = {
        id(info.data): info
        for method in methods
        for info in method.values
        if isinstance(info, TensorInfo) and info.data is not None
    }
    found: Counter[str] = Counter()
    for info in stored.values():
        found[str(info.dtype)] += _nbytes(info)
    return dict(found.most_common())


def nested_nodes(nodes: Iterable[Node], depth: int = 0) -> Iterator[tuple[int, Node]]:
    """Each node with its depth, followed by those of its branches or its loop."""
    for node in nodes:
        yield depth, node
        for block in leaves(node.args):
            if isinstance(block, Block):
                yield from nested_nodes(block.nodes, depth + 1)


def running_dispatches(plan: Plan) -> list[Dispatch]:
    """A plan holds a dispatch for each route; these are the ones that the planned sizes take."""
    every = [dispatch for segment in plan.segments for dispatch in segment.dispatches]
    taken = evaluator([dispatch.when for dispatch in every])(plan.trace.tracing.planning_values)
    return [dispatch for dispatch, runs in zip(every, taken) if runs]


def _working_bytes(plan: Plan) -> int:
    spans = lifetimes(plan)
    planned = evaluator([storage.nbytes for storage in spans])(plan.trace.tracing.planning_values)
    nbytes = dict(zip(spans, planned))
    return sum(nbytes[members[0]] for members in assign_slots(spans, nbytes))


def _nbytes(info: TensorInfo) -> int:
    return byte_size(info.dtype, info.shape)


def _value(name: str, value: Any) -> Report:
    if isinstance(value, Tensor):
        shape = [n if isinstance(n, int) else _formula(n) for n in value.shape]
        return {"name": name, "kind": "tensor", "dtype": str(value.dtype), "shape": shape}
    if isinstance(value, Expr):
        return {"name": name, "kind": "int", "value": _formula(value)}
    if isinstance(value, Real):
        return {"name": name, "kind": "float"}
    text = repr(value)
    cut = f"{text[:_LONGEST_VALUE]}..." if len(text) > _LONGEST_VALUE else text
    return {"name": name, "kind": "fixed", "value": cut}


def _formula(size: Expr) -> str:
    """A size's formula as text, unless it is too long to read, as after many convolutions."""
    parts = itertools.islice(in_dependency_order([size]), _MOST_PARTS + 1)
    if len(list(parts)) > _MOST_PARTS:
        return "?"
    return repr(size)[1:-1] if size.op == "sum" else repr(size)


def _type_of(value: Report) -> str:
    if value["kind"] == "tensor":
        return tensor_type(value["dtype"], value["shape"])
    return f"{value['kind']}: {value['value']}" if "value" in value else str(value["kind"])


def _range(min: int | None, max: int | None) -> str:
    if min is None:
        return "any" if max is None else f"at most {max:,}"
    return f"{min:,} or more" if max is None else f"{min:,} to {max:,}"
