"""The tasks on text, against sentence-transformers and transformers."""

import io
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stand_ins
import torch
import transformers as hf
from references import LONG_TEXT, PAIRS, TEXTS, assert_close, compare
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import delegate
from delegate.cli import main
from delegate.export import export_pipeline
from delegate.export.pipelines.sentence_stack import saved_stack
from delegate.export.pretrained import Pretrained


def saved_and_exported(factory, save):
    torch.manual_seed(0)
    folder = factory.mktemp("model")
    save(folder)
    export_pipeline(folder, fallback=False).save(folder / "model.pte")
    return delegate.pipeline(folder / "model.pte"), folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """It has every module and every pooling mode."""

    def save(folder):
        stand_ins.save_embedder(folder / "base")
        stack = [
            modules.Transformer(str(folder / "base"), max_seq_length=48),
            modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False),
            modules.LayerNorm(192),
            modules.Dropout(),
            modules.Dense(192, 24, use_residual=True),
            modules.Normalize(),
        ]
        prompts = {"query": "Q: ", "passage": "text: "}
        model = SentenceTransformer(
            modules=stack, prompts=prompts, default_prompt_name="passage", device="cpu"
        )
        model.save(str(folder), create_model_card=False)

    return saved_and_exported(tmp_path_factory, save)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = dict(enumerate(["bad", "fair", "good"]))
    return saved_and_exported(
        tmp_path_factory, lambda folder: stand_ins.save_text_classifier(folder, id2label=labels)
    )


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return saved_and_exported(
        tmp_path_factory, lambda folder: stand_ins.save_text_classifier(folder, num_labels=1)
    )


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ([*TEXTS, LONG_TEXT, ""], {}),
        (TEXTS[0], {"prompt_name": "query"}),
        (TEXTS, {"prompt": ""}),
        (TEXTS, {"prompt_name": "document", "truncate_dim": 9, "normalize_embeddings": True}),
    ],
)
def test_embeddings_follow_the_model_s_modules_and_prompts(embedder, inputs, options):
    assert embedder[0].task == "sentence-embedding"
    compare(*embedder, inputs, **options)


def test_a_long_list_keeps_its_order_and_counts_its_tokens(embedder, capsys):
    pipe, folder = embedder
    draw = random.Random(0)
    texts = ["".join(draw.choices("abc de", k=draw.randrange(60))) for _ in range(400)]
    model = SentenceTransformer(str(folder), device="cpu")
    vectors, tokens = pipe.embed(iter(texts), batch_size=100, show_progress_bar=True)
    assert_close(vectors, model.encode(texts))
    assert tokens == model.preprocess(texts, "text: ")["attention_mask"].sum()
    assert "/400" in capsys.readouterr().err
    with ThreadPoolExecutor(3) as threads:
        assert_close(list(threads.map(pipe, texts[:9])), vectors[:9])


def test_forward_stays_and_shares_the_weights(embedder):
    pipe, folder = embedder
    ids = torch.randint(99, (1, 5))
    found = pipe.program(input_ids=ids, attention_mask=ids >= 0, token_type_ids=ids % 2)
    expected = hf.AutoModel.from_pretrained(folder)(ids, token_type_ids=ids % 2)
    assert_close(found.last_hidden_state, expected.last_hidden_state.detach())
    weights = sum(path.stat().st_size for path in folder.glob("[0-9]*/*.safetensors"))
    weights += (folder / "model.safetensors").stat().st_size
    assert (folder / "model.pte").stat().st_size < 1.8 * weights


@pytest.mark.parametrize("inputs", [PAIRS, PAIRS[0]], ids=["list", "one"])
def test_pairs_are_scored(ranker, inputs):
    assert ranker[0].task == "text-ranking"
    compare(*ranker, inputs)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (TEXTS, {}),
        (TEXTS[0], {}),
        (TEXTS[0], {"top_k": 2}),
        (TEXTS, {"top_k": None, "function_to_apply": "sigmoid"}),
        ({"text": "One.", "text_pair": "Two."}, {}),
        ([LONG_TEXT, ""], {"truncation": True}),
    ],
)
def test_texts_are_classified(classifier, inputs, options):
    pipe, folder = classifier
    stand_ins.word_pieces(model_max_length=64).save_pretrained(folder)
    compare(pipe, folder, inputs, **options)


@pytest.mark.parametrize(
    ("task", "inputs", "options", "message"),
    [
        ("embedder", [], {}, "the list is empty"),
        ("embedder", None, {}, "expected a text"),
        ("embedder", ["a", b"b"], {}, "text 1 must be a string"),
        ("embedder", "\ud800", {}, "not valid Unicode"),
        pytest.param("embedder", "a" * 10_000_001, {}, "the limit is", id="huge"),
        ("embedder", "a", {"prompt_name": "absent"}, "prompt_name: expected one of"),
        ("embedder", "a", {"truncate_dim": 25}, "from 1 to 24"),
        ("embedder", "a", {"batch_size": 0}, "batch_size"),
        ("ranker", ["a", "b", "c"], {}, r"expected \(query, text\)"),
        ("classifier", ["a", LONG_TEXT], {}, "text 1 is longer than the model's 64 tokens"),
        ("classifier", "a", {"function_to_apply": "relu"}, "function_to_apply"),
    ],
)
def test_bad_input(request, task, inputs, options, message):
    with pytest.raises(delegate.InputError, match=message):
        request.getfixturevalue(task)[0](inputs, **options)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", ("normalize.Normalize", "lstm.LSTM"), "the module LSTM"),
        ("modules.json", ('"sentence_transformers.', '"custom.'), "own code"),
        ("1_Pooling/config.json", ('"max"', '"median"'), "median"),
        ("4_Dense/config.json", ("torch.nn.modules.activation.Tanh", "os.abort"), "os.abort"),
        ("sentence_bert_config.json", ("{", '{"model_args": {"a": 1},'), "model_args"),
    ],
)
def test_what_is_lacking_is_named(embedder, tmp_path, file, change, message):
    path = shutil.copytree(embedder[1], tmp_path / "model") / file
    path.write_text(path.read_text().replace(*change, 1))
    with pytest.raises(delegate.UnsupportedError, match=message):
        saved_stack(Pretrained(str(tmp_path / "model")), "sentence_embedding")


def test_a_task_that_is_lacking_leaves_forward():
    model = hf.BertForTokenClassification(hf.BertConfig(**stand_ins.SIZES))
    with pytest.warns(UserWarning, match="no supported task fits BertForTokenClassification"):
        program = export_pipeline(model)
    assert program.methods == ["forward"] and model.training
    with pytest.raises(delegate.UnsupportedError, match="has no task"):
        delegate.pipeline(program)
    with pytest.raises(delegate.InputError, match="task: expected"):
        export_pipeline(model, "summarization")


def test_a_damaged_file_of_the_task_leaves_forward(tmp_path):
    stand_ins.save_embedder(tmp_path)
    (tmp_path / "1_Pooling" / "config.json").unlink()
    with pytest.warns(UserWarning, match="only `forward`.* lacks 1_Pooling/config.json"):
        assert export_pipeline(tmp_path).methods == ["forward"]


def test_the_command_line_answers(embedder, classifier, ranker, tmp_path, capsys, monkeypatch):
    def run(model, *arguments, command="run", code=0):
        assert main([command, str(model[1] / "model.pte"), *arguments]) == code
        return "".join(capsys.readouterr())

    (best,) = classifier[0]("x=1 is fine")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfx=1 is fine\r\n")))
    for text in ("x=1 is fine", "-"):
        assert run(classifier, text).split() == [f"{best['score']:.4f}", best["label"]]
    scores = json.loads(run(ranker, "q", "a", "b", "--json"))["results"]
    assert_close(np.float32(scores), ranker[0]([("q", "a"), ("q", "b")]))
    assert "float32[24]" in run(embedder, "hello", "42", "-o", str(tmp_path / "vectors.npy"))
    assert_close(np.load(tmp_path / "vectors.npy"), embedder[0](["hello", "42"]))
    options = "--option", "prompt_name=query", "--option", "truncate_dim=5"
    (vector,) = json.loads(run(embedder, "hello", *options, "--json"))["results"]
    assert_close(np.float32(vector), embedder[0]("hello", prompt_name="query")[:5])
    assert "longer than" in run(classifier, LONG_TEXT, "--option", "truncation=False", code=1)
    assert "'top_k'" in run(embedder, "hello", "--option", "top_k=2", code=1)
    assert "input 1 is empty" in run(embedder, " ", code=1)
    assert "give a query" in run(ranker, "alone", code=1)

    ids = str(tmp_path / "ids.npy")
    np.save(ids, np.ones((1, 3), np.int64))
    assert "last_hidden_state" in run(embedder, ids, f"attention_mask={ids}", ids)
    forward = json.loads(run(embedder, "--json", command="inspect"))["methods"][0]
    assert [x["shape"] for x in forward["inputs"]] == [[*forward["symbols"]]] * 3
