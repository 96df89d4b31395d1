"""Sends many requests to a server on localhost, with disconnects and bad bodies among them.

    python benchmarks/llm_load.py chat.pte [--requests 10000] [--clients 64]

Every good request must get the text that it got alone, so export the file with precision="fp32".
It fails if one does not, if a bad one gets no 4xx, or if the server's memory grows. It needs Linux.
"""

import argparse
import contextlib
import http.client
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llm_clients import complete, connect, events, serving

KINDS = {"whole": 40, "streamed": 40, "bad": 10, "left": 7, "half sent": 3}
OPTIONS = [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_k": 5}]
OPTIONS += [{"temperature": 0, "frequency_penalty": 1, "logprobs": 1}]
BAD = [{"temperature": -1}, {"prompt": "a " * 10**5}, {"model": "?"}, {"suffix": "a"}, {"n": "2"}]
ROUNDS = 10
MOST_GROWTH = 5e6  # bytes, over the second half


def resident_bytes(process: int) -> int:
    return int(Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


def text_of(connection: http.client.HTTPConnection, body: dict[str, Any], stream: bool) -> str:
    response = complete(connection, {**body, "stream": stream})
    parts = list(events(response)) if stream else [json.load(response)]
    choices = [part["choices"][0] for part in parts]
    assert choices[-1]["finish_reason"], parts
    return "".join(choice["text"] for choice in choices)


def send(
    connection: http.client.HTTPConnection, cases: list[tuple[Any, str]], draw: random.Random
) -> str:
    """Makes one request, and says what kind it was or what went wrong."""
    (kind,), (body, expected) = draw.choices([*KINDS], [*KINDS.values()]), draw.choice(cases)
    if kind == "bad":
        whole = json.dumps(body | draw.choice(BAD))
        response = complete(connection, draw.choice([whole, whole, whole[:-3], "[]"]))
        is_refused = "error" in json.load(response) and response.status in (400, 404)
        return kind if is_refused else "FAILED: a bad request was not refused"
    if kind == "left":
        long = {**body, "stream": True, "max_tokens": 1000, "ignore_eos": True}
        with complete(connection, long) as response:
            next(events(response) if draw.random() < 0.5 else iter(()), None)
    elif kind == "half sent":
        connection.request("POST", "/v1/completions", "{", {"Content-Length": "99"})
    else:
        is_right = text_of(connection, body, kind == "streamed") == expected
        return kind if is_right else "FAILED: the text differs"
    connection.close()
    return kind


def client(port: int, cases: list[tuple[Any, str]], seeds: range) -> Counter[str]:
    counts: Counter[str] = Counter()
    with contextlib.closing(connect(port)) as connection:
        for seed in seeds:
            try:
                counts[send(connection, cases, random.Random(seed))] += 1
            except Exception as error:
                counts[f"FAILED: {error!r:.200}"] += 1
                connection.close()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-sequences", type=int, default=16)
    options = parser.parse_args()

    asked = {"model": options.file.stem, "max_tokens": 4}
    bodies = [
        {**asked, "prompt": f"Count: {7**seed}", "seed": seed, **OPTIONS[seed % len(OPTIONS)]}
        for seed in range(24)
    ]
    counts: Counter[str] = Counter()
    memory = []
    with serving(options.file, options.max_sequences) as (port, process):
        with contextlib.closing(connect(port)) as connection:
            cases = [(body, text_of(connection, body, stream=False)) for body in bodies]
        began = time.perf_counter()
        with ThreadPoolExecutor(options.clients) as pool:
            for number in range(ROUNDS):
                seeds = range(number, options.requests, ROUNDS)
                shares = [seeds[first :: options.clients] for first in range(options.clients)]
                counts = sum(pool.map(lambda share: client(port, cases, share), shares), counts)
                memory.append(resident_bytes(process))
                print(f"{counts.total()} requests: {memory[-1] / 1e6:.1f} MB", flush=True)
        print(f"{dict(counts)} in {time.perf_counter() - began:.0f} s")
    if any(kind.startswith("FAILED") for kind in counts):
        sys.exit("some requests failed")
    if memory[-1] - memory[ROUNDS // 2 - 1] > MOST_GROWTH:
        sys.exit("the server's memory grew")


if __name__ == "__main__":
    main()
