"""Long-lived worker processes, so that a crash or a hang costs one job and not the run.

They are spawned, because GPU drivers do not survive a fork.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
from dataclasses import dataclass

_JOBS_PER_WORKER = 200  # by then Mesa's compiled shaders take gigabytes


@dataclass
class Death:
    reason: str


class Worker:
    """`prepare()` runs in the new process and returns its jobs: functions, by name."""

    def __init__(self, prepare):
        self.pipe, other_end = multiprocessing.Pipe()
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - `stop` closes it
        arguments = (other_end, prepare, self.log.name)
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        self.process.start()
        other_end.close()
        self.job, self.started, self.served = None, time.monotonic(), 0

    def begin(self, job):
        self.job, self.started = job, time.monotonic()
        self.served += 1
        self.pipe.send(job)

    def answer(self):
        """First the names of the jobs, then each job's result; or how the process ended."""
        if not self.pipe.poll():
            return Death("it did not end in time")
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(10)
            log = self.log.read().decode(errors="replace").partition("Extension modules:")[0]
            tail = " ".join(log[-3000:].split())
            return Death(f"the process ended with code {self.process.exitcode}: {tail}")

    def stop(self):
        self.process.kill()
        self.process.join()
        self.log.close()


def _serve(pipe, prepare, log):
    os.dup2(os.open(log, os.O_WRONLY), 2)
    faulthandler.enable(all_threads=False)
    jobs = prepare()
    pipe.send(list(jobs))
    while True:
        pipe.send(jobs[pipe.recv()]())


def run_jobs(prepare, count, deadline, patience):
    """Yields (name, result or `Death`, number of jobs in all) as each job ends."""
    workers, pending, total = [Worker(prepare) for _ in range(count)], None, 0
    try:
        while workers and time.monotonic() < deadline:
            ready = multiprocessing.connection.wait([worker.pipe for worker in workers], timeout=1)
            late = time.monotonic() - patience
            for worker in [w for w in workers if w.pipe in ready or w.started < late]:
                answer = worker.answer()
                if worker.job is not None:
                    yield worker.job, answer, total
                elif isinstance(answer, Death):
                    raise RuntimeError(f"a worker did not start: {answer.reason}")
                elif pending is None:
                    pending, total = answer[::-1], len(answer)
                if pending and not isinstance(answer, Death) and worker.served < _JOBS_PER_WORKER:
                    worker.begin(pending.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
                    workers += [Worker(prepare)] if pending else []
    finally:
        for worker in workers:
            worker.stop()
