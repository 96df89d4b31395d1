"""List the GPU adapters, and test each with a few ops; `delegate check` tests them all.

The exit code is 1 if there is no adapter, or if one fails its test.
--json adds every feature and limit.
"""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import delegate
from delegate.cli.terminal import Report, progress, show, size, table
from delegate.runtime.adapters import adapters as every_adapter
from delegate.runtime.adapters import choose_adapter
from delegate.runtime.backends.interface import Adapter
from delegate.runtime.devices import open_device
from delegate.selftest.cases import Check, indexing_checks
from delegate.selftest.layers import linear
from delegate.selftest.ops import HARD_VALUES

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
    """A product at sizes that no tile divides, an activation, and indexing that FXC gets wrong."""
    product = Check("linear", "a product", partial(linear, m=37, n=45, k=70))
    try:
        device = open_device(index)
    except delegate.DeviceError as error:
        return f"failed: {error}"
    for check in (product, Check("hard values", "tanh", HARD_VALUES["tanh"]), *indexing_checks()):
        if not (outcome := check.outcome(device)).passed:
            wrong = f"the result is off by {outcome.error:.2g} in {check.name}"
            return f"failed: {outcome.failure or wrong}"
    return _PASSED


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
