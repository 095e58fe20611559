"""Refusals, keys, other sites' pages, clients that leave, and signals."""

import json
import signal
import socket
import subprocess
import unittest

from harness import CHAT, COMPLETIONS, LLAMA, Server, WithServer, command, user, wait_until

HELLO = {"messages": user("hi"), "max_tokens": 1}
# With this context, it would go on for many minutes.
ENDLESS, ROOMY = {"prompt": "hi", "ignore_eos": True}, "-c 200000 --parallel 1"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def chain(links):
    """A schema whose references lead from each array to the next."""
    arrays = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(links)}
    return {"$defs": {**arrays, str(links): {}}, "$ref": "#/$defs/0"}


def json_of(schema):
    return {"response_format": {"type": "json_object", "schema": schema}}


def function(**fields):
    return {"type": "function", "function": fields}


class Refusals(WithServer):
    @staticmethod
    def start():
        return Server(LLAMA, "-c 128")

    def assert_refused(self, response, status, words):
        error = json.loads(response.text)["error"]
        self.assertEqual(
            (response.status, list(error)), (status, ["message", "type", "param", "code"]), error
        )
        self.assertIn(words, error["message"])

    def test_a_wrong_field_is_named(self):
        for fields, words in [
            ({"messages": None}, "messages is missing"),
            ({"messages": []}, "messages must have"),
            ({"messages": "hi"}, "messages is wrong"),
            ({"messages": [3]}, "messages[0].role must be"),
            ({"messages": user(3)}, "messages[0] has a content"),
            (
                {"messages": [{"role": "user", "content": "", "images": ["x"]}]},
                "messages[0].images is not supported",
            ),
            ({"messages": user("." * 200)}, "would take 216 tokens, but the maximum context length is 128"),
            ({"messages": user("." * 1_000_000)}, "would take 1000050 bytes"),
            ({"temperature": -1}, "temperature must be from 0 to 100, not -1"),
            ({"top_p": "1"}, "top_p is wrong"),
            ({"max_tokens": 0}, "max_tokens must be 1 or more"),
            ({"max_tokens": 1e30}, "max_tokens is wrong"),
            ({"stop": ["x"] * 65}, "stop must be up to 64 strings"),
            ({"logit_bias": {"384": 1}}, "logit_bias takes tokens below 384"),
            ({"top_logprobs": 2}, "needs logprobs"),
            ({"mirostat": 2}, "mirostat is not supported"),
            ({"temprature": 1}, "temprature is not supported"),
            ({"tools": [{"type": "web_search"}]}, "tools[0].type must be function"),
            ({"tools": [function(name='a"b')]}, "tools[0].function.name must be"),
            ({"tools": [function(name="a")] * 2}, "tools has a twice"),
            ({"tool_choice": "required"}, "isn't among the tools"),
            ({"response_format": {"type": "xml"}}, "response_format.type is"),
            (json_of({"$ref": "#/no"}), "can't be enforced"),
            (json_of({"items": {"required": ["a"] * 1025}}), "over 1024 properties"),
            (json_of({"enum": []}), "can't be enforced"),
            (json_of(chain(1024)), "references lead through over 2048 levels"),
            (json_of({"enum": ["." * (128 << 10)]}), "over 128 KiB"),
            (
                {"tools": [function(name="a", parameters=chain(1024))]},
                "tools[0].function.parameters has a schema",
            ),
            ({"chat_template_kwargs": {"messages": 1}}, "messages can't be given as a variable"),
            ({"metadata": nested(64)}, "nested more than 64 deep"),
        ]:
            self.assert_refused(self.server.send(CHAT, HELLO | fields), 400, words)
        for prompt in ["", [], [384], ["a", "b"], {}]:
            self.assert_refused(self.server.send(COMPLETIONS, {"prompt": prompt}), 400, "prompt must")

    def test_fields_that_change_nothing_or_are_just_within_a_limit_are_taken(self):
        widest = {"type": "object", "properties": {str(at): {} for at in range(1024)}}
        for fields in [
            {
                "n": 1,
                "typical_p": 1.0,
                "user": "me",
                "audio": None,
                "tools": [],
                "stop": [],
                "metadata": nested(63),
            },
            {"seed": -1, "top_k": -1, "max_completion_tokens": -1, "logprobs": False, "top_logprobs": 0},
            json_of(chain(1023)),
            *({"seed": seed} | json_of(widest) for seed in range(8)),
            {"seed": 2**64 - 1, "reasoning_effort": "low", "response_format": {"type": "text"}},
        ]:
            response = self.server.send(CHAT, b"\xef\xbb\xbf" + json.dumps(HELLO | fields).encode())
            self.assertEqual(response.status, 200, response.text)

    def test_an_answer_ends_with_the_context(self):
        reply = self.server.complete("hi", max_tokens=1000, extra_body={"ignore_eos": True})
        self.assertEqual((reply.usage.total_tokens, reply.choices[0].finish_reason), (128, "length"))

    def test_a_wrong_body_or_route(self):
        for body in [b"", b"{", b'"\xff"', b"[" * 100_000]:
            self.assert_refused(self.server.send(CHAT, body), 400, "the body is not JSON")
        self.assert_refused(self.server.send(CHAT, []), 400, "must be a JSON object")
        # It doesn't wait for a body that it will refuse.
        self.assert_refused(self.server.send(CHAT, b"", Content_Length=str(9 << 20)), 413, "over 8 MiB")
        chunk = b"%x\r\n" % (8 << 20 | 1) + b" " * (8 << 20 | 1)
        self.assert_refused(self.server.send(CHAT, chunk, Transfer_Encoding="chunked"), 413, "over 8 MiB")
        self.assert_refused(self.server.send("/v1/embeddings", {}), 404, "/v1/chat/completions")
        self.assert_refused(self.server.send(CHAT), 405, "no GET /v1/chat/completions")
        self.assertEqual(self.server.metric('errors_total{status="413"}'), 2)

    def test_no_page_may_call_it(self):
        for origin in ["https://example.com", "null", f"http://127.0.0.1:{self.server.port}"]:
            self.assert_refused(self.server.send(CHAT, HELLO, Origin=origin), 403, "--allow-origin")


class Access(unittest.TestCase):
    def test_a_key_and_an_allowed_site(self):
        site = "http://localhost:3000"
        with Server(LLAMA, f"--allow-origin {site.upper()}/", PIEBALD_API_KEY="key") as server:
            for path in [CHAT, "/v1/models", "/metrics"]:
                for headers in [{}, {"Authorization": "Bearer ke"}, {"Authorization": "Basic key"}]:
                    self.assertEqual(
                        server.send(path, HELLO if path == CHAT else None, **headers).status, 401
                    )
            self.assertEqual(server.send("/health").text, '{"status":"ok"}')
            reply = server.client.chat.completions.with_raw_response.create(
                model="", **HELLO, extra_headers={"Origin": site}
            )
            self.assertEqual(reply.headers["access-control-allow-origin"], site)

            asked = server.send(
                CHAT, None, "OPTIONS", Origin=site, Access_Control_Request_Headers="authorization"
            )
            allowed = [asked.getheader(f"access-control-allow-{what}") for what in ["origin", "headers"]]
            self.assertEqual((asked.status, allowed), (204, [site, "authorization"]))
            self.assertEqual(server.send(CHAT, None, "OPTIONS", Origin=f"{site}0").status, 403)

    def test_what_is_said_before_the_model_is_opened(self):
        def said(options):
            finished = subprocess.run(
                command("serve", "/missing.gguf", options), capture_output=True, text=True, check=False
            )
            self.assertIn(finished.returncode, [1, 2])
            return finished.stderr

        # Without its model it never listens.
        self.assertIn("warning: anyone who can reach 0.0.0.0", said("--port 0 --host 0.0.0.0"))
        self.assertNotIn("warning", said("--port 0 --host 0.0.0.0 --api-key k") + said("--port 0"))
        self.assertIn("a key is one word", said("--api-key="))
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.assertIn("in use", said(f"--port {taken.getsockname()[1]}"))


class Leaving(unittest.TestCase):
    def test_a_client_that_leaves_frees_its_place_in_the_passes_or_the_queue(self):
        with Server(LLAMA, f"{ROOMY} --max-queue 1") as server:

            def wait_for(*load):
                wait_until(
                    lambda: (server.metric("requests_running"), server.metric("requests_waiting")) == load
                )

            for is_streamed in [False, True]:
                running = server.open(COMPLETIONS, ENDLESS | {"stream": is_streamed})
                wait_for(1, 0)
                waiting = server.open(COMPLETIONS, ENDLESS | {"stream": is_streamed})
                wait_for(1, 1)
                self.assertEqual(server.send(CHAT, HELLO).status, 429)
                waiting.close()
                wait_for(1, 0)
                next_one = server.open(CHAT, HELLO)
                running.close()
                self.assertEqual(next_one.getresponse().status, 200)
                next_one.close()
                wait_for(0, 0)
            self.assertEqual(server.metric('answers_total{reason="cancelled"}'), 4)

    def test_a_signal_tells_every_client_and_ends_it(self):
        for number in [signal.SIGINT, signal.SIGTERM]:
            with (
                Server(LLAMA, ROOMY) as server,
                socket.create_connection(("127.0.0.1", server.port)) as silent,
            ):
                silent.sendall(b"GET /health" if number == signal.SIGTERM else b"")
                clients = [server.open(COMPLETIONS, ENDLESS | {"stream": own}) for own in [True, False]]
                wait_until(
                    lambda: server.metric("requests_running") == server.metric("requests_waiting") == 1
                )
                server.process.send_signal(number)
                for client, status in zip(clients, [200, 503], strict=True):
                    response = client.getresponse()
                    self.assertEqual(response.status, status)
                    self.assertIn("the server is stopping", response.read().decode().strip().splitlines()[-1])
                    client.close()
                self.assertEqual(server.process.wait(60), 0, server.log())
