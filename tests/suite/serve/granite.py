"""A real model calls a tool of its own accord, and uses what it returns."""

import json
import unittest

from harness import SETTINGS, Server, user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


class Granite(unittest.TestCase):
    def test_it_asks_for_the_weather_and_reports_it(self):
        with Server(SETTINGS["granite"], "--quant q8_0 -c 2048") as server:
            messages = user("What is the weather in Lisbon right now?")
            asked = server.chat(messages, tools=TOOLS, max_tokens=100).choices[0]
            print(asked)
            [call] = asked.message.tool_calls
            self.assertEqual(
                (call.function.name, json.loads(call.function.arguments)), ("get_weather", {"city": "Lisbon"})
            )

            result = json.dumps({"temperature_celsius": 23, "sky": "foggy"})
            messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
            told = server.chat(messages, tools=TOOLS, max_tokens=100)
            print(told.choices[0], told.usage)
            self.assertRegex(told.choices[0].message.content, "(?is)(?=.*23)(?=.*fog)")
            self.assertGreater(told.usage.prompt_tokens_details.cached_tokens, 100)
