"""The examples, on their built-in random models, print what PyTorch computes."""

import io
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stand_ins
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import delegate.llm
from delegate.export import export

ROOT = Path(__file__).parents[1]


def example(name):
    path = ROOT / "examples" / f"{name}.py"
    # It becomes the module's `__file__`, which `inspect` expects to be a string.
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_classify_image(tmp_path, capsys):
    classify, path = example("classify_image"), tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8)).save(path)
    classify.main([str(path), "--random"])

    folder = classify.save_random_model(str(tmp_path))
    reference = transformers.pipeline("image-classification", folder, device="cpu")
    reference.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    best = reference(str(path), top_k=3)
    shares, labels = zip(*map(str.split, capsys.readouterr().out.splitlines()[1:]))
    assert list(labels) == [item["label"] for item in best]
    expected = [item["score"] for item in best]
    assert [float(x[:-1]) / 100 for x in shares] == pytest.approx(expected, abs=1e-3)


def test_semantic_search(tmp_path, capsys):
    search, sentences = example("semantic_search"), ["a late train", "bread is baked", "goal"]
    search.main(["baking bread", *sentences, "--model", str(tmp_path)])  # holds no model

    model = SentenceTransformer(search.save_spelling_model(str(tmp_path)), device="cpu")
    expected = model.similarity(model.encode("baking bread"), model.encode(sentences))[0]
    expected = expected.sort(descending=True)
    lines = capsys.readouterr().out.splitlines()[-3:]
    scores, ranked = zip(*(line.split(maxsplit=1) for line in lines))
    assert list(ranked) == [sentences[index] for index in expected.indices]
    assert ranked[0] == "bread is baked"
    assert list(map(float, scores)) == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_chat(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nSo?\n"))
    stand_ins.save_chat_model("tiny")
    example("chat").main(["--model", "tiny", "--max-new-tokens", "6"])

    history, expected = [], ""
    with delegate.llm.load("tiny.pte") as llm:
        for message in ("Hi", "So?"):
            history.append({"role": "user", "content": message})
            reply = "".join(llm.chat(history, max_new_tokens=6))
            history.append({"role": "assistant", "content": reply})
            expected += f"> {reply}\n"
    assert all(turn["content"] for turn in history)
    assert capsys.readouterr().out.endswith(f"conversation.\n{expected}> ")


def test_batch_inference_on_a_local_ray_cluster(tmp_path):
    """The model also counts its calls, which shows that each worker keeps one program."""

    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), self.calls.add_(1).expand(x.shape[0]).clone()

    model, x = Counting(8, 3).eval(), torch.randn(200, 8)
    model.register_buffer("calls", torch.zeros(()))
    export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).save(tmp_path / "model.pte")
    pq.write_table(pa.table({"id": range(200), "x": x.tolist()}), tmp_path / "rows.parquet")
    arguments = ["model.pte", "rows.parquet", "results", "--columns", "x", "--batch-size", "30"]
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "batch_inference.py", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]

    results = pq.read_table(tmp_path / "results").sort_by("id").to_pydict()
    assert results["id"] == list(range(200))
    np.testing.assert_allclose(results["output_0"], model(x)[0].detach(), atol=1e-5)
    assert max(results["output_1"]) >= 4, "7 batches or more went to 2 programs"
