"""Times a language model's first reply, most of which is spent compiling shaders, and its second.

python benchmarks/first_reply.py FILE [--prompt TOKENS]
"""

import argparse
import time

import delegate.llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--prompt", type=int, default=40, help="its length in tokens")
    options = parser.parse_args()
    start, cpu_start = time.perf_counter(), time.process_time()
    with delegate.llm.load(options.file) as llm:
        for token, name in enumerate(("first", "second"), 1):
            list(llm.generate([token] * options.prompt, 16, stop_ids=()))
            now, cpu_now = time.perf_counter(), time.process_time()
            print(f"{name} reply: {now - start:.1f} s, with {cpu_now - cpu_start:.1f} s of CPU")
            start, cpu_start = now, cpu_now


if __name__ == "__main__":
    main()
