"""The README and each page of docs/: their code runs, and their links lead somewhere.

A page's Python blocks and `delegate` commands run in order, in one scope, in a folder that holds
the README's model.pte. Hub names are folders there, with tiny random models.
"""

import io
import json
import re
import shlex
from pathlib import Path

import jinja2
import numpy as np
import pytest
import stand_ins
import torch

from delegate.cli import main
from delegate.compiler import pipeline
from delegate.compiler.codegen.listing import of_plans
from delegate.compiler.printer import text_of
from delegate.compiler.variants import _traced
from delegate.loading import read_program
from delegate.ops import OPS
from delegate.ops.ir.caps import Caps, Cost
from delegate.ops.kernels.tuning.costs import reference
from delegate.runtime.devices import open_device
from delegate.selftest.cases import Layer
from delegate.shaders import render

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
ARCHITECTURE, EXTENDING = ROOT / "docs" / "architecture.md", ROOT / "docs" / "extending.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HUB_NAMES = {
    r"sentence-transformers/[\w-]+": stand_ins.save_embedder,
    r"HuggingFaceTB/[\w.-]+": stand_ins.save_chat_model,
}
# What a page's fragments take for granted.
CALLING = """
import numpy as np, delegate
x = np.ones((5, 64), np.float32)
program, inputs = delegate.load("model.pte"), [x]
"""
GIVEN = {
    "adding-an-op.md": """
from delegate.ops import OPS
OPS.pop("aten.addcmul.default", None)
""",
    "extending.md": """
import torch
from compiler.test_passes import count, texts
from harness import Dyn, check, rand
from delegate.compiler.variants import F32, _call, _input
""",
    "executorch.md": CALLING,
    "llm.md": "import numpy as np",
    "performance.md": CALLING,
}


def follow(page, install=None):
    """Runs the page in the current folder, and returns its Python names.

    `install` gets those names before the page's own tests run.
    """
    blocks, scope = BLOCK.findall(page.read_text("utf-8")), {"__name__": "__main__"}
    for pattern, save in HUB_NAMES.items():
        for name in {name for _, code in blocks for name in re.findall(pattern, code)}:
            save(name)
    exec(GIVEN.get(page.name, ""), scope)
    for language, code in blocks:
        if language == "python":
            exec(compile(code, f"<{page.name}>", "exec"), scope)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("delegate "):
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
    if install:
        install(scope)
    for name in [name for name in scope if name.startswith("test_")]:
        scope[name]()
    return scope


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    """The README's Python names after it has run, and the file that it saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("readme"))
        return follow(README), Path("model.pte").read_bytes()


@pytest.fixture
def ops_restored():
    before = dict(OPS)
    yield
    OPS.clear()
    OPS.update(before)


def test_the_readme_computes_what_its_model_does(readme):
    scope, _ = readme
    np.testing.assert_allclose(scope["y"], scope["model"](torch.ones(5, 64)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if p != EXTENDING], ids=lambda page: page.name
)
def test_a_page_s_code_runs(page, readme, tmp_path, monkeypatch, ops_restored):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    Path("model.pte").write_bytes(readme[1])
    follow(page)


def test_the_rule_and_the_kernel_of_the_guide_work(monkeypatch, ops_restored):
    """The page's edits of `shaders/`, reference.json and `PASSES` are made in memory."""
    blocks = dict(BLOCK.findall(EXTENDING.read_text("utf-8")))
    loaders = [jinja2.DictLoader({"row_dot.wgsl": blocks["jinja"]}), render._environment.loader]
    monkeypatch.setattr(render._environment, "loader", jinja2.ChoiceLoader(loaders))
    for route, numbers in json.loads(f"{{{blocks['json']}}}").items():
        monkeypatch.setitem(reference().kernels, route, Cost(*numbers))

    def install(scope):
        simplify = pipeline._rules("simplify", scope["cancel_negations"])
        passes = [simplify if each.name == "simplify" else each for each in pipeline.PASSES]
        monkeypatch.setattr(pipeline, "PASSES", passes)

    scope = follow(EXTENDING, install)
    plan = pipeline.make_plan(_traced(scope["_row_dots"], False), Caps(), {})
    assert "row_dot" in {variant.template for variant in of_plans([plan], Caps())}
    assert (
        Layer(scope["row_dots"], False, (4, 64)).check("row_dot/32").outcome(open_device()).passed
    )


def test_the_dumps_in_the_architecture_are_what_the_compiler_prints(tmp_path, monkeypatch):
    """A block's language names its stage. The route is forced, as tuning may change the choice."""
    monkeypatch.chdir(tmp_path)
    follow(ARCHITECTURE)
    shown = dict(BLOCK.findall(ARCHITECTURE.read_text("utf-8")))
    caps = Caps(forced_routes=frozenset(re.findall(r"dispatch (\S+),", shown["lower"])))
    trace = read_program("small.pte")._traces["forward"]
    printed = {name: text_of(form) for name, form in pipeline.stages(trace, caps, {})}
    printed["aten"] = text_of(trace.method)
    for stage in shown.keys() - {"", "python", "sh", "wgsl"}:
        assert shown[stage] == printed[stage], stage
    shaders = of_plans([pipeline.make_plan(trace, caps, {})], caps)
    assert shown["wgsl"] in shaders[-1].shader.code


def test_the_architecture_lists_the_passes_in_order():
    section = ARCHITECTURE.read_text("utf-8").split("\n## Passes\n")[1].split("\n## ")[0]
    listed = re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)
    assert listed == [each.name for each in pipeline.PASSES]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    folders = "benchmarks|delegate|examples|export|ops|schema|scripts|shaders|tests"
    for path in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/]+\.(?:py|wgsl)\b", text):
        assert (ROOT / path).exists(), path


def test_the_readme_links_to_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name}" not in README.read_text("utf-8")] == []
