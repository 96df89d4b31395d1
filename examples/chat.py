"""Export a language model once, and hold a conversation with it on the GPU.

`delegate chat` does the same with more options; this shows the Python behind it.
"""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

import delegate.llm


def save(name: str, path: Path) -> None:
    """The only step that needs torch. The file holds the tokenizer and the chat template too."""
    from delegate.export import export_llm

    # So small a model loses much at the default of 4 bits.
    export_llm(name, weights="int8").save(path)


def converse(llm: delegate.llm.LanguageModel, longest_reply: int) -> None:
    """Each turn passes the whole history, and pays only for what the cache does not hold yet."""
    history = []
    while message := input("> "):
        history.append({"role": "user", "content": message})
        reply = ""
        for text in llm.chat(history, max_new_tokens=longest_reply):
            print(text, end="", flush=True)
            reply += text
        print()
        history.append({"role": "assistant", "content": reply})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or hub name")
    add("--file", type=Path, help="where the export is kept (default: here, by the model's name)")
    add("--max-new-tokens", type=int, default=200)
    options = parser.parse_args(arguments)

    path = options.file or Path(f"{Path(options.model).name}.pte")
    if not path.exists():
        print(f"Exporting to {path}", flush=True)
        save(options.model, path)
    print("An empty line ends the conversation.")
    with delegate.llm.load(path) as llm, contextlib.suppress(EOFError):
        converse(llm, options.max_new_tokens)


if __name__ == "__main__":
    main()
