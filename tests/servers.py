"""Ollama and llama-server, each on a free loopback port and with no way out of its directory."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from programs import execute

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
needs_llama_server = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="needs llama-server on PATH"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, home):
        self.port = free_port()
        self.log = home / "server.log"
        self.env = {"HOME": str(home)}

    def call(self, path, **body):
        """A GET without a body, and else a POST."""
        data = json.dumps(body).encode() if body else None
        url = f"http://127.0.0.1:{self.port}{path}"
        try:
            with build_opener(ProxyHandler({})).open(url, data, timeout=300) as answer:
                return json.load(answer)
        except HTTPError as error:
            log = self.log.read_text(errors="replace")[-3000:]
            raise OSError(f"{error.read().decode()}\n{log}") from None

    @contextlib.contextmanager
    def running(self, command, health):
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
                start_new_session=True,  # so that its runners end with it
            )
        try:
            while not self.answers(health):
                assert process.poll() is None, self.log.read_text(errors="replace")
                time.sleep(0.05)
            yield self
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def answers(self, path):
        try:
            return self.call(path)
        except OSError:
            return None


class Ollama(Server):
    def create(self, name, modelfile):
        execute(["ollama", "create", name, "-f", modelfile], env=self.env, errors="replace")

    def chat(self, name, messages, *, tokens=1, **settings):
        options = {"temperature": 0, "num_predict": tokens, "num_ctx": 512, "num_thread": 1}
        body = {"model": name, "messages": messages, "stream": False, "options": options}
        return self.call("/api/chat", **body, **settings)

    def prompt(self, name, messages):
        answer = self.chat(name, messages, _debug_render_only=True)
        return answer["_debug_info"]["rendered_template"]


def ollama(home):
    server = Ollama(home)
    server.env |= {
        "OLLAMA_HOST": f"127.0.0.1:{server.port}",
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_NO_CLOUD": "1",  # or it asks ollama.com for recommendations
    }
    return server.running(["ollama", "serve"], "/api/version")


def llama_server(home, model):
    server = Server(home)
    options = ["--host", "127.0.0.1", "--port", server.port, "--offline", "--no-warmup"]
    options += ["--jinja", "-c", 512, "-t", 1, "-np", 1]
    return server.running(["llama-server", "-m", model, *options], "/health")
