"""Whole models in Chromium, against PyTorch."""

import numpy as np
import pytest
import torch
import transformers as hf
from formats.damage import EXECUTORCH_FILES
from harness import Dyn, exported, rand
from llm.families import CALLS, CONTEXT, VOCABULARY, tiny
from models.model_check import assert_close, padded_text
from run_corpus import read_cases
from torch import nn
from web.corpus_in_browser import run_case_in

import delegate
from delegate.export import export_llm

CASES = {case["name"]: case for case in read_cases(EXECUTORCH_FILES)}


@torch.no_grad()
def test_a_cnn(browser):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 24, 1), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)),
    )
    model(torch.randn(4, 3, 9, 9))  # gives the batch norm statistics
    content = exported(model.eval(), rand(Dyn(1, 4), 3, 33, 29))
    with browser.load(browser.site(content)) as program:
        for batch in (4, 1):
            images = torch.randn(batch, 3, 33, 29)
            assert_close(*program.run([images]), model(images), 1e-3)


@torch.no_grad()
def test_a_transformer_at_several_shapes(browser):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=90, num_hidden_layers=2, initializer_range=0.2, **sizes)
    model = hf.BertModel(config).eval()
    ids = rand(Dyn(1, 4), Dyn(1, 70), dtype=torch.int64, low=0, high=2)
    with browser.load(browser.site(exported(model, ids, ids))) as program:
        for shape in [(2, 9), (4, 70), (1, 1), (2, 9)]:
            inputs = list(padded_text(*shape).values())
            for found, wanted in zip(program.run(inputs), model(*inputs).values(), strict=True):
                assert_close(found, wanted, 1e-3)


@torch.no_grad()
def test_a_recurrent_layer_at_several_lengths(browser):
    model = nn.GRU(5, 8, bidirectional=True).eval()
    with browser.load(browser.site(exported(model, rand(Dyn(1, 50), 2, 5)))) as program:
        for length in (50, 1, 7):
            x = torch.randn(length, 2, 5)
            for found, wanted in zip(program.run([x]), model(x), strict=True):
                assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-3), ("fp16", 3e-2)])
@torch.no_grad()
def test_a_4_bit_llama_through_prefill_and_decode(browser, tmp_path, precision, tolerance):
    model = tiny("llama")
    for weight in model.parameters():
        if weight.dim() == 2:  # values that int4 holds exactly
            weight.data = torch.randint_like(weight, -7, 8) / 32
            weight.data[:, ::32] = -8 / 32
    export_llm(model, CONTEXT, "int4", precision).save(tmp_path / "llama.pte")
    tokens = torch.randint(VOCABULARY, (1, CONTEXT))
    logits = model(tokens).logits
    with browser.load(browser.site(tmp_path / "llama.pte")) as program:
        for start, count in CALLS:
            (found,) = program.run([tokens[:, start : start + count], np.array([start])])
            assert_close(found, logits[:, start + count - 1], tolerance)
        with pytest.raises(delegate.InputError, match="within the context"):
            program.run([tokens[:, :2], np.array([CONTEXT - 1])])
        assert program.run([], "get_max_context_len") == [CONTEXT]


@pytest.mark.parametrize(
    "name",
    [
        "buffer_shared_by_methods",
        "cached_attention",
        "integer_input",
        "mutated_input",
        "weights_in_a_data_file",
    ],
)
def test_a_file_of_executorchs(browser, name):
    run_case_in(browser, EXECUTORCH_FILES, CASES[name])
