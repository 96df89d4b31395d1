"""Headless Chromium on a localhost server, and programs in it that are called with numpy arrays."""

import base64
import contextlib
import functools
import http.server
import io
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import delegate
from delegate.cli import main
from delegate.schema.dtypes import DType

# Without the flag, Chromium on Linux offers no adapter.
FLAGS = ["--enable-unsafe-webgpu"]
BRIDGE = Path(__file__).with_name("bridge.js")
WIDENED = {"float16": "float32", "bfloat16": "float32"}


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(root):
    handler = functools.partial(Handler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def executable():
    """Chromium's path. A missing browser fails the tests, and never skips them."""
    found = os.environ.get("DELEGATE_CHROMIUM") or shutil.which("chromium")
    assert found, "found no Chromium: `apt install chromium`, or set DELEGATE_CHROMIUM to one"
    return found


@contextlib.contextmanager
def browsing(root):
    """A browser that is served the folder `root`."""
    with serving(root) as address, sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable(), args=FLAGS)
        with contextlib.closing(chromium):
            yield Browser(chromium, address, Path(root))


def build(pte, folder, *options):
    """Runs `delegate web`, and raises what it reports."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        code = main(["web", str(pte), "-o", str(folder), *map(str, options)])
    if code:
        raise delegate.DelegateError(log.getvalue().strip())


class Browser:
    def __init__(self, chromium, address, root):
        self.chromium, self.address, self.root = chromium, address, root
        self._names = (f"site{number}" for number in itertools.count())
        (root / "blank.html").write_text("<!doctype html>")
        self.page = chromium.new_page()
        self.page.goto(address + "blank.html")
        self.page.add_script_tag(path=BRIDGE)

    def new_folder(self):
        return self.root / next(self._names)

    def site(self, file, *options):
        """The folder for a .pte file or its bytes."""
        folder = self.new_folder()
        if isinstance(file, bytes):
            content, file = file, folder.with_suffix(".pte")
            file.write_bytes(content)
        build(file, folder, *options)
        return folder

    def load(self, folder, **options):
        """Use the result in a `with`."""
        handle = self.page.evaluate_handle("new Bridge()")
        program = Program(handle)
        program.call("load", f"./{folder.name}/", options)
        return contextlib.closing(program)


class Program:
    def __init__(self, bridge):
        self._bridge = bridge

    def call(self, name, *arguments):
        """The player's errors are raised as the runtime's of the same name."""
        answer = self._bridge.evaluate("(bridge, x) => bridge.answer(...x)", [name, arguments])
        if "error" in answer:
            raise getattr(delegate, answer["error"], RuntimeError)(answer["message"])
        return answer.get("result")

    def script(self, function, argument=None):
        """Evaluates `(program, argument) => ...` in the page."""
        return self._bridge.evaluate(f"(bridge, x) => ({function})(bridge.program, x)", argument)

    def run(self, inputs, method="forward"):
        return [*map(unpacked, self.call("run", [*map(packed, inputs)], method))]

    def reset(self):
        self.call("reset")

    def close(self):
        self.call("close")


def packed(value):
    if hasattr(value, "detach"):
        value = value.detach().numpy()
    if not isinstance(value, np.ndarray):
        return {"integer": str(value)} if type(value) is int else value
    dtype = WIDENED.get(value.dtype.name, value.dtype.name)
    content = base64.b64encode(value.astype(dtype).tobytes()).decode()
    return {"dtype": dtype, "shape": value.shape, "content": content}


def unpacked(value):
    if isinstance(value, list):
        return tuple(map(unpacked, value))
    if not isinstance(value, dict):
        return value
    dtype = value["dtype"]
    flat = np.frombuffer(base64.b64decode(value["content"]), WIDENED.get(dtype, dtype))
    return flat.astype(DType(dtype).numpy).reshape(value["shape"])
