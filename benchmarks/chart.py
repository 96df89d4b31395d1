"""Draws the README's chart from the results of `nets.py`, and prints them as a Markdown table.

python benchmarks/chart.py build/benchmarks/nets.json docs/performance.svg
"""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

_ROW, _LEFT, _PLOT, _TOP = 22, 215, 330, 56
_COLOURS = {"fp32": "#2563eb", "fp16": "#0d9488"}


def _label(row: dict[str, Any]) -> str:
    return f"{row['model']}, {row['batch']} x {row['size']}, {row['precision']}"


def chart(rows: list[dict[str, Any]]) -> str:
    unit = _PLOT / max(row["speedup"] for row in rows)
    bottom = _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {bottom + 30}" width="740" '
        'font-family="sans-serif" font-size="12" fill="#1f2937">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">'
        "Times as fast as ONNX Runtime WebGPU</text>",
        '<text x="12" y="40" fill="#6b7280">One call, host array to host array</text>',
    ]
    for position, row in enumerate(rows):
        y, width = _TOP + _ROW * position, row["speedup"] * unit
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(_label(row))}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="16" '
            f'fill="{_COLOURS[row["precision"]]}"/>',
            f'<text x="{_LEFT + width + 6:.0f}" y="{y + 12}"><tspan font-weight="bold">'
            f'{row["speedup"]:.1f}</tspan><tspan dx="8" fill="#6b7280">'
            f"{row['ms']:.2f} ms against {row['ort_ms']:.2f}</tspan></text>",
        ]
    peer = f"{_LEFT + unit:.0f}"
    parts.append(f'<path d="M{peer} {_TOP - 4}V{bottom}" stroke="#111827" stroke-dasharray="3"/>')
    parts.append(f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">ONNX Runtime</text>')
    return "\n".join([*parts, "</svg>\n"])


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Model, input, precision | delegate | ONNX Runtime | Ratio | CUDA graph | Error |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        cuda = f"{row['cuda_ms']:.2f}" if "cuda_ms" in row else ""
        times = f"{row['ms']:.2f} | {row['ort_ms']:.2f} | {row['speedup']:.2f} | {cuda}"
        lines.append(f"| {_label(row)} | {times} | {row['error']:.0e} |")
    return "\n".join(lines)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(chart([row for row in results if row["headline"]]), "utf-8")
    print(table(results))
