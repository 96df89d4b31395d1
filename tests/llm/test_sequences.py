"""Many sequences at once, and the options of each, on one tiny model in float32."""

import itertools
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
import transformers as hf
from families import CONTEXT, greedy, tiny
from test_text import byte_tokenizer

import delegate.llm
from delegate import InputError, UnsupportedError
from delegate.export import export, export_llm
from delegate.program import Program

SLOTS, PER_CALL = 3, 12
PROMPT = [1, 15, 7, 200, 31]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["é", "no", 3]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{(n + 1) % 2000}"}} for n in range(2000)}
OPTIONS = [
    {},
    {"temperature": 1.5},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 2, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 1.5, "logprobs": 2},
    {"temperature": 1, "json_schema": SCHEMA},
]


@pytest.fixture(scope="module")
def model():
    return tiny("llama", num_hidden_layers=1).requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("delegate.export.llm.api._TOKENS_PER_CALL", PER_CALL)
        with export_llm(model, CONTEXT, None, "fp32", tokenizer=byte_tokenizer()) as program:
            yield program


@pytest.fixture
def llm(program):
    return delegate.llm.load(program, max_sequences=SLOTS)


@pytest.fixture
def alone(program):
    return delegate.llm.load(program)


@pytest.fixture
def fed(monkeypatch):
    """The shape of the tokens in each call of the model: [rows] in a step, [1, n] in a prefill."""
    shapes, run = [], Program._run_locked

    def record(self, inputs, name, *args, **kwargs):
        if "_graph" not in name:
            shapes.append(inputs[0].shape)
        return run(self, inputs, name, *args, **kwargs)

    monkeypatch.setattr(Program, "_run_locked", record)
    return shapes


def logits_after(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -1]


@pytest.mark.parametrize(("seed", "slots"), [(0, SLOTS), (2, 1)])
def test_any_mix_gives_each_sequence_its_own_tokens(program, alone, monkeypatch, seed, slots):
    monkeypatch.setattr("delegate.llm.scheduler._MOST_UNREAD", 3)
    draw, llm = random.Random(seed), delegate.llm.load(program, max_sequences=slots)
    stems = [[draw.randrange(250) for _ in range(30)] for _ in range(2)]
    running, abandoned, found = [], [], []
    for _ in range(220):
        action = draw.random()
        if not running or (action < 0.12 and len(running) < SLOTS + 2):
            prompt = [*draw.choice(stems)[: draw.randrange(30)], draw.randrange(250)]
            options = {**draw.choice(OPTIONS), "seed": draw.randrange(9)}
            options["max_new_tokens"] = draw.randrange(1, 14)
            found.append((prompt, options, []))
            running.append((llm.generate(prompt, **options), found[-1][2]))
        elif action < 0.97:
            reply, tokens = draw.choice(running)
            tokens.append(next(reply, None))
            running = [each for each in running if each[1][-1:] != [None]]
        else:
            reply, _ = running.pop(draw.randrange(len(running)))
            draw.choice([type(reply).close, abandoned.append, lambda _: program.reset()])(reply)
    assert sum(len(tokens) for _, _, tokens in found) > 100
    for prompt, options, tokens in found:
        expected = itertools.chain(alone.generate(prompt, **options), [None])
        assert tokens == list(itertools.islice(expected, len(tokens))), (prompt, options)


def test_a_batch_reads_the_weights_once_for_each_step(model, llm, fed):
    prompts = [list(range(start, start + start // 10)) for start in (10, 200, 50, 90, 30)]
    expected = [greedy(model, prompt, 6) for prompt in prompts]
    assert llm.generate_batch(prompts[:SLOTS], max_new_tokens=6, stop_ids=()) == expected[:SLOTS]
    assert fed == [(1, 12), (1, 7), (1, 4), *[(SLOTS,)] * 6]
    stop = expected[1][2]
    cut = [list(itertools.takewhile(lambda token: token != stop, each)) for each in expected]
    assert llm.generate_batch(iter(prompts), max_new_tokens=6, stop_ids=iter([stop])) == cut
    assert llm.generate_batch([]) == []
    with pytest.warns(UserWarning, match="1 of the replies ended because the context is full"):
        replies = llm.generate_batch([[5] * (CONTEXT - 1), [5]], max_new_tokens=4, stop_ids=())
    assert list(map(len, replies)) == [2, 4]


def test_interleaved_replies_keep_their_caches(model, llm, fed):
    prompts = [list(range(start, start + 14)) for start in (20, 90)]
    replies = [llm.generate(prompt, 10, stop_ids=()) for prompt in prompts]
    found = [list(tokens) for tokens in zip(*zip(*replies))]
    assert found == [greedy(model, prompt, 10) for prompt in prompts]
    assert sum(map(math.prod, fed)) <= 2 * (14 + 10) + 2
    for prompt, reply in zip(prompts, found):  # each chat's next turn finds its own cache
        fed.clear()
        assert list(llm.generate([*prompt, *reply, 7], 1)) == greedy(model, [*prompt, *reply, 7], 1)
        assert fed == [(1, 2)]


def test_a_long_prompt_goes_in_chunks_between_steps(llm, fed):
    running = llm.generate(PROMPT, stop_ids=())
    next(running)
    fed.clear()
    next(llm.generate(range(37), 1))
    assert fed[:7] == [(1, 12), (1,), (1,), (1, 12), (1,), (1, 12), (2,)]


def test_more_threads_than_caches_all_finish(model, llm):
    prompts = [list(range(start, start + 14)) for start in range(10, 200, 40)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        found = list(pool.map(lambda prompt: list(llm.generate(prompt, 8, stop_ids=())), prompts))
    assert found == [greedy(model, prompt, 8) for prompt in prompts]


def test_a_call_that_fails_on_the_gpu_ends_only_its_own_sequence(model, llm):
    good, bad = llm.generate(PROMPT, 6, stop_ids=()), llm.generate([3, 4, 5], 6)
    found = [next(good)]
    bad._sequence.tokens[1] = 10**6  # past the checks on the host
    with pytest.raises(InputError, match="out of range"):
        next(bad)
    assert [*found, *good] == greedy(model, PROMPT, 6)
    assert list(bad) == [] and bad.finish_reason is None


def test_penalties_and_biases_follow_transformers_and_openai(model, llm):
    tokens, bias = list(PROMPT), {3: 1.5, greedy(model, PROMPT, 1)[0]: -math.inf, 15: 4}
    for _ in range(25):
        scores = logits_after(model, tokens)
        scores[list(bias)] += torch.tensor(list(bias.values()))
        scores = hf.RepetitionPenaltyLogitsProcessor(0.8)(torch.tensor([tokens]), scores[None])[0]
        counts = torch.from_numpy(np.bincount(tokens[len(PROMPT) :], minlength=len(scores)))
        tokens.append(int((scores - 0.3 * counts + 0.5 * (counts > 0)).argmax()))
    penalties = {"repetition_penalty": 0.8, "frequency_penalty": 0.3, "presence_penalty": -0.5}
    found = list(llm.generate(PROMPT, 25, stop_ids=(), logit_bias=bias, **penalties))
    assert found == tokens[len(PROMPT) :] and len(set(found)) < len(found)


def test_logprobs_are_the_models_own(model, llm):
    reply = llm.generate(PROMPT, 4, 3.0, seed=0, stop_ids=(), logprobs=3, logit_bias={"9": 2})
    tokens = list(reply)
    assert (reply.tokens, reply.prompt_tokens, reply.completion_tokens) == (tokens, 5, 4)
    assert reply.finish_reason == "length" and len(reply.logprobs) == 4
    for count, (token, found) in enumerate(zip(tokens, reply.logprobs)):
        expected = logits_after(model, PROMPT + tokens[:count]).log_softmax(0)
        assert list(found) == list(dict.fromkeys([*expected.topk(3).indices.tolist(), token]))
        np.testing.assert_allclose(list(found.values()), expected[list(found)], atol=1e-3)


def test_no_part_of_a_stop_string_is_streamed(llm):
    letters = dict.fromkeys(llm.encode("abc"), 100)
    options = {"max_new_tokens": 30, "temperature": 9, "seed": 1, "logit_bias": letters}
    whole = "".join(llm.complete("Hi", **options))
    stop = whole[12:16]
    reply = llm.complete("Hi", stop=[stop, whole[:3] + "z"], **options)
    assert "".join(reply) == whole[: whole.index(stop)] and reply.finish_reason == "stop"
    assert reply.completion_tokens == whole.index(stop) + 4
    tokens = llm.generate(llm.encode("Hi"), stop=stop, **options)
    assert llm.decode(tokens) == whole[: whole.index(stop)]
    reply = llm.complete("Hi", stop=whole[-2:] + "z", **options)
    assert "".join(reply) == whole and reply.finish_reason == "length"
    reply = llm.complete("Hi", stop="<s>", logit_bias={0: 100})
    assert list(reply) == [] and reply.finish_reason == "stop"


def test_output_follows_a_schema_and_ends_however_the_model_loves_spaces(llm):
    spaces = dict.fromkeys(llm.encode(" \n\t"), 100)
    for seed in range(3):
        reply = llm.complete("Hi", json_schema=SCHEMA, temperature=2, seed=seed, logit_bias=spaces)
        jsonschema.validate(json.loads("".join(reply)), SCHEMA)
        assert reply.finish_reason == "stop"
    reply = llm.complete("Hi", json_schema={"type": "integer"}, logit_bias={1: 100})
    assert int("".join(reply)) in range(-9, 10) and reply.finish_reason == "stop"


@pytest.mark.parametrize(
    "options",
    [
        {"stop": [""]},
        {"stop": 3},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": math.nan},
        {"logit_bias": {300: 1}},
        {"logit_bias": {1: "1"}},
        {"logprobs": -1},
        {"json_schema": "{}"},
        {"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
    ],
)
def test_bad_options_are_refused_at_once(llm, options):
    with pytest.raises(InputError, match=next(iter(options))):
        llm.generate(PROMPT, **options)


class RunningSum(torch.nn.Module):
    """Has a state that cannot be rewound, and NaN logits after token 10."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(11, 11).requires_grad_(False)
        self.table.weight[10] = torch.nan
        self.register_buffer("total", torch.zeros(11))

    def forward(self, tokens, position):
        sums = self.table(tokens).cumsum(1) + self.total
        self.total.copy_(sums[0, -1])
        return sums.sin() - 9 * (torch.arange(11) == 10)

    def continued(self, tokens, count):
        for _ in range(count):
            tokens = [*tokens, int(self.table.weight[tokens].sum(0).sin()[:10].argmax())]
        return tokens[-count:]


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}])
def test_a_file_that_can_neither_batch_nor_rewind_stays_right(fed, options):
    torch.manual_seed(0)
    model, prompts = RunningSum().eval(), [[3, 1, 4, 1, 5, 9], [3, 1, 2]]
    example = torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    program = export(model, example, dynamic_shapes=({1: torch.export.Dim("n", max=4)}, None))
    expected = [model.continued(prompt, 5) for prompt in prompts]
    with delegate.llm.load(program, max_sequences=4) as llm:
        assert llm.max_sequences == 1
        assert llm.generate_batch(prompts, max_new_tokens=5) == expected
        replies = [llm.generate(prompt, 5, **options) for prompt in prompts]
        assert [list(tokens) for tokens in zip(*zip(*replies))] == expected
        with pytest.raises(UnsupportedError, match="hold nan"):
            next(llm.generate([10], **options))
        stop = expected[0][2]
        for ending in ([stop, 7], [7], [stop]):
            later = [*prompts[0], *llm.generate(prompts[0], stop_ids=[stop], **options), *ending]
            fed.clear()
            assert list(llm.generate(later, 1, **options)) == model.continued(later, 1)
            assert sum(map(math.prod, fed)) == (1 if len(ending) == 2 else len(later))
