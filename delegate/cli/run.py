"""Run a file's task and print the answer; or run one method, and describe or save its outputs.

delegate run sentiment.pte "I loved it" "Never again"
delegate run ranker.pte "the query" "one text" "another"
delegate run vit.pte cat.jpg
delegate run whisper.pte speech.mp3 --option language=de
delegate run model.pte x.npy -o y.npy
delegate run bert.pte input_ids=ids.npy attention_mask=mask.npy -o outputs.npz
"""

import argparse
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import delegate
from delegate.cli import answers, calls, files
from delegate.cli.terminal import Report, progress, show, table, tensor_type
from delegate.pipelines.tasks import pipeline_class
from delegate.schema.atomic import write_atomically

_FIRST_VALUES = 6
_TASK_INPUTS = """\
If the file has a task, an INPUT is a text (- reads it from standard input), or the path of an
image or a recording. With --method or a .npy or .npz file, a method runs instead:"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_call_arguments(parser)
    parser.set_defaults(method=None)
    parser.epilog = f"{_TASK_INPUTS}\n{parser.epilog}"
    parser.add_argument(
        "-o", "--output", type=_array_file, help="a .npz file for the outputs, or .npy for one"
    )
    parser.add_argument(
        "--option",
        type=answers.option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the task, such as top_k=3 or max_new_tokens=100; may be repeated",
    )


def run(options: argparse.Namespace) -> None:
    with files.read_program(options) as program:
        if answers.is_for_task(program, options):
            _run_task(program, options)
            return
        if options.option:
            raise delegate.InputError("--option is for a file's task, and this runs a method")
        method = program._method(options.method or "forward")
        inputs = calls.read_inputs(method, options.inputs)
        names = calls.output_names(method)
        if options.output and options.output.suffix == ".npy" and len(names) != 1:
            raise delegate.InputError(
                f"a .npy file holds one array, and {method.name} has {len(names)} outputs; use .npz"
            )
        progress("Compiling and running")
        results = delegate.run(program, inputs, method.name)
    outputs = {name: _storable(x) for name, x in zip(names, results) if x is not None}
    _save(outputs, options.output)
    show(options, {"outputs": [_described(*pair) for pair in outputs.items()]}, _lines)


def _run_task(program: delegate.Program, options: argparse.Namespace) -> None:
    kind = pipeline_class(program)
    if options.output and kind.task not in answers.ARRAYS:
        raise delegate.InputError(f"-o saves arrays, and {kind.task} gives none; use --json")
    inputs = answers.read_inputs(kind, options.inputs)
    progress("Compiling and running")
    results = answers.ask(delegate.pipeline(program), inputs, dict(options.option))
    if isinstance(results, np.ndarray):
        _save({answers.ARRAYS[kind.task]: results}, options.output)
        results = results.tolist()
    show(options, {"task": kind.task, "inputs": inputs, "results": results}, answers.lines)


def _save(outputs: dict[str, np.ndarray[Any, Any]], path: Path | None) -> None:
    if path:
        write_atomically(path, [_encoded(outputs, path.suffix)])


def _array_file(text: str) -> Path:
    if Path(text).suffix not in (".npy", ".npz"):
        raise argparse.ArgumentTypeError(f"{text} must end in .npy or .npz")
    return Path(text)


def _storable(value: Any) -> np.ndarray[Any, Any]:
    """numpy's files have no bfloat16, and float32 holds it exactly."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _encoded(outputs: dict[str, np.ndarray[Any, Any]], suffix: str) -> memoryview:
    content = io.BytesIO()
    if suffix == ".npy":
        for array in outputs.values():
            np.save(content, array, allow_pickle=False)
    else:
        # numpy.savez would take an output called "file" for its own argument.
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    return content.getbuffer()


def _described(name: str, array: np.ndarray[Any, Any]) -> Report:
    def in_json(value: Any) -> Any:
        is_plain = isinstance(value, int) or (isinstance(value, float) and np.isfinite(value))
        return value if is_plain else str(value)

    first = [in_json(value) for value in array.flat[:_FIRST_VALUES].tolist()]
    return {"name": name, "dtype": str(array.dtype), "shape": array.shape, "first_values": first}


def _lines(report: Report) -> Iterator[str]:
    rows = []
    for output in report["outputs"]:
        values = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in output["first_values"]]
        more = ["..."] * int(np.prod(output["shape"]) > len(values))
        kind = tensor_type(output["dtype"], output["shape"])
        rows.append((output["name"], kind, " ".join(values + more)))
    return table(rows, "<<<")
