"""Writes docs/ops.md from the registry. Run it after adding an op."""

import collections
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "ops.md"

_INTRODUCTION = """\
# Ops

These {count} overloads run on the GPU. Export rewrites other ops in terms of these where PyTorch
knows how, and leaves the rest to torch on the host: see [Conformance](conformance.md).

The dtypes are bool, uint8, int8, int16, int32, int64, float16, bfloat16 and float32, with PyTorch's
promotion. complex64 has basic arithmetic. float64 and complex128 are only moved, cast and compared.
An op that does not support a dtype or an argument says why at export.

Overloads follow the name, unless `default` is the only one.
`python tests/conformance/op_list.py` writes this page.
"""


def page():
    from delegate.ops import OPS

    namespaces = collections.defaultdict(lambda: collections.defaultdict(list))
    for name in sorted(OPS, key=lambda name: (name.replace("._", "."), name)):
        namespace, base, overload = name.split(".") if name.count(".") == 2 else ("", name, "")
        namespaces[namespace][base].append(overload or "default")
    sections = [_INTRODUCTION.format(count=len(OPS))]
    for namespace in sorted(namespaces, key=lambda namespace: namespace or "~"):
        lines = [
            f"- `{base}`" + ("" if overloads == ["default"] else f": {', '.join(overloads)}")
            for base, overloads in namespaces[namespace].items()
        ]
        sections.append("\n".join([f"## {namespace or 'Arithmetic on sizes'}", "", *lines, ""]))
    return "\n".join(sections)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # so that a plain checkout runs
    PAGE.write_text(page(), encoding="utf-8")
