"""Imports go only in the directions that docs/architecture.md gives, and never in a circle."""

import ast
import graphlib
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BESIDE = ("export", "ops", "schema", "shaders")

# Each layer, with those right below it. It may import these and all that they may. A module is in
# the layer with the longest name that starts its own.
LAYERS = {
    "schema": [],
    "schema.binary": ["schema"],
    "schema.building": ["schema.binary"],
    "schema.native": ["schema.building"],
    "schema.executorch": ["schema.native"],
    "schema.reader": ["schema.executorch"],
    "shaders": [],
    "ops.ir": ["schema"],
    "ops.kernels.tuning": ["ops.ir"],
    "ops.kernels": ["ops.kernels.tuning"],
    "ops.kernels.attention": ["ops.kernels"],
    "ops.kernels.matmul": ["ops.kernels"],
    "ops.aten": ["ops.kernels.attention", "ops.kernels.matmul"],
    "ops.executorch": ["ops.aten", "schema.binary"],
    "ops.native": ["ops.executorch"],
    "ops.rewrites": ["ops.native"],
    "ops.vision": ["ops.aten"],
    "ops": ["ops.native", "ops.vision"],
    "compiler.ir": ["ops.ir"],
    "compiler.frontend": ["compiler.ir", "ops"],
    "compiler.passes": ["compiler.ir", "ops.rewrites"],
    "compiler.codegen": ["compiler.ir", "shaders"],
    "compiler": ["compiler.frontend", "compiler.passes", "compiler.codegen"],
    "runtime.threads": [],
    "runtime.backends": ["ops.ir", "runtime.threads"],
    "runtime": ["compiler", "runtime.backends"],
    "": ["runtime", "schema.reader"],  # the package's own modules, such as `program`
    "llm": [""],
    "pipelines": ["llm"],
    "serve": ["llm", "pipelines"],
    "web": [""],
    "selftest": [""],
    "tuning": ["selftest"],
    "export.torch_compat": [""],
    "export.quantization": [""],
    "export.lowering": [""],
    "export.checking": ["selftest"],
    "export.dynamo": [""],
    "export.training": [""],
    "export.gguf": [""],
    "export.llm": ["llm"],
    "export.pipelines": ["pipelines"],
    "export": ["selftest"],
    "cli": ["tuning", "serve", "pipelines", "web", "export.llm", "export"],
    "__main__": ["cli"],
}


def modules():
    """Each module's path, by its name within `delegate`."""
    inside = [
        p for p in (ROOT / "delegate").rglob("*.py") if p.parts[len(ROOT.parts) + 1] not in BESIDE
    ]
    names = {path: path.relative_to(ROOT / "delegate") for path in inside}
    names |= {p: p.relative_to(ROOT) for folder in BESIDE for p in (ROOT / folder).rglob("*.py")}
    dotted = {path: ".".join(name.with_suffix("").parts) for path, name in names.items()}
    return {name.removesuffix("__init__").rstrip("."): path for path, name in dotted.items()}


MODULES = modules()


def imports(module, at_once=False):
    """Each imported name. With `at_once`, not those that a function imports."""
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
    for node in tree.body if at_once else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def longest_prefix(name, known):
    while name not in known:
        name = name.rpartition(".")[0]
    return name


def our_imports(module, at_once=False):
    names = (name.partition(".") for name in imports(module, at_once))
    return {longest_prefix(rest, MODULES) for first, _, rest in names if first == "delegate"}


def reachable(layer):
    found = {layer}.union(*map(reachable, LAYERS[layer]))
    is_exporter = layer.startswith("export")  # whose folders are one layer
    return found | {other for other in LAYERS if is_exporter and other.startswith("export")}


def packages():
    return {name for name, path in MODULES.items() if path.name == "__init__.py"}


def test_every_package_is_a_layer_and_is_installed():
    assert packages() <= LAYERS.keys()
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    assert set(listed["packages"]) == {f"delegate.{name}".rstrip(".") for name in packages()}


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer or "delegate")
def test_a_layer_imports_only_those_below(layer):
    own, allowed = [m for m in MODULES if longest_prefix(m, LAYERS) == layer], reachable(layer)
    used = {(module, other) for module in own for other in our_imports(module)}
    used -= {("", "pipelines")}  # `delegate.pipeline` is imported at its first use
    assert own and [pair for pair in used if longest_prefix(pair[1], LAYERS) not in allowed] == []


def test_no_imports_form_a_cycle():
    """Imports in functions, and those for type checking, count too."""
    graph = {module: our_imports(module) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_command_line_imports_the_exporter_lazily():
    eager = {other for m in MODULES if m.startswith("cli") for other in our_imports(m, True)}
    assert [name for name in eager if name.startswith("export")] == []


@pytest.mark.parametrize(
    "package, only",
    [
        ("wgpu", "runtime.backends.wgpu"),
        ("wgpudawn", "runtime.backends.dawn"),
        ("cffi", "runtime.backends.cffi_types"),
        ("torch", "runtime.fallback"),
    ],
)
def test_one_module_outside_the_exporter_imports(package, only):
    outside = [module for module in MODULES if not module.startswith("export")]
    assert [m for m in outside if any(n.split(".")[0] == package for n in imports(m))] == [only]


def test_only_a_program_writes_its_private_fields():
    def writes(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        targets = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store | ast.Del))
        return [text for text in map(ast.unparse, targets) if "program._" in text.split("[")[0]]

    assert [text for path in MODULES.values() for text in writes(path)] == []
