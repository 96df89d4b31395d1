"""One tiny model, exported from a folder with its tokenizer. `families.py` checks the others."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from families import CONTEXT, LONG_CALLS, LONG_CONTEXT, check_logits, greedy, on_the_grid, tiny
from harness import dispatches, load
from test_text import byte_tokenizer

import delegate.llm
from delegate import InputError, UnsupportedError
from delegate.cli import main
from delegate.export import export, export_llm
from delegate.llm.signature import Signature
from delegate.runtime.backends.c_api import MappedStaging

PROMPT = [1, 15, 7, 200, 31]
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model():
    return tiny("qwen2")  # grouped heads, and a window in one layer of two


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "chat.pte"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("delegate.export.llm.api._TOKENS_PER_CALL", 12)  # so that prompts need chunks
        export_llm(folder, CONTEXT, None, "fp32", tokenizer=byte_tokenizer()).save(path)
    return path


@pytest.fixture(scope="module")
def llm(file):
    with delegate.llm.load(file) as llm:
        yield llm


@pytest.fixture
def fed(monkeypatch):
    """The start and the length of each call."""
    calls, inputs = [], Signature.inputs

    def record(self, tokens, start):
        calls.append((start, len(tokens)))
        return inputs(self, tokens, start)

    monkeypatch.setattr(Signature, "inputs", record)
    return calls


def test_forward_serves_prefill_decode_and_rewinding(model, llm):
    check_logits(model, llm.program, 1e-3)
    for start in (-1, CONTEXT - 1):
        with pytest.raises(InputError, match="within the context"):
            delegate.run(llm.program, [np.array([[1, 2]]), np.array([start])])


def test_a_long_prompt_goes_in_chunks_until_the_context_is_full(model, llm, fed):
    prompt, tokens = list(range(100, 144)), []
    with pytest.raises(InputError, match="context is full"):
        for token in llm.generate(prompt):
            tokens.append(token)
    assert tokens == greedy(model, prompt, CONTEXT - len(prompt) + 1)
    assert fed[:5] == [(0, 12), (12, 12), (24, 12), (36, 8), (44, 1)]
    with pytest.raises(InputError, match="context is full"):
        llm.generate(range(CONTEXT + 1))


def test_stop_tokens_end_the_output(model, llm):
    expected = greedy(model, PROMPT, 6)
    assert list(llm.generate(np.array(PROMPT), 6)) == expected
    assert next(llm.generate(PROMPT, np.uint8(255))) == expected[0]
    assert list(llm.generate(PROMPT, stop_ids=[expected[3]])) == expected[:3]
    assert list(llm.generate(PROMPT, 0)) == []


def test_others_may_use_the_program_between_tokens(model, llm):
    first, second = llm.generate(PROMPT, 4), llm.generate([1, 15, 99], 4)
    found = [next(first), next(second), next(first)]
    llm.program.reset()
    found.append(next(first))
    delegate.run(llm.program, [np.array([[9, 9, 9]]), np.array([0])])
    found.append(next(first))
    assert found.pop(1) == greedy(model, [1, 15, 99], 1)[0]
    assert found == greedy(model, PROMPT, 4)


def test_two_models_on_one_program_generate_from_two_threads(model, llm):
    def generated(prompt):
        own = delegate.llm.load(llm.program)
        return [list(own.generate(prompt, 5)) for _ in range(4)]

    prompts = [list(range(start, start + 14)) for start in (20, 90)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generated, prompts)) == [[greedy(model, p, 5)] * 4 for p in prompts]


def test_the_next_call_is_queued_before_a_token_is_read(llm, monkeypatch, device):
    events, submit, read = [], type(device.gpu).submit, MappedStaging.read
    tokens = llm.generate(PROMPT, 4, stop_ids=())
    next(tokens)
    monkeypatch.setattr(
        type(device.gpu), "submit", lambda *args: events.append("submit") or submit(*args)
    )
    monkeypatch.setattr(MappedStaging, "read", lambda *args: events.append("read") or read(*args))
    assert len(list(tokens)) == 3
    assert events == ["submit", "read", "submit", "read", "read"]


def test_a_seed_repeats_the_draws(llm):
    runs = [list(llm.generate(PROMPT, 4, 2.0, top_p=0.95, seed=seed)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_a_chat_feeds_only_what_is_new(model, llm, fed):
    tokenizer = byte_tokenizer()
    later = [*HELLO, {"role": "assistant", "content": "é"}, {"role": "user", "content": "So?"}]
    lengths = []
    for messages in (HELLO, later):
        fed.clear()
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = tokenizer.decode(greedy(model, prompt, 5), skip_special_tokens=True)
        assert "".join(llm.chat(messages, max_new_tokens=5)) == expected
        lengths.append(len(prompt))
    assert fed[0][0] >= lengths[0]


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": []},
        {"tokens": "Hi"},
        {"tokens": [300]},
        {"tokens": [1.5]},
        {"max_new_tokens": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 2},
        {"stop_ids": 2},
    ],
)
def test_bad_options_are_refused_at_once(llm, options):
    with pytest.raises(InputError, match=next(iter(options))):
        llm.generate(**{"tokens": PROMPT, **options})


def test_the_command_chats_without_torch(llm, file):
    code = "import sys; sys.modules['torch'] = None; from delegate.cli import main; exit(main())"
    command = [sys.executable, "-X", "utf8", "-c", code, "chat", file, "--max-new-tokens", "9"]
    done = subprocess.run(command, input="Hi\n", capture_output=True, encoding="utf-8")
    assert done.returncode == 0 and "[9 tokens" in done.stderr, done.stderr
    expected = "".join(llm.chat(HELLO, max_new_tokens=9))
    assert [c for c in done.stdout if c > "\x9f"] == [c for c in expected if c > "\x9f"]


def test_the_command_exports_once(file, folder, tmp_path, monkeypatch):
    exports = []

    def exported(*options):
        exports.append(options)
        return delegate.load(file)

    monkeypatch.setattr("delegate.export.export_llm", exported)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for options in ([], [], ["--weights", "int8"]):
        monkeypatch.setattr("sys.stdin", io.StringIO())
        assert main(["chat", str(folder), *options]) == 0
    assert exports == [(str(folder), 2048, weights, "fp16") for weights in ("int4", "int8")]


def test_the_command_refuses_input_that_is_not_text(file, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    assert main(["chat", str(file)]) == 1
    assert "standard input is not text" in capsys.readouterr().err


def test_the_command_reads_marked_utf8_in_any_locale(file, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "delegate.llm.LanguageModel.chat", lambda _, messages, **__: asked.append(messages) or []
    )
    piped = io.BytesIO("é\r\n".encode("utf-8-sig") + "/exit\r\nunread".encode("utf-8-sig"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped, "cp1252"))
    assert main(["chat", str(file)]) == 0
    assert main(["chat", str(file), "--system", "\ufeffa", "--prompt", "\ufeffb"]) == 0
    assert [[m["content"] for m in messages] for messages in asked] == [["é"], ["a", "b"]]


def test_the_command_takes_closed_input_for_none(file, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["chat", str(file)]) == 0
    assert not capsys.readouterr().out


def test_the_defaults_match_the_dequantized_model_and_leave_it_alone():
    model = tiny("llama", tie_word_embeddings=True, num_hidden_layers=1)
    model = on_the_grid(model).bfloat16().train()
    before = repr(model), model.config.to_dict(), model.config._attn_implementation
    with delegate.llm.load(export_llm(model, CONTEXT)) as llm:
        assert (repr(model), model.config.to_dict(), model.config._attn_implementation) == before
        assert model.training and model.dtype == torch.bfloat16
        check_logits(model.float().eval(), llm.program, 3e-2, calls=[(0, 14), (14, 1)])
        persistent = llm.program._open().persistent
        before = persistent.nbytes
        assert list(llm.generate([7], 1)) == greedy(model, [7], 1)
        assert persistent.nbytes == before, "choosing the token on the GPU stores no second copy"
        for executor in llm.program._executors.values():  # the position is never read back
            assert sum(stage.transfer is not None for stage in executor._stages) == 1
        forward = llm.program._method("forward")
        assert {forward.values[s.value.id].dtype.value for s in forward.states} == {"float16"}
        with pytest.raises(InputError, match="no tokenizer"):
            llm.chat(HELLO)


def test_a_layer_decodes_in_six_dispatches_over_a_long_context():
    model = on_the_grid(tiny("qwen2"))
    exported = export_llm(model, LONG_CONTEXT, "int4", "fp32")
    with load(exported, ["attention/decode-split"]) as program:  # as a long context does on a GPU
        check_logits(model, program, 1e-3, LONG_CALLS)
        made = dispatches(program, [np.array([[1]]), np.array([400])])
    product, attention = "quantized/vector", ["attention/decode split", "attention/merge"]
    routes = [dispatch.launch.route for dispatch in made]
    assert routes[-7:] == [product, *attention, *[product] * 4]


def test_a_model_that_torch_decomposes_whole_reaches_the_last_position():
    model = tiny("mixtral", num_hidden_layers=1)
    with export_llm(model, 6, None, "fp32") as program:
        check_logits(model, program, 1e-3, calls=[(0, 5), (5, 1)])


class RunningSum(torch.nn.Module):
    """Returns logits for every token, and has a state that cannot be rewound."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(11, 11)
        self.register_buffer("total", torch.zeros(11))

    def forward(self, tokens, position):
        sums = self.table(tokens).cumsum(1) + self.total
        self.total.copy_(sums[0, -1])
        return sums.sin()


def test_a_file_from_elsewhere_generates():
    model, tokens = RunningSum().eval(), [3, 1, 4, 1, 5, 9]
    example = torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    program = export(model, example, dynamic_shapes=({1: torch.export.Dim("n", max=4)}, None))
    for _ in range(5):
        tokens.append(int(model.table.weight[tokens].sum(0).sin().argmax()))
    with delegate.llm.load(program) as llm:
        assert list(llm.generate(tokens[:6], 5)) == tokens[6:]
        assert list(llm.generate(tokens[:7], 4, temperature=1e-6)) == tokens[7:]


def test_a_file_with_no_cache_generates_until_its_logits_break():
    successor = torch.nn.Embedding.from_pretrained(torch.eye(8).roll(1, 1)).eval()
    successor.weight[6, 2] = torch.nan
    length = {1: torch.export.Dim("n", max=4)}
    program = export(successor, torch.zeros(1, 2, dtype=torch.long), dynamic_shapes=(length,))
    with delegate.llm.load(program) as llm:
        assert (list(llm.generate([0, 1], 3)), llm.max_context) == ([2, 3, 4], 4)
        for temperature in (0, 1):
            with pytest.raises(UnsupportedError, match="hold nan"):
                next(llm.generate([6], temperature=temperature))


def test_what_is_not_reproduced_is_refused():
    with pytest.raises(UnsupportedError, match="RwkvForCausalLM cannot be exported with a cache"):
        export_llm(
            hf.RwkvForCausalLM(hf.RwkvConfig(vocab_size=20, hidden_size=16, num_hidden_layers=2))
        )
    with pytest.raises(InputError, match="causal language model"):
        export_llm(torch.nn.Linear(2, 2))
    with pytest.raises(UnsupportedError, match="no language model"):
        delegate.llm.load(export(torch.nn.ReLU().eval(), torch.zeros(1, 2)))
