"""`text2text-generation` on a tiny T5, against greedy `generate`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from speech_models import LINES, T5, python_tokenizer, save_text_model, text_reference

import delegate
from delegate import InputError, UnsupportedError
from delegate.cli import main
from delegate.compiler.printer import text_of
from delegate.export import export_pipeline
from delegate.export.pipelines import text2text
from delegate.export.pipelines.encoder_decoder import generation_parts
from delegate.export.pipelines.parts import Options
from delegate.export.position_buckets import tabulate_buckets
from delegate.llm.text import Text

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
LONG = " ".join("the quick brown fox jumps over a lazy dog, or not?".replace(" ", ""))
TEXTS = [LONG, "z", "a b c d e , f"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rules = {"suppress_tokens": [7], "bad_words_ids": [[20, 20]], "min_length": 4, "num_beams": 3}
    return save_text_model(tmp_path_factory.mktemp("t5"), "t5", forced_eos_token_id=1, **rules)


@pytest.fixture(scope="module")
def pipe(folder):
    with delegate.pipeline(export_pipeline(folder)) as pipe:
        yield pipe


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 40, "min_new_tokens": 40, "no_repeat_ngram_size": 2},
        {"max_length": 9, "repetition_penalty": 1.7, "forced_bos_token_id": 9},
        {"max_new_tokens": 8, "truncation": True},
    ],
)
def test_the_answers_are_those_of_greedy_generate(pipe, folder, options):
    expected = [text_reference(folder)(text, **options) for text in TEXTS]
    assert len(set(expected)) > 1, "the text has to matter"
    assert pipe.task == "text2text-generation"
    assert pipe(TEXTS, **options) == expected
    assert pipe(TEXTS[0], **options) == expected[0]


def test_threads_take_turns(pipe):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda text: pipe(text, max_new_tokens=6), TEXTS))
    assert found == pipe(TEXTS, max_new_tokens=6)


def test_sampling_follows_the_seed_and_the_rules(pipe):
    options = {"temperature": 50.0, "min_new_tokens": 15, "max_new_tokens": 16}
    first, again, other = (pipe("z", seed=n, no_repeat_ngram_size=1, **options) for n in (1, 1, 2))
    assert first == again != other
    letters = [letter for letter in first if letter != " "]
    assert len(set(letters)) == len(letters) > 10 and "a" not in letters


def test_no_method_finds_position_buckets_by_a_logarithm(pipe):
    for method in ("forward", "encode", "decode"):
        assert "aten.log." not in text_of(pipe.program._method(method))


def test_the_command_line_answers(pipe, tmp_path, capsys):
    pipe.program.save(path := tmp_path / "t5.pte")
    assert main(["run", str(path), "z", "--option", "max_new_tokens=5"]) == 0
    assert capsys.readouterr().out == pipe("z", max_new_tokens=5).strip() + "\n"


def test_a_token_takes_one_submit_whose_results_stay_on_the_gpu(pipe):
    *reading_positions, stage = pipe.program._executor("decode")._stages
    assert stage.segment.dispatches and not any(x.transfer for x in reading_positions)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (" ", {}, "is empty"),
        ([], {}, "is empty"),
        (["a", 3], {}, "text 1 must be a string"),
        ("a " * 2048, {}, "2049 tokens, and the model takes 2048"),
        ("a", {"num_beams": 4}, "no beam search"),
        ("a", {"max_tokens": 4}, "no option 'max_tokens'"),
        ("a", {"max_new_tokens": 1.5}, "max_new_tokens: expected an integer"),
        ("a", {"repetition_penalty": 0}, "from 1e-6"),
        ("a", {"forced_bos_token_id": 99}, "no token 99"),
        ("a", {"tgt_lang": "fr"}, "not told languages"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused(pipe, given, options, message):
    with pytest.raises(InputError, match=message):
        pipe(given, **options)


def test_a_failure_in_the_encoder_is_raised_and_spoils_no_later_call(pipe, monkeypatch):
    expected = pipe("z", max_new_tokens=3)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="out of range"):
        patch.setattr(pipe._text, "encode", lambda text: [999])
        pipe("z")
    assert pipe("z", max_new_tokens=3) == expected


def test_a_decoder_that_a_cache_does_not_reproduce_is_refused(folder):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].cumsum(1))
    with pytest.raises(UnsupportedError, match="does not reproduce T5ForConditionalGeneration"):
        generation_parts(model, [torch.tensor([[5, 6, 1]])], Options())


@pytest.mark.parametrize("bidirectional", [False, True])
def test_tabulated_buckets_are_the_model_s(bidirectional):
    attention = hf.models.t5.modeling_t5.T5Attention(hf.T5Config(**T5))
    distances = torch.arange(-3000, 3000)
    expected = attention._relative_position_bucket(distances, bidirectional)
    tabulate_buckets(attention)
    assert torch.equal(attention._relative_position_bucket(distances, bidirectional), expected)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("kind", ["Marian", "M2M100", "ByT5"])
def test_a_python_tokenizer_is_rewritten(kind, tmp_path):
    slow = python_tokenizer(kind, tmp_path)
    stored, settings = text2text.stored_tokenizer(slow, slow(list(text2text._SAMPLES)).input_ids)
    text, known, draws = Text.of(stored), settings["known_tokens"], random.Random(0)
    odd = [
        ">>fr<< hello",
        ">>fr<<hello",
        "日本語 ü x",
        "a </s> b",
        "a\nb\t c",
        "  a   b ",
        " ",
        "▁a",
    ]
    for line in [*LINES[:80], *odd]:
        found = [x if x < known else settings["unknown_token"] for x in text.encode(line)]
        assert found == slow.encode(line)
        tokens = draws.choices(range(known), k=8)
        assert text.decode(tokens) == slow.decode(tokens, skip_special_tokens=True)
