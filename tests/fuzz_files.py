"""Fuzzes loading. Any exception other than ours, and any hang, is a finding.

    python tests/fuzz_files.py TARGET [--seconds N]     coverage-guided; needs `pip install atheris`
    python tests/fuzz_files.py run [--count N]          random damage, through load and run
    python tests/fuzz_files.py calls [--count N]        random arguments for every op, to shaders

The targets are `ours` (our .pte, with its checksum repaired), `executorch`, `graph` (VK00), `data`
(.ptd) and `validation` (any program, and then its ops). Findings are saved in --findings, with each
target's corpus and totals, so runs add up: a target stops once it has had N seconds of CPU in all.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

TARGETS = ("ours", "executorch", "graph", "data", "validation")
VERSIONS = Path(__file__).parent / "formats" / "versions"
HANG_SECONDS = 20  # of CPU, so that a busy machine makes no findings


@contextlib.contextmanager
def refusals_ignored():
    """Lets through what is not ours, even where the tracer has made it ours."""
    from delegate.compiler.frontend.tracer import UNFORESEEN
    from delegate.schema.errors import DelegateError

    try:
        yield
    except DelegateError as error:
        if UNFORESEEN in str(error):
            raise (error.__cause__ or error) from None


def seeds(target):
    from formats.damage import EXECUTORCH_FILES, first_blob, open_container
    from formats.sample_methods import exotic_method, from_bytes, step_method, to_bytes

    theirs = [path.read_bytes() for path in sorted(EXECUTORCH_FILES.glob("*.pte"))]
    if target == "data":
        return [path.read_bytes() for path in EXECUTORCH_FILES.glob("*.ptd")]
    if target == "graph":
        return [first_blob(c) for c in theirs if open_container(c).program.plans[0].delegates]
    ours = [to_bytes(step_method(), exotic_method()), to_bytes(step_method())]
    ours += [path.read_bytes() for path in sorted(VERSIONS.glob("*.pte"))]
    ours += [to_bytes(*from_bytes(content).values()) for content in theirs[:8]]
    return {"ours": ours, "executorch": theirs}.get(target, ours + theirs)


class Ledger:
    """What a target has had over all its runs, and one file for each place that raised."""

    def __init__(self, folder, target, seconds):
        self.path, self.seconds = folder / f"{target}.json", seconds
        self.totals = {"cpu_seconds": 0, "executions": 0, "findings": []}
        if self.path.exists():
            self.totals = json.loads(self.path.read_text())
        self.counted = time.process_time()

    def found(self, error, content):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name = f"{type(error).__name__}_{Path(frame.filename).stem}_{frame.lineno}"
        if name not in self.totals["findings"]:
            self.totals["findings"].append(name)
            self.path.with_name(f"{self.path.stem}_{name}.bin").write_bytes(content)
            traceback.print_exception(error)

    def count(self):
        self.totals["executions"] += 1
        if (now := time.process_time()) > self.counted + 2:
            self.totals["cpu_seconds"] += now - self.counted
            self.counted = now
            self.path.write_text(json.dumps(self.totals))
            if self.totals["cpu_seconds"] >= self.seconds:
                print(self.totals, flush=True)
                os._exit(bool(self.totals["findings"]))  # libFuzzer takes SystemExit for a crash


def hang(*_):
    raise TimeoutError


def guided(target, seconds, findings):
    import atheris

    with atheris.instrument_imports(include=["delegate"]):
        from delegate.compiler.frontend.tracer import trace
        from delegate.schema.reader import read_methods
    from formats.damage import executorch_file, mutated, resealed

    needs_data = memoryview(executorch_file("weights_in_a_data_file"))

    def load(content):
        with refusals_ignored():
            if target == "data":
                read_methods(needs_data, [memoryview(content)])
                return
            methods = read_methods(memoryview(resealed(content)))
            for method in methods.values() if target == "validation" else ():
                trace(method)

    ledger = Ledger(findings, target, seconds)
    signal.signal(signal.SIGPROF, hang)

    def attempt(content):
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            load(content)
        except Exception as error:
            ledger.found(error, content)
        ledger.count()

    def mutate(content, max_size, seed):
        """Inserting or dropping a byte breaks every offset after it, so most changes do neither."""
        generator = random.Random(seed)
        if len(content) < 64 or generator.random() < 0.1:
            return atheris.Mutate(content, max_size)
        if generator.random() < 0.5:
            return mutated(content, generator)
        at = generator.randrange(len(content) - 8)
        return (
            content[:at]
            + atheris.Mutate(content[at : at + 8], 8).ljust(8, b"\0")
            + content[at + 8 :]
        )

    corpus = findings / f"{target}_corpus"
    corpus.mkdir(exist_ok=True)
    for index, content in enumerate(seeds(target)):
        (corpus / str(index)).write_bytes(content)
    flags = ["-max_len=65536", f"-artifact_prefix={findings}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], attempt, custom_mutator=mutate)
    atheris.Fuzz()


def damaged_file(number, findings):
    """Half are ExecuTorch's files, and half are in our format."""
    from formats.damage import EXECUTORCH_FILES, executorch_file, mutated
    from formats.sample_methods import from_bytes, to_bytes
    from run_corpus import numbered, read_cases

    import delegate

    generator = random.Random(number)
    name = generator.choice([c for c in read_cases(EXECUTORCH_FILES) if "data_file" not in c])[
        "name"
    ]
    content = executorch_file(name)
    inputs = numbered(dict(np.load(EXECUTORCH_FILES / f"{name}.npz")), "in0_")
    if number % 8 == 1:
        name = generator.choice(["fp32", "int8", "int4_fp16", "llama", "step"])
        content, saved = (
            (VERSIONS / f"1_{name}.pte").read_bytes(),
            np.load(VERSIONS / "1_results.npz"),
        )
        inputs = numbered(dict(saved), f"{name}_input") or [np.ones((4, 3)), "fast"]
    elif number % 2:
        content = to_bytes(*from_bytes(content).values())
    content = mutated(content, generator)
    (findings / "last.pte").write_bytes(content)  # in case the process does not survive it
    with delegate.load(content) as program:
        delegate.run(program, inputs, program.methods[0])
        if number % 8 == 1:
            program(*inputs)


def random_call(number, findings):
    from formats.random_calls import Call

    Call(random.Random(number)).compile()


def try_each(attempt, numbers, findings):
    """How many passed, were refused, and are findings. A hang ends the process."""
    outcomes = Counter(passed=0, refused=0, findings=0)
    for number in numbers:
        faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
        outcome = "refused"
        try:
            with refusals_ignored():
                attempt(number, findings)
                outcome = "passed"
        except Exception:
            outcome = "findings"
            print(f"--seed {number}:", traceback.format_exc(-2), flush=True)
        outcomes[outcome] += 1
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=(*TARGETS, "run", "calls"))
    parser.add_argument("--seconds", type=int, default=1800)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, default=Path("build/findings"))
    options = parser.parse_args()
    options.findings.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    if options.target in TARGETS:
        guided(options.target, options.seconds, options.findings)
        return
    attempt = damaged_file if options.target == "run" else random_call
    outcomes = try_each(
        attempt, range(options.seed, options.seed + options.count), options.findings
    )
    print(*(f"{count} {outcome}," for outcome, count in outcomes.items()), end=" ")
    print(f"in {time.process_time():.0f} s of CPU")
    sys.exit(bool(outcomes["findings"]))


if __name__ == "__main__":
    main()
