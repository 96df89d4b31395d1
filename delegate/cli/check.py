"""Check this GPU's results, with no torch, and print a report fit for a bug tracker.

  delegate check               every kernel and route, and the hard values, against numpy
  delegate check model.pte     the file's bundled example, against PyTorch's stored results

The exit code is 1 if a check fails.
"""

import argparse
import math
import platform
from collections.abc import Iterator

from delegate.cli import files
from delegate.cli.terminal import Report, counted, meter, show, table
from delegate.runtime.cache import version
from delegate.runtime.devices import Device, open_device
from delegate.schema.errors import DeviceError
from delegate.selftest import bundled
from delegate.selftest.cases import Outcome, checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser, optional=True)
    files.add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    if options.file:
        with files.read_program(options) as program:
            outcomes = list(bundled.outcomes(program))
    device = open_device(options.device)
    if not options.file:
        every, outcomes = list(checks(device)), []
        with meter() as update:
            for check in every:
                update(len(outcomes) / len(every), f"{check.group}: {check.name}")
                outcomes.append(check.outcome(device))
    failed = sum(not outcome.passed for outcome in outcomes)
    report = {**setting(device), "passed": not failed, "checks": list(map(_described, outcomes))}
    show(options, report, _lines)
    if failed:
        raise DeviceError(f"{failed} of {counted(len(outcomes), 'check')} failed on {device.name}")


def setting(device: Device) -> Report:
    adapter = device.gpu.adapter
    return {
        "version": version(),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "device": f"{adapter.name} ({adapter.kind})",
        "backend": f"{adapter.api}, through {device.gpu.library}",
        "driver": adapter.driver,
        "features": sorted(device.gpu.features),
        "cores": device.caps.cores,
        "barred_routes": sorted(device.caps.barred_routes),
    }


def setting_lines(report: Report) -> Iterator[str]:
    rows = [("delegate", report["version"])]
    rows += [(key, report[key]) for key in ("system", "device", "backend", "driver", "cores")]
    rows += [(key.replace("_", " "), ", ".join(report[key]) or "none") for key in _LISTS]
    return table(rows, "<<")


_LISTS = ("features", "barred_routes")


def _described(outcome: Outcome) -> Report:
    if outcome.failure or math.isinf(outcome.error):
        why = outcome.failure or "a shape, an integer, a NaN or an infinity differs"
        return {**outcome._asdict(), "error": None, "passed": False, "failure": why}
    why = f"off by {outcome.error:.2g}, where {outcome.tolerance:g} is allowed"
    return {**outcome._asdict(), "passed": outcome.passed, "failure": "" if outcome.passed else why}


def _lines(report: Report) -> Iterator[str]:
    yield from setting_lines(report)
    yield ""
    groups: dict[str, list[Report]] = {}
    for check in report["checks"]:
        groups.setdefault(check["group"], []).append(check)
    rows = [
        (
            group,
            f"{sum(check['passed'] for check in members)} of {len(members)} passed",
            f"largest error {max(check['error'] or 0 for check in members):.1e}",
        )
        for group, members in groups.items()
    ]
    yield from table(rows, "<><")
    for check in report["checks"]:
        if not check["passed"]:
            yield f"FAILED {check['group']}, {check['name']}: {check['failure']}"
