"""Installs the project away from the checkout, in each way that a user can, and uses it.

Each install gets an empty environment and the versions that pip picks today. Only torch is
borrowed from the Python that runs this script, because its default build is several gigabytes.
"""

import argparse
import importlib.metadata
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from install_jobs import JOBS, Install, call, make_samples

ROOT = Path(__file__).resolve().parents[1]
TORCH_PACKAGES = re.compile(r"torch|triton|(nvidia|cuda)[-_].*")
TRIED_ELSEWHERE = {"dev"}  # scripts/test installs it alone, and runs the whole suite


def copy_checkout(source: Path) -> None:
    """As a repository of its own, so that what is not committed yet is tried too."""
    listed = call("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard")
    for name in (name for name in listed.splitlines() if (ROOT / name).exists()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    git: list[str | Path] = ["git", "-C", source, "-c", "user.name=CI", "-c", "user.email=ci@test"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *step)


def link_torch(folder: Path) -> None:
    """Fills a folder with torch alone, so that no other package of ours hides a missing one."""
    folder.mkdir()
    tops = {
        file.parts[0]: Path(str(package.locate_file(file.parts[0])))
        for package in importlib.metadata.distributions()
        if TORCH_PACKAGES.fullmatch(package.name)
        for file in package.files or ()
        if file.parts[0] != ".."
    }
    for name, target in tops.items():
        (folder / name).symlink_to(target)


def try_install(name: str, requirement: str, needs_torch: bool, scratch: Path) -> None:
    start = time.perf_counter()
    install = Install(scratch / "environments" / name, scratch / "source")
    call(sys.executable, "-m", "venv", "--without-pip", install.environment)
    arguments = [requirement]
    if needs_torch:
        (install.site / "borrowed-torch.pth").write_text(str(scratch / "torch"))
        arguments.append(f"torch=={importlib.metadata.version('torch')}")
    if requirement.endswith("]"):  # compiling an extra's modules takes longer than its job
        arguments.append("--no-compile")
    call(sys.executable, "-m", "pip", "--python", install.python, "install", *arguments)
    os.chdir(shutil.copytree(scratch / "samples", scratch / name))
    JOBS[name](install)
    shutil.rmtree(install.environment)
    print(f"{name}: works, in {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="`wheel`, `git` or an extra (default: all)")
    parser.add_argument("--jobs", type=int, default=2, help="how many installs at a time")
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if missing := extras.keys() - JOBS.keys() - TRIED_ELSEWHERE:
        sys.exit(f"install_jobs.py has no job for the extras {sorted(missing)}")
    if unknown := set(options.names) - JOBS.keys():
        sys.exit(f"cannot install {sorted(unknown)}; choose from {list(JOBS)}")
    with_torch = {name for name in extras if any(re.match(r"torch\b", x) for x in extras[name])}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        copy_checkout(scratch / "source")
        link_torch(scratch / "torch")
        make_samples(scratch / "samples", ROOT)
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, scratch / "source")
        (wheel,) = scratch.glob("delegate-*.whl")
        bases = {"wheel": str(wheel), "git": f"git+{(scratch / 'source').as_uri()}"}
        tasks = [
            (name, bases.get(name, f"{wheel}[{name}]"), name in with_torch, scratch)
            for name in options.names or JOBS
        ]
        with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
            pool.starmap(try_install, tasks, chunksize=1)


if __name__ == "__main__":
    main()
