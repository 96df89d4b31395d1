"""`scan`, `map` and `associative_scan` become loops that stay on the GPU, at any length."""

import pytest
import torch
from modules import AUTO, Holder, assert_matches, module_of
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

from delegate.compiler.ir.host import Repeat
from delegate.export import export
from delegate.export.torch_compat.loops import WITHOUT_DYNAMO
from delegate.export.torch_compat.patches import patched

pytestmark = pytest.mark.filterwarnings("error:.*(not compared|will refuse|is fixed at|be near)")


def assert_loops_on_the_gpu(model, make, dims, sizes):
    """`make(*size)` gives the one input, whose `dims` vary. The first size is the example's."""
    shapes = ((dict.fromkeys(dims, AUTO),),)
    program = export(model, (make(*sizes[0]),), dynamic_shapes=shapes, fallback=False)
    (call,) = program._traces["forward"].tracing.host_calls
    assert isinstance(call.function, Repeat)
    with torch.compiler.set_stance("force_eager"), patched(WITHOUT_DYNAMO):  # or each size compiles
        for size in sizes:
            assert_matches(program, model, make(*size))


def test_a_reversed_scan_with_weights_and_nested_state():
    def forward(self, x):
        def step(state, item):
            hidden = self.cell(state["hidden"]).tanh() * item.sigmoid() + item
            count = state["count"] + (item > 0).sum()
            return {"hidden": hidden, "count": count}, (hidden * 2, item > 0)

        first = {"hidden": x.new_zeros(x.shape[0], 4), "count": torch.tensor(0)}
        return scan(step, first, x, dim=1, reverse=True)

    model = Holder(forward, cell=nn.Linear(4, 4))
    sizes = [(3, 5), (2, 40), (1, 1)]
    assert_loops_on_the_gpu(model, lambda *size: torch.randn(*size, 4), [0, 1], sizes)


def test_map_over_a_pair_with_a_shared_operand():
    def forward(self, x):
        def row(pair, weight):
            return (pair[0] @ weight).softmax(-1), pair[1].argmax()

        return map_rows(row, (x, x.sum(1)), self.weight)

    model = Holder(forward, weight=torch.randn(3, 6))
    assert_loops_on_the_gpu(model, lambda n: torch.randn(n, 2, 3), [0], [(4,), (9,), (1,)])


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: associative_scan(torch.matmul, x.softmax(-1), 1, True, "generic"),
        # What combine_mode="pointwise" calls; torch allows that mode only on a GPU.
        lambda x: associative_scan_op(lambda *y: affine(y[:2], y[2:]), [x[0].tanh(), x[1]], ()),
    ],
    ids=["matrices", "pointwise"],
)
def test_associative_scan(function):
    sizes = [(5,), (1,), (2,), (8,), (9,), (70,)]
    assert_loops_on_the_gpu(module_of(function), lambda n: torch.randn(2, n, 3, 3), [1], sizes)
