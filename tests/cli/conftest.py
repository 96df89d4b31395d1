import json
from types import SimpleNamespace

import pytest
import torch

from delegate.cli import main
from delegate.export import export


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 40)

    def forward(self, x, shift, scale):
        scores = (self.layer(x) + shift).relu() * scale
        return {"scores": scores, "file": scores.argmax(1)}


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """A module, with its .pt2 and .pte files."""
    folder, model = tmp_path_factory.mktemp("scorer"), Scorer().eval().requires_grad_(False)
    shapes = ({0: torch.export.Dim("rows", min=1, max=9)}, None, None)
    exported = torch.export.export(
        model, (torch.ones(3, 32), torch.ones(40), 2), None, dynamic_shapes=shapes
    )
    torch.export.save(exported, folder / "scorer.pt2")
    export(exported).save(folder / "scorer.pte")
    return SimpleNamespace(model=model, pt2=folder / "scorer.pt2", pte=folder / "scorer.pte")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `delegate` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        returned = main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert returned == code, printed.err
        return printed

    def error(*arguments, code=1):
        printed = run(*arguments, code=code)
        (line,) = printed.err.splitlines()
        assert line.startswith("error: ") and not printed.out
        return line

    return SimpleNamespace(
        run=run,
        error=error,
        text=lambda *arguments: run(*arguments).out,
        json=lambda *arguments: json.loads(run(*arguments, "--json").out),
    )
