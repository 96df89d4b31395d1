"""Export the model for one of the pages beside this file, and write its web folder."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import delegate.cli
from delegate.export import export, export_llm

HERE = Path(__file__).resolve().parent
MAX_TOKENS = 256
DEFAULT_MODELS = {
    "search": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


class SentenceEncoder(torch.nn.Module):
    """Averages the vectors of a sentence's tokens into one of unit length."""

    def __init__(self, tokens: torch.nn.Module) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = self.tokens(ids, mask)[0]
        return torch.nn.functional.normalize((vectors * mask.unsqueeze(-1)).sum(dim=1), dim=-1)


def save_encoder(name: str, path: Path, models: Path) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    encoder, example = SentenceEncoder(model).eval(), torch.ones(2, 8, dtype=torch.int64)
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=MAX_TOKENS)}
    export(encoder, (example, example), dynamic_shapes=(dims, dims), fallback=False).save(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    models.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(models / "search-tokenizer.json"), pretty=False)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", choices=DEFAULT_MODELS)
    parser.add_argument("--model", help="another model's folder or hub name")
    parser.add_argument(
        "--context", type=int, default=1024, help="how many tokens `generate` holds"
    )
    options = parser.parse_args(arguments)
    name, models = options.model or DEFAULT_MODELS[options.page], HERE / "models"

    print(f"Exporting {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{options.page}.pte")
        if options.page == "search":
            save_encoder(name, path, models)
        else:
            export_llm(name, options.context, weights="int4").save(path)
        code = delegate.cli.main(["web", str(path), "-o", str(models / options.page)])
    if code == 0:
        print(f"For the example, serve {HERE} instead, and open /{options.page}.html")
    return code


if __name__ == "__main__":
    sys.exit(main())
