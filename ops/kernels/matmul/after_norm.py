"""The matvecs that can also do the work of the RMS norm that makes their input."""

from dataclasses import replace

from delegate.ops.ir.kernel import Launch
from delegate.ops.ir.sizes import ceil_div, highest
from delegate.ops.kernels.matmul.quantized import VECTOR
from delegate.ops.kernels.matmul.tiles import NARROW

# Every workgroup repeats a fused norm, which past so many weights costs more than its dispatch.
_MOST_WEIGHTS = 1 << 26


def input_of(product: Launch) -> str | None:
    """The name of the input, if the launch is such a matvec."""
    if product.route == VECTOR and not product.options["experts"]:
        return "x"
    return "a" if product.route == NARROW.name and product.sizes["batches"] == 1 else None


def after_norm(product: Launch, norm: Launch) -> Launch | None:
    """The `product` with the work of the `norm`, if it can do that.

    It then loads the norm's input as `raw`, gets `x` from the normalized values, and stores x as
    `kept`.
    """
    is_rms = norm.template == "normalize" and norm.options["kind"] == "rms"
    if not (is_rms and (name := input_of(product))) or norm.options["gain"]:
        return None
    raw, kept, length = norm.reads["x"], norm.writes["y"], norm.sizes["n"]
    if raw.tensor.shape != product.reads[name].tensor.shape[-2:] or not norm.options["held"]:
        return None
    if not isinstance(length, int) or highest(product.sizes["N"] * length) > _MOST_WEIGHTS:
        return None
    others = {key: access for key, access in product.reads.items() if key != name}
    return replace(
        product,
        reads={**others, "x": replace(kept, staged=True), "raw": replace(raw, staged=True)},
        writes={**product.writes, "kept": kept},
        options={**product.options, "raw_loads": ceil_div(length, 4 * product.threads)},
        floats={**product.floats, "raw_epsilon": norm.floats["epsilon"]},
    )
