"""Pretrained models, which are downloaded: `scripts/test tests/pipelines/pretrained_tasks.py`.

Each is exported by the command line, and runs in a process that cannot import torch.
"""

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from references import LONG_TEXT, TEXTS, compare, picture
from sklearn.datasets import load_sample_image

from delegate.cli import main
from delegate.pipelines.tasks import PIPELINES

WITHOUT_TORCH = """
import pickle, sys
sys.modules.update(torch=None, transformers=None)
import delegate
inputs, options = pickle.load(sys.stdin.buffer)
pickle.dump(delegate.pipeline(sys.argv[1])(inputs, **options), sys.stdout.buffer)
"""
PAIRS = [("Where is the cat?", text) for text in TEXTS]
SHORE = Image.fromarray(load_sample_image("china.jpg")[250:340])  # a strip, for less work
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("sentence-embedding", [*TEXTS, LONG_TEXT], {}),
    "intfloat/e5-small-v2": ("sentence-embedding", TEXTS, {"prompt": "query: "}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("text-ranking", PAIRS, {}),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "text-classification",
        TEXTS,
        {},
    ),
    "microsoft/resnet-50": ("image-classification", picture(480, 640), {}),
    "google/vit-base-patch16-224": ("image-classification", picture(333, 250), {}),
    "timm/resnet18.a1_in1k": ("image-classification", picture(302, 237), {}),
    "facebook/detr-resnet-50": ("object-detection", SHORE, {"threshold": 0}),
}


class Elsewhere:
    """A pipeline in a process of its own."""

    def __init__(self, path, task):
        self.path, self.task = path, task
        self.takes = next(kind.takes for kind in PIPELINES if kind.task == task)

    def __call__(self, inputs, **options):
        command = [sys.executable, "-c", WITHOUT_TORCH, self.path]
        given, root = pickle.dumps((inputs, options)), Path(__file__).parents[2]
        env = os.environ | {"GALLIVM_PERF": ""}  # here, running takes longer than compiling
        return pickle.loads(subprocess.check_output(command, input=given, cwd=root, env=env))


@pytest.mark.parametrize("name", MODELS)
def test_results_equal_the_reference_library_s(name, tmp_path, capsys):
    if name.startswith(("facebook/detr", "timm/")) and not importlib.util.find_spec("timm"):
        pytest.fail("transformers needs timm to load this checkpoint: pip install timm")
    task, inputs, options = MODELS[name]
    assert main(["export", name, "-o", str(tmp_path / "model.pte"), "--no-fallback"]) == 0
    assert f"Task: {task}" in capsys.readouterr().out
    compare(Elsewhere(tmp_path / "model.pte", task), name, inputs, **options)
