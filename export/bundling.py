"""Records a call of each method with PyTorch's results, for `delegate check`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from delegate.export.checking.inputs import Inputs, Values, traced_inputs
from delegate.export.checking.interpreter import GraphInterpreter, GraphRun
from delegate.export.checking.sizes import Sizes
from delegate.export.messages import warn
from delegate.export.prepare import Prepared
from delegate.export.weights import Weights, constant, read_tensors, written_tensors
from delegate.schema.errors import UnsupportedError
from delegate.schema.examples import Example, dump_examples
from delegate.schema.graph import Method
from delegate.selftest.bundled import error, value_of

# "made up" is for the command line: `forward` alone, on other values of the example's shapes, and
# only a warning if that cannot be done.
Bundle: TypeAlias = bool | Literal["made up"]

TOLERANCE, LOSSY_TOLERANCE = 1e-3, 3e-2
# Relative changes of a few roundings, which show how firmly the example decides each output.
_NUDGE, _LOSSY_NUDGE = 2.0**-20, 2.0**-8
_NOISE_PERIOD = 65521  # drawing a number for each weight is slow; a prime, so that rows differ
_MOST_TOLERANCE = 0.25
HALVES = (torch.float16, torch.bfloat16)


def bundled(prepared: Mapping[str, Prepared], store: Weights, bundle: Bundle) -> list[Method]:
    """The method that holds the examples, if any. Call it after the weights are stored."""
    examples = []
    for name, graphs in prepared.items():
        if not bundle or (bundle == "made up" and name != "forward"):
            continue
        try:
            examples.append(_example(name, graphs, store, bundle == "made up"))
        except Exception as error:  # any op of torch's, or the user's own, may raise
            message = f"no example of {name} can be bundled: {error}"
            if bundle is True:
                raise UnsupportedError(message) from error
            warn(message)
    return [dump_examples(examples)] if examples else []


class _AsStored(GraphRun):
    """Runs on the weights as quantization left them, so that only the GPU's errors remain."""

    def __init__(self, program: ExportedProgram, store: Weights, nudge: float = 0) -> None:
        super().__init__(program, list(written_tensors(program).values()), lowered=False)
        self._store, self._nudge = store, nudge
        self._random = torch.Generator().manual_seed(0)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return super().__call__([self._nudged(_copy(x)) for x in inputs])

    def interpreter(self) -> GraphInterpreter:
        return _ConvertingWeights(self._program, self)

    def converted(self, weight: Tensor) -> Any:
        return self._nudged(self._store.rounded(weight))

    def _nudged(self, x: Any) -> Any:
        if not (self._nudge and isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
            return x
        noise = torch.empty(min(x.numel(), _NOISE_PERIOD)).uniform_(-1, 1, generator=self._random)
        factors = noise.mul_(self._nudge).add_(1).to(torch.promote_types(x.dtype, noise.dtype))
        factors = factors.repeat(math.ceil(x.numel() / len(noise)))[: x.numel()]
        return factors.view(x.shape).mul_(x).to(x.dtype)


class _ConvertingWeights(GraphInterpreter):
    """Converts a weight at its first use. As fx frees it after its last, few are held at once."""

    def __init__(self, program: ExportedProgram, run: _AsStored) -> None:
        super().__init__(program.graph_module, run)
        self._convert = run.converted
        self._unread = {node for node, _, _ in read_tensors(program)}

    def run_node(self, n: fx.Node) -> Any:
        for node in n.all_input_nodes:
            if node in self._unread:
                self._unread.remove(node)
                self.env[node] = self._convert(self.env[node])
        return super().run_node(n)


def _example(name: str, graphs: Prepared, store: Weights, is_made_up: bool) -> Example:
    program = graphs.functional
    sizes = Sizes(program, traced_inputs(program), graphs.captured).example
    source = Inputs(graphs.captured, sizes)
    inputs = source.example
    if is_made_up:
        pairs = zip(source.make(sizes, Values.NOISE), source.make(sizes, Values.ZERO_INDICES))
        inputs = [_made_up(noise, zeros) for noise, zeros in pairs]
    elif graphs.captured.example_inputs is None:
        raise UnsupportedError("the ExportedProgram has no example inputs")
    stored_inputs = [_stored(x) for x in inputs]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = torch.random.get_rng_state()
        outputs = _AsStored(program, store)(inputs)
        if not torch.equal(before, torch.random.get_rng_state()):
            raise UnsupportedError("it draws random numbers, which differ from PyTorch's")
    tensors = [*inputs, *outputs, *(tensor for _, _, tensor in read_tensors(program))]
    has_halves = any(getattr(x, "dtype", None) in HALVES for x in tensors)
    is_lossy = has_halves or store.precision == "fp16"
    tolerance, nudge = (LOSSY_TOLERANCE, _LOSSY_NUDGE) if is_lossy else (TOLERANCE, _NUDGE)
    limits, expected = [tolerance] * len(outputs), [_stored(x) for x in outputs]
    for sign in (1, -1):  # a near tie flips in only one direction
        with torch.no_grad(), suppress(Exception):  # the model may refuse inexact inputs
            nudged = _AsStored(program, store, sign * nudge)(inputs)
            moves = (error(value_of(_stored(x)), value_of(y)) for x, y in zip(nudged, expected))
            limits = list(map(max, limits, moves))
    tolerances = [limit if limit < _MOST_TOLERANCE else None for limit in limits]
    return Example(name, stored_inputs, expected, tolerances)


def _made_up(noise: Any, zeros: Any) -> Any:
    is_integer = isinstance(noise, Tensor) and not (noise.is_floating_point() or noise.is_complex())
    return zeros if is_integer else noise


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _stored(value: Any) -> Any:
    return constant(_copy(value)) if isinstance(value, Tensor) else value
