"""The command line of a seeded property test. A case that fails, hangs or crashes is printed."""

import argparse
import gc
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import partial

import torch
from conformance.workers import Death, run_jobs


def _attempt(check, seed):
    """The outcome, and what went wrong."""
    try:
        return check(seed), ""
    except Exception as error:
        return "failed", "".join(traceback.format_exception(error, limit=-2, chain=False))[:5000]


def _jobs(check, seeds):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa's optimiser costs more than it saves here
    # Together these take a third off the time of an export.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    gc.freeze()
    gc.set_threshold(50_000)
    return {seed: partial(_attempt, check, seed) for seed in seeds}


def run_seeds(check, description):
    """`check(seed)` raises, or returns a word or two for how the case ended."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()
    start, outcomes = time.monotonic(), Counter()
    prepare = partial(_jobs, check, range(options.first, options.first + options.count))
    for seed, answer, _ in run_jobs(prepare, options.jobs, start + options.seconds, patience=120):
        outcome, reason = ("failed", answer.reason) if isinstance(answer, Death) else answer
        outcomes[outcome] += 1
        if outcome == "failed":
            print(f"seed {seed}: {reason}", flush=True)
    outcomes["not reached"] = options.count - outcomes.total()
    counts = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    print(f"{counts}; in {time.monotonic() - start:.0f} s")
    sys.exit(bool(outcomes["failed"] or outcomes["not reached"]))
