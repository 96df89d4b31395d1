"""List the GPU adapters, and test each with a small network against numpy.

The exit code is 1 if there is no adapter, or if one fails its test.
--json adds every feature and limit.
"""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

import delegate
from delegate.cli.terminal import Report, progress, show, size, table
from delegate.runtime.adapters import adapters as every_adapter
from delegate.runtime.adapters import choose_adapter
from delegate.runtime.backends.interface import Adapter
from delegate.runtime.devices import open_device
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, Ref, TensorInfo
from delegate.schema.native.writer import write_methods

_PASSED = "passed"
_NOTABLE_FEATURES = re.compile("shader-f16|subgroups?|.*subgroup-matrix|timestamp-query")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "DELEGATE_ADAPTER, an index or part of a name, changes the default."


def run(options: argparse.Namespace) -> None:
    default = choose_adapter(os.environ.get("DELEGATE_ADAPTER") or None)
    adapters = [_described(i, adapter, i == default) for i, adapter in enumerate(every_adapter())]
    show(options, {"adapters": adapters}, _lines)
    if failed := [adapter["name"] for adapter in adapters if adapter["self_test"] != _PASSED]:
        raise delegate.DeviceError(f"the self-test failed on {', '.join(failed)}")


def _described(index: int, adapter: Adapter, is_default: bool) -> Report:
    progress(f"Testing {adapter.name}")
    library = None
    with suppress(delegate.DeviceError):  # the self-test says why
        device = open_device(index)
        adapter, library = device.gpu.adapter, device.gpu.library
    return {
        "index": index,
        "name": adapter.name,
        "default": is_default,
        "type": adapter.kind,
        "backend": adapter.api,
        "library": library,
        "driver": adapter.driver,
        "features": sorted(adapter.features),
        "limits": dict(adapter.limits),
        "self_test": _self_test(index),
    }


def _self_test(index: int) -> str:
    """softmax(tanh(a @ b)), at sizes that no tile divides."""
    shapes = [(37, 70), (70, 45), (37, 45), (37, 45), (37, 45)]
    a, b, product, squashed, result = map(Ref, range(len(shapes)))
    method = Method(
        "forward",
        [TensorInfo(DType.FLOAT32, shape) for shape in shapes],
        [
            Node("aten.mm.default", (a, b), (product,)),
            Node("aten.tanh.default", (product,), (squashed,)),
            Node("aten._softmax.default", (squashed, 1, False), (result,)),
        ],
        [Input("a", a), Input("b", b)],
        [result],
    )
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) / 3 for shape in shapes[:2]]
    try:
        with delegate.load(b"".join(write_methods([method])), device=index) as program:
            (found,) = delegate.run(program, inputs)
    except delegate.DelegateError as error:
        return f"failed: {error}"
    powers = np.exp(np.tanh(inputs[0] @ inputs[1]))
    worst = np.abs(found * powers.sum(axis=1, keepdims=True) / powers - 1).max()
    return _PASSED if worst < 1e-4 else f"failed: the result is off by {worst:.2g} of itself"


def _lines(report: Report) -> Iterator[str]:
    for adapter in report["adapters"]:
        limits = adapter["limits"]
        kind = "software" if adapter["type"] == "CPU" else adapter["type"]
        features = [name for name in adapter["features"] if _NOTABLE_FEATURES.fullmatch(name)]
        rows = [
            ("type", f"{kind}, through {adapter['backend']}"),
            ("library", adapter["library"] or "none"),
            ("driver", adapter["driver"]),
            ("features", ", ".join(features) or "no optional ones"),
            ("largest binding", size(limits["max-storage-buffer-binding-size"])),
            ("workgroup memory", size(limits["max-compute-workgroup-storage-size"])),
            ("self-test", adapter["self_test"]),
        ]
        yield f"{adapter['index']}: {adapter['name']}{' (default)' * adapter['default']}"
        yield from table(rows, "<<", indent=3)
