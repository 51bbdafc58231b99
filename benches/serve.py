"""Times `tunegraph serve` against llama-server, and then watches its memory over 1,000 requests.

Usage: python3 benches/serve.py TUNEGRAPH LLAMA_SERVER
"""

import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLIENTS = 16
ROUNDS = 3
ROUTE = "/v1/chat/completions"
WORDS = (
    "river lantern engine garden winter market island violin letter mountain harbour comet".split()
)


@contextlib.contextmanager
def server(command: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                if send(port, "GET", "/health", "").getresponse().status == 200:
                    break
            time.sleep(0.1)
        yield port, process.pid
    finally:
        process.kill()
        process.wait()


def send(port: int, method: str, route: str, body: str) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, route, body, {"content-type": "application/json"})
    return connection


def chat(number: int, max_tokens: int, stream: bool) -> str:
    topic = ", ".join(random.Random(number).sample(WORDS, 6))
    messages = [{"role": "user", "content": f"Write a long story about these things: {topic}."}]
    request = {
        "model": "base",
        "messages": messages,
        "temperature": 0,
        "max_tokens": max_tokens,
        "stream": stream,
    }
    return json.dumps(request | ({"stream_options": {"include_usage": True}} if stream else {}))


def streamed_tokens(port: int, number: int) -> int:
    events = (
        send(port, "POST", ROUTE, chat(number, 128, True))
        .getresponse()
        .read()
        .decode()
        .split("data: ")
    )
    return int(json.loads(events[-2])["usage"]["completion_tokens"])


def tokens_per_second(command: list[str]) -> float:
    with server(command) as (port, _), ThreadPoolExecutor(CLIENTS) as clients:
        send(port, "POST", ROUTE, chat(-1, 2, False)).getresponse().read()
        start = time.monotonic()
        tokens = sum(clients.map(lambda number: streamed_tokens(port, number), range(2 * CLIENTS)))
        return tokens / (time.monotonic() - start)


def mixed_request(port: int, number: int) -> None:
    """One request in twenty is malformed, and one is abandoned."""
    if number % 20 == 0:
        assert send(port, "POST", ROUTE, chat(number, 8, False)[:-1]).getresponse().status == 400
    elif number % 20 == 10:
        connection = send(port, "POST", ROUTE, chat(number, 4000, number % 40 == 10))
        time.sleep(0.05)
        connection.close()
    else:
        assert json.load(send(port, "POST", ROUTE, chat(number, 4, False)).getresponse())["choices"]


def main() -> None:
    tunegraph, llama_server = sys.argv[1:]
    Path("p.yaml").write_text(
        "stages: {base: {op: model.load, with: {source: HuggingFaceTB/SmolLM2-135M-Instruct}}}"
    )
    subprocess.run([tunegraph, "run", "p.yaml"], check=True)
    subprocess.run(
        [tunegraph, "export", "p.yaml", "base", "--to", "model.gguf", "--quantize", "bf16"],
        check=True,
    )
    ours = [tunegraph, "serve", "p.yaml", "base"]
    sizes = [
        "--parallel",
        str(CLIENTS),
        "--ctx-size",
        str(256 * CLIENTS),
        "--threads",
        str(os.cpu_count()),
    ]
    theirs = [llama_server, "--model", "model.gguf", *sizes]
    rates = [(tokens_per_second(ours), tokens_per_second(theirs)) for _ in range(ROUNDS)]
    for own, other in rates:
        print(f"tunegraph {own:.0f} tokens/s, llama-server {other:.0f} tokens/s")
    print(f"median ratio {statistics.median(own / other for own, other in rates):.2f}", flush=True)

    with server(ours) as (port, pid), ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, 1000, 200):
            list(clients.map(lambda number: mixed_request(port, number), range(start, start + 200)))
            kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])
            print(f"after {start + 200} requests: {int(kilobytes) // 1000} MB", flush=True)


if __name__ == "__main__":
    sys.argv[1:] = [os.path.abspath(path) for path in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
