"""The README and each page of docs/: their code runs, and their links lead somewhere.

A page's Python blocks and `delegate` commands run in order, in one scope, in a folder that holds
the README's model.pte. Hub names are folders there, with tiny random models.
"""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import stand_ins
import torch

from delegate.cli import main
from delegate.ops import OPS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HUB_NAMES = {
    r"sentence-transformers/[\w-]+": stand_ins.save_encoder,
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
import torch
from harness import Dyn, check, rand
from delegate.ops.aten.binary import add, mul
from delegate.ops.ir.registry import OPS, op
from delegate.ops.ir.tensor import Scalar, Tensor
OPS.pop("aten.addcmul.default", None)
""",
    "executorch.md": CALLING,
    "llm.md": "import numpy as np",
    "performance.md": CALLING,
}


def follow(page):
    """Runs the page in the current folder, and returns its Python names."""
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
    for name in [name for name in scope if name.startswith("test_")]:
        scope[name]()
    return scope


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    """Its names, and the file that it saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("readme"))
        return follow(README), Path("model.pte").read_bytes()


@pytest.fixture
def ops_restored():
    before = dict(OPS)
    yield
    OPS.update(before)


def test_the_readme_computes_what_its_model_does(readme):
    scope, _ = readme
    np.testing.assert_allclose(scope["y"], scope["model"](torch.ones(5, 64)).detach(), atol=1e-5)


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_page_s_code_runs(page, readme, tmp_path, monkeypatch, ops_restored):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    Path("model.pte").write_bytes(readme[1])
    follow(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    folders = "benchmarks|examples|export|ops|schema|scripts|shaders|tests"
    for path in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/]+\.(?:py|wgsl)\b", text):
        assert (ROOT / path).exists(), path


def test_the_readme_links_to_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name}" not in README.read_text("utf-8")] == []
