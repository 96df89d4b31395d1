"""Imports go only in the directions that docs/architecture.md gives."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMPILER = {"schema", "shaders", "ops", "compiler"}
RUNTIME = {*COMPILER, "runtime"}
PUBLIC = {*RUNTIME, "delegate"}  # "delegate": the package's own modules, such as `program`
ALLOWED = {
    "schema": {"schema"},
    "shaders": {"shaders"},
    "ops": {"schema", "ops"},
    "compiler": COMPILER,
    "runtime": RUNTIME,
    "delegate": PUBLIC,
    "llm": {*PUBLIC, "llm"},
    "web": {*PUBLIC, "web"},
    "export": {*PUBLIC, "llm", "export"},
    "cli": {*PUBLIC, "llm", "web", "export", "cli"},
}


def files(layer):
    if layer == "delegate":
        return [path for path in ROOT.glob("delegate/*.py") if path.name != "__main__.py"]
    folder = ROOT / layer if (ROOT / layer).is_dir() else ROOT / "delegate" / layer
    return list(folder.rglob("*.py"))


def imports(path, at_once=False):
    """Each imported name, in parts. With `at_once`, not those that a function imports."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in tree.body if at_once else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layers_used(path, at_once=False):
    inside = (name[1:2] or [""] for name in imports(path, at_once) if name[0] == "delegate")
    return {part if part in ALLOWED else "delegate" for (part,) in inside}


def test_every_package_is_a_layer():
    packages = {path.parent.name for path in ROOT.glob("delegate/*/__init__.py")}
    assert packages <= ALLOWED.keys()


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_those_below(layer):
    above = {path.name: layers_used(path) - ALLOWED[layer] for path in files(layer)}
    assert above and {name: used for name, used in above.items() if used} == {}


def test_the_command_line_imports_the_exporter_lazily():
    assert [path.name for path in files("cli") if "export" in layers_used(path, True)] == []


@pytest.mark.parametrize("package, only", [("wgpu", "wgpu.py"), ("torch", "fallback.py")])
def test_one_module_outside_the_exporter_imports(package, only):
    paths = [path for layer in ALLOWED.keys() - {"export"} for path in files(layer)]
    assert [p.name for p in paths if any(name[0] == package for name in imports(p))] == [only]
