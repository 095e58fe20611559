"""Starts servers for the tests. `mod.rs` says in PIEBALD_TEST_SETTINGS what with."""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import openai

SETTINGS = json.loads(os.environ["PIEBALD_TEST_SETTINGS"])
FOLDER = Path(SETTINGS["folder"])
LLAMA, QWEN35 = FOLDER / "llama.gguf", FOLDER / "qwen35.gguf"
IS_SIMULATED = "rig" in SETTINGS
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def command(verb, model, options=""):
    simulator = [Path(__file__).parents[3] / "tools/sim", SETTINGS["rig"]] if IS_SIMULATED else []
    return [*simulator, SETTINGS["piebald"], verb, "-m", model, *f"{SETTINGS['options']} {options}".split()]


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, describe=lambda: "it never came true"):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, model, options="", **environment):
        line = command("serve", model, f"--port 0 {options}")
        with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as output:
            self.process = subprocess.Popen(line, stderr=output, env={**os.environ, **environment})
        self.log = Path(output.name).read_text
        wait_until(lambda: "/v1, " in self.log() or self.process.poll() is not None, self.log)
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r":(\d+)/v1, ", self.log())[1])
        address = {"base_url": f"http://127.0.0.1:{self.port}/v1", "api_key": "key", "max_retries": 0}
        address["http_client"] = openai.DefaultHttpxClient(trust_env=False, verify=False)
        self.client = openai.OpenAI(**address, _strict_response_validation=True)
        # The client's type for a streamed completion has no room for the null `finish_reason` that the API sends.
        self.lenient_client = openai.OpenAI(**address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(300)
        self.client.close()
        log = self.log()
        assert "panicked" not in log and "cuda-sim: error" not in log, log

    def open(self, path, body=None, method=None, **headers):
        """Sends a request as it is, and leaves its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def send(self, *request, **headers):
        connection = self.open(*request, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def metric(self, name):
        found = re.search(rf"^piebald_{re.escape(name)} (\S+)$", self.send("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def chat(self, messages, **fields):
        return self.client.chat.completions.create(
            model="any", messages=messages, **{"temperature": 0, **fields}
        )

    def complete(self, prompt, **fields):
        client = self.lenient_client if fields.get("stream") else self.client
        return client.completions.create(model="any", prompt=prompt, **{"temperature": 0, **fields})

    def answer(self, messages, **fields):
        """The thinking, text, calls and finish reason, which must be the same whole and streamed."""
        whole = self.chat(messages, **fields)
        with self.client.chat.completions.stream(
            model="any",
            messages=messages,
            stream_options={"include_usage": True},
            # The client would parse these itself, and refuse a tool that isn't strict or an answer that is cut short.
            extra_body={"temperature": 0, **fields.pop("extra_body", {}), **fields},
        ) as stream:
            stream.until_done()
            streamed = stream.current_completion_snapshot
        assert summary(whole) == summary(streamed), (whole, streamed)
        assert whole.usage.completion_tokens == streamed.usage.completion_tokens, (whole, streamed)
        return summary(whole)


def summary(completion):
    choice = completion.choices[0]
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls), calls
    calls = [(call.function.name, call.function.arguments) for call in calls]
    reasoning = getattr(choice.message, "reasoning_content", "")
    return reasoning, choice.message.content or "", calls, choice.finish_reason


class WithServer(unittest.TestCase):
    """Tests that share a server, which `start` makes."""

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(cls.start())
