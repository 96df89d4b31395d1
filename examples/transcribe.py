"""Export a speech model once, and turn a recording into text on the GPU."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import delegate


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sound", type=Path, help="a WAV, FLAC or MP3 file of any length")
    add("--language", help="such as en or German (default: detect it)")
    add("--model", default="openai/whisper-tiny", help="a folder or hub name")
    add("--file", type=Path, help="where the export is kept (default: here, by the model's name)")
    options = parser.parse_args(arguments)

    path = options.file or Path(f"{Path(options.model).name}.pte")
    if not path.exists():
        from delegate.export import export_pipeline  # the only step that needs torch

        export_pipeline(options.model, "automatic-speech-recognition").save(path)
    with delegate.pipeline(path) as transcribe:
        print(transcribe(options.sound, language=options.language)["text"].strip())


if __name__ == "__main__":
    main()
