"""Loads `piebald serve` and llama.cpp's server in turn with the same requests, on the CPU, and prints how they compare.

Each client sends its requests one after another. No two prompts begin alike, and neither server speculates.
"""

import argparse
import http.client
import json
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

CLIENTS = [1, 4, 16]
PROMPT_WORDS, ANSWER_TOKENS = 80, 64
# The fewest requests of a measurement.
REQUESTS = 4
WORDS = " ".join(topics[name] for name in sorted(topics)).split()


@contextmanager
def serving(command: list[str], ready: str) -> Iterator[int]:
    """Gives the port, once the server has printed `ready`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while ready not in (said := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None:
                    raise SystemExit(said)
                time.sleep(0.1)
            print(*(f"{line}\n\n" for line in said.splitlines() if "system_info" in line), end="")
            yield port
        finally:
            process.kill()
            process.wait()


def ask(port: int, number: int) -> tuple[float, int]:
    """The seconds until the answer's first text, and the prompt's tokens."""
    text = f"{number}. Explain: " + " ".join(WORDS[number * PROMPT_WORDS % 50_000 :][:PROMPT_WORDS])
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": ANSWER_TOKENS, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    connection, start, wait = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter(), 0.0
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"}
    )
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            if not wait and chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                wait = time.perf_counter() - start
    connection.close()
    assert wait and chunk["usage"]["completion_tokens"] == ANSWER_TOKENS, chunk
    return wait, chunk["usage"]["prompt_tokens"]


def measure(port: int, clients: int, first: int) -> tuple[float, float, float]:
    """The tokens written in a second, prompts' time included, the median wait, and the mean prompt."""
    numbers, start = range(first, first + max(clients, REQUESTS)), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits, prompts = zip(*pool.map(lambda number: ask(port, number), numbers), strict=True)
    return (
        len(numbers) * ANSWER_TOKENS / (time.perf_counter() - start),
        median(waits),
        sum(prompts) / len(prompts),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file with a chat template")
    parser.add_argument("--piebald", default=Path(__file__).parents[2] / "target/release/piebald")
    parser.add_argument(
        "--peer", default="llama-server", help="the command of one that is built for this processor"
    )
    parser.add_argument("--threads", default="2")
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shared = [
        "-m",
        arguments.model,
        "-t",
        arguments.threads,
        "-c",
        "8192",
        "--parallel",
        str(max(arguments.clients + CLIENTS)),
    ]
    commands = [
        ([arguments.piebald, "serve", "--devices", "cpu", "--spec-type", "none", *shared], "serving "),
        ([*shlex.split(arguments.peer), "-dev", "none", *shared], "listening on"),
    ]
    with ExitStack() as servers:
        ports = [servers.enter_context(serving(*command)) for command in commands]
        for port in ports:
            ask(port, 0)
        print("| Clients | Tokens/s | llama.cpp | Ratio | First token, ms | llama.cpp | Ratio | Prompt |")
        print("|---" * 8 + "|")
        for clients in arguments.clients:
            firsts = [1000 * clients + 20 * at for at in range(arguments.rounds)]
            rounds = [[measure(port, clients, first) for port in ports] for first in firsts]
            cells = [str(clients)]
            for column, scale in [(0, 1), (1, 1000)]:
                pairs = [(ours[column], peers[column]) for ours, peers in rounds]
                ratios = sorted(ours / peers for ours, peers in pairs)
                cells += [f"{scale * median(own):.0f}" for own in zip(*pairs, strict=True)]
                cells.append(f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
            cells.append(" and ".join(f"{own[2]:.0f}" for own in rounds[0]))
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
