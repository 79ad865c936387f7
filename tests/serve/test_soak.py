"""64 clients, good and bad, for some seconds, or under stress for ten minutes."""

import contextlib
import json
import random
import re
import socket
import struct
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from programs import SANITIZERS, STRESS
from serving import CHAT, COMPLETIONS, events, raw_request, read_response, serving

from fixtures.tiny_models import write_model

SECONDS, PAUSE = (600, 2) if STRESS else (4, 0.2)
# Freed memory that the sanitizer holds back would look like growth until it had its fill.
QUARANTINE = {"ASAN_OPTIONS": SANITIZERS["ASAN_OPTIONS"] + ":quarantine_size_mb=16"}
GARBAGE = [
    b"\0\xff" * 50,
    b"GET / HTTP/9\r\n\r\n",
    b"GET /health HTTP/1.1\r\nLong: " + b"x" * 40000,
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1\r\n\r\n",
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    raw_request(CHAT, b"{", length=10**10),
]


def request_of(number):
    """They share beginnings, so that each finds parts of the others in its cache."""
    words = "The ferry leaves at seven. " * (number % 3) + f"Ticket {number}."
    body = {"max_tokens": 4 + number % 13, "seed": number, "temperature": 1}
    if number % 2:
        return CHAT, body | {"messages": [{"role": "user", "content": words}], "stop": "ee"}
    return COMPLETIONS, body | {"prompt": words, "echo": True, "logprobs": 2}


def text_of(documents):
    choices = [document["choices"][0] for document in documents]
    return "".join(
        (each.get("message") or each.get("delta") or {}).get("content", each.get("text", ""))
        for each in choices
    )


class Client:
    def __init__(self, server, number, expected):
        self.server, self.random, self.expected = server, random.Random(number), expected

    def draw(self):
        number = self.random.randrange(len(self.expected))
        path, body = request_of(number)
        return number, path, body | {"stream": self.random.random() < 0.5}

    def check(self, link, number, body):
        status, text = read_response(link)
        assert status == 200, text
        documents = events(text) if body["stream"] else [json.loads(text)]
        assert text_of(documents) == self.expected[number]

    def good(self):
        with self.server.connect() as link:
            for _ in range(2):
                number, path, body = self.draw()
                link.sendall(raw_request(path, json.dumps(body).encode()))
                self.check(link, number, body)

    def slow(self):
        number, path, body = self.draw()
        request = raw_request(path, json.dumps(body).encode())
        with self.server.connect() as link:
            for start in range(0, len(request), 50):
                link.sendall(request[start : start + 50])
                time.sleep(PAUSE / 10)
            time.sleep(PAUSE)
            self.check(link, number, body)

    def stalled(self):
        with self.server.connect() as link:
            link.sendall(raw_request(CHAT, b'{"messages', length=100))
            if STRESS:
                assert link.recv(1) == b""

    def vanishing(self):
        _, path, body = self.draw()
        with self.server.send(path, **body | {"max_tokens": 200, "n": 2}) as link:
            time.sleep(self.random.random() / 20)
            resets = self.random.random() < 0.5
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def malformed(self):
        _, path, body = self.draw()
        text = bytearray(json.dumps(body).encode())
        text[self.random.randrange(len(text))] = self.random.randrange(256)
        assert self.server.call(path, bytes(text))[0] in (200, 400)
        with self.server.connect() as link, contextlib.suppress(ConnectionError):
            link.sendall(self.random.choice(GARBAGE))
            with contextlib.suppress(OSError):  # the server may have hung up already
                link.shutdown(socket.SHUT_WR)
            assert not link.recv(100).startswith(b"HTTP/1.1 200")

    def run(self, kind, deadline):
        count = 0
        while time.monotonic() < deadline:
            getattr(self, kind)()
            count += 1
            time.sleep(2 * PAUSE * self.random.random())
        return Counter({kind: count})


def resident_mib(process):
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )


def descriptors(process):
    return len(list(Path(f"/proc/{process.pid}/fd").iterdir()))


def test_the_server_outlasts_its_clients(tmp_path):
    write_model(tmp_path, "llama", tokenizer=True, hidden_size=32, intermediate_size=32)
    kinds = ["good"] * 4 + ["slow", "stalled", "vanishing", "malformed"]
    with serving(tmp_path, "--context", 512, "--queue", 128, env=QUARANTINE) as server:
        at_rest = descriptors(server.process)
        expected = [
            text_of([server.post(path, **body)]) for path, body in map(request_of, range(40))
        ]
        assert len(set(expected)) == len(expected)

        deadline, sizes = time.monotonic() + SECONDS, []
        with ThreadPoolExecutor(64) as pool:
            clients = [Client(server, number, expected) for number in range(64)]
            runs = [
                pool.submit(c.run, kind, deadline)
                for c, kind in zip(clients, kinds * 8, strict=True)
            ]
            while time.monotonic() < deadline:
                sizes.append(resident_mib(server.process))
                time.sleep(SECONDS / 200)
            counts = sum((run.result() for run in runs), Counter())

        assert set(counts) == set(kinds)
        server.await_load(busy=0)
        Client(server, 0, expected).good()
        while descriptors(server.process) > at_rest:
            assert time.monotonic() < deadline + 120
            time.sleep(0.05)
    fifths = [np.median(part).round(1).item() for part in np.array_split(sizes, 5)]
    print(f"\n{dict(counts)}; MiB resident in each fifth of the time: {fifths}")
    if STRESS:
        assert fifths[-1] < 1.05 * fifths[2]
