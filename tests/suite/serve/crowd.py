"""32 clients at once, of whose requests a tenth are cancelled and a tenth malformed."""

import json
import random
import re
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CHAT, LLAMA, QWEN35, SETTINGS, Server, user, wait_until

COUNT = SETTINGS["requests"]
SCHEMA = {"type": "json_object", "schema": {"type": "array", "items": {"type": "integer"}}}
KINDS = [
    {},
    {"temperature": 0},
    {"min_p": 0.1, "top_k": 0},
    {"frequency_penalty": 1},
    {"response_format": SCHEMA},
]


def requests(count, draw):
    """They share system messages, and the starts of their questions."""
    for seed in range(count):
        system = {"role": "system", "content": draw.choice(["", "1" * 40, "2" * 9])}
        question = "".join(draw.choices(["yes ", "no ", "é"], k=draw.randrange(6)))
        sampling = {"seed": seed, "max_tokens": draw.randrange(1, 16), "stop": "z", **draw.choice(KINDS)}
        yield {"messages": [system, *user(question)], **sampling}


def answer(server, request):
    response = server.send(CHAT, request)
    assert response.status == 200, response.text
    if not request.get("stream"):
        choice = json.loads(response.text)["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]
    *chunks, done = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert done == "[DONE]"
    return "".join(choice["delta"].get("content", "") for choice in choices), choices[-1]["finish_reason"]


def resident_mib(server):
    return (
        int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024
    )


class Crowd(unittest.TestCase):
    def check(self, model):
        draw = random.Random(1)
        distinct = list(requests(COUNT // 10, draw))
        with Server(model, "--spec-type none --parallel 1") as server:
            alone = []
            for request in distinct:
                # This takes the one sequence's place, or fills the context.
                server.complete([0], max_tokens=1)
                alone.append(answer(server, request))
        self.assertGreater(len(set(alone)), len(alone) / 2)

        def ask(job):
            number, at, is_streamed = job
            request = distinct[at] | {"stream": is_streamed}
            if number % 10 == 3:
                body = json.dumps(request).encode()
                wrong = [
                    body[: number % len(body)],
                    request | {"top_p": 2},
                    request | {"messages": user("." * 400)},
                ]
                self.assertEqual(server.send(CHAT, wrong[number % 3]).status, 400)
            elif number % 10 == 7:
                connection = server.open(CHAT, request | {"stream": number % 3 > 0, "max_tokens": None})
                if number % 3 > 0:
                    response = connection.getresponse()
                    # It leaves from the queue, or after a token.
                    for _ in range(3 * (number % 3 - 1)):
                        response.readline()
                    response.close()
                connection.close()
            else:
                self.assertEqual(answer(server, request), alone[at], request)

        # The context is too small for all that may run, so answers are paused and prefixes cut.
        with Server(model, "-c 320 -b 32 --parallel 8") as server, ThreadPoolExecutor(32) as pool:
            jobs = [(number, draw.randrange(len(distinct)), draw.random() < 0.5) for number in range(COUNT)]
            memory = []
            for start in range(0, COUNT, 200):
                list(pool.map(ask, jobs[start : start + 200]))
                memory.append(round(resident_mib(server), 1))
            wait_until(lambda: server.metric("requests_running") == server.metric("requests_waiting") == 0)
            names = [
                'answers_total{reason="cancelled"}',
                "cached_tokens_total",
                "pauses_total",
                "steps_total",
            ]
            counts = {name: server.metric(name) for name in names}
            print(f"{model.name}: {counts}; MiB after each 200 requests: {memory}")
            self.assertTrue(counts[names[0]] and counts[names[1]], counts)
            self.assertLess(counts["steps_total"], server.metric("completion_tokens_total"))
            if SETTINGS.get("measures_memory"):
                # The first 600 requests may compile passes.
                self.assertLess(memory[-1], 1.1 * memory[2])

    def test_attention(self):
        self.check(LLAMA)

    def test_delta_nets_with_drafts(self):
        self.check(QWEN35)
