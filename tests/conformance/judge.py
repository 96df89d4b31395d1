"""Exports and runs borrowed cases, and says how each ended."""

import contextlib
import copy
import itertools
import operator
from dataclasses import dataclass

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

import delegate
from delegate.export import export

# "skipped": PyTorch itself cannot run or export the case, so it does not count.
OUTCOMES = ("pass", "fallback", "refused", "WRONG", "crash", "skipped")
_BATCH = 20
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}  # absolute plus relative; otherwise 1e-4
_WIDE = (torch.float64, torch.complex32, torch.complex64, torch.complex128)


@dataclass
class Verdict:
    outcome: str
    core: bool = False  # it decomposes to Core ATen, with no float64 or complex values
    detail: str = ""


class Batch(torch.nn.Module):
    """Several cases as one module, since most of an export's time is a fixed cost."""

    def __init__(self, cases):
        super().__init__()
        self.parts = torch.nn.ModuleList(copy.deepcopy(case.module) for case in cases)
        self.counts = [len(case.inputs) for case in cases]
        self.eval()

    def forward(self, *inputs):
        given = iter(inputs)
        results = [
            part(*itertools.islice(given, count)) for part, count in zip(self.parts, self.counts)
        ]
        kinds = (torch.Tensor, bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
        return [
            [x for x in pytree.tree_leaves(result) if isinstance(x, kinds)] for result in results
        ]


def judge(cases):
    """A verdict for each case."""
    verdicts, runnable = {}, []
    for position, case in enumerate(cases):
        try:
            (expected,) = _eager([case])
            if not expected:
                raise ValueError("it returns no tensor or number")
            pytree.tree_map_only(torch.Tensor, _array, (case.inputs, expected))
            runnable.append((position, case, expected))
        except Exception as error:
            verdicts[position] = Verdict("skipped", detail=_summary(error))
    for start in range(0, len(runnable), _BATCH):
        positions, batch, expected = zip(*runnable[start : start + _BATCH])
        verdicts.update(zip(positions, _judge_batch(batch, expected)))
    return [verdicts[position] for position in range(len(cases))]


def _judge_batch(cases, expected):
    try:
        with torch.no_grad():
            exported = torch.export.export(Batch(cases), _inputs(cases), strict=False)
            used = _ops_by_case(_as_core(exported), [len(e) for e in expected])
    except Exception as error:
        if len(cases) == 1:
            return [Verdict("skipped", detail=_summary(error))]
        return [_judge_batch([case], [wanted])[0] for case, wanted in zip(cases, expected)]
    random = [any(torch.Tag.nondeterministic_seeded in n.target.tags for n in u) for u in used]
    exact = [case.has_values and not is_random for case, is_random in zip(cases, random)]
    verdicts = _run(exported, cases, expected, exact)
    for verdict, nodes in zip(verdicts, used):
        verdict.core = all(map(_is_core, nodes))
    return verdicts


def _run(model, cases, expected, exact):
    """A batch that does not run whole on the GPU is tried again case by case."""
    try:
        arguments = None if isinstance(model, torch.export.ExportedProgram) else _inputs(cases)
        with export(model, arguments, fallback=len(cases) == 1) as program:
            results = program(*pytree.tree_map_only(torch.Tensor, _array, _inputs(cases)))
            on_host = ", ".join(program.fallback_ops)
    except Exception as error:
        if len(cases) > 1:
            return [_run(Batch([c]), [c], [e], [x])[0] for c, e, x in zip(cases, expected, exact)]
        refused = isinstance(error, delegate.UnsupportedError | delegate.InputError)
        return [Verdict("refused" if refused else "crash", detail=_summary(error))]
    verdicts = []
    for case, found, wanted, has_values in zip(cases, results, expected, exact, strict=True):
        fault = difference(found, wanted, has_values)
        if fault and has_values and _matches_float64(case, found, wanted):
            fault = ""
        outcome = "WRONG" if fault else "fallback" if on_host else "pass"
        verdicts.append(Verdict(outcome, detail=" ".join(filter(None, (fault, on_host)))))
    return verdicts


def difference(found, wanted, has_values=True):
    """How results differ from PyTorch's; empty if they match."""
    if len(found) != len(wanted):
        return f"{len(found)} results, not {len(wanted)}"
    for position, (ours, theirs) in enumerate(zip(found, wanted)):
        ours, theirs = np.asarray(ours), _array(theirs)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"result {position}: {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        if ours.dtype.kind in "biu":
            close = ours == theirs
        else:
            tolerance = _TOLERANCES.get(ours.dtype.name, 1e-4)
            ours, theirs = (x.astype(np.result_type(x.dtype, np.float64)) for x in (ours, theirs))
            close = np.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)
        if has_values and not close.all():
            first = tuple(np.argwhere(~close)[0].tolist())
            count = f"{np.count_nonzero(~close)} of {close.size} differ"
            return f"result {position}: {count}; at {first} {ours[first]}, not {theirs[first]}"
    return ""


def _matches_float64(case, found, wanted):
    """Eager mode has rounding errors of its own, so the more precise answer is right too."""
    with contextlib.suppress(Exception):
        (precise,) = _eager([case], torch.float64)
        return not difference(found, [x.to(like.dtype) for x, like in zip(precise, wanted)])
    return False


def _eager(cases, dtype=None):
    module, inputs = Batch(cases), _inputs(cases)
    if dtype is not None:
        module = module.to(dtype)
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
        )
    with torch.no_grad():
        return module(*inputs)


def _inputs(cases):
    given = tuple(x for case in cases for x in case.inputs)
    dense = {"memory_format": torch.contiguous_format}
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(**dense), given)


def _array(x):
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    if x.dtype is torch.bfloat16:
        return x.float().numpy(force=True).astype("bfloat16")
    return x.numpy(force=True)


def _as_core(program):
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    tags = [getattr(call, "tags", ()) for call in calls if call is not operator.getitem]
    return program if all(torch.Tag.core in each for each in tags) else program.run_decompositions()


def _ops_by_case(program, counts):
    """For each case, the calls that its results depend on."""
    results = program.graph.output_node().args[0]
    outputs = iter(results[len(results) - sum(counts) :])
    used = []
    for count in counts:
        pending = [x for x in itertools.islice(outputs, count) if isinstance(x, torch.fx.Node)]
        seen = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += node.all_input_nodes
        used.append([node for node in seen if isinstance(node.target, OpOverload)])
    return used


def _is_core(node):
    values = pytree.tree_leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)])
    is_wide = any(getattr(value, "dtype", None) in _WIDE for value in values)
    return torch.Tag.core in node.target.tags and not is_wide


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
