"""`pumice serve`, through OpenAI's own client and through plain HTTP."""

import contextlib
import functools
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import pumice.text
from pumice.text import _server
from text_models import user, write_model

CHAT, KEY = "/v1/chat/completions", "open-sesame"


class Server:
    def __init__(self, process, key):
        self.process = process
        found = next(filter(None, (re.search(r"http://127.0.0.1:(\d+)/v1", line) for line in process.stderr)))
        self.port = int(found[1])
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = openai.OpenAI(base_url=found[0], api_key=key or "unused", max_retries=0, timeout=120)

    def send(self, body, headers=None, path=CHAT):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, self.headers | (headers or {}))
        return connection

    def ask(self, body, headers=None, path=CHAT):
        with contextlib.closing(self.send(body, headers, path)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def is_busy(self):
        status, _ = self.ask({"messages": user("a"), "max_tokens": 1})
        assert status in (200, 429)
        return status == 429

    def is_busy_with(self, body):
        with contextlib.closing(self.send(body)):
            return self.is_busy()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline


@contextlib.contextmanager
def serving(folder, *options, key=None):
    command = [sys.executable, "-m", "pumice", "serve", folder, "--device", "cpu", "--port", "0", "--name", "tiny"]
    command += [*options, *(["--api-key", key] if key else [])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, key)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module")
def model(folder):
    return pumice.text.load(folder, "cpu")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running


def test_the_model_is_listed(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_a_chat_is_answered_whole_and_streamed(server, model):
    messages = [{"role": "developer", "content": "Be brief"}, *user([{"type": "text", "text": "Qué?"}])]
    plain = [{"role": "system", "content": "Be brief"}, *user("Qué?")]
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
    expected, counts = model.generate(plain, 20, **options), (len(model.encode(plain)), 20)
    options |= {"model": "tiny", "messages": messages, "max_completion_tokens": 20}

    whole = server.client.chat.completions.create(**options)
    type(whole).model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")

    *chunks, last = server.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.id) == ("assistant", [], chunks[0].id)
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
    assert last.usage.prompt_tokens_details.cached_tokens > 0

    # Programs send a reply back as they got it.
    options["messages"] = [*messages, whole.choices[0].message.model_dump(), *user("And?")]
    assert server.client.chat.completions.create(**options).usage.prompt_tokens > sum(counts)


def test_a_text_is_completed_whole_and_streamed(server, model):
    expected = model.generate("the", 16)
    for prompt in ("the", ["the"], model.encode("the"), [model.encode("the")]):
        assert server.client.completions.create(model="tiny", prompt=prompt).choices[0].text == expected
    stop = expected[6:8]
    chunks = list(server.client.completions.create(model="tiny", prompt="the", stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_values_that_ask_for_nothing_are_accepted(server, model):
    body = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "logprobs": False, "tools": []}
    body |= {"response_format": {"type": "text"}, "user": "me", "stop": None, "top_k": -1, "seed": -1, "audio": None}
    _, reply = server.ask(body | {"messages": user("a"), "max_tokens": 5, "temperature": 1, "top_p": 0})
    assert reply["choices"][0]["message"]["content"] == model.generate(user("a"), 5)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"n": 2}, 400, "n can only be 1"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"logprobs": 0}, 400, "logprobs"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"temprature": 1}, 400, "temprature is not supported"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"repetition_penalty": 1e300}, 400, "repetition_penalty"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, 400, "image_url"),
        ({"messages": user("\ud800")}, 400, "the body"),
        ({"messages": user("1" * 300), "stream": True}, 400, "context of 256"),
        ({"messages": user("1" * 3_000_000)}, 400, "context of 256"),
        ({"max_tokens": 250}, 400, "context of 256"),
        ({"max_tokens": 10**30}, 400, "context of 256"),
        ({"model": "other"}, 404, "the model here is 'tiny'"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(server, change, status, message):
    given, reply = server.ask({"messages": user("a")} | change)
    assert (given, [*reply["error"]]) == (status, ["message", "type", "param", "code"])
    assert message in reply["error"]["message"]
    assert (reply["error"]["code"] == "context_length_exceeded") == ("context" in message)


@pytest.mark.parametrize(
    ("body", "headers", "path", "status"),
    [
        ("{", {}, CHAT, 400),
        (b"\xff", {}, CHAT, 400),
        ("[" * 100_000, {}, CHAT, 400),
        ({"prompt": ["a", "b"]}, {}, "/v1/completions", 400),
        ({"prompt": [10**30]}, {}, "/v1/completions", 400),
        ("", {"Content-Length": "5000000"}, CHAT, 413),
        ([b" " * 1_000_000] * 5, {}, CHAT, 413),  # in chunks, with no length
        (None, {}, CHAT, 405),
        (None, {}, "/docs", 404),
        ({"messages": user("a")}, {"Origin": "https://pages.example"}, CHAT, 403),
        ({"messages": user("a")}, {"Origin": "null"}, CHAT, 403),
        (None, {"Sec-Fetch-Site": "cross-site"}, "/v1/models", 403),
        (None, {"Host": "rebound.example", "Origin": "http://rebound.example"}, "/v1/models", 403),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_request_gets_an_error_in_the_usual_form(server, body, headers, path, status):
    given, reply = server.ask(body, headers, path)
    assert (given, reply["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:1", "127.0.0.1"])
def test_every_name_of_loopback_is_served(server, host):
    assert server.ask(None, {"Host": host, "Origin": f"http://{host}"}, "/v1/models")[0] == 200


def test_a_host_beyond_loopback_needs_a_key(monkeypatch):
    monkeypatch.delattr(socket, "create_server")  # so nothing listens, whatever happens
    for host, key in (("0.0.0.0", None), ("::", None), ("", None), ("0.0.0.0", "")):
        with pytest.raises(pumice.InputError, match="key"):
            _server.listen(host, 0, key)


def test_a_taken_port_is_explained(server):
    with pytest.raises(pumice.InputError, match=f"cannot listen on port {server.port}"):
        _server.listen("127.0.0.1", server.port, None)


def converse(server, number, tokens):
    """Gives a client's text, or None for every fourth, which hangs up."""
    options = {"messages": user(f"Question {number % 32}" * (1 + number % 4)), "max_tokens": tokens}
    if number % 8 == 3:
        return server.send(options).close()
    if number % 2 == 0:
        return server.client.chat.completions.create(model="tiny", **options).choices[0].message.content
    with server.client.chat.completions.create(model="tiny", **options, stream=True) as chunks:
        if number % 8 == 7:
            next(chunks)
            return None
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def assert_all_get_what_they_would_alone(server, rounds, tokens=24):
    alone = [converse(server, number, tokens) for number in range(32)]
    assert len(set(alone)) > 12
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda number: converse(server, number, tokens), range(32 * rounds))) == alone * rounds


def test_32_clients_get_what_they_would_alone(server):
    assert_all_get_what_they_would_alone(server, 1)


@pytest.mark.slow
def test_memory_is_flat_over_1000_requests(server):
    def resident_kib():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    assert_all_get_what_they_would_alone(server, 16)
    before = resident_kib()
    assert_all_get_what_they_would_alone(server, 32)
    print(f"{before} KiB before, {resident_kib()} KiB after")
    assert resident_kib() - before < 2048


def test_one_place_with_a_key(tmp_path):
    """The model never ends, so only a client's leaving, or Ctrl-C, frees the place."""
    folder = write_model(tmp_path, [b"ab"], loops=True, context=1 << 20)
    with serving(folder, "--streams", "1", "--queue", "0", "--context", str(1 << 20), key=KEY) as server:
        for header in ("", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            assert server.ask(None, {"Authorization": header}, "/v1/models")[1]["error"]["code"] == "invalid_api_key"
        assert server.ask(None, {"Host": "proxied.example"}, "/v1/models")[0] == 200

        for is_streamed in (True, False):
            # It may take another try, since the request that asks can overtake the endless one.
            wait_until(functools.partial(server.is_busy_with, {"messages": user("a"), "stream": is_streamed}))
            wait_until(lambda: not server.is_busy())

        chunks = server.client.completions.create(model="tiny", prompt="a", max_tokens=1_000_000, stream=True)
        assert next(chunks).choices[0].text == "ab"
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        server.process.wait(60)
