"""Commands whose standard streams are closed, full or broken."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from formats.damage import EXECUTORCH_FILES

ROOT = Path(__file__).parents[2]
MODEL = EXECUTORCH_FILES / "doubles_as_integers.pte"


def in_shell(redirection, *arguments, **streams):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "delegate"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run([*command, *arguments], cwd=ROOT, env=environment, text=True, **streams)


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_the_work_is_done_with_nowhere_to_report(tmp_path, redirection):
    x = np.linspace(-3, 3, 48, dtype=np.float32).reshape(4, 6, 2)
    np.save(tmp_path / "x.npy", x)
    done = in_shell(redirection, "run", MODEL, tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert done.returncode == 0 and "Traceback" not in done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x.clip(-2, 1)[1:, 1])


@pytest.mark.parametrize("arguments", [("inspect", MODEL), ("--help",)], ids=["report", "help"])
def test_a_full_disk_is_one_line_of_error(arguments):
    done = in_shell(">/dev/full", *arguments)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "No space left" in line


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_an_error_with_nowhere_to_go_keeps_its_exit_code(redirection):
    done = in_shell(redirection, "inspect", "absent.pte")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_pipe_that_nobody_reads_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = in_shell("", "inspect", MODEL, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")
