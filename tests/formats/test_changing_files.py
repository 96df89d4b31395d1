"""Files that change on disk while they are loaded, and files larger than the memory allowed."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from formats.damage import EXECUTORCH_FILES
from formats.sample_methods import constant, to_bytes
from run_corpus import read_cases, run_case

import delegate
from delegate.schema import content
from delegate.schema.dtypes import DType
from delegate.schema.graph import Method, Node, Ref, TensorInfo

LARGE = 2**20 + 1  # floats; such a file stays on disk


def negating(value, count=LARGE):
    """A file whose one output is full of -value."""
    values = [constant(np.full(count, value, np.float32)), TensorInfo(DType.FLOAT32, (count,))]
    nodes = [Node("aten.neg.default", (Ref(0),), (Ref(1),))]
    return to_bytes(Method("forward", values, nodes, [], [Ref(1)]))


def written(path, value, count=LARGE):
    path.write_bytes(negating(value, count))
    os.utime(path, (1, 1))  # as in a reproducible build
    return path


@pytest.fixture
def path(tmp_path):
    return written(tmp_path / "model.pte", 1)


def truncate(path):
    path.write_bytes(b"shorter")


def copy_keeping_times(path):
    shutil.copy2(written(path.with_name("other.pte"), 2), path)


def patch_one_weight(path):
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, (1, 1))


def copy_then_chmod(path):
    copy_keeping_times(path)
    path.chmod(0o400)


def rename_then_copy(path):
    copy_keeping_times(path.rename(path.with_name("moved.pte")))


OVERWRITES = [truncate, copy_keeping_times, patch_one_weight, copy_then_chmod, rename_then_copy]


@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_a_large_file_overwritten_in_place_is_never_misread(path, overwrite):
    with delegate.load(path) as used, delegate.load(path) as unused:
        used()
        overwrite(path)
        assert (used() == -1).all()
        copy = path.with_name("copy.pte")
        for use in (unused, unused.warm_up, lambda: unused.save(copy), lambda: pickle.dumps(used)):
            with pytest.raises(delegate.FormatError, match="overwritten"):
                use()
        assert not copy.exists()


def test_a_small_file_is_read_whole(tmp_path):
    path = written(tmp_path / "model.pte", 1, count=3)
    with delegate.load(path) as program:
        truncate(path)
        assert (program() == -1).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda path: written(path.with_name("other.pte"), 2).replace(path),
        lambda path: path.rename(path.with_name("moved.pte")),
        lambda path: path.with_name("link.pte").hardlink_to(path),
        lambda path: path.chmod(0o400),
        lambda path: delegate.load(path).save(path),
        Path.unlink,
    ],
    ids=["replaced", "renamed", "linked", "chmod", "saved", "deleted"],
)
def test_a_file_whose_bytes_stay_goes_on_working(path, change):
    with delegate.load(path) as program:
        change(path)
        assert (program() == -1).all()


@pytest.mark.parametrize("overwrite", [truncate, patch_one_weight])
def test_an_overwrite_before_any_one_read_is_noticed(path, overwrite, monkeypatch):
    """Tries each moment of a race, from the end of opening the file to the last upload."""
    read, moment, reads = content._OpenFile.read, 0, 0

    def racing_read(*arguments):
        nonlocal reads
        if (reads := reads + 1) == moment:
            overwrite(path)
        return read(*arguments)

    monkeypatch.setattr(content._OpenFile, "read", racing_read)
    assert (delegate.run(path, [])[0] == -1).all() and reads > 5
    for moment in range(1, reads + 1):  # noqa: B007 - racing_read sees it
        written(path, 1)
        reads = 0
        with pytest.raises(delegate.FormatError, match="overwritten"):
            delegate.run(path, [])


@pytest.mark.parametrize(
    "name", ["weights_in_a_data_file", "channels_last", "buffer_aliased_in_delegate", "linear_4bit"]
)
def test_executorchs_files_run_from_disk(name, monkeypatch):
    monkeypatch.setattr(content, "_SMALLEST_KEPT_OPEN", 1)
    assert isinstance(content.open_file(EXECUTORCH_FILES / f"{name}.pte"), content.FileRange)
    run_case(EXECUTORCH_FILES, next(c for c in read_cases(EXECUTORCH_FILES) if c["name"] == name))


def test_opening_a_large_file_leaves_its_weights_on_disk(tmp_path):
    path = written(tmp_path / "model.pte", 1, count=8 * LARGE)
    delegate.load(path).close()  # imports what it needs
    tracemalloc.start()
    try:
        delegate.load(path).close()
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


CAPPED = """
import resource, sys, delegate.loading
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), resource.RLIM_INFINITY))
junk, padded, headless = sys.argv[1:]
print(delegate.loading.read_program(padded).methods)
for source in (junk, headless, open(junk, "rb")):
    try:
        delegate.load(source)
    except delegate.DelegateError as error:
        print(type(error).__name__, error)
"""


def test_files_past_a_cap_on_memory_open_or_say_why_not(tmp_path):
    starts = {"junk": b"", "padded": negating(1, 3), "headless": b"\x08\0\0\0ET12"}
    for name, start in starts.items():
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, 4 << 30)  # sparse
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in starts)]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    padded, junk, *too_large = printed.splitlines()
    assert padded == "['forward']" and junk.startswith("FormatError this is not a .pte")
    assert too_large == ["DeviceError the host is out of memory"] * 2
