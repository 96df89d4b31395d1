"""Exports random graphs and int4 language models, with PyTorch's answers, for `run_corpus.py`.

    python tests/write_corpus.py FOLDER [--graphs N]

That tests a machine which has no torch.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compiler.random_graphs import random_graph
from harness import draw, exported, reference, to_numpy
from llm import families

from delegate.export import export_llm


def write_case(folder, name, steps, rtol, atol):
    """`steps` has the inputs and the outputs of each call. Returns the manifest's entry."""
    arrays = {
        f"{side}{step}_{index}": to_numpy(value)
        for step, call in enumerate(steps)
        for side, values in zip(("in", "out"), call)
        for index, value in enumerate(values)
    }
    np.savez(folder / f"{name}.npz", **arrays)
    return {"name": name, "method": "forward", "steps": len(steps), "rtol": rtol, "atol": atol}


def graph_cases(folder, count):
    for seed in range(count):
        graph, spec = random_graph(seed)
        try:
            (folder / f"graph_{seed}.pte").write_bytes(exported(graph, spec, check=False))
        except Exception as error:
            if "torch.export cannot capture" not in str(error):
                raise
            continue
        calls = [draw([spec], step) for step in range(3)]
        steps = [(inputs, reference(graph, inputs, wide=False)) for inputs in calls]
        yield write_case(folder, f"graph_{seed}", steps, 1e-4, 1e-4)


def language_model_cases(folder):
    model = families.on_the_grid(families.tiny("llama", hidden_size=256, intermediate_size=704))
    tokens = torch.randint(families.VOCABULARY, (1, families.LONG_CONTEXT))
    with torch.no_grad():
        logits = model(tokens, use_cache=False).logits
    steps = [
        ([tokens[:, start : start + n], torch.tensor([start])], [logits[:, start + n - 1]])
        for start, n in families.LONG_CALLS
    ]
    for precision, tolerance in (("fp32", 1e-3), ("fp16", 3e-2)):
        name = f"llama_int4_{precision}"
        export_llm(model, families.LONG_CONTEXT, "int4", precision).save(folder / f"{name}.pte")
        yield write_case(folder, name, steps, 0, tolerance * float(logits.abs().max()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--graphs", type=int, default=300)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.folder.mkdir(parents=True, exist_ok=True)
    cases = [*language_model_cases(options.folder), *graph_cases(options.folder, options.graphs)]
    (options.folder / "manifest.json").write_text(json.dumps({"cases": cases}))


if __name__ == "__main__":
    main()
