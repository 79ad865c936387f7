"""Who is let in, the limits, and clients and signals that come at a bad time."""

import contextlib
import json
import os
import signal
import socket
import time

import openai
import pytest
from programs import tool
from serving import CHAT, COMPLETIONS, events, raw_request, read_response, serving

from fixtures.tiny_models import write_model

SHORT = {"prompt": [1, 2], "max_tokens": 2}
ENDLESS = {"prompt": [1, 2], "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context would take many minutes to fill."""
    model = tmp_path_factory.mktemp("model")
    write_model(model, "llama", tokenizer=True, max_position_embeddings=2**18, rope_scaling=None)
    return model


@pytest.fixture
def one_slot(model):
    with serving(model, "--slots", 1, "--queue", 1, "--context", 2**18) as server:
        yield server


@pytest.mark.slow
def test_full_slots_fit_in_memory(tmp_path):
    sizes = {"head_dim": 256, "num_key_value_heads": 6, "max_position_embeddings": 2**18}
    write_model(tmp_path, "llama", tokenizer=True, rope_scaling=None, **sizes)
    each = 2 * 2 * (2 * 6 * 256) * 2**18  # keys and values, in f16
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with serving(tmp_path, "--slots", 128, "--context", 2**18) as server:
        slots = server.call("/health")[1]["slots"]
        assert server.post(COMPLETIONS, **SHORT)["choices"]
    assert 1 <= slots <= max(memory // each, 1)
    assert f"only {slots} of 128 slots fit" in server.log


@pytest.mark.parametrize("template", ["{{ raise_exception('no users') }}", "{% if %}"])
def test_an_error_names_no_folder(tmp_path, template):
    write_model(tmp_path, "llama", tokenizer=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    with serving(tmp_path) as server:
        status, answer = server.call(CHAT, {"messages": [{"role": "user", "content": "Hi"}]})
    message = answer["error"]["message"]
    assert status == 400 and "chat_template.jinja" in message and tmp_path.name not in message


def test_another_address_needs_a_key(model):
    assert "needs --api-key-file" in tool("serve", model, "--host", "0.0.0.0", code=2).stderr


def test_a_port_in_use_is_named(model):
    with serving(model) as server:
        assert server.address[0] == "127.0.0.1"
        port = server.address[1]
        assert f"port {port}" in tool("serve", model, "--port", port, code=3).stderr


@pytest.mark.parametrize("saved", ["s3cret", "s3cret\n", "\ufeffs3cret \r\n\r\n"])
def test_the_key_is_needed_for_all_but_health(model, tmp_path, saved):
    (tmp_path / "key").write_bytes(saved.encode())
    with serving(model, "--api-key-file", tmp_path / "key") as server:
        for wrong in ("s3cre", "s3crets3cret", "S3cret"):
            with pytest.raises(openai.AuthenticationError):
                server.client(wrong).models.list()
        assert server.call(COMPLETIONS, SHORT)[0] == 401
        assert server.call("/health")[0] == 200
        assert server.client("s3cret").models.list().data
        proxied = {"Authorization": "bearer s3cret", "Host": "models.example"}
        assert server.call(COMPLETIONS, SHORT, proxied)[0] == 200
        assert server.call(COMPLETIONS, SHORT, proxied | {"Origin": "null"})[0] == 403
    assert "s3cret" not in server.log


@pytest.mark.parametrize("saved", ["", "\n", "two words", "one\ntwo\n"])
def test_a_file_without_one_key_is_refused(model, tmp_path, saved):
    (tmp_path / "key").write_text(saved)
    result = tool("serve", model, "--port", 0, "--api-key-file", tmp_path / "key", code=3)
    assert f"{tmp_path / 'key'}: must hold one key" in result.stderr


def test_a_web_page_is_refused(one_slot):
    for host in ("localhost", "LocalHost:9", "127.0.0.1:8000", "[::1]:80"):
        assert one_slot.call(COMPLETIONS, SHORT, {"Host": host})[0] == 200
    for host in ("page.example", "localhost.example", "127.0.0.1.example", "localhost:1@x", ""):
        assert one_slot.call("/health", None, {"Host": host})[0] == 403
    for origin in ("https://page.example", "null", one_slot.url):
        assert one_slot.call(COMPLETIONS, SHORT, {"Origin": origin})[0] == 403


def test_no_prompt_is_logged(model):
    with serving(model) as server:
        server.post(CHAT, messages=[{"role": "user", "content": "private"}], max_tokens=2)
        server.call(CHAT, {"private": "private"})
        server.call("/private")
    assert "private" not in server.log


def test_a_large_body_is_refused(one_slot):
    with one_slot.connect() as link:
        link.sendall(raw_request(COMPLETIONS, b"", length=10**12))
        assert read_response(link)[0] == 413
    full = json.dumps(SHORT).encode().ljust(4 << 20)
    assert one_slot.call(COMPLETIONS, full)[0] == 200
    for body in (full + b" ", full * 4, iter([full, b" "])):  # the last is sent in chunks
        status, answer = one_slot.call(COMPLETIONS, body)
        assert status == 413 and "4 MiB" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_those_who_leave_make_room(one_slot, stream):
    with one_slot.send(COMPLETIONS, **ENDLESS, stream=stream):
        one_slot.await_load(busy=1)
        with one_slot.send(COMPLETIONS, **ENDLESS, stream=stream):
            one_slot.await_load(busy=1, waiting=1)
            with pytest.raises(openai.RateLimitError):
                one_slot.client().post("/completions", body=SHORT, cast_to=object)
        one_slot.await_load(busy=1)
        patient = one_slot.send(COMPLETIONS, **SHORT)
        one_slot.await_load(busy=1, waiting=1)
    with patient:
        assert read_response(patient)[0] == 200
    one_slot.await_load(busy=0)


def test_a_request_joins_the_batches_of_another(model):
    with serving(model, "--context", 2**18) as server, server.send(COMPLETIONS, **ENDLESS):
        server.await_load(busy=1)
        server.post(COMPLETIONS, **SHORT)
        server.await_load(busy=1)


def test_connections_past_the_limit_are_told(model):
    with serving(model, "--connections", 2) as server:
        with server.connect(), server.connect():
            status, answer = server.call("/health")
            assert (status, answer["error"]["code"]) == (503, "too_many_connections")
        server.await_load(busy=0)


def test_only_a_slow_client_runs_out_of_time(model):
    with (
        serving(model, "--timeout", 1, "--context", 2**18) as server,
        server.send(COMPLETIONS, **ENDLESS),
    ):
        server.await_load(busy=1)
        with server.connect() as link, pytest.raises(ConnectionError):
            link.sendall(raw_request(COMPLETIONS, b"", length=1000))
            for _ in range(600):
                link.sendall(b" ")
                time.sleep(0.05)
        server.await_load(busy=1)


def test_a_client_that_stops_reading_loses_its_slot(model):
    with serving(model, "--timeout", 1, "--context", 2**18) as server, socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        link.connect(server.address)
        body = ENDLESS | {"stream": True, "n": 8, "max_tokens": 6000, "logprobs": 20}
        link.sendall(raw_request(COMPLETIONS, json.dumps(body).encode()))
        server.await_load(busy=8)
        server.await_load(busy=0)
        received = b""
        with contextlib.suppress(ConnectionError):
            while piece := link.recv(1 << 20):
                received = received[-20:] + piece
        assert b"[DONE]" not in received


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_tells_the_clients_and_ends_cleanly(one_slot, number):
    with one_slot.send(COMPLETIONS, **ENDLESS, stream=True) as streaming, one_slot.connect():
        one_slot.await_load(busy=1)
        with one_slot.send(COMPLETIONS, **SHORT) as waiting:
            one_slot.await_load(busy=1, waiting=1)
            one_slot.process.send_signal(number)
            assert events(read_response(streaming)[1])[-1]["error"]["type"] == "server_error"
            status, text = read_response(waiting)
            assert status == 503 and "stopping" in text
        assert one_slot.process.wait(60) == 0
