"""`inspect` and `shaders`, and what all commands share."""

import dataclasses
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from harness import exported, rand

import delegate
from delegate.cli import COMMANDS
from delegate.schema.native.writer import write_methods
from delegate.schema.reader import read_methods

ROOT = Path(__file__).parents[2]
UPSTREAM_FILES = ROOT / "tests" / "executorch_files" / "files"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return {value for name, value in self.attributes if name == attribute}


def test_help_and_misuse(command):
    overview = command.text("--help")
    for name in COMMANDS:
        assert name in overview
        assert command.text(name, "--help").startswith(f"usage: delegate {name}")
    assert command.text("--version").startswith("delegate ")
    assert "usage" in command.run(code=2).err
    assert "invalid choice" in command.error("inspekt", code=2)
    assert "see 'delegate inspect --help'" in command.error("inspect", code=2)


def test_inspect_reports_bounds_fusions_and_memory(command, scorer):
    report = command.json("inspect", scorer.pte)
    (method,) = report["methods"]
    assert report["weight_bytes"] == {"float32": 4 * (32 * 40 + 40)}
    rows, width = method["inputs"][0]["shape"]
    assert (method["symbols"][rows], width) == ({"min": 1, "max": 9}, 32)
    assert method["inputs"][2] == {"name": "scale", "kind": "fixed", "value": "2"}
    assert method["outputs"][0]["shape"] == [rows, 40]
    assert method["ops"]["aten.relu.default"] == 1
    assert "aten.relu.default" in method["fusions"][0]["ops"]
    with delegate.load(scorer.pte) as program:
        assert method["working_bytes"] == pytest.approx(
            program._executor("forward").workspace.pool.nbytes, 0.1
        )
    assert "1 to 9" in command.text("inspect", scorer.pte)


def test_inspect_shows_fallbacks_and_branches(command):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.linalg.svdvals(x),))

    with pytest.warns(UserWarning, match="on the host"):
        Path("host.pte").write_bytes(exported(function, rand(3, 3), fallback=True))
    (method,) = command.json("inspect", "host.pte", "--html", "page.html")["methods"]
    assert "svd" in method["fallbacks"][0]["op"]
    assert method["host_calls"] == 2 and "aten.cos.default" in method["ops"]
    page = Page("page.html")
    assert "row host" in page.values("class") and "aten.cos.default" in page.text
    assert set() < {link[1:] for link in page.values("href")} <= page.values("id")


def test_inspect_needs_neither_torch_nor_a_device():
    script = (
        "import runpy, sys; sys.modules.update(torch=None, wgpu=None);"
        "runpy.run_module('delegate', run_name='__main__')"
    )
    arguments = ["inspect", UPSTREAM_FILES / "weights_in_a_data_file.pte", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=ROOT)
    assert json.loads(printed)["weight_bytes"]["float32"] > 0


def test_names_from_a_file_stay_text(command, scorer):
    name = '"><b>bold</b>\x1b[31m\n\u202e{{ 6 * 7 }}'
    spelled = '"><b>bold</b>\\x1b[31m\\n\\u202e{{ 6 * 7 }}'
    method = read_methods(memoryview(scorer.pte.read_bytes()))["forward"]
    method.name, method.inputs[0] = name, dataclasses.replace(method.inputs[0], name=name)
    Path("odd.pte").write_bytes(b"".join(write_methods([method])))
    text = command.text("inspect", "odd.pte", "--html", "page.html")
    assert text.count(spelled) == 2 and all(map(str.isprintable, text.splitlines()))
    page = Page("page.html")
    assert f"method {spelled}" in page.text and f"input {spelled}" in page.values("title")
    assert not page.tags & {"b", "script", "link", "img"}
    assert command.error("run", "odd.pte").isprintable()


def test_damaged_weights_and_missing_files_are_refused(command, scorer):
    content = bytearray(scorer.pte.read_bytes())
    content[content.index(scorer.model.layer.weight.numpy().tobytes()) + 5] ^= 1
    Path("damaged.pte").write_bytes(content)
    for name in ("inspect", "run", "bench", "profile"):
        assert "checksum of the weights" in command.error(name, "damaged.pte")
    assert command.error("inspect", "absent.pte") == "error: absent.pte: No such file or directory"


def texts(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


def test_shaders_are_those_that_run(command, scorer):
    listed = command.json("shaders", scorer.pte, "-o", "wgsl", "--device", 0)["shaders"]
    written = texts("wgsl")
    assert set(written) == {"index.json", *(item["file"] for item in listed)}
    with delegate.load(scorer.pte, device=0) as program:
        program(torch.ones(9, 32), torch.ones(40), 2)
        ran = {
            item.shader.code
            for item in program._executor("forward").workspace.linker._linked.values()
        }
    assert set() < ran <= set(written.values())


def test_shaders_without_a_file_are_every_variant(command):
    listed = command.json("shaders", "-o", "wgsl")["shaders"]
    written = texts("wgsl")
    assert set(written) == {"index.json", *(item["file"] for item in listed)}
    assert len(set(written.values())) == len(written)
    assert {"library", "sort", "normalize/streamed"} <= {item["route"] for item in listed}
    assert any("aten.erfinv.default" in item["ops"] for item in listed)
    assert "need a FILE" in command.error("shaders", "--data", "weights.ptd", "-o", "wgsl")


def test_shaders_replace_their_folder_whole_or_not_at_all(command, scorer, monkeypatch):
    Path("wgsl").mkdir()
    Path("wgsl/0999_stale.wgsl").write_text("old")
    rename = os.rename

    def failing(source, target):
        if Path(source).name == "new":
            raise OSError("the disk is full")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", failing)
        assert "disk is full" in command.error("shaders", scorer.pte, "-o", "wgsl")
    assert texts("wgsl") == {"0999_stale.wgsl": "old"} and os.listdir() == ["wgsl"]

    command.run("shaders", scorer.pte, "-o", "wgsl")
    assert "0999_stale.wgsl" not in texts("wgsl") and os.listdir() == ["wgsl"]
    Path("wgsl/mine.wgsl").write_text("keep")
    before = texts("wgsl")
    assert "holds mine.wgsl" in command.error("shaders", scorer.pte, "-o", "wgsl")
    assert texts("wgsl") == before
    assert "is a file" in command.error("shaders", scorer.pte, "-o", "wgsl/mine.wgsl")
