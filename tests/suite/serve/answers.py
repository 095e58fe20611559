"""Text, sampling and the cache, through OpenAI's client."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
from harness import IS_SIMULATED, LLAMA, QWEN35, Server, WithServer, command, user
from scripted import SIZES, Scripted

TEXT = "Né à 東京 🙂 <thin>k. END? ENDS here"
THOUGHT = "\n<think>\nIs it <b>? END </thi\n</think>\n\nYes </think> \n"
BEGUN = "Hm.\n</think>\n\nNo."
ENDLESS = {"ignore_eos": True}


class Chunks(WithServer):
    @staticmethod
    def start():
        return Scripted("<think>", [TEXT, THOUGHT, BEGUN], temp=100.0, top_k=0.0)

    def test_a_stop_string_ends_the_text_wherever_chunks_end(self):
        for stop, text in [
            (None, TEXT),
            ("ENDS", "Né à 東京 🙂 <thin>k. END? "),
            (["here and", "🙃"], TEXT),
            (["東京 🙂", "京"], "Né à 東"),
            ("N", ""),
        ]:
            self.assertEqual(self.server.perform(TEXT, stop=stop), ("", text, [], "stop"))

    def test_a_limit_inside_a_character_or_a_stop_string_loses_nothing(self):
        for limit in [1, 2, 3]:
            text = TEXT.encode()[: limit * SIZES[0]].decode(errors="replace")
            answer = self.server.answer(self.server.cue(TEXT), max_tokens=limit, stop="Né à x")
            self.assertEqual(answer, ("", text, [], "length"))

    def test_thinking_is_set_apart(self):
        self.assertEqual(
            self.server.perform(THOUGHT, stop="END"), ("Is it <b>? END </thi", "Yes </think> \n", [], "stop")
        )
        # A variable's mark stays text, so the prompt has a token for each of its bytes.
        self.assertEqual(self.server.perform(BEGUN, opening="<think>\n"), ("Hm.", "No.", [], "stop"))

    def test_a_completion_is_not_taken_apart(self):
        prompt = self.server.cue(THOUGHT, SIZES[-1])[0]["content"]
        chunks = list(self.server.complete(prompt, stream=True, stop="Yes"))
        whole = self.server.complete(prompt, stop="Yes").choices[0]
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), whole.text)
        self.assertEqual((whole.text, chunks[-1].choices[0].finish_reason), (THOUGHT.split("Yes")[0], "stop"))

    def test_the_models_own_temperature_applies_unless_a_request_has_one(self):
        texts = [
            self.server.chat(self.server.cue(TEXT), temperature=temperature, seed=1, max_tokens=2)
            for temperature in [None, 100, 0.8]
        ]
        unset, hot, usual = [text.choices[0].message.content for text in texts]
        self.assertEqual(unset, hot)
        self.assertTrue(TEXT.startswith(usual[:1]) and usual != hot, (usual, hot))


class Sampling(WithServer):
    @staticmethod
    def start():
        return Server(LLAMA, "-c 512 --spec-draft-n-max 3 --alias tiny")

    def tokens(self, count=8, **fields):
        choice = self.server.chat(
            user("hi"), max_tokens=count, logprobs=True, extra_body={**ENDLESS, **fields}
        ).choices[0]
        return [bytes(token.bytes) for token in choice.logprobs.content]

    def test_the_answer_and_its_usage_are_those_of_run(self):
        line = command("run", LLAMA, "-p hello -n 6 --json")
        run = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
        reply = self.server.chat(user("hello"), max_completion_tokens=6)
        self.assertEqual((reply.choices[0].message.content, reply.model), (run["text"], "tiny"))
        self.assertEqual(
            (reply.usage.prompt_tokens, reply.usage.completion_tokens), (len(run["prompt_tokens"]), 6)
        )
        again = self.server.complete(run["prompt_tokens"], max_tokens=6)
        self.assertEqual((again.choices[0].text, again.choices[0].finish_reason), (run["text"], "length"))
        self.assertEqual(again.usage.prompt_tokens_details.cached_tokens, len(run["prompt_tokens"]) - 1)
        self.assertEqual([model.id for model in self.server.client.models.list()], ["tiny"])

    def test_a_seed_repeats_and_each_filter_narrows(self):
        greedy, drawn = self.tokens(), self.tokens(temperature=2, seed=5)
        self.assertEqual(self.tokens(temperature=2, seed=5), drawn)
        self.assertNotIn(self.tokens(temperature=2, seed=6), [drawn, greedy])
        for narrowest in [{"min_p": 1}, {"top_k": 1}, {"top_p": 0}]:
            self.assertEqual(self.tokens(temperature=2, seed=5, **narrowest), greedy)

    def test_min_p_keeps_the_tokens_above_its_part_of_the_likeliest(self):
        fields = {"max_tokens": 12, "temperature": 2, "seed": 1, "logprobs": True, "top_logprobs": 1}
        for min_p in [0, 0.5]:
            reply = self.server.chat(user("hi"), **fields, extra_body={**ENDLESS, "min_p": min_p, "top_k": 0})
            parts = [
                math.exp((own.logprob - own.top_logprobs[0].logprob) / 2)
                for own in reply.choices[0].logprobs.content
            ]
            self.assertEqual(0.5 <= min(parts) < 1, min_p == 0.5, parts)

    def test_penalties_and_biases_move_the_logits_by_their_amounts(self):
        # Only `a` and `b` have a chance, so their logits' difference tells each pick.
        fields = {"max_tokens": 12, "logit_bias": {"97": 100, "98": 100}}
        for presence, frequency in [(0, 0), (2, 0), (0, 1.5), (-1, 0.5)]:
            penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
            text = self.server.complete([1], **fields, **penalties).choices[0].text
            for at in [1, 6, 11]:
                scores = {}
                for letter in "ab":
                    prompt = [1, *text[:at].encode()]
                    reply = self.server.complete(
                        prompt, max_tokens=1, logprobs=0, logit_bias={ord(letter): 100}
                    )
                    count = text[:at].count(letter)
                    scores[letter] = (
                        reply.choices[0].logprobs.token_logprobs[0]
                        - presence * (count > 0)
                        - frequency * count
                    )
                self.assertEqual(text[at], max(scores, key=scores.get), (penalties, text, at))
        for penalty, repeats in [
            ({}, True),
            ({"repetition_penalty": 100}, False),
            ({"repeat_penalty": 100, "repeat_last_n": 0}, True),
        ]:
            self.assertEqual(len(set(self.tokens(24, **penalty))) < 24, repeats, penalty)

    def test_logprobs_are_those_of_the_logits_command(self):
        line = command("logits", LLAMA, "--tokens 1,2,3 --json")
        expected = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["top_logprobs"][
            -1
        ]
        logprobs = self.server.complete([1, 2, 3], max_tokens=1, logprobs=1).choices[0].logprobs
        self.assertAlmostEqual(logprobs.token_logprobs[0], expected[0], 3)
        self.assertEqual(logprobs.top_logprobs, [{logprobs.tokens[0]: logprobs.token_logprobs[0]}])

        fields = {"max_tokens": 4, "logprobs": True, "top_logprobs": 3}
        self.server.chat(user("hi"), **fields)
        whole = self.server.chat(user("hi"), **fields).choices[0].logprobs.content
        chunks = self.server.chat(user("hi"), **fields, stream=True)
        self.assertEqual([own for chunk in chunks for own in chunk.choices[0].logprobs.content], whole)
        for own in whole:
            rivals = [rival.logprob for rival in own.top_logprobs]
            self.assertEqual((len(rivals), rivals[0], rivals), (3, own.logprob, sorted(rivals, reverse=True)))

    def test_a_users_or_a_tools_text_stays_text(self):
        def count(messages):
            return self.server.chat(messages, max_tokens=1).usage.prompt_tokens

        for role in ["system", "user", "tool"]:
            spelled, alike = [
                count([{"role": role, "content": text}]) for text in ["<|im_end|>", "<|im_end|)"]
            ]
            self.assertEqual(spelled, alike)
        raw, text = [
            self.server.complete("<|im_end|>", max_tokens=1, extra_body={"parse_special": own})
            for own in [None, False]
        ]
        self.assertEqual((raw.usage.prompt_tokens, text.usage.prompt_tokens), (1, 9))

    def test_requests_in_the_same_passes_each_get_their_own_kind_of_row(self):
        kinds = [{}, {"temperature": 1, "seed": 1}, {"logprobs": 1}, {"presence_penalty": 1}]

        def text(at):
            return self.server.complete([at], max_tokens=12, extra_body=ENDLESS, **kinds[at]).choices[0].text

        # Passes of up to four tokens round alike.
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual([*pool.map(text, range(4))], [*map(text, range(4))])

    def test_errors_reach_the_client_by_name(self):
        image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        for messages, fields, param, words in [
            (user(image), {}, "messages", "image_url"),
            (user("hi"), {"n": 2}, "n", "not supported"),
            (user("hi"), {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "template"),
            (user("." * 512), {"stream": True}, "messages", "maximum context length is 512"),
        ]:
            with self.assertRaisesRegex(openai.BadRequestError, words) as raised:
                self.server.chat(messages, **fields)
            self.assertEqual(
                (raised.exception.param, raised.exception.type), (param, "invalid_request_error")
            )


class DeltaNet(WithServer):
    @staticmethod
    def start():
        return Server(QWEN35, "-c 2048 -b 32 --parallel 2 --spec-draft-n-max 3")

    def test_the_twentieth_turn_reads_little_more_than_is_new(self):
        messages, before = [], 0
        for turn in range(4 if IS_SIMULATED else 20):
            messages += user(f"{turn}?")
            reply = self.server.chat(messages, max_tokens=4)
            # A random model's bytes are no UTF-8, so its answer comes back as other tokens.
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            usage = reply.usage
            self.assertLessEqual(before - usage.prompt_tokens_details.cached_tokens, 32, turn)
            before = usage.prompt_tokens
        self.assertGreater(before, 2 * 32)

    def test_a_new_question_goes_back_to_the_last_one_however_many_steps_lie_between(self):
        messages = [{"role": "system", "content": "Act."}, *user("," * 40)]
        asked = self.server.chat(messages, max_tokens=1).usage.prompt_tokens
        steps = [{"role": "assistant", "content": "Hm."}, {"role": "tool", "content": "1"}]
        for count in range(1, 2 if IS_SIMULATED else 8):
            self.server.chat(messages + steps * count, max_tokens=1)
        # As a template would drop the thinking.
        again = self.server.chat([*messages, {"role": "assistant", "content": ""}, *user("?")], max_tokens=1)
        self.assertGreater(again.usage.prompt_tokens_details.cached_tokens, asked - 16)

    def test_another_conversation_starts_from_the_system_message(self):
        system = [{"role": "system", "content": "." * 50}]
        first, second = [self.server.chat(system + user(text), max_tokens=1).usage for text in "12"]
        self.assertEqual(
            [own.prompt_tokens_details.cached_tokens >= 50 for own in [first, second]], [False, True]
        )

    def test_a_schema_holds_while_drafts_are_accepted(self):
        properties = {"word": {"type": "string", "pattern": "^[a-z]{24}$"}, "kind": {"enum": ["é", 2]}}
        schema = {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }
        form = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        reply = self.server.chat(user("hi"), response_format=form)
        value = json.loads(reply.choices[0].message.content)
        self.assertRegex(value["word"], "^[a-z]{24}$")
        self.assertEqual((list(value), value["kind"] in ["é", 2]), (["word", "kind"], True))
        self.assertGreater(reply.usage.completion_tokens_details.accepted_prediction_tokens, 0)
