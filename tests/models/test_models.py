"""A few whole models; architectures.py and pretrained.py have the rest."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from model_check import check_model
from zoo import ARCHITECTURES

from delegate.export import export


@pytest.mark.parametrize("name", ["bert", "llama", "resnet", "unet"])
def test_architecture_matches(name, tmp_path):
    build, inputs = ARCHITECTURES[name]
    check_model(build(), inputs, tmp_path)


def test_half_precision(tmp_path):
    build, inputs = ARCHITECTURES["vit"]
    check_model(build(), inputs, tmp_path, tolerance=3e-2, precision="fp16")


def test_a_decoder_exports_as_it_is_and_keeps_its_field_names():
    model, ids = ARCHITECTURES["gpt2"][0](), torch.tensor([[5, 6, 7]])
    model.config.use_cache = True
    result = export(model, (ids,), fallback=False)(input_ids=ids.numpy())
    assert model.config.use_cache
    torch.testing.assert_close(torch.tensor(result.logits), model(ids).logits, atol=1e-3, rtol=0)


def test_semantic_search_falls_back_to_its_built_in_model(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "semantic_search.py"
    arguments = ["--model", tmp_path, "red apples", "a blue whale", "two red apples", "rain"]
    output = subprocess.check_output([sys.executable, example, *arguments], text=True)
    assert "built-in model" in output
    assert output.splitlines()[-3].endswith("two red apples")
