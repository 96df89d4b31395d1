"""Runs PyTorch's OpInfo samples and ExecuTorch's operator suite through export and the GPU.

Exits with 1 if any result is wrong or any case crashes. OpInfo needs the `expecttest` package.
"""

import argparse
import collections
import dataclasses
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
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


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("-k", "--filter", default="", help="a regular expression for names like add-float32")
    option("--suite", choices=["opinfo", "executorch"], help="only this suite")
    option("--dtypes", nargs="+", default=DTYPES, help="the dtypes of OpInfo's samples")
    option("--stride", type=int, default=1, help="take every nth op")
    option("--offset", type=int, default=0, help="the first op that --stride takes")
    option("--samples", type=int, help="at most this many samples of each op and dtype")
    option("--jobs", type=int, default=1, help="worker processes")
    option("--time-limit", type=float, help="seconds after which to stop and report")
    option("--op-time-limit", type=float, default=600, help="seconds until an op counts as hung")
    option("--results", type=Path, help="a JSON Lines file to add each case's verdict to")
    option("--resume", action="store_true", help="leave out the ops that --results has already")
    return parser.parse_args()


def choose_groups(options):
    groups = opinfo_groups(options.dtypes) if options.suite != "executorch" else []
    groups += executorch_groups() if options.suite != "opinfo" else []
    groups = [group for group in groups if re.search(options.filter, group.name)]
    groups = groups[options.offset :: options.stride]
    random.Random(0).shuffle(groups)  # a run that is cut short is still a fair sample
    return groups


def records_of(group, samples):
    cases = list(enumerate(group.cases()))
    if samples is not None and len(cases) > samples:
        cases = sorted(random.Random(group.name).sample(cases, samples), key=lambda pair: pair[0])
    verdicts = judge([case for _, case in cases])
    return [record(group, v, index, case.description) for (index, case), v in zip(cases, verdicts)]


def record(group, verdict, index=0, description=""):
    place = {"suite": group.suite, "name": group.name, "sample": index, "arguments": description}
    return place | dataclasses.asdict(verdict)


class Worker:
    """A forked process, so that a crash costs one op and the imports are paid for once."""

    def __init__(self, groups, samples):
        self.pipe, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._serve, args=(other_end, groups, samples))
        self.process.start()
        other_end.close()
        self.position, self.started = None, 0.0

    @staticmethod
    def _serve(pipe, groups, samples):
        while True:
            pipe.send(records_of(groups[pipe.recv()], samples))

    def begin(self, position):
        self.position, self.started = position, time.monotonic()
        self.pipe.send(position)

    def stop(self):
        self.process.kill()
        self.process.join()


def run_groups(groups, options, deadline):
    """Yields the records of each group as it ends."""
    pending, idle, busy = collections.deque(range(len(groups))), [], []
    try:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and len(busy) < options.jobs:
                busy.append(idle.pop() if idle else Worker(groups, options.samples))
                busy[-1].begin(pending.popleft())
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if (
                    worker.pipe in ready
                    or time.monotonic() - worker.started > options.op_time_limit
                ):
                    busy.remove(worker)
                    yield _outcome(worker, groups[worker.position], idle)
    finally:
        for worker in idle + busy:
            worker.stop()


def _outcome(worker, group, idle):
    try:
        if worker.pipe.poll():
            records = worker.pipe.recv()
            idle.append(worker)
            return records
        detail = "it did not end in time"
    except (EOFError, OSError):
        detail = "the process died"
    worker.stop()
    return [record(group, Verdict("crash", detail=detail))]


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
        dtype = item["name"].partition("-")[2]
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
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    # Importing OpInfo would start CUDA, and forked workers could then not use that driver.
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    groups, records = choose_groups(options), []
    if options.resume and options.results and options.results.exists():
        records = [json.loads(line) for line in options.results.read_text().splitlines()]
        done = {item["name"] for item in records}
        groups = [group for group in groups if group.name not in done]
    elif options.results:
        options.results.write_text("")

    gc.freeze()  # or every collection walks through all of OpInfo
    finished = 0
    for new in run_groups(groups, options, deadline):
        finished += 1
        records += new
        if options.results:
            with options.results.open("a") as file:
                file.writelines(json.dumps(item) + "\n" for item in new)
    report(records)
    print(f"\n{finished} of {len(groups)} ops and dtypes were run.")
    return int(any(item["outcome"] in ("WRONG", "crash") for item in records))


if __name__ == "__main__":
    sys.exit(main())
