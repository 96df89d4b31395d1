"""The example, on the model that it downloads: `scripts/test tests/training/fine_tuning.py`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "train_classifier.py")
WITHOUT_TORCH = (
    f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({EXAMPLE!r})['main']()"
)


def test_it_trains_and_classifies_without_torch(tmp_path):
    runpy.run_path(EXAMPLE)["export"]("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    command = [sys.executable, "-c", WITHOUT_TORCH, "--folder", str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    print(printed.stdout)
    lines = printed.stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines[:-3]]
    assert losses[-1] < 0.7 * losses[0]
    assert [line.split(":")[0] for line in lines[-3:]] == ["shipping", "account", "billing"]
