"""Recurrent and convolutional layers: their kernels, and models that keep state in them."""

import random

import numpy as np
import pytest
import torch
import transformers as hf
from families import CONTEXT, check_logits, greedy
from harness import Dyn, assert_matches, check, dispatches, draw, exported, load, rand, to_numpy
from sequences import check_batches
from shrinking import tiny_model

import delegate.llm
from delegate import InputError
from delegate.export import export_llm
from delegate.export.llm.decoder import Decoder
from delegate.program import Program

ops = torch.ops.delegate
S = Dyn(1, 37)
PROMPT = [1, 15, 7, 200, 31]


def fraction(*shape):
    return rand(*shape, low=0.3, high=1.0)


@pytest.mark.parametrize(("taps", "dilation", "start"), [(4, 1, 5), (3, 5, 5), (2, 1, 0)])
def test_causal_conv(taps, dilation, start):
    def convolve(state, x, weight):
        y, after = ops.causal_conv(state, start, x, weight, dilation)
        return y.relu() + after[0], after, state + 1  # the old state must outlast the kernel

    check(convolve, rand((taps - 1) * dilation, 10), rand(S, 10), rand(10, taps), unfused=False)


def delta_rule(state, q, k, v, decay, beta):
    return ops.gated_delta_rule(state, 3, q, k, v, decay, beta, 1e-6)


def linear_attention(state, q, k, v, decay):
    return ops.gated_delta_rule(state, 0, q, k, v, decay, None, None)


def mamba(state, q, k, v, dt, rates):
    return ops.selective_scan(state, 3, q, k, v, dt, -rates)


SCANS = {
    "a decay for each head": (delta_rule, 128, fraction(S, 4, 1, 1), fraction(S, 4, 1)),
    "a decay for each key": (delta_rule, 22, fraction(S, 4, 1, 22), fraction(S, 4, 1)),
    "a decay for each row": (linear_attention, 1, fraction(S, 4, 19, 1)),
    "mamba": (mamba, 16, fraction(S, 4, 19), fraction(4, 19, 16)),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_with_and_without_subgroups(name):
    function, width, *gates = SCANS[name]
    specs = rand(4, 19, width), rand(S, 2, width), rand(S, 2, width), rand(S, 4, 19), *gates
    content = exported(function, *specs)
    for caps in ({}, {"subgroup": 1}):
        with load(content, **caps) as program:
            for inputs in (draw(specs, 0), draw(specs, 1)):
                found = delegate.run(program, [to_numpy(x) for x in inputs])
                assert_matches(found, function(*inputs), context=str(caps))


KINDS = ["lfm2", "mamba", "falcon_h1", "zamba", "kimi_linear", "recurrent_gemma"]
KINDS += {"inkling2_text"} & {*hf.CONFIG_MAPPING}  # the oldest supported transformers lacks it


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_ops_compute_what_transformers_does(kind):
    """`Decoder` raises unless two calls over them reproduce each layer of the model."""
    Decoder(tiny_model(kind), CONTEXT, calibrate=False)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_5_text")


@pytest.fixture(scope="module")
def llm(model):
    with delegate.llm.load(export_llm(model, CONTEXT, None, "fp32")) as llm:
        yield llm


def call(program, tokens, start):
    return delegate.run(program, [np.array([tokens]), np.array([start])])[0]


def test_a_hybrid_model_matches_in_any_chunks(model, llm):
    check_logits(model, llm.program, 1e-3, [(0, 19), (19, 1), (20, 27), (47, 1), (0, 2)])


def test_generation_goes_back_to_a_shared_prefix(model, llm):
    longer = PROMPT + greedy(model, PROMPT, 4)
    for prompt in (PROMPT, [*longer, 8], PROMPT[:3], PROMPT[:3]):
        assert list(llm.generate(prompt, 4)) == greedy(model, prompt, 4)


def test_a_position_that_is_gone_is_refused_and_nothing_is_lost(llm, tmp_path):
    program = llm.program
    expected = call(program, [*PROMPT, 9], 0)
    call(program, PROMPT, 0)
    for start in (2, 6):
        with pytest.raises(InputError, match=f"cannot go to position {start}; continue at 5"):
            call(program, [4, 4], start)
    program.warm_up([np.array([[4, 4]]), np.array([5])])
    program.save(tmp_path / "five.pte", state=True)
    with delegate.load(tmp_path / "five.pte") as saved:
        for each in (program, saved):
            np.testing.assert_allclose(call(each, [9], 5), expected, atol=1e-4)
    program.reset()
    with pytest.raises(InputError, match="continue at 0"):
        call(program, [9], 6)


@pytest.mark.parametrize("length", [1, 19])
def test_a_layer_takes_two_dispatches_for_any_length_and_copies_no_state(llm, length):
    made = dispatches(llm.program, [np.ones((1, length), np.int64), np.array([0])])
    writers = [d for d in made if any(s.name.startswith("recurrent") for s in d.writes)]
    assert [d.launch.route for d in writers] == ["causal_conv", "linear_scan/delta"]


def test_each_slot_has_its_own_state(model, llm):
    check_batches(model, llm.program, 1e-3, prompts=(4, 1, 2), steps=4)


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each call of the model took."""
    counts, run = [], Program._run_locked

    def record(self, inputs, name, *args, **kwargs):
        if "_graph" not in name:
            counts.append(np.prod(inputs[0].shape))
        return run(self, inputs, name, *args, **kwargs)

    monkeypatch.setattr(Program, "_run_locked", record)
    return counts


def test_no_token_is_read_twice_as_replies_join_wait_and_end(model, llm, fed, monkeypatch):
    monkeypatch.setattr("delegate.llm.scheduler._MOST_UNREAD", 3)
    many, prompts = delegate.llm.load(llm.program, max_sequences=3), [[7, 8, 9], [200], [31, 4]]
    replies = [many.generate(prompt, 9) for prompt in prompts]
    found = [[next(reply), next(reply)] for reply in replies]
    found = [[*tokens, *reply] for tokens, reply in zip(found, replies)]
    assert found == [greedy(model, prompt, 9) for prompt in prompts]
    assert sum(fed) == sum(map(len, prompts)) + 3 * 8
    fed.clear()
    turns = [[*prompt, *tokens, 5] for prompt, tokens in zip(prompts, found)]
    assert many.generate_batch(turns, max_new_tokens=2) == [greedy(model, t, 2) for t in turns]
    assert sum(fed) == 3 * 3


@torch.no_grad()
def test_any_mix_of_replies_gets_the_models_tokens(model, llm, monkeypatch):
    monkeypatch.setattr("delegate.llm.scheduler._MOST_UNREAD", 3)
    draw, many = random.Random(0), delegate.llm.load(llm.program, max_sequences=3)
    running, texts = [], [(0, [5, 6, 7])]
    for _ in range(250):
        action = draw.random()
        if not running or (action < 0.2 and len(running) < 5):
            _, earlier = draw.choice(texts[-6:])
            kept = draw.choice([1, 2, len(earlier) - 1, len(earlier), len(earlier)]) % 12
            texts.append((kept + 1, [*earlier[:kept], draw.randrange(300)]))
            options = draw.choice([{}, {"logprobs": 1}, {"stop_ids": range(60)}])
            text = texts[-1][1]
            running.append((many.generate([*text], draw.randrange(1, 8), **options), text))
        elif action < 0.93:
            reply, text = each = draw.choice(running)
            token = next(reply, None)
            running.remove(each) if token is None else text.append(token)
        else:
            reply, _ = running.pop(draw.randrange(len(running)))
            draw.choice([reply.close, reply.close, llm.program.reset])()
    assert sum(len(text) - start for start, text in texts[1:]) > 80
    for start, text in texts[1:]:
        best = model(torch.tensor([text]), use_cache=False).logits[0].argmax(-1).tolist()
        assert text[start:] == best[start - 1 : -1]
