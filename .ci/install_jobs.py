"""The main job of each install. `JOBS` has one entry for each extra of pyproject.toml.

A job runs in a copy of the folder that `make_samples` fills.
"""

import importlib.metadata
import json
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SUBPACKAGES = ("export", "ops", "schema", "shaders")
MOST_MEGABYTES, MOST_IMPORT_SECONDS = 40, 0.3
PROMPT, REPLY_TOKENS = "Hé, 日本", 6
# Processor time, and the best of several, so that a busy machine does not count.
IMPORT = """
import sys, time
start = time.thread_time()
import delegate
print(time.thread_time() - start)
assert not {"torch", "wgpu"} & sys.modules.keys()
"""
EXPORT = """
import torch
from delegate.export import export
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Softmax(-1)).eval()
x = torch.randn(3, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.from_numpy(export(model, (x,))(x)), model(x))
    from torch._dynamo.backends.registry import lookup_backend
    assert lookup_backend("delegate").__module__.startswith("delegate.")
    torch.testing.assert_close(torch.compile(model, backend="delegate")(x), model(x))
"""
TOKENIZER_OBJECTS = """
import tokenizers, delegate.llm
tokenizer = tokenizers.Tokenizer.from_file("chat/tokenizer.json")
replies = set()
for given in (None, tokenizer, tokenizer.compile()):
    with delegate.llm.load("chat.pte", tokenizer=given) as llm:
        replies.add("".join(llm.complete("Hi", max_new_tokens=6, stop_ids=[])))
assert len(replies) == 1 and all(replies), replies
"""
# The WebGPU provider is only registered: it is built on Dawn, which refuses older software drivers.
EXPORT_FOR_PEERS = """
import sys, onnxruntime, torch
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import models, peers
model, x = torch.nn.Linear(8, 8).eval().requires_grad_(False), torch.randn(3, 8)
peers.export_onnx(model, x, Path("model.onnx"))
(y,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
torch.testing.assert_close(torch.from_numpy(y), model(x))
assert peers._webgpu_device()
"""


@dataclass
class Install:
    environment: Path
    source: Path  # a copy of the checkout

    @property
    def python(self) -> Path:
        return self.environment / "bin" / "python"

    @property
    def site(self) -> Path:
        return next(self.environment.glob("lib/python*/site-packages"))

    def delegate(self, *arguments: str, code: int = 0) -> str:
        cache = f"XDG_CACHE_HOME={Path.cwd()}"  # `chat` keeps its exports there
        return call("env", cache, self.environment / "bin" / "delegate", *arguments, code=code)

    def script(self, path: str, *arguments: str) -> str:
        return call(self.python, self.source / path, *arguments)


def call(*command: str | Path, code: int = 0, cwd: Path | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == code, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stderr if code else done.stdout


def make_samples(folder: Path, root: Path) -> None:
    """Models and inputs, with the answers of PyTorch and of transformers."""
    sys.path[:0] = [str(root), str(root / "tests"), str(root / "tests" / "pipelines")]
    import pyarrow as pa
    import pyarrow.parquet as pq
    import soundfile
    import speech_models
    import stand_ins
    import torch
    import transformers as hf
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    from delegate.export import export, export_llm, export_pipeline
    from delegate.pipelines.audio import read_audio

    folder.mkdir()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval(), torch.randn(3, 8)
    export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).save(folder / "model.pte")
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "expected.npy", model(x).detach().numpy())
    pq.write_table(pa.table({"id": range(len(x)), "x": x.tolist()}), folder / "rows.parquet")
    Image.effect_noise((40, 50), 64).save(folder / "noise.png")

    stand_ins.save_text_classifier(folder / "text")
    stand_ins.save_image_classifier(folder / "images")
    for name, task, given in (
        ("text", "text-classification", PROMPT),
        ("images", "image-classification", str(folder / "noise.png")),
    ):
        export_pipeline(folder / name).save(folder / f"{name}.pte")
        best = hf.pipeline(task, str(folder / name))(given)[0]
        (folder / f"{name}.json").write_text(json.dumps(best))

    stand_ins.save_embedder(folder / "embed")
    export_pipeline(folder / "embed").save(folder / "embed.pte")
    np.save(folder / "embedding.npy", SentenceTransformer(str(folder / "embed")).encode(PROMPT))

    whisper = speech_models.save_whisper(folder / "speech")
    export_pipeline(whisper).save(folder / "speech.pte")
    soundfile.write(folder / "sound.flac", speech_models.sound(1, rate=44100), 44100)
    heard = speech_models.speech_reference(whisper)(read_audio(folder / "sound.flac", 16000))
    (folder / "transcript.txt").write_text(heard["text"].strip() + "\n")

    stand_ins.save_chat_model(folder / "chat")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "chat")
    llm = hf.AutoModelForCausalLM.from_pretrained(folder / "chat").requires_grad_(False)
    for token, row in enumerate(llm.lm_head.weight):  # so that it replies in letters, and at length
        row *= tokenizer.decode(token).isalpha() and token not in llm.config.eos_token_id
    llm.save_pretrained(folder / "chat")
    export_llm(folder / "chat", 64, None, "fp32").save(folder / "chat.pte")
    messages = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(messages, return_tensors="pt")
    tokens = llm.generate(**prompt, max_new_tokens=REPLY_TOKENS, pad_token_id=0)
    (folder / "reply.txt").write_text(tokenizer.decode(tokens[0, -REPLY_TOKENS:]), "utf-8")


def check_whole(install: Install) -> None:
    """A package or a template that pyproject.toml does not list drops out silently."""
    for folder in ("delegate", *SUBPACKAGES):
        installed = install.site / "delegate" / (folder if folder in SUBPACKAGES else "")
        for file in (install.source / folder).rglob("*.*"):
            is_there = (installed / file.relative_to(install.source / folder)).exists()
            assert is_there or file.name == "tsconfig.json", f"{file} is left out"
    assert list(install.site.glob("delegate-*.dist-info/licenses/LICENSE"))


def check_light(install: Install) -> None:
    files = [
        Path(str(file.locate()))
        for package in importlib.metadata.distributions(path=[str(install.site)])
        if package.name != "numpy"
        for file in package.files or ()
    ]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    seconds = min(float(call(install.python, "-c", IMPORT)) for _ in range(5))
    assert megabytes < MOST_MEGABYTES and seconds < MOST_IMPORT_SECONDS, (megabytes, seconds)
    print(f"{megabytes:.1f} MB besides numpy, imported in {seconds:.2f} s")


def check_run(install: Install, *settings: str) -> None:
    arguments = "run", "model.pte", "x.npy", "-o", "found.npy"
    call("env", *settings, install.python, "-m", "delegate", *arguments)
    np.testing.assert_allclose(np.load("found.npy"), np.load("expected.npy"), atol=1e-5)


def run_without_torch(install: Install) -> None:
    check_whole(install)
    check_light(install)
    assert "pip install" in install.delegate("export", "model.pte", "-o", "other.pte", code=1)
    report = json.loads(install.delegate("inspect", "model.pte", "--html", "model.html", "--json"))
    assert "aten.gelu.default" in report["methods"][0]["ops"]
    install.delegate("web", "model.pte", "-o", "site")
    check_run(install)


def run_with_dawn(install: Install) -> None:
    """On the default library, and on Dawn unless it refuses the adapter, as it does old drivers."""
    check_run(install)
    command = "env", "DELEGATE_BACKEND=dawn", install.python, "-m", "delegate", "devices"
    report = subprocess.run(command, capture_output=True, text=True)
    if "Dawn does not offer" in report.stdout:
        print("Dawn loads, but refuses an adapter here, so no model ran on it")
    else:
        check_run(install, "DELEGATE_BACKEND=dawn")


def check_reply(install: Install, model: str, *options: str) -> None:
    asked = "--prompt", PROMPT, "--max-new-tokens", str(REPLY_TOKENS)
    found, expected = install.delegate("chat", model, *asked, *options), Path("reply.txt")
    assert found == expected.read_text("utf-8") + "\n", found


def chat_from_file(install: Install) -> None:
    check_reply(install, "chat.pte")
    call(install.python, "-c", TOKENIZER_OBJECTS)


def serve_from_file(install: Install) -> None:
    """A chat, a schema, an embedding and a transcription, from one server."""

    def post(path: str, body: bytes, content_type: str = "application/json") -> Any:
        request = urllib.request.Request(f"{url}/{path}", body, {"Content-Type": content_type})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    assert not (install.site / "torch").exists()
    files = "chat.pte", "embed.pte", "speech.pte"
    command = install.environment / "bin" / "delegate", "serve", *files, "--port", "0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(x for x in server.stderr or () if x.startswith("Serving at ")).split()[-1]
            asked = {"model": "chat", "messages": [{"role": "user", "content": PROMPT}]}
            schema = {"type": "json_schema", "json_schema": {"schema": {"const": "yes"}}}
            for fields, expected in (
                ({"max_tokens": REPLY_TOKENS}, Path("reply.txt").read_text("utf-8")),
                ({"response_format": schema, "ignore_eos": True, "logprobs": True}, '"yes"'),
            ):
                found = post("chat/completions", json.dumps(asked | fields).encode())
                assert found["choices"][0]["message"]["content"] == expected
            found = post("embeddings", json.dumps({"model": "embed", "input": PROMPT}).encode())
            vector = found["data"][0]["embedding"]
            np.testing.assert_allclose(vector, np.load("embedding.npy"), atol=1e-4)
            part = b"--boundary\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
            form = part % (b"model", b"speech")
            form += part % (b'file; filename="sound.flac"', Path("sound.flac").read_bytes())
            kind = "multipart/form-data; boundary=boundary"
            found = post("audio/transcriptions", form + b"--boundary--\r\n", kind)
            check_transcript(found["text"].strip() + "\n")
        finally:
            server.terminate()
    assert server.returncode == 0


def export_and_chat(install: Install) -> None:
    check_reply(install, "./chat", "--weights", "float", "--precision", "fp32")


def check_label(install: Install, name: str, given: str) -> None:
    score, label = install.delegate("run", f"{name}.pte", given).split()[:2]
    expected = json.loads(Path(f"{name}.json").read_text())
    assert label == expected["label"] and abs(float(score) - expected["score"]) < 1e-3, score


def check_transcript(found: str) -> None:
    assert found == Path("transcript.txt").read_text(), found


def export_and_label(install: Install) -> None:
    assert "Task: image-classification" in install.delegate(
        "export", "./images", "-o", "images.pte"
    )
    check_label(install, "images", "noise.png")
    check_transcript(install.delegate("run", "speech.pte", "sound.flac"))


def run_examples(install: Install) -> None:
    assert "LABEL_" in install.script("examples/classify_image.py", "noise.png", "--random")
    check_transcript(install.script("examples/transcribe.py", "sound.flac", "--file", "speech.pte"))


def infer_on_ray(install: Install) -> None:
    import pyarrow.parquet as pq

    arguments = "model.pte", "rows.parquet", "results", "--columns", "x", "--workers", "1"
    install.script("examples/batch_inference.py", *arguments)
    found = pq.read_table("results").sort_by("id")["output_0"].to_pylist()
    np.testing.assert_allclose(found, np.load("expected.npy"), atol=1e-5)


def run_tests(install: Install) -> None:
    """Imports every test module, and runs a few tests."""
    call(install.python, "-B", "-m", "pytest", "-k", "test_text", cwd=install.source)


def lint(install: Install) -> None:
    """Type-checks one package: the whole project's types need torch, which this extra lacks."""
    call(install.python, "-m", "ruff", "check", "--no-cache", cwd=install.source)
    options = "--cache-dir", Path.cwd(), "--follow-imports", "silent", "-p", "delegate.schema"
    call(install.python, "-m", "mypy", *options, cwd=install.source)


JOBS: dict[str, Callable[[Install], object]] = {
    "wheel": run_without_torch,
    "git": run_without_torch,
    "dawn": run_with_dawn,
    "export": lambda install: call(install.python, "-c", EXPORT),
    "llm": chat_from_file,
    "serve": serve_from_file,
    "chat": export_and_chat,
    "text": lambda install: check_label(install, "text", PROMPT),
    "images": lambda install: check_label(install, "images", "noise.png"),
    "audio": lambda install: check_transcript(install.delegate("run", "speech.pte", "sound.flac")),
    "tasks": export_and_label,
    "examples": run_examples,
    "ray": infer_on_ray,
    "benchmarks": lambda install: call(
        install.python, "-c", EXPORT_FOR_PEERS, install.source / "benchmarks"
    ),
    "fuzz": lambda install: install.script(
        "tests/fuzz_files.py", "graph", "--seconds", "1", "--findings", "findings"
    ),
    "test": run_tests,
    "lint": lint,
}
