"""Times our part of exporting beside torch's, on a narrow Llama with 1x and 10x the layers."""

import argparse
import time

import torch
import transformers

from delegate.export import export


def measure(layers: int) -> tuple[int, float, float, float]:
    """The graph's size; seconds for torch's export, for its decomposition, and for our part."""
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        vocab_size=256,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    dims = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    start = time.process_time()
    with torch.no_grad():
        captured = torch.export.export(
            model, (torch.ones(2, 5, dtype=torch.int64),), dynamic_shapes=(dims,)
        )
    traced = time.process_time()
    export(captured, fallback=False)
    ours = time.process_time()
    table = torch.export.default_decompositions()
    del table[torch.ops.aten.scaled_dot_product_attention.default]
    captured.run_decompositions(table)
    return len(captured.graph.nodes), traced - start, time.process_time() - ours, ours - traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    layers = parser.parse_args().layers
    measure(1)  # imports and tables
    print("Seconds of processor time\nlayers  nodes  torch.export  run_decompositions  delegate")
    for count in (layers, 10 * layers):
        nodes, tracing, decomposing, ours = measure(count)
        print(f"{count:6} {nodes:6} {tracing:13.1f} {decomposing:19.1f} {ours:9.1f}")


if __name__ == "__main__":
    main()
