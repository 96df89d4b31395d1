"""Rewrites one of our files with other initial state. The graphs and the weights are copied."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from delegate.schema.binary.container import Container, Weights
from delegate.schema.binary.flat import PTE, Table
from delegate.schema.content import Bytes, is_zero, read, sha256
from delegate.schema.errors import UnsupportedError
from delegate.schema.native import record
from delegate.schema.native.layout import lay_out
from delegate.schema.native.reader import is_ours


class Checkpoint:
    """A file that the reader has accepted, and the changes to it."""

    def __init__(self, content: Bytes) -> None:
        refusal = UnsupportedError(
            "only files that delegate exported can be saved with their state, and this one is "
            "ExecuTorch's; program.state() gives its values"
        )
        if read(content[4:8]) != b"ET12":
            raise refusal
        self._container = container = Container(content, Weights(()))
        if not is_ours(container):
            raise refusal
        self._plans = list(container.program.plans)
        self._named = {key: container.segments[index] for key, index in container.named.items()}
        self._methods: list[dict[str, Any]] = record.load_record(
            read(self._named[record.RECORD_KEY])
        )

    def set_values(self, values: Mapping[str, memoryview]) -> None:
        """Gives states new initial values, by name. As in any file, zeros are not stored."""
        keys = {name: sha256(data).hex() for name, data in values.items() if not is_zero(data)}
        before = self._weights_in_use()
        for position, (plan, method) in enumerate(zip(self._plans, self._methods)):
            table = list(plan.values)
            for state in (state for state in method["states"] if state["name"] in values):
                key = keys.get(state["name"])
                extra = PTE.Extra(name=key, external=1) if key else None
                table[state["value"]] = PTE.Value(table[state["value"]].value._replace(extra=extra))
            self._plans[position] = plan._replace(values=table)
        for key in before - self._weights_in_use():
            self._named.pop(key, None)
        self._named |= {key: values[name] for name, key in keys.items()}

    def set_aliases(self, aliases: Mapping[str, Sequence[str]]) -> None:
        for method in self._methods:
            for state in method["states"]:
                if aliases.get(state["name"]):
                    state["aliases"] = list(aliases[state["name"]])

    def set_random_state(self, words: Sequence[int]) -> None:
        self._methods[0]["random_state"] = list(words)

    def pieces(self) -> Iterator[bytes | memoryview]:
        container = self._container
        graphs = container.segments[: min(container.named.values())]
        named = self._named | {record.RECORD_KEY: memoryview(record.dump_record(self._methods))}
        return lay_out(self._plans, graphs, named)

    def _weights_in_use(self) -> set[str]:
        tensors: list[Table] = [wrapper.value for plan in self._plans for wrapper in plan.values]
        graphs = [self._container.graph(each)[0] for plan in self._plans for each in plan.delegates]
        return {x.extra.name for x in tensors if x.kind == "Tensor" and x.extra} | {
            constant.key for graph in graphs for constant in graph.constants
        }
