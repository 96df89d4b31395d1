# Sourced by the other scripts. `set_up EXTRA` makes .venv, installs the project with that extra,
# and makes sure of a GPU adapter. It leaves the interpreter in $python, and skips what is already
# done. PYTHON names the interpreter to build .venv from.

root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
base_python=${PYTHON:-python3}
tested_torch=torch==2.13.0

say() { echo "setup: $*" >&2; }
fail() { say "$*"; exit 1; }

install_system_packages() {
    command -v apt-get >/dev/null || fail "install your system's equivalent of: $*"
    sudo=
    if [ "$(id -u)" != 0 ]; then
        command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install $*"
        sudo=sudo
    fi
    $sudo apt-get update -qq || say "apt-get update failed; using the package lists at hand"
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" \
        >/dev/null || fail "could not install $*; as root, run: apt-get install $*"
}

# Prints the folder that holds this interpreter's torch, and fails if that is missing or too old.
torch_folder() {
    "$1" - <<'PYTHON' 2>/dev/null
from importlib.metadata import distribution

torch = distribution("torch")
assert [int(part) for part in torch.version.split(".")[:2]] >= [2, 11]
print(torch.locate_file(""))
PYTHON
}

make_environment() {
    "$python" -m pip --version >/dev/null 2>&1 && return
    "$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "Python 3.11 or newer is needed; set PYTHON to one"
    if ! "$base_python" -c 'import ensurepip, venv' 2>/dev/null; then
        say "this Python cannot make virtual environments; installing its venv package"
        install_system_packages \
            "$("$base_python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    fi
    say "making a virtual environment in .venv"
    "$base_python" -m venv --clear "$root/.venv"
    if folder=$(torch_folder "$base_python"); then
        say "using the torch in $folder"
        site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        echo "$folder" >"$site/installed-torch.pth"
    fi
}

install_packages() {
    extra=$1
    stamp=$root/.venv/installed-$extra
    wanted="$root $(cksum <"$root/pyproject.toml")"
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    set -- --editable "$root[$extra]"
    torch_folder "$python" >/dev/null || set -- "$@" "$tested_torch"
    say "installing packages, which takes a few minutes the first time"
    "$python" -m pip install --quiet --disable-pip-version-check "$@"
    echo "$wanted" >"$stamp"
}

has_adapter() {
    "$python" - <<'PYTHON' 2>/dev/null
import wgpu

backends = {adapter.info["backend_type"] for adapter in wgpu.gpu.enumerate_adapters_sync()}
assert backends - {"OpenGL", "OpenGLES"}
PYTHON
}

find_adapter() {
    has_adapter && return
    say "found no GPU adapter; installing Mesa's software Vulkan driver, which is correct but slow"
    install_system_packages mesa-vulkan-drivers libvulkan1
    has_adapter || fail "there is still no adapter; check that VK_ICD_FILENAMES does not hide it"
}

# Without it only the browser's tests fail, so this does not stop the script.
find_chromium() {
    command -v "${DELEGATE_CHROMIUM:-chromium}" >/dev/null && return
    say "installing Chromium, for the browser's tests"
    (install_system_packages chromium) || say "or set DELEGATE_CHROMIUM to a Chrome's path"
}

set_up() {
    make_environment
    install_packages "$1"
    find_adapter
}
