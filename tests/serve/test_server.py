"""A real server on localhost, driven with OpenAI's client, which checks every response's type."""

import contextlib
import http.client
import io
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest
import soundfile
import stand_ins
import torch
import transformers as hf
from formats.damage import EXECUTORCH_FILES
from formats.test_versions import FOLDER as RELEASED_FILES
from pipelines import speech_models
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import delegate.llm
from delegate.export import export_llm, export_pipeline
from delegate.serve import engine, limits
from delegate.serve.models import load
from delegate.serve.server import Server, listen

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions

KEY, CONTEXT, SLOTS = "secret", 400, 2
CALL = '{"name": "clock", "arguments": {"city": "Oslo"}}'
TEMPLATE = """\
{%- for tool in tools or [] %}({{ tool.function.name }}){% endfor %}
{%- for m in messages %}{{ m.role[0] }}{{ m.name }}:{{ m.content }}
  {%- for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};
{%- endfor %}{{ '!' if enable_thinking is false }}a:"""
HELLO = [{"role": "user", "content": "Hi"}]
FORM = {"Content-Type": "multipart/form-data; boundary=x"}
END, MARK, CALL_TOKEN = 256, 257, 258
LETTERS = {str(token): 100 for token in range(64, 72)}  # a to h


class City(pydantic.BaseModel):
    is_big: bool


class Clock(pydantic.BaseModel):
    city: City


TOOLS = [
    {"type": "function", "function": {"name": "clock", "parameters": Clock.model_json_schema()}}
]


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["</s>", "[TOOL_CALLS]"])
    backend.add_tokens([CALL])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = hf.LlamaConfig(**stand_ins.SIZES | {"vocab_size": 260}, eos_token_id=END)
    model = hf.LlamaForCausalLM(config).eval()
    model.generation_config.update(repetition_penalty=1.3, max_new_tokens=7)
    return model


@pytest.fixture(scope="module")
def file(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "chat.pte"
    export_llm(model, CONTEXT, None, "fp32", tokenizer=tokenizer).save(path)
    return path


@pytest.fixture(scope="module")
def served(file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    stand_ins.save_embedder(folder)
    programs = {"chat": delegate.load(file), "embed": export_pipeline(folder)}
    programs["hear"] = export_pipeline(speech_models.save_whisper(tmp_path_factory.mktemp("hear")))
    served = {name: load(program, SLOTS) for name, program in programs.items()}
    yield served
    for each in served.values():
        each.close()


@contextlib.contextmanager
def running(served):
    with listen("127.0.0.1", 0) as listener:
        server = Server(served, listener, KEY, ["http://friend.example"])
        thread = threading.Thread(target=server.serve_until_stopped)
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def port(served):
    with running(served) as port:
        yield port


def client_of(port, key=KEY):
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(port):
    with client_of(port) as client:
        yield client


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(**{"model": "chat", "messages": messages, **fields})


def raw(port, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Authorization": f"Bearer {KEY}", **headers}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def until(condition):
    deadline = time.monotonic() + 120  # only so that a failure does not hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def begun(port, **fields):
    """A connection that has asked for a long completion, and reads nothing."""
    asked = {"model": "chat", "prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True, **fields}
    return sent(port, "/v1/completions", json.dumps(asked))


def sent(port, path, body, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, body, {"Authorization": f"Bearer {KEY}", **headers})
    return contextlib.closing(connection)


def test_a_chat_has_the_defaults_of_the_models_generation_config(client, model, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, return_tensors="pt", enable_thinking=False)
    count = prompt["input_ids"].shape[1]
    expected = tokenizer.decode(model.generate(**prompt)[0, count:], skip_special_tokens=True)
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    found = chat(client, extra_body=extra, user="me", stop=None)
    assert (found.choices[0].message.content, found.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (found.usage.prompt_tokens, found.usage.total_tokens) == (count, count + 7)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    usage = {"include_usage": True}
    *chunks, last = chat(client, parts, extra_body=extra, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[-1].choices[0].delta.to_dict() == {}
    assert (last.choices, last.usage, last.id) == ([], found.usage, chunks[0].id)


def test_clients_at_once_get_what_the_library_gives(client, served):
    def ask(seed):
        found = client.completions.create(
            model="chat", prompt=["Hi", "é" * seed + "?"], n=2, seed=seed, temperature=1, top_p=0.9
        )
        assert [choice.index for choice in found.choices] == [0, 1, 2, 3]
        return [choice.text for choice in found.choices]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(ask, range(4)))
    options = {"max_new_tokens": 7, "repetition_penalty": 1.3, "temperature": 1, "top_p": 0.9}
    for seed, texts in enumerate(found):
        asked = [(prompt, seed + n) for prompt in ("Hi", "é" * seed + "?") for n in range(2)]
        llm = served["chat"].llm
        assert texts == ["".join(llm.complete(x, seed=own, **options)) for x, own in asked]


def test_no_part_of_a_stop_string_is_sent_as_text_or_as_logprobs(client):
    fields = {"logit_bias": LETTERS, "max_completion_tokens": 14, "temperature": 2, "seed": -3}
    whole = chat(client, **fields).choices[0].message.content
    stop = whole[9:13]
    expected = whole[: whole.index(stop)]
    chunks = list(chat(client, **fields, stop=stop, stream=True, logprobs=True, top_logprobs=2))
    choices = [chunk.choices[0] for chunk in chunks]
    entries = [entry for x in choices if x.logprobs for entry in x.logprobs.content]
    assert "".join(x.delta.content or "" for x in choices) == expected
    assert "".join(entry.token for entry in entries) == expected
    assert choices[-1].finish_reason == "stop" and len(entries[0].top_logprobs) == 2


def test_logprobs_spell_parts_of_characters(client, model, tokenizer):
    ids = tokenizer.encode("é")
    fields = {"logit_bias": {ids[0]: 100, ids[1]: 90}, "max_tokens": 2}
    found = chat(client, **fields, logprobs=True).choices[0]
    assert found.message.content == "é"
    assert [entry.bytes for entry in found.logprobs.content] == [[0xC3], [0xA9]]
    listed = client.completions.create(model="chat", prompt=[5, 6], logprobs=1, **fields)
    expected = model(torch.tensor([[5, 6, ids[0]]])).logits[0, 1:].log_softmax(1)[[0, 1], ids]
    logprobs = listed.choices[0].logprobs
    np.testing.assert_allclose(logprobs.token_logprobs, expected.detach(), atol=1e-3)
    assert logprobs.text_offset[0] == 2 and len(logprobs.top_logprobs[0]) == 2


def test_a_completion_streams_after_its_echo_until_the_context_is_full(port):
    prompt = "a" * (CONTEXT - 2)
    asked = {"model": "chat", "prompt": prompt, "stream": True, "echo": True, "logit_bias": LETTERS}
    _, body, headers = raw(port, "/v1/completions", json.dumps(asked))
    *events, done, rest = body.decode().split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    text = "".join(choice["text"] for choice in choices)
    assert text.startswith(prompt) and len(text) == CONTEXT + 1
    assert (choices[-1]["finish_reason"], done, rest) == ("length", "data: [DONE]", "")
    assert headers["Content-Type"].startswith("text/event-stream")


def test_a_reply_follows_its_schema(client):
    found = client.chat.completions.parse(
        model="chat", messages=HELLO, response_format=Clock, max_tokens=80, temperature=1
    )
    assert isinstance(found.choices[0].message.parsed, Clock)
    closing = {ord("}") - 33: 100}
    found = chat(client, response_format={"type": "json_object"}, logit_bias=closing).choices[0]
    assert (found.message.content, found.finish_reason) == ("{}", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_reaches_the_template(client, tokenizer, stream):
    # Each token is penalized once it is used, so they come in the order of their biases.
    fields = {"logit_bias": {MARK: 100, CALL_TOKEN: 75, END: 50}, "tools": TOOLS}
    fields |= {"model": "chat", "messages": HELLO, "extra_body": {"repetition_penalty": 10}}
    if stream:
        chunks = [x.choices[0] for x in client.chat.completions.create(**fields, stream=True)]
        assert not any(choice.delta.content for choice in chunks)
        choice, message = chunks[-1], {"role": "assistant", **chunks[-2].delta.to_dict()}
        (call,) = chunks[-2].delta.tool_calls
    else:
        choice = client.chat.completions.create(**fields).choices[0]
        (call,), message = choice.message.tool_calls, choice.message
        assert message.content is None
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "clock")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    later = chat(client, [*HELLO, message, result], tools=TOOLS)
    prompt = '(clock)u:Hi;a:{"city": "Oslo"};tclock:noon;a:'
    expected = client.completions.create(model="chat", prompt=prompt)
    assert later.usage == expected.usage
    assert later.choices[0].message.content == expected.choices[0].text


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "clock"}}]
)
def test_a_call_that_is_required_follows_the_tools_schema(client, choice):
    found = chat(client, tools=TOOLS, tool_choice=choice, max_tokens=120).choices[0]
    Clock.model_validate_json(found.message.tool_calls[0].function.arguments)


def test_embeddings_are_the_pipelines(client, served, port):
    texts = ["a b", "c"]
    expected = served["embed"].pipeline(texts)
    found = client.embeddings.create(model="embed", input=texts, encoding_format="float")
    np.testing.assert_allclose([item.embedding for item in found.data], expected, atol=1e-6)
    with openai.OpenAI(base_url=client.base_url, api_key=KEY) as lenient:  # it asks for base64
        (short,) = lenient.embeddings.create(model="embed", input="a b", dimensions=4).data
    cut = expected[0, :4]
    np.testing.assert_allclose(short.embedding, cut / np.linalg.norm(cut), atol=1e-5)
    for given in ([], "", [[1, 2]]):
        with pytest.raises(openai.BadRequestError, match="input"):
            client.embeddings.create(model="embed", input=given)


def recording(seconds):
    file = io.BytesIO()
    soundfile.write(file, speech_models.sound(seconds), speech_models.RATE, format="WAV")
    return file.getvalue()


def test_a_transcription_is_the_pipelines(client, served):
    sound, pipeline = recording(1), served["hear"].pipeline

    def transcribe(content=sound, **fields):
        return client.audio.transcriptions.create(model="hear", file=("a.wav", content), **fields)

    assert transcribe().text == transcribe(response_format="text") == pipeline(sound)["text"] != ""
    hints = {"language": "fr", "prompt": "ab"}
    assert transcribe(**hints).text == pipeline(sound, **hints)["text"] != pipeline(sound)["text"]
    first = pipeline(sound, return_timestamps=True)["chunks"][0]
    start = f"1\n00:00:{first['timestamp'][0]:06.3f} --> "
    subtitles = transcribe(response_format="vtt")
    assert subtitles.startswith(f"WEBVTT\n\n{start}")
    assert subtitles.splitlines()[4] == " ".join(first["text"].split())
    assert transcribe(response_format="srt") == subtitles[8:].replace(".", ",")
    bad = {"content": b"no sound", "include": ["logprobs"], "temperature": "warm", "language": "xx"}
    for name, value in bad.items():
        with pytest.raises(openai.BadRequestError):
            transcribe(**{name: value})


def form_of(sound, *others):
    parts = [(b"model", b"hear"), (b"file; filename=a.wav", sound), *others]
    part = b"--x\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    return b"".join(part % pair for pair in parts) + b"--x--"


def test_a_form_is_read_whole_or_refused(port, served, monkeypatch):
    def post(body, **headers):
        status, content, _ = raw(port, "/v1/audio/transcriptions", body, **FORM | headers)
        return status, json.loads(content)

    sound = recording(1)
    expected = served["hear"].pipeline(sound, language="fr", prompt="é")["text"]
    hints = (b"language; filename=language", b"fr"), (b"prompt", "é".encode())
    assert post(form_of(sound, *hints)) == (200, {"text": expected})
    for file_name in (b"", b"; filename*=UTF-8''a.wav"):  # the first is `curl -F 'file=<a.wav'`
        body = form_of(sound, *hints).replace(b"; filename=a.wav", file_name)
        assert post(body) == (200, {"text": expected})
    for body, cause in (
        (form_of(sound)[:-100], "cut short"),
        (form_of(sound, *hints)[:-4], "cut short"),
        (form_of(sound, (b"prompt", b"caf\xe9")), "prompt: expected text in UTF-8"),
        (form_of(sound, (b"prompt; filename=p", b"caf\xe9")), "prompt: expected text in UTF-8"),
        (form_of(sound, *hints * 40), "over 64 parts"),
        (form_of(sound).replace(b"name=file; ", b""), "a part has no name"),
        (form_of(sound).replace(b"Content-Disposition:", b"Content Disposition"), "not valid"),
    ):
        status, found = post(body)
        assert status == 400 and cause in found["error"]["message"], cause
    for kind in ("application/json", "multipart/form-data"):
        assert "expected a body of multipart" in str(post(b"{}", **{"Content-Type": kind}))
    monkeypatch.setattr(limits, "AUDIO_BYTES", 100)
    assert post(form_of(bytes(100)))[0] == 413


def test_a_transcription_ends_when_its_client_leaves(served, port, monkeypatch):
    model, encoded = served["hear"], []
    generator = model.pipeline._model._generator
    encode = generator.encode

    def slowly(*args):
        encoded.append(encode(*args))
        until(model.program._before_call)  # which raises once the server has noticed

    monkeypatch.setattr(generator, "encode", slowly)
    body = form_of(recording(1))
    with sent(port, "/v1/audio/transcriptions", body, **FORM):
        until(lambda: encoded)
        with sent(port, "/v1/audio/transcriptions", body, **FORM):
            until(lambda: model.places.taken == 2)
        until(lambda: model.places.taken == 1)  # the one that only waited
    until(lambda: model.places.taken == 0)
    assert len(encoded) == 1 and not model.turn.locked()


@pytest.mark.parametrize(
    ("file", "at_once"),
    [(EXECUTORCH_FILES / "language_model.pte", 1), (RELEASED_FILES / "1_llama.pte", 3)],
    ids=["executorch", "released"],
)
def test_files_from_elsewhere_are_served_and_never_evicted(file, at_once, monkeypatch):
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(32)}, "w0"))
    prompts, seated = [[1, 2, 3, 4, 5], [9], [7, 8, 3], [6, 6]], []
    with delegate.llm.load(file, words) as alone:
        expected = [alone.decode(alone.generate(x, 8, stop_ids=())).split() for x in prompts]
    assert len({*map(tuple, expected)}) > 1
    with contextlib.closing(load(delegate.load(file), 3, words)) as model:
        assert model.llm.max_sequences == at_once
        seat = model.llm._decoder.seat
        monkeypatch.setattr(model.llm._decoder, "seat", lambda *args: seated.append(seat(*args)))
        fields = {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
        with running({"old": model}) as port, client_of(port) as client:

            def ask(prompt):
                found = client.completions.create(model="old", prompt=prompt, **fields)
                return found.choices[0].text.split()

            with ThreadPoolExecutor(len(prompts)) as pool:
                assert list(pool.map(ask, prompts)) == expected
            with pytest.raises(openai.BadRequestError, match="no chat template"):
                chat(client, model="old")
    assert len(seated) == len(prompts)


def test_a_stream_gets_its_first_text_at_once_and_the_rest_in_few_writes(port, served, monkeypatch):
    monkeypatch.setattr(engine, "_WRITE_SECONDS", 1e9)
    monkeypatch.setattr(served["chat"].engine, "_next_write", float("inf"))
    with begun(port, stream=True, max_tokens=70, logit_bias=LETTERS) as connection:
        *writes, end = iter(connection.getresponse().read1, b"")
    chunks = [json.loads(write.removeprefix(b"data: ")) for write in writes]
    assert [len(chunk["choices"][0]["text"]) for chunk in chunks] == [1, 69]
    assert end == b"data: [DONE]\n\n"


def test_a_stream_that_fails_gets_its_text_first(client, served, monkeypatch):
    decoder, step = served["chat"].llm._decoder, served["chat"].llm._decoder.step

    def failing(rows, **options):
        if len(rows[0].tokens) >= rows[0].seated_at + 6:
            raise RuntimeError
        step(rows, **options)

    monkeypatch.setattr(decoder, "step", failing)
    monkeypatch.setattr(served["chat"].engine, "_next_write", float("inf"))
    chunks, texts = chat(client, max_tokens=20, logit_bias=LETTERS, stream=True), []
    with pytest.raises(openai.APIError, match="the server failed"):
        texts.extend(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len("".join(texts)) == 6


def test_no_number_of_sequences_compiles_after_loading(file, device, monkeypatch):
    model = load(delegate.load(file), 6)
    monkeypatch.setattr(device.gpu, "pipelines", lambda sources: pytest.fail("it compiles"))
    options = model.defaults | {"max_new_tokens": 3, "stop_ids": ()}
    for count in range(1, 7):
        for sampling in ({}, {"temperature": 0.7}):
            assert len(model.llm.generate_batch([[1]] * count, **options | sampling)) == count
    model.close()


def test_the_example_of_the_docs_runs(port, capsys):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text("utf-8")
    code = page.split("```py\n")[1].split("```")[0]
    assert code.count("127.0.0.1:8000") == 1
    exec(code.replace(":8000", f":{port}").replace("unused", KEY), {})
    assert capsys.readouterr().out


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": limits.CHOICES + 1}, "n"),
        ({"stop": ["x"] * (limits.STOPS + 1)}, "stop"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 999}, "logprobs"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"model": "embed"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * (limits.MESSAGES + 1)}, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{**HELLO[0], "content": [{"type": "file"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{**HELLO[0], "content": "a" * CONTEXT}]}, "messages"),
        ({"messages": [{**HELLO[0], "content": "a" * 10**6}]}, "messages"),
        ({"response_format": schema_format({"$ref": "#/nowhere"})}, "response_format"),
        ({"response_format": schema_format({"title": "x" * 10**5})}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [openai.pydantic_function_tool(Clock)]}, "tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_a_400_that_names_it(client, monkeypatch, fields, param):
    monkeypatch.setattr(limits, "LOGPROBS_IN_ALL", 64 * 20 * CONTEXT // 2)
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, stream=True, **fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_the_other_errors_have_openais_form(client, port):
    assert [model.id for model in client.models.list()] == ["chat", "embed", "hear"]
    assert client.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError) as raised:
        chat(client, model="other")
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError), client_of(port, "wrong") as stranger:
        stranger.models.list()
    path, broken = "/v1/completions", '{"model": "chat", "prompt": "\\ud800", "\\ud800": 1}'
    for status, (found, body, _) in [
        *((400, raw(port, path, body)) for body in ("{", "[]", "[" * 10**5, b"\xff", broken)),
        (400, raw(port, path, '{"model": "chat", "prompt": "a", "top_p": NaN}')),
        (400, raw(port, "/v1/audio/transcriptions", "{}")),
        (403, raw(port, "/v1/models", Origin="http://other.example")),
        (404, raw(port, "/v1/other")),
        (405, raw(port, path)),
        (413, raw(port, path, "", **{"Content-Length": str(limits.JSON_BYTES + 1)})),
        (413, raw(port, path, iter([b" " * limits.JSON_BYTES, b" "]))),
    ]:
        assert found == status
        openai.types.ErrorObject.model_validate(json.loads(body)["error"])
    assert raw(port, "/health", Authorization="")[0] == 200
    status, _, headers = raw(port, "/v1/models", Origin="http://friend.example")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "http://friend.example")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_its_clients_leave(client, served, port, monkeypatch, stream):
    monkeypatch.setattr(limits, "QUEUE", 20)
    model = served["chat"]
    step = model.llm._decoder.step

    def slowly(*args, **options):
        time.sleep(0.002)  # a fast GPU could otherwise end the replies before their client leaves
        return step(*args, **options)

    monkeypatch.setattr(model.llm._decoder, "step", slowly)
    until(lambda: model.places.taken == 0)
    before = model.llm.tokens_generated
    with begun(port, n=20, stream=stream):
        until(lambda: model.llm.tokens_generated > before)
        with pytest.raises(openai.RateLimitError):
            chat(client, n=19)
    until(lambda: model.places.taken == 0)
    assert model.llm.tokens_generated - before < 10 * CONTEXT
    assert chat(client).choices[0].finish_reason == "length"


def test_a_panic_fails_the_running_replies_and_the_server_goes_on(client, served, monkeypatch):
    def panic(*args):
        raise BaseException("as a library in Rust does")

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(served["chat"].llm._decoder, "step", panic)
        chat(client, n=3)
    assert chat(client).choices[0].finish_reason == "length"
    until(lambda: served["chat"].places.taken == 0)


def test_a_failed_step_reaches_only_its_own_client(client, served, monkeypatch, caplog):
    decoder = served["chat"].llm._decoder
    step, expected = decoder.step, chat(client, max_tokens=30).choices[0].message.content

    def failing(rows, **options):
        if any(row.sampler.logprobs == 1 and len(row.tokens) > 9 for row in rows):
            raise RuntimeError("a request's\ntext \x1b[2J")
        step(rows, **options)

    monkeypatch.setattr(decoder, "step", failing)
    good = chat(client, max_tokens=30, stream=True)
    with pytest.raises(openai.InternalServerError):
        chat(client, logprobs=True, top_logprobs=1)
    with pytest.raises(openai.APIError, match="the server failed"):
        list(chat(client, logprobs=True, top_logprobs=1, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in good) == expected
    assert "request's\\ntext \\x1b" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to catch")
def test_the_command_needs_no_torch_and_lets_replies_end_at_sigterm(file):
    code = "import sys; sys.modules['torch'] = None; from delegate.cli import main; exit(main())"
    command = [sys.executable, "-c", code, "serve", file, "--port", "0", "--max-sequences", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving at "))
            port = int(line.removeprefix("Serving at http://127.0.0.1:").split("/")[0])
            assert raw(port, "/v1/models", Host="page.example")[0] == 403
            stalled = begun(port, stream=True, max_tokens=100, logprobs=20)
            with stalled, client_of(port) as client:
                chunks = chat(client, stream=True, max_tokens=60, logit_bias=LETTERS)
                next(chunks)
                process.send_signal(signal.SIGTERM)
                assert len("".join(x.choices[0].delta.content or "" for x in chunks)) == 60
                assert process.wait(120) == 0
        finally:
            process.kill()
