"""Runs the same consecutive calls on a model and on its graph, and leaves both as they were."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from delegate.export.checking.distance import torch_error
from delegate.export.checking.interpreter import GraphRun
from delegate.export.memory import storage_key, strided_copy
from delegate.export.names import aten
from delegate.export.snapshot import BACKUP_BYTES, Change, Snapshot
from delegate.export.torch_compat.forms import Forms
from delegate.export.torch_compat.gradients import as_traced
from delegate.export.weights import written_tensors

Calls = Sequence[Sequence[Any]]  # the flat inputs of each call

_SWITCHES = ("train", "p", "dropout", "dropout_p")  # an op draws nothing if one of these is 0


@dataclasses.dataclass
class Run:
    """What consecutive calls gave, by label, up to the first call that raised."""

    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    error: Exception | None = None
    kept_a_dim: bool = False  # the graph did not squeeze a dim that eager mode does
    generator: bytes = b""  # the state in which a random graph's calls left torch's generator
    changed: list[str] = dataclasses.field(default_factory=list)  # attributes that are not state


class Runner:
    def __init__(
        self, model: torch.nn.Module | None, captured: ExportedProgram, functional: ExportedProgram
    ) -> None:
        """Without a model, the captured program stands in for it."""
        self.model, self._captured = model, captured
        self.is_random = any(map(is_random_op, all_nodes(captured)))
        # Decompositions draw other random numbers than eager mode does.
        self._lowered = captured if self.is_random else functional
        self.state = written_tensors(functional)
        self._tensors = {
            name: tensor
            for name, tensor in (captured.state_dict | captured.constants).items()
            if isinstance(tensor, Tensor)
        }
        written = [*self.state.values(), *map(self._attribute, self.state)]
        self._state_storages = set(map(storage_key, written))
        self._state_slots = {slot for name in self.state if (slot := self._buffer_slot(name))}
        self._snapshot = Snapshot(model, self._tensors, written)

    def graph(self, calls: Calls, variant: bool = False) -> Run:
        """`variant` changes the content of uninitialized memory."""
        graph = GraphRun(self._lowered, [*self.state.values()], True, garbage=255 * variant)
        run = self._run(graph, graph.stored, calls)
        if self.is_random:  # it may write in place
            self._snapshot.restore()
        run.kept_a_dim = graph.kept_a_dim
        return run

    def eager(
        self, calls: Calls, variant: bool = False, between: Callable[[int], None] | None = None
    ) -> Run:
        """`variant` uses the forms that tracing does. `between(n)` runs after call n."""
        try:
            if self.model is None:
                graph = GraphRun(self._captured, [], lowered=False)
                return self._run(graph, graph.stored, calls)
            # Any mode also turns off the fast paths of `nn.Transformer`, as tracing does.
            with Forms(lambda arguments: variant):
                run = self._run(self._call_model, self._attribute, calls, between)
            run.changed = list(dict.fromkeys(change.path for change in self.lost_changes()))
            return run
        finally:
            self._snapshot.restore()

    def lost_changes(self, since: Snapshot | None = None) -> list[Change]:
        """What the model has changed that the graph does not hold as state."""
        return [change for change in (since or self._snapshot).changes() if not self._holds(change)]

    def _holds(self, change: Change) -> bool:
        if change.slot is not None:
            return (id(change.slot[0]), change.slot[1]) in self._state_slots
        return isinstance(change.old, Tensor) and storage_key(change.old) in self._state_storages

    def _run(
        self,
        call: Callable[[list[Any]], list[Any]],
        stored: Callable[[str], Any],
        calls: Calls,
        between: Callable[[int], None] | None = None,
    ) -> Run:
        run = Run()
        with torch.no_grad(), self._seeded():
            for number, inputs in enumerate(calls):
                inputs = [strided_copy(x) if isinstance(x, Tensor) else x for x in inputs]
                try:
                    # Aliases, so that `unsqueeze_` and the like do not change the inputs' shapes.
                    outputs = call([x.detach() if isinstance(x, Tensor) else x for x in inputs])
                except Exception as error:
                    run.error = error
                    break
                results = {f"result {index}": value for index, value in enumerate(outputs)}
                for name, tensor in self.state.items():
                    if tensor.nbytes * len(calls) <= BACKUP_BYTES:
                        results[f"self.{name}"] = stored(name)
                if number < len(calls) - 1 or self.state:  # later writes must not reach these
                    results = pytree.tree_map_only(Tensor, Tensor.clone, results)
                run.results.append(results | {f"input {i}": x for i, x in enumerate(inputs)})
                if between:
                    between(number)
            run.generator = torch.get_rng_state().numpy().tobytes() if self.is_random else b""
        return run

    def _call_model(self, inputs: list[Any]) -> list[Any]:
        assert self.model is not None
        args, kwargs = pytree.tree_unflatten(inputs, self._captured.call_spec.in_spec)
        with as_traced(self.model, self._captured):
            outputs = pytree.tree_leaves(self.model(*args, **kwargs))
        if any(isinstance(x, torch._subclasses.FakeTensor) for x in outputs):
            raise RuntimeError("it returns a tensor that it cached outside the module in tracing")
        return pytree.tree_map_only(Tensor, Tensor.clone, outputs)  # `restore` may change them

    def _attribute(self, name: str) -> Any:
        """The tensor that the model now has for this state."""
        try:
            return operator.attrgetter(name)(self.model)
        except AttributeError:
            return self.state[name]

    def _buffer_slot(self, name: str) -> tuple[int, str] | None:
        path, _, key = name.rpartition(".")
        with contextlib.suppress(AttributeError):
            return (id(self.model.get_submodule(path)._buffers), key) if self.model else None
        return None

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Both sides start from the generators' present state, which is put back afterwards."""
        values = pytree.tree_leaves([node.meta.get("val") for node in self._captured.graph.nodes])
        gpus = {x.device for x in values if isinstance(x, Tensor) and x.is_cuda}
        with torch.random.fork_rng(gpus, enabled=self.is_random):
            yield


def differences(
    found: Run, expected: Run, tolerance: float, skip_nan: bool = False
) -> dict[tuple[int, str], str]:
    """A description of each value that differs, by call and label."""
    described = {}
    for call, (ours, theirs) in enumerate(zip(found.results, expected.results)):
        for label in ours | theirs:
            pair = [ours.get(label), theirs.get(label)]
            if found.kept_a_dim:
                pair = pytree.tree_map_only(Tensor, Tensor.squeeze, pair)
            error = torch_error(pair[0], pair[1], skip_nan)
            if error > tolerance:
                described[call, label] = _describe(pair[0], pair[1], error)
    return described


def _describe(found: Any, expected: Any, error: float) -> str:
    ours, theirs = (
        f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        if isinstance(x, Tensor)
        else repr(x)
        for x in (found, expected)
    )
    if ours != theirs:
        return f"is {ours} in the graph and {theirs} in eager mode"
    amount = "" if math.isinf(error) else f", by {error:.2g} of its largest magnitude"
    return f"differs between the graph and eager mode{amount}"


def all_nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    """Those of branches and loops too."""
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, fx.GraphModule) else ()


def is_random_op(node: Any) -> bool:
    op = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    given = dict(zip((arg.name for arg in op._schema.arguments), node.args)) | node.kwargs
    values = {arg.name: given.get(arg.name, arg.default_value) for arg in op._schema.arguments}
    if op.overloadpacket in (aten.rrelu, aten.rrelu_):
        return bool(values["training"])
    return not any(values.get(name) == 0 for name in _SWITCHES)
