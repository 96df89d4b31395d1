"""`export FILE` writes a small model; `run FILE` runs it on an installed package without torch."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import delegate


def write(path: str) -> None:
    import torch

    from delegate.export import export

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Softmax(-1)).eval()
    x = torch.randn(3, 8)
    export(model, (x,)).save(path)
    np.savez(f"{path}.npz", x=x.numpy(), y=model(x).detach().numpy())


def run(path: str) -> None:
    installed, source = Path(delegate.__file__).parent, Path(__file__).parents[1]
    assert importlib.util.find_spec("torch") is None and "site-packages" in installed.parts
    for package in ("delegate", "export", "ops", "schema", "shaders"):
        root = installed if package == "delegate" else installed / package
        for file in (source / package).rglob("*.*"):
            expected = root / file.relative_to(source / package)
            assert expected.exists() or "__pycache__" in file.parts, f"the wheel lacks {file}"
    arrays = np.load(f"{path}.npz")
    np.testing.assert_allclose(delegate.run(path, [arrays["x"]])[0], arrays["y"], atol=1e-5)
    print("the wheel is whole, and runs a model without torch")


if __name__ == "__main__":
    {"export": write, "run": run}[sys.argv[1]](sys.argv[2])
