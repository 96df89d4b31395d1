"""Exports and runs borrowed cases, and says how each ended."""

import collections
import contextlib
import copy
import itertools
import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from borrowed import Case
from core_aten import census
from torch.utils import _pytree as pytree

import delegate
from delegate.export import export
from delegate.schema.graph import Ref

# "skipped": PyTorch itself cannot run or export the case, so it does not count.
OUTCOMES = ("pass", "fallback", "refused", "WRONG", "crash", "skipped")
_BATCH = 50
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}  # absolute plus relative; otherwise 1e-4


@dataclass
class Verdict:
    outcome: str
    core: bool = False  # it decomposes to Core ATen, with no float64 or complex values
    detail: str = ""


@dataclass
class Trial:
    case: Case
    expected: list
    has_values: bool
    is_core: bool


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


def judge(cases, limits=("native",), check=True):
    """For each case, a verdict under each of `limits`. `check` is `export`'s."""
    verdicts, runnable = {}, []
    for position, case in enumerate(cases):
        try:
            (expected,) = _eager([case])
            if not expected:
                raise ValueError("it returns no tensor or number")
            pytree.tree_map_only(torch.Tensor, _array, (case.inputs, expected))
        except Exception as error:
            verdicts[position] = [Verdict("skipped", detail=_summary(error))] * len(limits)
            continue
        found = census(Batch([case]), _inputs([case]))
        has_values = case.has_values and not found.is_random
        runnable.append((position, Trial(case, expected, has_values, found.is_core)))
    for start in range(0, len(runnable), _BATCH):
        positions, batch = zip(*runnable[start : start + _BATCH])
        verdicts.update(zip(positions, _judge_batch(batch, limits, check)))
    return [verdicts[position] for position in range(len(cases))]


def _judge_batch(trials, limits, check):
    """A batch that fails is tried again in parts."""
    cases = [trial.case for trial in trials]
    try:
        program = export(Batch(cases), _inputs(cases), check=check)
        results = [_run(program, cases, each) for each in limits]
    except Exception as error:
        if len(trials) > 1:
            step = max(len(trials) // 5, 1)
            parts = [trials[start : start + step] for start in range(0, len(trials), step)]
            return [verdicts for part in parts for verdicts in _judge_batch(part, limits, check)]
        refused = isinstance(error, delegate.UnsupportedError | delegate.InputError)
        outcome = "skipped" if not _torch_exports(cases) else "refused" if refused else "crash"
        return [[Verdict(outcome, trials[0].is_core, _summary(error))] * len(limits)]
    on_host = _host_ops(program, [len(trial.expected) for trial in trials])
    return [
        [_verdict(trial, found, ops) for found in each]
        for trial, ops, *each in zip(trials, on_host, *results, strict=True)
    ]


def _torch_exports(cases):
    with contextlib.suppress(Exception), torch.no_grad():
        return bool(torch.export.export(Batch(cases), _inputs(cases), strict=False))
    return False


def _run(program, cases, limits):
    """`limits` may name a backend too, as in "native dawn"."""
    settings = dict(zip(["DELEGATE_LIMITS", "DELEGATE_BACKEND"], limits.split()))
    with mock.patch.dict(os.environ, settings), copy.copy(program) as opened:
        return opened(*pytree.tree_map_only(torch.Tensor, _array, _inputs(cases)))


def _host_ops(program, counts):
    """For each case, the ops on the host that its results depend on."""
    method, upstream = program._methods["forward"], collections.defaultdict(frozenset)
    on_host = {item.node for item in program._traces["forward"].fallbacks}

    def behind(values):
        refs = [x for x in pytree.tree_leaves(values) if isinstance(x, Ref)]
        return frozenset().union(*(upstream[ref] for ref in refs))

    first = set(program.fallback_ops)  # those that follow no other, as a check of its result does
    for node in method.nodes:
        ops = behind(node.args)
        first -= {node.name} if ops else set()
        upstream.update(dict.fromkeys(node.outputs, ops | {node.name} if node in on_host else ops))
    outputs = iter(method.outputs[method.mutated_inputs :])
    found = [behind(list(itertools.islice(outputs, count))) for count in counts]
    unclaimed = first.difference(*found)
    return [", ".join(sorted(ops | unclaimed)) for ops in found]


def _verdict(trial, found, on_host):
    fault = difference(found, trial.expected, trial.has_values)
    if fault and trial.has_values and (_matches_float64(trial, found) or _is_a_tie(trial, found)):
        fault = ""
    outcome = "WRONG" if fault else "fallback" if on_host else "pass"
    return Verdict(outcome, trial.is_core, " ".join(filter(None, (fault, on_host))))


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


def _matches_float64(trial, found):
    """Eager mode has rounding errors of its own, so the more precise answer is right too."""
    with contextlib.suppress(Exception):
        (precise,) = _eager([trial.case], torch.float64)
        return not difference(found, [x.to(like.dtype) for x, like in zip(precise, trial.expected)])
    return False


def _is_a_tie(trial, found):
    """Whether the last result's indices are distinct, and point at the same values as eager's."""
    dim = trial.case.ties_along
    if dim is None or difference(found, trial.expected, has_values=False):
        return False
    source = _array(trial.case.inputs[0])
    indices, theirs = (
        x if x.ndim == source.ndim else np.expand_dims(x, dim)
        for x in (found[-1], _array(trial.expected[-1]))
    )
    return (
        not difference(found[:-1], trial.expected[:-1])
        and ((indices >= 0) & (indices < source.shape[dim])).all()
        and np.diff(np.sort(indices, dim), axis=dim).all()
        and np.array_equal(*(np.take_along_axis(source, x, dim) for x in (indices, theirs)), True)
    )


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


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
