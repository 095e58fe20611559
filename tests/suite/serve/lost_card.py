"""A card that is lost in the middle of an answer."""

import unittest

import openai
from harness import LLAMA, Server


class LostCard(unittest.TestCase):
    def test_it_fails_the_requests_and_health(self):
        with Server(LLAMA, "-c 2048", CUDA_SIM_FAULTS="lose_device=1,lose_after_kernels=600") as server:
            self.assertEqual(server.send("/health").status, 200)
            chunks = server.complete("hi", stream=True, extra_body={"ignore_eos": True})
            self.assertIsNone(next(chunks).choices[0].finish_reason)
            with self.assertRaisesRegex(openai.APIError, "cuda:1"):
                list(chunks)
            for _ in range(2):
                health = server.send("/health")
                self.assertEqual((health.status, "cuda:1" in health.text), (503, True))
                with self.assertRaisesRegex(openai.InternalServerError, "503.*cuda:1"):
                    server.complete("hi")
        self.assertEqual(server.process.returncode, 1)
