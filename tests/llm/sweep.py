"""Compares every causal family of the installed transformers with its export, on tiny models.

A family passes or is refused. Anything else is a failure, and the exit status is then 1.
"""

import argparse
import json
import logging
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from families import CONTEXT, check_logits, greedy
from sequences import check_batches
from shrinking import VARIANTS, tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import delegate.llm
from delegate.export import export_llm
from delegate.export.llm.decoder import Decoder
from delegate.llm.batching import batched

# Only two lengths, since most of the time goes into compiling shaders for each.
CALLS = [(0, 4), (4, 4), (8, 1), (9, 4), (13, 4), (17, 4), (21, 1), (0, 1)]
PROMPT = [1, 15, 7, 200]


def check_against_transformers(model, batches=False):
    with delegate.llm.load(export_llm(model, CONTEXT, None, "fp32")) as llm:
        check_logits(model, llm.program, 1e-3, CALLS)
        for prompt in (PROMPT, [*PROMPT[:3], 9]):  # the second goes back to a shared prefix
            assert list(llm.generate(prompt, 6, stop_ids=())) == _greedy(model, prompt, 6)
        if batches and batched(llm.program, 3):
            check_batches(model, llm.program, 1e-3)


def _greedy(model, prompt, count):
    try:
        return greedy(model, prompt, count)
    except Exception:  # a few families cannot generate at all in transformers
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(np.argmax(model(torch.tensor([tokens])).logits[0, -1])))
        return tokens[len(prompt) :]


@torch.no_grad()
def outcome(kind, options):
    try:
        model = tiny_model(kind)
        model(input_ids=torch.tensor([PROMPT]), use_cache=False)
    except Exception as error:
        return f"not built: {error!r}"
    try:
        if options.until == "eager":
            Decoder(model, CONTEXT, calibrate=False)
        elif options.until == "export":
            export_llm(model, CONTEXT, None, "fp32")
        else:
            check_against_transformers(model, options.batches)
    except delegate.UnsupportedError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILED: {error!r}"
    return "passes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types; by default, all")
    parser.add_argument("--until", choices=["eager", "export"], help="stop after that stage")
    parser.add_argument("--batches", action="store_true", help="also check batched decoding")
    parser.add_argument("--results", type=Path, help="a JSON file to keep them in, and resume from")
    options = parser.parse_args()
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa's optimiser costs more than it saves here
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    is_resumed = options.results and options.results.exists()
    results = json.loads(options.results.read_text()) if is_resumed else {}
    every_kind = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS}
    for kind in options.kinds or sorted(every_kind - results.keys()):
        results[kind] = " ".join(outcome(kind, options).split())[:400]
        print(f"{kind}: {results[kind]}", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    print(f"transformers {hf.__version__}: {[*results.values()].count('passes')} of {len(results)}")
    return any(result.startswith("FAILED") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
