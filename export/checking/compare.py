"""`export`'s check: a model and its graph must agree over consecutive calls and at edge sizes."""

import functools
import itertools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from delegate.export.checking.attributes import attributes_that_matter
from delegate.export.checking.branches import first_branch
from delegate.export.checking.inputs import Inputs, Values, nudged, traced_inputs
from delegate.export.checking.interpreter import Inadmissible, squeezed_sizes
from delegate.export.checking.runs import Calls, Run, Runner, all_nodes, differences
from delegate.export.checking.sizes import Point, Sizes, is_inside
from delegate.export.lowering.symbols import Refused, Region
from delegate.export.messages import warn
from delegate.export.torch_compat.loops import WITHOUT_DYNAMO
from delegate.export.torch_compat.patches import patched
from delegate.schema.errors import UnsupportedError

# By the least precise dtype in the graph. Eager mode may pick other kernels than tracing did.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 3e-2}
_TOLERANCE = 1e-3
_SMALL_NODES, _SMALL_ELEMENTS = 300, 2**22
# On a bad index, these corrupt memory and do not raise.
_UNCHECKED_OPS = ("unsafe_index", "unsafe_masked", "_backward", "unpool", "embedding_bag")


class _Effort(NamedTuple):
    draws: int  # sets of values at each size
    points: int  # sizes of the other dims, at each edge
    combined: int  # edges that involve several dims
    calls: int  # consecutive calls, if an attribute keeps changing


_FOR_SMALL_GRAPHS, _FOR_LARGE_GRAPHS = _Effort(3, 3, 64, 24), _Effort(1, 1, 11, 4)


class Mismatch(UnsupportedError):
    """The graph does not do what the model does."""


class _Verdict(NamedTuple):
    difference: str = ""  # how the results differ
    failure: str = ""  # which side raised, if there were never two results to compare
    one_sided: bool = False  # the other side did not raise
    is_invalid: bool = False  # it was the model that raised


def check_graph(
    model: torch.nn.Module | None,
    captured: ExportedProgram,
    functional: ExportedProgram,
    other_sizes: bool,
) -> Refused:
    """The sizes to refuse. Raises `Mismatch` if the graph is wrong at ordinary ones.

    Without a model, the reference is `captured`, and `functional` is what may have lost something.
    Without `other_sizes`, only the example's are tried.
    """
    if (
        model is None
        and functional is captured
        and not any(True for _ in squeezed_sizes(captured.graph))
    ):
        return {}
    stored = (captured.state_dict | captured.constants).values()
    if any(getattr(tensor, "is_meta", False) for tensor in stored):  # an error of its own, later
        return {}
    notes: list[str] = []
    # Otherwise torch.cond and compiled submodules would be compiled for each size.
    with (
        torch.compiler.set_stance("force_eager"),
        patched(WITHOUT_DYNAMO),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about inputs that the caller never gave
        refused = _Check(model, captured, functional).run(other_sizes, notes)
    for note in notes:
        warn(note)
    return refused


class _Check:
    def __init__(
        self, model: torch.nn.Module | None, captured: ExportedProgram, functional: ExportedProgram
    ) -> None:
        self._model = model
        self._name = "the ExportedProgram" if model is None else type(model).__name__
        self._runner = Runner(model, captured, functional)
        self._sizes = Sizes(functional, traced_inputs(functional), captured)
        self._inputs = Inputs(captured, self._sizes.example)
        self._changed: list[str] = []  # the attributes that calls change, apart from state

        nodes = list(all_nodes(captured))
        values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
        tensors = [x for x in values if isinstance(x, Tensor)]
        dtypes = {x.dtype for x in tensors}
        self._tolerance = next(
            (t for dtype, t in _TOLERANCES.items() if dtype in dtypes), _TOLERANCE
        )
        self._has_data = not any(x.is_meta for x in tensors)
        self._is_small = len(nodes) <= _SMALL_NODES and sum(map(_count, tensors)) <= _SMALL_ELEMENTS
        self._effort = _FOR_SMALL_GRAPHS if self._is_small else _FOR_LARGE_GRAPHS
        # An invalid value would end the CUDA context, corrupt memory, or stall a sampler.
        is_fragile = (
            any(x.device.type != "cpu" for x in tensors)
            or any(name in str(node.target) for node in nodes for name in _UNCHECKED_OPS)
            or self._runner.is_random
        )
        self._draws = [Values.SAFE] if is_fragile else [v for v in Values if v is not Values.SAFE]

    def run(self, other_sizes: bool, notes: list[str]) -> Refused:
        example = self._sizes.example
        verdict = self._at(example) if self._has_data else _Verdict(failure="it has no data")
        if self._changed:
            self._check_attributes()
        if verdict.difference:
            raise self._mismatch(verdict.difference)
        if verdict.failure:
            notes.append(
                f"{self._name} was not compared with its graph, because {verdict.failure}. "
                "A branch on a size of 0 or 1, or a change to an attribute, may be lost"
            )
            return {}
        if not other_sizes:
            return {}
        if self._is_small or self._changed:
            others = (point for point in self._sizes.points({}, self._is_small) if point != example)
            for point in itertools.islice(others, 1):
                if difference := self._at(point).difference:
                    sizes = self._sizes.describe(tuple(point.items()))
                    raise self._mismatch(f"when {sizes}, {difference}")
        return self._wrong_edges(notes)

    def _wrong_edges(self, notes: list[str]) -> Refused:
        refused: dict[Region, list[Region]] = {}
        reasons = {}
        for region, fixed in self._sizes.edges(self._effort.combined):
            verdicts = [(point, self._at(point)) for point in self._points(region, fixed, refused)]
            if not all(verdict.failure for _, verdict in verdicts):
                # A model may reject only some of these sizes, as norms do a single value.
                verdicts = [item for item in verdicts if not item[1].is_invalid]
            wrong = [item for item in verdicts if item[1].difference or item[1].one_sided]
            outer = [known for known in refused if set(known) < set(region)]
            if wrong:
                refused[region] = []
                point, verdict = wrong[0]
                if verdict.difference and not outer:
                    reasons[region] = verdict.difference + self._branch(point)
            elif any(not verdict.failure for _, verdict in verdicts):
                for known in outer:
                    refused[known].append(region)
        for region, reason in reasons.items():
            calls = "some calls" if refused[region] else "calls"
            sizes = self._sizes.describe(region)
            notes.append(f"the program will refuse {calls} in which {sizes}: {reason}")
        return refused

    def _points(self, region: Region, fixed: Point, refused: Refused) -> list[Point]:
        """Sizes in this region, apart from those that are wrong for an unrelated reason."""
        unrelated = [known for known in refused if not set(known) < set(region)]
        inside = (p for p in self._sizes.points(fixed, self._is_small) if is_inside(p, region))
        points = list(itertools.islice(inside, self._effort.points))
        # No guard covers what follows the test, as in `if n == 1 and m > 100`.
        far = self._sizes.far_point(fixed, _SMALL_ELEMENTS) if self._is_small else None
        if far and far not in points and is_inside(far, region):
            points.append(far)
        return [
            point
            for point in points
            if not any(is_inside(point, known) and not refused[known] for known in unrelated)
        ]

    def _at(self, point: Point) -> _Verdict:
        agreed, failures = 0, []
        for values in self._draws:
            if agreed and (values is Values.ZERO_INDICES or agreed == self._effort.draws):
                break
            verdict, is_informative = self._trial(point, values)
            if verdict.difference:
                return verdict
            agreed += is_informative
            failures.append(verdict)
        if not all(verdict.failure for verdict in failures):
            return _Verdict()
        return max(reversed(failures), key=lambda verdict: verdict.one_sided)

    def _trial(self, point: Point, values: Values) -> tuple[_Verdict, bool]:
        """Also says whether there were results to compare, and not only NaN."""
        is_stateful = bool(self._runner.state or self._changed)
        points = [point, point, self._sizes.example, point] if is_stateful else [point]
        if point == self._sizes.example:
            points = points[:3]
        calls = [self._inputs.make(point, values, call) for call, point in enumerate(points)]
        graph = self._runner.graph(calls)
        if isinstance(graph.error, Inadmissible):  # eager mode might never return
            calls = calls[: len(graph.results)]
            if not calls:
                return _Verdict(failure=str(graph.error)), False
        eager = self._runner.eager(calls)
        self._changed = list(dict.fromkeys(self._changed + eager.changed))
        if self._changed and not is_stateful:
            return self._trial(point, values)
        if not eager.results:
            failure = f"the model raises {_summary(eager.error)}"
            return _Verdict(failure=failure, one_sided=bool(graph.results), is_invalid=True), False
        if not graph.results:
            failure = f"the graph raises {_summary(graph.error)}"
            # The GPU reports a bad index too, as when a mask has fewer rows than the tokens.
            return _Verdict(
                failure=failure, one_sided=not isinstance(graph.error, IndexError)
            ), False
        is_noise = values in (Values.NOISE, Values.OPPOSITE)
        difference = self._confirmed_difference(calls, graph, eager, is_noise)
        if difference and point == self._sizes.example and graph.generator != eager.generator:
            return _Verdict(failure="it sets torch's seed, which the program ignores"), False
        has_nan = any(isinstance(x, Tensor) and (x != x).any() for x in eager.results[0].values())
        return _Verdict(difference), not (is_noise and has_nan)

    def _confirmed_difference(self, calls: Calls, graph: Run, eager: Run, is_noise: bool) -> str:
        """Ties, cancellation and uninitialized memory may differ. They also change on a rerun."""
        found = differences(graph, eager, self._tolerance, is_noise)
        if not found:
            return ""
        calls = [list(nudged(list(inputs))) for inputs in calls]
        graph_again = self._runner.graph(calls, variant=True)
        eager_again = self._runner.eager(calls[: len(graph_again.results)], variant=True)
        remaining = differences(graph_again, eager_again, self._tolerance, is_noise)
        unstable = differences(graph_again, graph, self._tolerance)
        # State first, since its name says more than a result's number.
        for call, label in sorted(found, key=lambda key: (key[0], not key[1].startswith("self."))):
            text = found[call, label]
            was_rerun = call < len(eager_again.results)
            if not was_rerun or (call, label) in remaining.keys() - unstable.keys():
                return f"in call {call + 1}, {label} {text}" if call else f"{label} {text}"
        return ""

    def _check_attributes(self) -> None:
        for values in self._draws:
            calls = [self._inputs.make(self._sizes.example, values, call) for call in range(3)]
            paths = attributes_that_matter(self._runner, calls, self._effort.calls)
            if paths:
                raise Mismatch(
                    f"{self._name} changes {', '.join(paths)} in forward, and the results of later "
                    "calls depend on that. Only buffers and parameters are kept between calls, and "
                    "they must keep their shape and dtype"
                )
            if paths is not None:
                return

    def _branch(self, point: Point) -> str:
        sizes = (self._sizes.example, point)
        calls = [[self._inputs.make(where, Values.SAFE)] for where in sizes]
        if self._model is None or not all(self._runner.graph(call).results for call in calls):
            return ""
        return first_branch(*(functools.partial(self._runner.eager, call) for call in calls))

    def _mismatch(self, difference: str) -> Mismatch:
        cause = (
            f"The model changes {', '.join(self._changed)}, which the program cannot keep"
            if self._changed
            else "Tracing freezes globals and Python's random numbers, and loses writes through "
            "aliases that torch does not track"
        )
        return Mismatch(
            f"{self._name} and its captured graph disagree: {difference}. {cause}. "
            "Pass check=False to export the graph as it is"
        )


def _summary(error: Exception | None) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _count(traced: Tensor) -> int:
    """The number of elements at the example's sizes."""
    return math.prod(n if isinstance(n, int) else n.node.hint or 1 for n in traced.shape)
