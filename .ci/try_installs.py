"""Installs the project from its wheel and from a git URL, away from the checkout, and uses each.

Each install is tried without torch, and then with the torch of the Python that runs this script.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
SUBPACKAGES = ("export", "ops", "schema", "shaders")
MOST_MEGABYTES, MOST_IMPORT_SECONDS = 40, 0.3
# Processor time, and the best of several, so that a busy machine does not count.
IMPORT = """
import sys, time
start = time.thread_time()
import delegate
print(time.thread_time() - start)
assert not {"torch", "wgpu"} & sys.modules.keys()
"""
EXPORT = """
import numpy as np, torch
from delegate.export import export
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Softmax(-1)).eval()
x = torch.randn(3, 8)
export(model, (x,)).save("model.pte")
np.save("x.npy", x.numpy())
np.save("expected.npy", model(x).detach().numpy())
from torch._dynamo.backends.registry import lookup_backend
assert lookup_backend("delegate").__module__.startswith("delegate.")
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="delegate")(x), model(x))
"""


def call(*command: str | Path, code: int = 0) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stderr if code else done.stdout


def copy_checkout(source: Path) -> None:
    """As a repository of its own, so that what is not committed yet is tried too."""
    listed = call("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard")
    for name in (name for name in listed.splitlines() if (ROOT / name).exists()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    git: list[str | Path] = ["git", "-C", source, "-c", "user.name=CI", "-c", "user.email=ci@test"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *step)


def check_whole(source: Path, site: Path) -> None:
    """A package or a template that pyproject.toml does not list drops out silently."""
    for folder in ("delegate", *SUBPACKAGES):
        installed = site / "delegate" / (folder if folder in SUBPACKAGES else "")
        for file in (source / folder).rglob("*.*"):
            is_there = (installed / file.relative_to(source / folder)).exists()
            assert is_there or file.name == "tsconfig.json", f"{file} is left out"
    assert list(site.glob("delegate-*.dist-info/licenses/LICENSE"))


def check_light(python: Path, site: Path) -> str:
    files = [
        Path(str(file.locate()))
        for package in importlib.metadata.distributions(path=[str(site)])
        if package.name != "numpy"
        for file in package.files or ()
    ]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    seconds = min(float(call(python, "-c", IMPORT)) for _ in range(5))
    assert megabytes < MOST_MEGABYTES and seconds < MOST_IMPORT_SECONDS, (megabytes, seconds)
    return f"{megabytes:.1f} MB besides numpy, imported in {seconds:.2f} s"


def try_install(name: str, requirement: str, source: Path) -> None:
    environment = Path(name).resolve()
    python, command = environment / "bin" / "python", environment / "bin" / "delegate"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    call(sys.executable, "-m", "pip", "--python", python, "install", requirement)
    (site,) = environment.glob("lib/python*/site-packages")
    check_whole(source, site)
    figures = check_light(python, site)

    borrowed = site / "borrowed-torch.pth"
    borrowed.write_text(str(importlib.metadata.distribution("torch").locate_file("")))
    call(python, "-c", EXPORT)
    borrowed.unlink()

    assert "pip install" in call(command, "export", "model.pte", "-o", "other.pte", code=1)
    report = json.loads(call(command, "inspect", "model.pte", "--html", "model.html", "--json"))
    assert "aten.gelu.default" in report["methods"][0]["ops"]
    call(command, "web", "model.pte", "-o", "site")
    call(command, "run", "model.pte", "x.npy", "-o", "found.npy")
    np.testing.assert_allclose(np.load("found.npy"), np.load("expected.npy"), atol=1e-5)
    print(f"{name}: {figures}; exports with torch, runs and inspects without", flush=True)


def main() -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        source = Path(folder, "source")
        copy_checkout(source)
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
        try_install("wheel", str(next(Path(folder).glob("delegate-*.whl"))), source)
        try_install("git", f"git+{source.as_uri()}", source)


if __name__ == "__main__":
    main()
