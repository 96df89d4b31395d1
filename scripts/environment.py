"""Makes `.venv`, installs the project there, and makes sure of a GPU adapter.

Each step is skipped if it is already done. PYTHON names the interpreter to build `.venv` from.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
BASE_PYTHON = os.environ.get("PYTHON") or sys.executable
_TESTED_TORCH = "torch==2.13.0"
_FIND_TORCH = """
from importlib.metadata import distribution
torch = distribution("torch")
assert [int(part) for part in torch.version.split(".")[:2]] >= [2, 11]
print(torch.locate_file(""))
"""
_FIND_ADAPTER = """
import wgpu
backends = {adapter.info["backend_type"] for adapter in wgpu.gpu.enumerate_adapters_sync()}
assert backends - {"OpenGL", "OpenGLES"}
"""


def say(message: str) -> None:
    print(f"setup: {message}", file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    sys.exit(f"setup: {message}")


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command: str | Path) -> None:
    """Ends this script, with the command's exit code, if the command fails."""
    try:
        code = subprocess.call(command)
    except KeyboardInterrupt:
        code = 130
    if code:
        sys.exit(code)


def answer(python: str | Path, code: str) -> str | None:
    """What `code` prints, or None if it fails."""
    try:
        done = subprocess.run([python, "-Xutf8", "-c", code], capture_output=True, encoding="utf-8")
    except OSError:
        return None
    return None if done.returncode else done.stdout.strip()


def set_up(extra: str) -> Path:
    """Returns the interpreter."""
    python = python_in(VENV)
    if answer(python, "import pip") is None:
        _make_environment(python)
    _install_packages(python, extra)
    find_adapter(python)
    return python


def find_adapter(python: Path) -> None:
    if answer(python, _FIND_ADAPTER) is not None:
        return
    if sys.platform != "linux":
        fail("found no GPU adapter; install the current driver from your GPU's maker")
    say("found no GPU adapter; installing Mesa's software Vulkan driver, which is correct but slow")
    install_system_packages("mesa-vulkan-drivers", "libvulkan1")
    if answer(python, _FIND_ADAPTER) is None:
        fail("there is still no adapter; check that VK_ICD_FILENAMES does not hide it")


def run_tests(arguments: list[str]) -> None:
    python = set_up("dev")
    _find_chromium()
    os.chdir(ROOT)
    os.environ["OMP_NUM_THREADS"] = "1"
    # Each worker holds torch and a device, so many would cost more memory than they save time.
    workers = min(os.cpu_count() or 1, 8)
    # Neighbouring tests stay on one worker, and so share their exports.
    run(python, "-m", "pytest", f"-n{workers}", "--dist=worksteal", *arguments)


def install_system_packages(*names: str) -> None:
    listed = " ".join(names)
    if not shutil.which("apt-get"):
        fail(f"install your system's equivalent of: {listed}")
    sudo = ["sudo"] if os.geteuid() else []
    if sudo and not shutil.which("sudo"):
        fail(f"there is no sudo; as root, run: apt-get install {listed}")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if subprocess.call([*apt, "update"]):
        say("apt-get update failed; using the package lists at hand")
    install = [*apt, "install", "-y", "--no-install-recommends", *names]
    if subprocess.call(install, stdout=subprocess.DEVNULL):
        fail(f"could not install {listed}; as root, run: apt-get install {listed}")


def _make_environment(python: Path) -> None:
    minor = answer(BASE_PYTHON, "import sys; print(sys.version_info.minor)")
    if int(minor or 0) < 11:
        fail("Python 3.11 or newer is needed; set PYTHON to one")
    if answer(BASE_PYTHON, "import ensurepip, venv") is None:
        say("this Python cannot make virtual environments; installing its venv package")
        install_system_packages(f"python3.{minor}-venv")
    say("making a virtual environment in .venv")
    run(BASE_PYTHON, "-m", "venv", "--clear", VENV)
    if folder := answer(BASE_PYTHON, _FIND_TORCH):
        say(f"using the torch in {folder}")
        site = answer(python, "import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(f"{site}/installed-torch.pth").write_text(f"{folder}\n", encoding="utf-8")


def _install_packages(python: Path, extra: str) -> None:
    stamp = VENV / f"installed-{extra}"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_bytes() == wanted.encode():
        return
    torch = [] if answer(python, _FIND_TORCH) else [_TESTED_TORCH]
    say("installing packages, which takes a few minutes the first time")
    pip = python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    run(*pip, "--editable", f"{ROOT}[{extra}]", *torch)
    stamp.write_bytes(wanted.encode())


def _find_chromium() -> None:
    """Without it only the browser's tests fail, so its lack does not end the script."""
    if not shutil.which(os.environ.get("DELEGATE_CHROMIUM") or "chromium"):
        say("installing Chromium, for the browser's tests")
        try:
            install_system_packages("chromium")
        except SystemExit as failure:
            print(f"{failure}, or set DELEGATE_CHROMIUM to a Chrome's path", file=sys.stderr)
