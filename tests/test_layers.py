"""Imports go only in the directions that docs/architecture.md gives."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW_RUNTIME = {"schema", "shaders", "ops", "compiler"}
ALLOWED = {
    "schema": {"schema"},
    "shaders": {"shaders"},
    "ops": {"schema", "ops"},
    "delegate/compiler": BELOW_RUNTIME,
    "delegate/runtime": {*BELOW_RUNTIME, "runtime"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_layer_imports_only_those_below(folder):
    files = list((ROOT / folder).rglob("*.py"))
    used = {name[1] for path in files for name in imports(path) if name[0] == "delegate"}
    assert files and used <= ALLOWED[folder]


@pytest.mark.parametrize("package, only", [("wgpu", "gpu.py"), ("torch", "fallback.py")])
def test_one_runtime_module_imports(package, only):
    files = [path for folder in ALLOWED for path in (ROOT / folder).rglob("*.py")]
    files += [*ROOT.glob("delegate/*.py"), *ROOT.glob("delegate/llm/*.py")]
    assert [p.name for p in files if any(name[0] == package for name in imports(p))] == [only]
