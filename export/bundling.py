"""Records a call of each method with PyTorch's results, for `delegate check`."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram

from delegate.export.checking.inputs import Inputs, Values, traced_inputs
from delegate.export.checking.interpreter import GraphRun
from delegate.export.checking.sizes import Sizes
from delegate.export.messages import warn
from delegate.export.prepare import Prepared
from delegate.export.weights import Weights, constant, read_tensors, written_tensors
from delegate.schema.errors import UnsupportedError
from delegate.schema.examples import Example, dump_examples
from delegate.schema.graph import Method

# "made up" is for the command line: `forward` alone, on other values of the example's shapes, and
# only a warning if that cannot be done.
Bundle: TypeAlias = bool | Literal["made up"]

TOLERANCE, LOSSY_TOLERANCE = 1e-3, 3e-2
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

    def __init__(self, program: ExportedProgram, store: Weights) -> None:
        super().__init__(program, list(written_tensors(program).values()), lowered=False)
        self._store = store

    def stored(self, name: str) -> Tensor:
        return self._store.rounded(super().stored(name))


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
        outputs = _AsStored(program, store)([_copy(x) for x in inputs])
        if not torch.equal(before, torch.random.get_rng_state()):
            raise UnsupportedError("it draws random numbers, which differ from PyTorch's")
    tensors = [*inputs, *outputs, *(tensor for _, _, tensor in read_tensors(program))]
    has_halves = any(getattr(x, "dtype", None) in HALVES for x in tensors)
    tolerance = LOSSY_TOLERANCE if has_halves or store.precision == "fp16" else TOLERANCE
    return Example(name, stored_inputs, [_stored(x) for x in outputs], tolerance)


def _made_up(noise: Any, zeros: Any) -> Any:
    is_integer = isinstance(noise, Tensor) and not (noise.is_floating_point() or noise.is_complex())
    return zeros if is_integer else noise


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _stored(value: Any) -> Any:
    return constant(_copy(value)) if isinstance(value, Tensor) else value
