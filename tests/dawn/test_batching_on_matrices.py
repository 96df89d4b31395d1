"""Steps of 32 sequences and fewer, on the routes that a GPU with subgroup matrices takes."""

from harness import load
from llm.families import CONTEXT, on_the_grid, tiny
from llm.sequences import check_batches

from delegate.export import export_llm


def test_each_sequence_gets_its_own_logits(tmp_path):
    model = on_the_grid(tiny("qwen3", num_hidden_layers=1, head_dim=16, intermediate_size=416))
    export_llm(model, CONTEXT).save(tmp_path / "model.pte")
    with load(
        tmp_path / "model.pte", ["quantized/matrix-32x32x128-128", "matmul/split"]
    ) as program:
        check_batches(model, program, 3e-2, prompts=[1, 2] * 16, steps=17)
