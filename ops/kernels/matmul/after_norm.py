"""The matvecs that can also do the work of the RMS norm that makes their input."""

from dataclasses import replace

from delegate.ops.ir.kernel import Launch
from delegate.ops.ir.sizes import ceil_div, highest
from delegate.ops.kernels.matmul.quantized_tiles import VECTOR
from delegate.ops.kernels.matmul.tiles import NARROW

# Every workgroup repeats a fused norm, which past so many weights costs more than its dispatch.
_MOST_WEIGHTS = 1 << 26
_LONGEST_FLOAT_ROW = 4096  # a workgroup holds all of its float weights in registers


def input_name(product: Launch) -> str:
    return "x" if product.route == VECTOR else "a"


def _takes_norm(product: Launch) -> bool:
    if product.route == VECTOR:
        return not product.options["experts"]
    if product.route != NARROW.name:
        return False
    return product.sizes["batches"] == 1 and highest(product.sizes["K"]) <= _LONGEST_FLOAT_ROW


def after_norm(product: Launch, norm: Launch) -> Launch | None:
    """The `product` with the work of the `norm`, if it can do that.

    It then loads the norm's input as `raw`, gets `x` from the normalized values, and stores x as
    `kept`.
    """
    is_rms = norm.template == "normalize" and norm.options["kind"] == "rms"
    if not is_rms or norm.options["gain"] or not _takes_norm(product):
        return None
    name = input_name(product)
    raw, kept, length = norm.reads["x"], norm.writes["y"], norm.sizes["n"]
    if raw.tensor.shape != product.reads[name].tensor.shape[-2:] or not norm.options["held"]:
        return None
    if not isinstance(length, int) or highest(product.sizes["N"] * length) > _MOST_WEIGHTS:
        return None
    reads = {key: access for key, access in product.reads.items() if key != name}
    reads |= {"x": replace(kept, staged=True), "raw": replace(raw, staged=True)}
    if product.route == VECTOR:
        options = {"raw_loads": ceil_div(length, 4 * product.threads)}
    else:
        product, options = replace(product, template="matmul/matvec_after_norm"), {"length": length}
        reads["b"] = replace(reads["b"], staged=True)
    return replace(
        product,
        reads=reads,
        writes={**product.writes, "kept": kept},
        options={**product.options, **options},
        floats={**product.floats, "raw_epsilon": norm.floats["epsilon"]},
    )
