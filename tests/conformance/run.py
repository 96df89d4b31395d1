"""Runs PyTorch's OpInfo samples and ExecuTorch's operator suite through export and the GPU.

Exits with 1 if any result is wrong or any case crashes. OpInfo needs the `expecttest` package.
"""

import argparse
import collections
import dataclasses
import functools
import gc
import json
import logging
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))  # so that a plain checkout runs

import torch
from borrowed import DTYPES, executorch_groups, opinfo_groups
from judge import OUTCOMES, Verdict, judge
from workers import Death, run_jobs


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("-k", "--filter", default="", help="a regular expression for names like add-float32")
    option("--suite", choices=["opinfo", "executorch"], help="only this suite")
    option("--dtypes", nargs="+", default=DTYPES, help="the dtypes of OpInfo's samples")
    option("--limits", nargs="+", choices=["native", "portable"], help="run each export under each")
    option("--backends", nargs="+", choices=["wgpu", "dawn"], help="and on each of these")
    option("--stride", type=int, default=1, help="take every nth op")
    option("--offset", type=int, default=0, help="the first op that --stride takes")
    option("--samples", type=int, help="at most this many samples of each op and dtype")
    option("--jobs", type=int, default=1, help="worker processes")
    option("--time-limit", type=float, help="seconds after which to stop and report")
    option("--op-time-limit", type=float, default=600, help="seconds until an op counts as hung")
    option("--results", type=Path, help="a JSON Lines file to add each case's verdict to")
    option("--resume", action="store_true", help="leave out the ops that --results has already")
    parser.set_defaults(limits=[os.environ.get("DELEGATE_LIMITS") or "native"])
    options = parser.parse_args()
    if options.backends:
        options.limits = [f"{each} {name}" for each in options.limits for name in options.backends]
    return options


def prepare_jobs(options, done):
    """Runs in each worker."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa's optimiser costs more than it saves here
    groups = opinfo_groups(options.dtypes) if options.suite != "executorch" else []
    groups += executorch_groups() if options.suite != "opinfo" else []
    groups = [group for group in groups if re.search(options.filter, group.name)]
    groups = groups[options.offset :: options.stride]
    random.Random(0).shuffle(groups)  # a run that is cut short is still a fair sample
    groups.sort(key=lambda group: not group.name.endswith("float32"))
    gc.freeze()  # or every collection walks through all of OpInfo
    gc.set_threshold(50_000)
    return {
        (group.suite, group.name): functools.partial(
            records_of, group, options.samples, options.limits
        )
        for group in groups
        if group.name not in done
    }


def records_of(group, samples, limits):
    cases = list(enumerate(group.cases()))
    if samples is not None and len(cases) > samples:
        cases = sorted(random.Random(group.name).sample(cases, samples), key=lambda pair: pair[0])
    verdicts = judge([case for _, case in cases], limits)
    return [
        record(group.suite, group.name, under, verdict, index, case.description)
        for (index, case), each in zip(cases, verdicts)
        for under, verdict in zip(limits, each)
    ]


def record(suite, name, limits, verdict, index=0, description=""):
    place = {"suite": suite, "name": name, "sample": index, "arguments": description}
    return place | {"limits": limits} | dataclasses.asdict(verdict)


def report(records):
    for title, is_core in (("Core ATen", True), ("Other", False)):
        print(f"\n{title} cases that do not pass:")
        failed = collections.defaultdict(list)
        for item in records:
            if item["core"] == is_core and item["outcome"] not in ("pass", "skipped"):
                failed[item["outcome"], item["name"]].append(item)
        for (outcome, name), items in sorted(failed.items()):
            if is_core or outcome in ("WRONG", "crash"):
                first = items[0]
                print(f"  {outcome} {name} x{len(items)}: {first['arguments']} {first['detail']}")
        if not is_core:
            declined = {name.split("-")[0] for kind, name in failed if kind in OUTCOMES[1:3]}
            print("  fallback or refused:", ", ".join(sorted(declined)) or "none")

    rows = collections.defaultdict(collections.Counter)
    for item in records:
        dtype = item["name"].rpartition("-")[2] if item["suite"] == "opinfo" else ""
        for label in (f"{item['suite']} {dtype}", "total"):
            rows[not item["core"], label][item["outcome"]] += 1
    print(f"\n{'':32}" + "".join(f"{outcome:>10}" for outcome in (*OUTCOMES, "rate")))
    for (is_other, label), counts in sorted(rows.items()):
        rate = counts["pass"] / max(counts.total() - counts["skipped"], 1)
        cells = "".join(f"{counts[outcome]:10}" for outcome in OUTCOMES)
        print(f"{'other' if is_other else 'Core ATen':10}{label:22}{cells}{rate:10.2%}")


def main():
    options = parse_arguments()
    deadline = time.monotonic() + (options.time_limit or float("inf"))
    records = []
    if options.resume and options.results and options.results.exists():
        records = [json.loads(line) for line in options.results.read_text().splitlines()]
    elif options.results:
        options.results.write_text("")

    prepare = functools.partial(prepare_jobs, options, {item["name"] for item in records})
    progress = "No op was run."
    ended = run_jobs(prepare, options.jobs, deadline, options.op_time_limit)
    for count, (key, new, total) in enumerate(ended, 1):
        if isinstance(new, Death):
            crash = Verdict("crash", detail=new.reason)
            new = [record(*key, limits, crash) for limits in options.limits]
        records += new
        progress = f"{count} of {total} ops and dtypes were run."
        if options.results:
            with options.results.open("a") as file:
                file.writelines(json.dumps(item) + "\n" for item in new)
    for limits in options.limits:
        print(f"\nWith {limits}")
        report([item for item in records if item["limits"] == limits])
    print(f"\n{progress}")
    return int(not records or any(item["outcome"] in ("WRONG", "crash") for item in records))


if __name__ == "__main__":
    sys.exit(main())
