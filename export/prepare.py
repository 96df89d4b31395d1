"""From what `export` was given to functional graphs that are known to do what the model does."""

import contextlib
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from delegate.export.capture import capture, resolve_shapes, without_caches
from delegate.export.checking.compare import Mismatch, check_graph
from delegate.export.fixed_dims import fixed_dims
from delegate.export.lowering.decompose import Expansions, decompose
from delegate.export.lowering.symbols import Refused
from delegate.export.memory import overlap
from delegate.export.messages import warn
from delegate.export.torch_compat.detection import detection_patches
from delegate.export.torch_compat.inference import INFERENCE_PATCHES
from delegate.export.torch_compat.patches import patched
from delegate.export.weights import identity, read_tensors, written_tensors
from delegate.schema.errors import UnsupportedError


class Prepared(NamedTuple):
    captured: ExportedProgram
    functional: ExportedProgram
    expansions: Expansions
    refused: Refused  # the sizes at which the graph is wrong


def prepare(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, check: bool, guarded: bool = False
) -> dict[str, Prepared]:
    """One graph for each method.

    `guarded` says that the caller has guards of its own on strides and edge sizes, as Dynamo does.
    """
    module = model if isinstance(model, torch.nn.Module) else None
    if module is not None and any(part.training for part in module.modules()):
        warn(
            f"{type(model).__name__} is in training mode, so dropout and batch statistics stay "
            "active in the program; call model.eval() before exporting for inference"
        )

    def attempt(assignments: bool) -> dict[str, Prepared]:
        programs = capture(model, args, kwargs, dynamic_shapes, assignments, keep_strides=guarded)
        lowered = {name: decompose(program) for name, program in programs.items()}
        _refuse_overlapping_state([functional for functional, _ in lowered.values()])
        methods = {}
        for name, (functional, expansions) in lowered.items():
            with without_caches(module, kwargs or {}):
                refused = (
                    check_graph(module, programs[name], functional, not guarded) if check else {}
                )
            methods[name] = Prepared(programs[name], functional, expansions, refused)
        if module is not None and not guarded:
            shapes = resolve_shapes(module, args, kwargs, dynamic_shapes)
            for message in fixed_dims(module, programs["forward"], shapes):
                warn(message)
        return methods

    with patched([*INFERENCE_PATCHES, *detection_patches()]), warnings.catch_warnings():
        if check:  # torch objects to every cache; the check finds those that matter
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        try:
            return attempt(assignments=True)
        except Mismatch:
            # A buffer that only the first call assigns is right if every call computes it anew.
            if module is not None and any(True for _ in module.buffers()):
                with contextlib.suppress(UnsupportedError):
                    return attempt(assignments=False)
            raise


def _refuse_overlapping_state(programs: list[ExportedProgram]) -> None:
    """Each tensor gets its own memory on the GPU, so a write would not reach its other views."""
    written = [item for program in programs for item in written_tensors(program).items()]
    used = [item[1:] for program in programs for item in read_tensors(program)] if written else []
    for (name, state), (other, tensor) in itertools.product(written, used + written):
        if identity(state) != identity(tensor) and overlap(state, tensor):
            raise UnsupportedError(
                f"{name} is written, and {other} is another view of its memory; keep one tensor, "
                "and take the view in forward"
            )
