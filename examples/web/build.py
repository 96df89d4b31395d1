"""Export the model for one of the pages beside this file, and write its web folder."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import delegate.cli
from delegate.export import export_llm

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import semantic_search  # noqa: E402

DEFAULT_MODELS = {
    "search": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def save_encoder(name: str, path: Path, models: Path) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    semantic_search.save(semantic_search.SentenceEncoder(model).eval(), path)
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
