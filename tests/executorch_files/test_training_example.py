import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def test_the_loss_falls_and_follows_pytorchs():
    # In a process of its own, because it defines operators that ExecuTorch defines too.
    command = [sys.executable, "-m", "examples.train_classifier"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    _, ours, theirs = np.loadtxt(printed.splitlines(), skiprows=1).T
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert ours[-1] < 0.1 * ours[0]
