"""Joins several runs of `nets.py`: draws the README's chart, and prints Markdown tables.

python benchmarks/chart.py docs/performance.svg RUN.json [RUN.json ...]

Each time and each ratio is the median over the runs. A ratio is always taken within a run.
"""

import json
import sys
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from nets import summary

_ROW, _LEFT, _PLOT, _TOP = 22, 215, 330, 56
_COLOURS = {"fp32": "#2563eb", "fp16": "#0d9488"}


def _label(row: dict[str, Any]) -> str:
    return f"{row['model']}, {row['batch']} x {row['size']}, {row['precision']}"


def chart(rows: list[dict[str, Any]]) -> str:
    unit = _PLOT / max(row["cuda"] for row in rows)
    bottom = _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {bottom + 30}" width="740" '
        'font-family="sans-serif" font-size="12" fill="#1f2937">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">'
        "Times as fast as PyTorch replaying a CUDA graph</text>",
        '<text x="12" y="40" fill="#6b7280">One call, host array to host array</text>',
    ]
    for position, row in enumerate(rows):
        y, width = _TOP + _ROW * position, row["cuda"] * unit
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(_label(row))}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="16" '
            f'fill="{_COLOURS[row["precision"]]}"/>',
            f'<text x="{_LEFT + width + 6:.0f}" y="{y + 12}"><tspan font-weight="bold">'
            f'{row["cuda"]:.1f}</tspan><tspan dx="8" fill="#6b7280">'
            f"{row['ms']:.2f} ms against {row['cuda_ms']:.2f}</tspan></text>",
        ]
    peer = f"{_LEFT + unit:.0f}"
    parts.append(f'<path d="M{peer} {_TOP - 4}V{bottom}" stroke="#111827" stroke-dasharray="3"/>')
    parts.append(f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">CUDA graph</text>')
    return "\n".join([*parts, "</svg>\n"])


def medians(runs: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    by_label: dict[str, list[dict[str, Any]]] = {}
    for row in (row for run in runs for row in run):
        ratios = {
            peer: row[f"{peer}_ms"] / row["ms"] for peer in ("cuda", "ort") if f"{peer}_ms" in row
        }
        by_label.setdefault(_label(row), []).append(row | ratios)
    return [
        {
            key: median(r[key] for r in rows if key in r) if isinstance(x, float) else x
            for key, x in rows[0].items()
        }
        for rows in by_label.values()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    titles = {"ms": "delegate", "cuda_ms": "CUDA graph", "cuda": "Ratio", "wgpu_ms": "On wgpu"}
    titles |= {"ort_ms": "ONNX Runtime"} if any("ort_ms" in row for row in rows) else {}
    lines = [f"| Model, input, precision | {' | '.join(titles.values())} | Error |"]
    lines.append("|---|" + "--:|" * (len(titles) + 1))
    for row in rows:
        cells = " | ".join(f"{row[key]:.2f}" if key in row else "" for key in titles)
        lines.append(f"| {_label(row)} | {cells} | {row['error']:.0e} |")
    return "\n".join(lines)


def main() -> None:
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[2:]]
    groups = {
        name: [r for r in medians(runs) if r["group"] == name] for name in ("headline", "others")
    }
    Path(sys.argv[1]).write_text(chart(groups["headline"]), "utf-8")
    print(*map(table, groups.values()), sep="\n\n")
    summaries = [summary(run) for run in runs]
    for name in summaries[0]:
        figures = zip(*(each[name] for each in summaries if name in each))
        print(
            name, *(f"{median(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in figures), sep=" | "
        )


if __name__ == "__main__":
    main()
