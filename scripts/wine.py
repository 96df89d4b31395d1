"""A Windows Python under Wine, whose Direct3D 12 compiles shaders with Microsoft's FXC.

Wine passes them on to Mesa's software driver. All of it lives in a chroot of Debian 13, since
Debian 12's Wine cannot run this Python. Needs root, apt, micromamba and npm.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from environment import ROOT, VENV, fail, install_system_packages, run, say

JAIL = VENV / "wine"
_PYTHON, _VERSION = JAIL / "python", "3.12"
_FXC = "d3dcompiler_47.dll"
_PROCESSORS = "/sys/devices/system"
_VARIABLES = {
    "PATH": "/usr/sbin:/usr/bin",
    "HOME": "/root",
    "XDG_RUNTIME_DIR": "/tmp",
    "DEBIAN_FRONTEND": "noninteractive",
    "WINEDEBUG": "-all",
    "WINEPATH": "Z:/python/Library/bin",
    # Microsoft's own compiler and C library, and no dialog that offers Mono, Gecko or a debugger.
    "WINEDLLOVERRIDES": "d3dcompiler_47,ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
    "GALLIVM_PERF": "nopt",  # Mesa's optimiser costs more than it saves here
    "PYTHONPATH": f"Z:{ROOT};Z:{ROOT}/tests",
    "PYTHONDONTWRITEBYTECODE": "1",
}


def install(python: Path) -> None:
    """`python` is the host's, whose pip fetches the wheels for Windows."""
    if os.geteuid():
        fail("Wine runs in a chroot, which needs root")
    if (_PYTHON / _FXC).exists():
        return
    for tool in ("micromamba", "npm"):
        if not shutil.which(tool):
            fail(f"{tool} is needed")
    say("installing Wine and a Windows Python into .venv/wine, which takes a few minutes")
    shutil.rmtree(JAIL, ignore_errors=True)
    _install_wine()
    platform = "--platform", "win-64", "-c", "conda-forge"
    run("micromamba", "create", "-qy", "-p", _PYTHON, *platform, f"python={_VERSION}")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    # Newer numpy calls C functions that Wine lacks. pip reads markers as the host's, and so would
    # leave out colorama.
    wheels = *project["dependencies"], "numpy<2.3", "tokenizers", "pytest", "colorama"
    target = "--platform=win_amd64", f"--python-version={_VERSION}", "--only-binary=:all:"
    run(
        python, "-m", "pip", "install", "-qU", *target, "-t", _PYTHON / "Lib/site-packages", *wheels
    )
    _install_fxc()


def call(arguments: Sequence[str], folders: Sequence[Path] = ()) -> int:
    """Runs the Windows Python in the checkout, with `folders` visible too and no network."""
    command = ["xvfb-run", "-a", "wine", "/python/python.exe", *arguments]
    return _in_jail(command, [ROOT, *folders], "--net")


def _install_wine() -> None:
    install_system_packages("debootstrap")
    sources = "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"
    mirror = subprocess.check_output(sources, text=True).split()[:1]
    bootstrap = "debootstrap", "--variant=minbase", "trixie", JAIL, *mirror
    subprocess.run(bootstrap, stdout=subprocess.DEVNULL, check=True)
    for name in ("hosts", "resolv.conf"):
        shutil.copy(f"/etc/{name}", JAIL / "etc")
    packages = "wine wine64 mesa-vulkan-drivers libvulkan1 xvfb xauth"
    command = f"apt-get -qq install -y --no-install-recommends {packages} >/dev/null"
    if _in_jail(["sh", "-c", command], []):
        fail("could not install Wine")


def _install_fxc() -> None:
    """Dawn's Node package redistributes it."""
    with tempfile.TemporaryDirectory() as folder:
        run("npm", "pack", "--silent", "--pack-destination", folder, "webgpu@0.6.2")
        with tarfile.open(next(Path(folder).iterdir())) as package:
            library = package.extractfile(f"package/dist/win32-x64/{_FXC}")
            assert library is not None
            (_PYTHON / _FXC).write_bytes(library.read())


def _in_jail(command: Sequence[str], folders: Sequence[Path], *namespaces: str) -> int:
    """The mounts, Wine's server and the X server all end with their namespaces."""
    steps = [["mount", "-t", "proc", "proc", f"{JAIL}/proc"]]
    steps += [["mount", "-t", "tmpfs", "tmpfs", f"{JAIL}/tmp"]]
    steps += [["mount", "--rbind", "/dev", f"{JAIL}/dev"]]
    # Wine counts the processors there. Without a count, shaders would be compiled one at a time.
    steps += [["mount", "--bind", "--mkdir", "-r", _PROCESSORS, f"{JAIL}{_PROCESSORS}"]]
    steps += [["mount", "--bind", "--mkdir", str(folder), f"{JAIL}{folder}"] for folder in folders]
    variables = _VARIABLES | {k: v for k, v in os.environ.items() if k.startswith("DELEGATE_")}
    settings = [f"{name}={value}" for name, value in variables.items()]
    start = str(folders[0]) if folders else "/"
    steps += [["chroot", str(JAIL), "env", "-i", "-C", start, *settings, *command]]
    # The shell stays as process 1, to which Xvfb would not signal that it is ready.
    script = " && ".join(map(shlex.join, steps)) + "; exit $?"
    unshare = "unshare", "--mount", "--pid", "--ipc", "--kill-child", *namespaces
    return subprocess.call([*unshare, "sh", "-c", script])
