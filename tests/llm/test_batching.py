"""The methods of batched decoding, against transformers on each sequence alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from families import CONTEXT, on_the_grid, tiny
from formats.sample_methods import to_bytes
from sequences import call, check_batches

import delegate
from delegate.export import export, export_llm
from delegate.llm.batching import batched
from delegate.schema.errors import InputError
from delegate.schema.graph import Node, Ref


@pytest.fixture(scope="module")
def gpt2():
    model = tiny("gpt2", num_hidden_layers=1)
    with export_llm(model, CONTEXT, None, "fp32") as program:
        yield model, program


def test_learned_positions(gpt2):
    check_batches(*gpt2, 1e-3, prompts=(2, 1, 8), steps=3)


def test_windows_and_soft_capping_in_int4_and_fp16():
    model = on_the_grid(tiny("gemma2", sliding_window=3))
    with export_llm(model, CONTEXT) as program:
        check_batches(model, program, 3e-2, prompts=(2, 4, 4), steps=5)
        persistent = program._open().persistent
        before = persistent.nbytes
        program._executor("forward")
        one_cache = 4 * CONTEXT * 2 * 16 * 2
        assert persistent.nbytes == before + one_cache, "`forward` shares the weights"


def test_tokens_may_stay_on_the_gpu(gpt2):
    _, program = gpt2
    step, tokens, places = batched(program, 3).step, [5, 9], ([0, 0], [2, 1])
    inputs = [program.to_gpu(np.array(tokens)), *map(np.array, places)]
    with program._locked():
        (found,) = program._run_locked(inputs, step, on_gpu=True)
    np.testing.assert_array_equal(found.numpy(), call(program, step, tokens, *places))


def test_what_lies_outside_the_caches_is_refused(gpt2):
    _, program = gpt2
    prefill, step = batched(program, 3)
    for message, name, inputs in [
        ("slot: expected 0 to 2", prefill, ([[1]], [0], [3])),
        ("within the context", prefill, ([[1, 2]], [CONTEXT - 1], [0])),
        ("slots: expected 0 to 2", step, ([1], [0], [-1])),
        ("at most 3", step, ([1] * 4, [0] * 4, range(4))),
    ]:
        with pytest.raises(InputError, match=message):
            call(program, name, *inputs)


@pytest.mark.parametrize("culprit", ["start", "positions"])
def test_an_unknown_use_of_positions_does_not_batch(gpt2, culprit):
    method = gpt2[1]._method("forward")
    nodes, values = [*method.nodes], [*method.values]
    index, adding = next((i, n) for i, n in enumerate(nodes) if n.name == "aten.add.Tensor")
    (positions,), spare = adding.outputs, Ref(len(values))
    values.append(values[positions.id])
    unknown = {
        "start": Node("aten.mul.Tensor", (spare, adding.args[1]), (positions,)),
        "positions": Node("aten.cumsum.default", (spare, 1, None), (positions,)),
    }
    nodes[index : index + 1] = replace(adding, outputs=(spare,)), unknown[culprit]
    assert batched(delegate.load(to_bytes(method)), 2) is not None
    assert batched(delegate.load(to_bytes(replace(method, nodes=nodes, values=values))), 2) is None


def test_a_file_from_elsewhere_does_not_batch():
    program = export(torch.nn.Embedding(8, 8).eval(), torch.zeros(1, 2, dtype=torch.long))
    assert batched(program, 2) is None
