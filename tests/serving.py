"""requant-serve on a free loopback port, and a model that says what a test tells it to."""

import contextlib
import dataclasses
import http.client
import json
import signal
import socket
import time
from urllib.parse import urlsplit

import numpy as np
from programs import NO_CUDA, start, tool_path
from tokenizers import Tokenizer

from fixtures import tiny_models, tiny_tokenizers

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Served:
    def __init__(self, process):
        self.process = process
        self.announced = json.loads(process.stdout.readline())
        assert "url" in self.announced, self.announced
        self.url, self.name = self.announced["url"], self.announced["model"]
        self.address = (urlsplit(self.url).hostname, urlsplit(self.url).port)

    def client(self, key="none"):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def call(self, path, body=None, headers=None):
        """The status and the JSON, or a stream's events. It is a GET without a body."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=300)) as link:
            link.request("GET" if body is None else "POST", path, data, headers or {})
            response = link.getresponse()
            text = response.read().decode()
        is_stream = response.getheader("Content-Type") == "text/event-stream"
        return response.status, events(text) if is_stream else json.loads(text)

    def post(self, path, **body):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def connect(self):
        return socket.create_connection(self.address, timeout=60)

    def send(self, path, **body):
        """A connection that has sent a request, and has read nothing."""
        link = self.connect()
        link.sendall(raw_request(path, json.dumps(body).encode()))
        return link

    def await_load(self, busy, waiting=0):
        deadline = time.monotonic() + 60
        while (load := self.call("/health")[1]) != load | {"busy": busy, "waiting": waiting}:
            assert time.monotonic() < deadline, load
            time.sleep(0.01)


def raw_request(path, body, length=None):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n"
    return f"{head}\r\n".encode() + body


def read_response(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, response.read().decode()


def events(text):
    *lines, rest = text.split("\n\n")
    assert rest == "" and all(line.startswith("data: ") for line in lines)
    return [json.loads(line[6:]) for line in lines if line != "data: [DONE]"]


@contextlib.contextmanager
def serving(model, *options, env=None):
    """It has to end cleanly, which under the sanitizers means with no leak."""
    command = [tool_path("serve"), model, "--port", 0, "--json", "--threads", 1, *options]
    process = start(command, env=NO_CUDA | (env or {}))
    try:
        server = Served(process)
        yield server
        process.send_signal(signal.SIGTERM)
        more, server.log = process.communicate(timeout=120)
        assert (process.returncode, more) == (0, ""), server.log
    finally:
        process.kill()
        process.wait()


@dataclasses.dataclass
class Script:
    """Has the model say `tokens` after a prompt of `start` tokens."""

    start: int
    tokens: list[int]

    def request(self, server, **body):
        """A chat whose first question is padded to that length."""
        messages = body.pop("messages", [{"role": "user", "content": "Well?"}])

        def padded(count):
            first = messages[0] | {"content": messages[0]["content"] + " " + "~" * count}
            return body | {"model": server.name, "messages": [first, *messages[1:]]}

        probe = server.post(CHAT, **padded(1) | {"max_tokens": 0})
        return padded(1 + self.start - probe["usage"]["prompt_tokens"])


def write_scripted(directory, template, added, replies, first=900):
    """A GPT-2 whose blocks add nothing, and whose embedding of each position is that of the token
    to follow it. A reply is a text, or a list of pieces of which the bytes are spelt out. Returns a
    Script for each."""
    family = tiny_tokenizers.Family(None, "<|stop|>", tuple(added), chat_template=template)
    tiny_tokenizers.write_family(directory, family, 400)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    end = tokenizer.token_to_id("<|stop|>")

    def encode(piece):
        texts = list(piece.decode()) if isinstance(piece, bytes) else [piece]
        return [token for text in texts for token in tokenizer.encode(text).ids]

    scripts = []
    for reply in replies:
        pieces = [reply] if isinstance(reply, str) else reply
        scripts.append(Script(first, [*(t for piece in pieces for t in encode(piece)), end]))
        first += len(scripts[-1].tokens)

    sizes = {"vocab_size": 400, "n_embd": 64, "n_inner": 4, "n_layer": 1, "n_head": 1}
    drawn = tiny_models.write_model(directory, "gpt2", **sizes, n_positions=first, eos_token_id=end)
    words = np.random.default_rng(0).normal(size=(400, 64))
    words -= words.mean(axis=1, keepdims=True)
    words /= np.linalg.norm(words, axis=1, keepdims=True)
    places = np.zeros((first, 64))
    for script in scripts:
        places[script.start - 1 :][: len(script.tokens)] = 50 * words[script.tokens]
    given = {"wte.weight": words, "wpe.weight": places, "ln_f.weight": np.ones(64)}
    tensors = {
        name: given.get(name.removeprefix("transformer."), np.zeros(values.shape)).astype("f4")
        for name, values in drawn.items()
    }
    tiny_models.write_weights(directory, tensors)
    return scripts
