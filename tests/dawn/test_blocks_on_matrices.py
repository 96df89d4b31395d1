"""GGUF's block types, and experts, on subgroup matrices."""

import pytest
import torch
from block_layers import Mixture, Siblings, check_blocks, export_blocks, routed, routes_taken
from harness import Dyn, Spec, rand

ROWS = Dyn(1, 70)
ROUNDED = 3e-3  # the weights and the activations are rounded to float16


@pytest.mark.parametrize(
    ("kinds", "width"), [(("Q4_K", "Q5_K", "Q6_K"), 512), (("Q5_0", "Q8_0", "Q4_1"), 160)]
)
def test_siblings_of_several_types(kinds, width):
    module, specs = Siblings(kinds, width), [rand(ROWS, width)]
    check_blocks(
        module, specs, ["quantized/matrix-64x64x64-128", "quantized/vector"], ROUNDED, "fp16"
    )


def test_each_token_meets_its_own_experts():
    module = Mixture("Q4_0", "Q8_0", 96)
    ids = Spec((ROWS, 2), lambda sizes, seed: torch.zeros(sizes, dtype=torch.long))
    content = export_blocks(module, rand(ROWS, 96), ids, precision="fp16")
    routes_taken(content, module, routed(96), "quantized/matrix-32x32x128-128", ROUNDED)
