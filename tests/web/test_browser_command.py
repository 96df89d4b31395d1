"""`delegate web`: what it writes, what it replaces and what it refuses."""

import json
import subprocess
import sys

import pytest
import torch
from harness import exported, rand
from web.chromium import build

import delegate


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pte") / "linear.pte"
    path.write_bytes(exported(torch.nn.Linear(256, 256), rand(512, 256), precision="fp16"))
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_needs_no_torch_and_no_gpu_and_always_writes_the_same(file, tmp_path):
    script = "import sys; sys.modules['torch'] = sys.modules['wgpu'] = None; "
    script += "from delegate.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "web", file, "-o", tmp_path / "a", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    build(file, tmp_path / "b")
    written = contents(tmp_path / "a")
    assert written == contents(tmp_path / "b")
    assert report["files"] == {name: len(content) for name, content in written.items()}
    assert len(written["delegate.js"]) < 30_000 and b"import" not in written["delegate.js"]
    assert {"index.html", "delegate.d.ts"} <= written.keys()


def test_only_the_richer_tier_uses_f16(file, tmp_path):
    build(file, tmp_path / "site")
    written = contents(tmp_path / "site")
    tiers = json.loads(written["delegate.json"])["tiers"]
    assert tiers[-1]["features"] == [] and "shader-f16" in tiers[0]["features"]
    for tier in tiers:
        uses_f16 = b"enable f16;" in written[tier["plan"]["file"]]
        assert uses_f16 == ("shader-f16" in tier["features"])
    weights = sum(len(content) for name, content in written.items() if name.startswith("weights"))
    assert 2 * 256 * 256 <= weights < 4 * 256 * 256, "the tiers share their weights"


def test_it_replaces_only_its_own_work(file, tmp_path):
    site, other = tmp_path / "site", tmp_path / "other.pte"
    other.write_bytes(exported(torch.relu, rand(3)))
    build(file, site)
    build(other, site)
    assert not list(site.glob("weights*"))
    for name in ("notes.txt", "index.html"):
        (site / name).write_text("mine")
        before = contents(site)
        with pytest.raises(delegate.DelegateError, match=f"holds {name}"):
            build(file, site)
        assert contents(site) == before
        (site / name).unlink()
    (site / "delegate.json").write_text("[]")
    with pytest.raises(delegate.DelegateError, match="would be replaced"):
        build(file, site)


@pytest.mark.parametrize(
    "function, message",
    [
        (torch.linalg.svdvals, "svd.* falls back to torch"),
        (lambda x: x.nonzero(), "nonzero.* computed on the GPU"),
        (lambda x: x * x.sum().item(), "item.* computed on the GPU"),
        (
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
            "cond needs a size or a number",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_what_cannot_be_shipped_is_refused_by_name(tmp_path, function, message):
    (tmp_path / "a.pte").write_bytes(exported(function, rand(3, 3), fallback=True))
    with pytest.raises(delegate.DelegateError, match=f"forward: .*{message}"):
        build(tmp_path / "a.pte", tmp_path / "site")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pte"]
