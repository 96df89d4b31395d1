"""The generated page and the two examples, used as a visitor would."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from harness import Dyn, exported, rand
from llm.families import tiny
from playwright.sync_api import expect
from tokenizers import pre_tokenizers

import delegate.llm

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = [
    "Knead the dough, let it rise; it's what they'll DO in 2024 (or 3.14159)!",
    "  two  spaces\t\ttabs\r\n\nand a line \n",
    "Café naïve e\u0301 İstanbul ΟΔΟΣ straße ٣٤ ½ x\u00a0y\u2003z\u0085w\ufeffv\x00u\u200b",
    "日本語のテキスト 한국어 👩‍👩‍👧 «quoted» a—b $5+€6 <a href='#'>",
    "[SEP]constructor __proto__ <|im_start|>user\nhi<|im_end|> " + "a" * 101,
    "",
]
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    opened, errors = browser.chromium.new_page(), []
    opened.on("pageerror", errors.append)
    yield opened
    opened.close()
    assert not errors


@pytest.fixture(scope="module")
def site(browser):
    path = browser.root / "<img src=x onerror=alert(1)>.pte"
    path.write_bytes(exported(lambda x: x * 2 + 1, rand(Dyn(1, 9), 3)))
    return browser.site(path)


def test_the_generated_page(browser, site, page):
    page.goto(browser.address + site.name)
    expect(page.locator("#status")).to_have_text("Done")
    assert page.title() == page.inner_text("h1") == "<img src=x onerror=alert(1)>.pte"
    assert page.eval_on_selector("progress", "bar => bar.position") == 1
    assert "Adapter: " in page.inner_text("#adapter") and " ms" in page.inner_text("#timing")
    assert "float32[9, 3]" in page.inner_text("#outputs")

    page.get_by_label("shape of").fill("1, 3")
    page.get_by_label("values of").fill("1, 2.5, -3")
    page.click("#run")
    expect(page.locator("#outputs")).to_contain_text("3, 6, -5")
    page.get_by_label("shape of").fill("3, 1")
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("must be 3, but it is 1")


@pytest.mark.parametrize(
    "script, message",
    [
        ("delete Navigator.prototype.gpu", "This browser has no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null", "WebGPU is turned off"),
    ],
)
def test_a_browser_without_webgpu_gets_a_plain_message(browser, site, page, script, message):
    page.add_init_script(script)
    page.goto(browser.address + site.name)
    expect(page.locator("#error")).to_contain_text(message)


def test_a_page_that_is_not_served_says_so(site, page):
    page.goto((site / "index.html").as_uri())
    expect(page.locator("#error")).to_contain_text("has to be served")


@pytest.fixture(scope="module")
def build_example(browser):
    shutil.copytree(EXAMPLES, browser.root / "examples", ignore=shutil.ignore_patterns("models"))
    return runpy.run_path(str(browser.root / "examples" / "web" / "build.py"))["main"]


def word_pieces():
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator(TEXTS, 200, 1, 60, show_progress=False)
    return hf.BertTokenizer(vocab=tokenizer.get_vocab())


def byte_pairs():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    special = ["<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator(TEXTS, 400, 1, False, special)
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer)


@pytest.mark.parametrize("make", [word_pieces, byte_pairs])
def test_the_examples_tokenizer(browser, build_example, make):
    tokenizer, texts = make().backend_tokenizer, [*TEXTS, *(text[::-1] for text in TEXTS)]
    script = """async ([definition, texts]) => {
        const { Tokenizer } = await import("./examples/web/tokenizer.js");
        const tokenizer = new Tokenizer(JSON.parse(definition));
        const bytes = (ids) => ids.flatMap((id) => [...tokenizer.bytes(id)]);
        const encoded = texts.map((text) => tokenizer.encode(text));
        return JSON.stringify(encoded.map((ids) => [ids, bytes(ids)]));
    }"""
    ids, spelled = zip(*json.loads(browser.page.evaluate(script, [tokenizer.to_str(), texts])))
    assert list(ids) == [tokenizer.encode(text).ids for text in texts]
    if make is byte_pairs:
        assert [bytes(item).decode() for item in spelled] == texts


@torch.no_grad()
def test_the_search_example(browser, build_example, page, tmp_path):
    tokenizer = word_pieces()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = hf.BertModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    assert build_example(["search", "--model", str(tmp_path)]) == 0

    page.goto(browser.address + "examples/web/search.html")
    expect(page.locator("#status")).to_contain_text("Ready")
    page.get_by_label("Query").press_sequentially("hot dough")
    expect(page.locator("#status")).to_contain_text("“hot dough”")
    shown = page.locator("li span").all_inner_texts()
    scores, sentences = [*map(float, shown[::2])], shown[1::2]
    texts = (tokenizer(text, return_tensors="pt") for text in ["hot dough", *sentences])
    query, *others = (model(**inputs)[0].mean(1) for inputs in texts)
    wanted = torch.cosine_similarity(query, torch.cat(others)).tolist()
    assert scores == pytest.approx(wanted, abs=1e-3) and scores == sorted(scores, reverse=True)


def test_the_generation_example(browser, build_example, page, tmp_path, monkeypatch):
    tokenizer = byte_pairs()
    for part in (tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer):
        part.save_pretrained(tmp_path)
    programs, export_llm = [], build_example.__globals__["export_llm"]

    def keeping(*arguments, **options):
        programs.append(export_llm(*arguments, **options))
        return programs[0]

    monkeypatch.setitem(build_example.__globals__, "export_llm", keeping)
    assert build_example(["generate", "--model", str(tmp_path), "--context", "28"]) == 0

    page.goto(browser.address + "examples/web/generate.html")
    expect(page.locator("#status")).to_contain_text("Ready")
    page.get_by_label("Prompt").fill("hi")
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("Done")
    prompt = tokenizer.encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
    count = int(page.inner_text("#status").split()[1])
    with delegate.llm.load(programs[0]) as llm:
        wanted = list(llm.generate(prompt, count - 1))
    assert count == 29 - len(prompt) > 5
    assert page.text_content("#reply").startswith(tokenizer.decode(wanted).rstrip("\ufffd"))
