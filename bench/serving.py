"""requant-serve beside llama-server, from one GGUF: one client and eight, and a second turn."""

import argparse
import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.harness import BUILD, median_ratio, print_table
from bench.inference import THREADS

CLIENTS, TOKENS, CONTEXT = 8, 128, 2048
HISTORY = "The ferry leaves the harbour at seven, and the first passengers are on the stairs. " * 50


def _answers(port: int) -> bool:
    link = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.closing(link), contextlib.suppress(OSError):
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


@contextlib.contextmanager
def _running(*command: object) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with (BUILD / "bench.log").open("a") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log)
    try:
        while not _answers(port):
            if process.poll() is not None:
                raise SystemExit(f"{words[0]} failed: see {log.name}")
            time.sleep(0.1)
        yield port
    finally:
        process.terminate()
        process.wait()


def _chat(port: int, messages: list[dict[str, str]], tokens: int) -> tuple[float, str, Any]:
    """The seconds until the first token, the text, and the usage. It streams, as clients do."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first, text = time.perf_counter(), 0.0, ""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body))
        for line in link.getresponse():
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                text += "".join(each["delta"].get("content") or "" for each in event["choices"])
                first = first or (time.perf_counter() - started if text else 0)
    return first, text, event["usage"]


def _rate(port: int, clients: int, round_number: int) -> float:
    def write(client: int) -> int:
        question = f"{round_number}{clients}{client}. Write a long story about a ferry."
        usage = _chat(port, [{"role": "user", "content": question}], TOKENS)[2]
        return int(usage["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(write, range(clients))) / (time.perf_counter() - started)


def _second_turn(port: int) -> list[str]:
    messages = [{"role": "user", "content": HISTORY + "When does it leave?"}]
    first, text, _ = _chat(port, messages, 8)
    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "From where?"}]
    second, _, usage = _chat(port, messages, 8)
    read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return [f"{first:.2f}", f"{second:.2f}", f"{read} of {usage['prompt_tokens']}"]


def compare(ports: dict[str, int], rounds: int, title: str) -> None:
    """Each round times every server, so that a drift in speed falls on all alike."""
    rates: dict[tuple[str, int], list[float]]
    rates = {(name, clients): [] for clients in (1, CLIENTS) for name in ports}
    for number in range(rounds):
        for (name, clients), found in rates.items():
            found.append(_rate(ports[name], clients, number))
    peers = [rates[name, CLIENTS] for name in ports if name.startswith("llama")]
    fastest_peer = max(peers, key=max)
    rows = []
    for name, port in ports.items():
        one, many = rates[name, 1], rates[name, CLIENTS]
        over_peer = median_ratio(many, fastest_peer)
        speeds = [f"{max(one):.1f}", f"{max(many):.1f}", f"{max(many) / max(one):.2f}"]
        rows.append([name, *speeds, f"{over_peer:.2f}", *_second_turn(port)])
    header = ["", "1 client", f"{CLIENTS} clients", "gain", "over the faster peer"]
    print_table(title, [*header, "first turn, s", "second turn, s", "tokens read again"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="the bin directory of a native build"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=THREADS)
    settings = parser.parse_args()
    gguf, threads = settings.gguf, settings.threads
    ours = [BUILD / "bin" / "requant-serve", gguf, "--device", "cpu", "--threads", threads]
    peer = [settings.llama_cpp / "llama-server", "-m", gguf, "--offline", "-t", threads]
    peer += ["-np", CLIENTS, "-c", CLIENTS * CONTEXT]
    with (
        _running(*ours, "--slots", CLIENTS, "--context", CONTEXT) as our_port,
        _running(*peer) as peer_port,
        _running(*peer, "--kv-unified") as unified_port,
    ):
        title = f"Serving {gguf.name} with --threads {threads}: the best round's tokens a second"
        ports = {"requant-serve": our_port, "llama-server": peer_port}
        compare(ports | {"llama-server --kv-unified": unified_port}, settings.rounds, title)


if __name__ == "__main__":
    main()
