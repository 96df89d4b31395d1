"""Run a .pte file over the rows of a Parquet data set, on Ray Data, with a program in each worker.

The file's inputs and outputs need a dynamic batch as their first dim. Nothing here needs torch.
"""

import argparse
import contextlib
import os
import site
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import delegate

Batch = dict[str, np.ndarray]


class Worker:
    """Ray makes one for each worker process, so weights are uploaded and shaders compiled once."""

    def __init__(self, shared_file: Any, columns: Sequence[str]) -> None:
        import ray

        # Ray hides the other workers' GPUs from CUDA only, so the adapter has to be named.
        adapter = next(iter(ray.get_gpu_ids()), None)
        self.program = delegate.load(ray.get(shared_file), device=adapter)
        self.columns = columns

    def __call__(self, batch: Batch) -> Batch:
        # A column of lists arrives as an array of arrays.
        inputs = [np.stack(list(batch[column])) for column in self.columns]
        outputs = delegate.run(self.program, inputs)
        kept = {column: batch[column] for column in batch if column not in self.columns}
        return kept | {f"output_{number}": output for number, output in enumerate(outputs)}


@contextlib.contextmanager
def cluster(options: argparse.Namespace) -> Iterator[None]:
    """The one at the address; or a new one, which listens on localhost and calls no other host."""
    if options.address:
        import ray

        with ray.init(options.address):
            yield
        return
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata servers where it is, whatever else is off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray  # reads those settings

        cpus = max(os.cpu_count() or 1, options.workers + 2)  # also to read and to write
        gpus = options.workers if options.gpu_each else 0
        with ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False):
            yield


def infer(file: bytes, options: argparse.Namespace) -> None:
    import ray

    rows = ray.data.read_parquet(options.source)
    if missing := set(options.columns) - set(rows.columns()):
        raise SystemExit(f"{options.source} has the columns {rows.columns()}, and not {missing}")
    rows.map_batches(
        Worker,
        fn_constructor_args=(ray.put(file), options.columns),  # one copy for each machine
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=options.batch_size,
        num_gpus=int(options.gpu_each),
    ).write_parquet(options.target, mode=ray.data.SaveMode.ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a .pte file")
    add("source", help="a Parquet file or folder")
    add("target", help="a new folder for the outputs, beside the columns that are not inputs")
    add("--columns", nargs="+", required=True, help="the model's inputs, in order")
    add("--workers", type=int, default=2)
    add("--batch-size", type=int, default=256)
    add("--gpu-each", action="store_true", help="give each worker a GPU of its own")
    add("--address", help="a running Ray cluster (default: start one on this machine)")
    options = parser.parse_args()

    file = options.model.read_bytes()
    with cluster(options):
        infer(file, options)
    print(f"Wrote {options.target}")


if __name__ == "__main__":
    main()
