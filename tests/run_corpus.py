"""Runs a folder of .pte files against their stored answers. Needs neither torch nor ExecuTorch.

    python tests/run_corpus.py FOLDER [-k NAME] [--jobs N]

docs/executorch.md describes the folder.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import delegate


def read_cases(folder):
    return json.loads((folder / "manifest.json").read_text())["cases"]


def numbered(arrays, prefix):
    count = sum(name.startswith(prefix) for name in arrays)
    return [arrays[f"{prefix}{index}"] for index in range(count)]


def run_case(folder, case):
    """Raises unless every step gives the stored outputs, with every op on the GPU."""
    data = [folder / case["data_file"]] if case.get("data_file") else None
    with delegate.load(folder / f"{case['name']}.pte", data=data) as program:
        assert not program.fallback_ops, f"not on the GPU: {program.fallback_ops}"
        check_steps(folder, case, functools.partial(delegate.run, program))


def check_steps(folder, case, run):
    arrays = dict(np.load(folder / f"{case['name']}.npz"))
    for step in range(case["steps"]):
        # One method, or one for each step.
        method = case["method"] if isinstance(case["method"], str) else case["method"][step]
        outputs = run(numbered(arrays, f"in{step}_"), method)
        expected = numbered(arrays, f"out{step}_")
        assert len(outputs) == len(expected), f"{len(outputs)} outputs, not {len(expected)}"
        for index, (got, want) in enumerate(zip(map(np.asarray, outputs), expected)):
            where = f"step {step}, output {index}"
            assert (got.dtype, got.shape) == (want.dtype, want.shape), (
                f"{where} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            )
            if case["atol"] < 1 and want.dtype.kind in "iub":
                np.testing.assert_array_equal(got, want, where)
            else:
                wide = np.complex128 if want.dtype.kind == "c" else np.float64
                got, want = got.astype(wide), want.astype(wide)
                np.testing.assert_allclose(got, want, case["rtol"], case["atol"], err_msg=where)


def failure(run, *arguments):
    warnings.simplefilter("ignore")
    try:
        run(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def case_parser(doc):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", action="append", help="only cases whose name contains this")
    return parser


def chosen_cases(options):
    parts = options.k or [""]
    cases = [c for c in read_cases(options.folder) if any(part in c["name"] for part in parts)]
    return cases or sys.exit("no case matches")


def report(cases, problems):
    failed = 0
    for case, problem in zip(cases, problems):
        if problem:
            failed += 1
            print(f"FAILED {case['name']}: {problem}", flush=True)
    print(f"{len(cases) - failed} of {len(cases)} cases passed")
    sys.exit(bool(failed))


def main():
    parser = case_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    options = parser.parse_args()
    cases = chosen_cases(options)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        report(cases, pool.map(functools.partial(failure, run_case, options.folder), cases))


if __name__ == "__main__":
    main()
