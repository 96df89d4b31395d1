import re
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]


def test_the_readme_s_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S):
        exec(block, scope)
    np.testing.assert_allclose(scope["y"], scope["model"](torch.ones(5, 64)).detach(), atol=1e-5)
