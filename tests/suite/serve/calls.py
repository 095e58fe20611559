"""Each family's tool calls, through OpenAI's client."""

import json
import unittest

import openai
from harness import IS_SIMULATED, user
from scripted import Scripted, pieces


def tool(name, strict=False, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TOOLS = [
    tool("say", text={"type": "string"}, times={"type": "integer"}),
    tool("say_more", on={"type": "boolean"}, tags={"type": "array"}, note={"type": ["string", "null"]}),
    tool("name"),
]
SAY, MORE = {"text": '東 "}" \\\n</tool_call>', "times": 2}, {"on": True, "tags": [1, {}], "note": "7"}
A, B = json.dumps(SAY, ensure_ascii=False), json.dumps(MORE)
ONE, TWO = [("say", SAY)], [("say", SAY), ("say_more", MORE)]

NESTED = f"""<tool_call>
<function=say>
<parameter=text>
{SAY["text"]}
</parameter>
<parameter=times>
2
</parameter>
</function>
</tool_call>
<tool_call>
<function=say_more>
<parameter=on>
True
</parameter>
<parameter=tags>
[1, {{}}]
</parameter>
<parameter=note>
7
</parameter>
</function>
</tool_call>"""
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# By what a family's template has: scripts, each with its thinking, text and calls. The first has the most calls.
FAMILIES = {
    "<think> <tool_call> arguments": [
        (
            '<think>\n<tool_call>?\n</think>\n\nOne <tool.\n<tool_call>\n{"name": "say", "arguments": '
            + A
            + "}\n</tool_call>\n"
            '<tool_call>\n{"name": "say_more", "arguments": ' + B + "}\n</tool_call>",
            ("<tool_call>?", "One <tool.", TWO),
        ),
        ('<tool_call>{"name":"name","arguments":{}}</tool_call>\n', ("", "", [("name", {})])),
        ("No <tool_cal ", ("", "No <tool_cal ", [])),
    ],
    "<think> <tool_call> <parameter=": [
        ("<think>\nHm.\n</think>\n\n" + NESTED, ("Hm.", "", TWO)),
        ("So.\n\n<tool_call>\n<function=name>\n</function>\n</tool_call>", ("", "So.", [("name", {})])),
    ],
    'ipython "parameters"': [
        ('{"name": "say", "parameters": ' + A + "}", ("", "", ONE)),
        ('<|python_tag|>{"type": "function", "name": "name", "parameters": {}}', ("", "", [("name", {})])),
        ('{"name": "say", "age": 3}', ("", '{"name": "say", "age": 3}', [])),
    ],
    "[THINK] [TOOL_CALLS] [ARGS]": [
        (f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]say[ARGS]{A}[TOOL_CALLS]say_more[ARGS]{B}", ("Hm.", "So.", TWO)),
        ("[TOOL_CALLS]name[CALL_ID]a1B2c3D4e[ARGS]{}", ("", "", [("name", {})])),
    ],
    "[TOOL_CALLS]": [
        (
            '[TOOL_CALLS][{"name": "say", "arguments": '
            + A
            + ', "id": "a1B2c3D4e"}, {"name": "say_more", "arguments": '
            + B
            + "}]",
            ("", "", TWO),
        ),
    ],
    "<|tool_call|>": [
        ('<|tool_call|>[{"name": "say", "arguments": ' + A + "}]", ("", "", ONE)),
        ('<tool_call>[{"name": "name", "arguments": {}}]', ("", "", [("name", {})])),
    ],
    "<|channel|> <|message|>": [
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.say <|constrain|>json<|message|>{A}",
            ("Hm.", "", ONE),
        ),
        (
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.name<|channel|>commentary json<|message|>{}",
            ("", "So.", [("name", {})]),
        ),
        (f"{ANALYSIS}<|channel|>final<|message|>No.", ("Hm.", "No.", [])),
    ],
}


def parsed(answer):
    reasoning, content, calls, reason = answer
    assert reason == ("tool_calls" if calls else "stop"), answer
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


class Families(unittest.TestCase):
    def test_each_family(self):
        for signs, cases in FAMILIES.items():
            with self.subTest(signs), Scripted(signs, [script for script, _ in cases]) as server:
                for script, expected in cases:
                    self.assertEqual(parsed(server.perform(script, tools=TOOLS)), expected, script)
                self.check_required(server, "[/THINK]" if "[THINK]" in signs else "</think>")
                if not IS_SIMULATED:
                    self.check_limits(server, *cases[0])

    def check_required(self, server, end_of_thinking):
        """The model would end at once, or else write spaces for ever."""
        fields = {"parallel_tool_calls": False, "logit_bias": {ord(" "): 30}}
        tools = [
            tool("pick", True, colour={"enum": ["red"]}, size={"type": "integer", "minimum": 7, "maximum": 7})
        ]
        named = {"type": "function", "function": {"name": "pick"}}
        for offered, choice in [(tools, "required"), (TOOLS + tools, named)][IS_SIMULATED:]:
            answer = server.perform("", end_of_thinking, tools=offered, tool_choice=choice, **fields)
            self.assertEqual(parsed(answer), ("", "", [("pick", {"colour": "red", "size": 7})]))

    def check_limits(self, server, script, expected):
        strict = [{**own, "function": {**own["function"], "strict": True}} for own in TOOLS]
        self.assertEqual(parsed(server.perform(script, tools=strict)), expected)
        cue = server.cue(script)
        self.assertEqual(parsed(server.answer(cue, tools=TOOLS, parallel_tool_calls=False))[2], ONE)
        self.assertEqual(server.answer(cue, tools=TOOLS, tool_choice="none", max_tokens=200)[2], [])
        # The model's name for the tool is one letter off.
        calls = server.answer(cue, tools=[tool("sax")], parallel_tool_calls=False)[2]
        self.assertEqual([name for name, _ in calls], [] if script.startswith("{") else ["sax"])

        limit = pieces(script, 1).index("東".encode()[:1]) + 4
        _, _, [(name, arguments)], reason = server.answer(cue, tools=TOOLS, max_tokens=limit)
        self.assertEqual((name, arguments, reason), ("say", '{"text": "東 ', "length"))

    def test_json_follows_thinking_and_its_strings_hold_no_calls(self):
        text = '{"a": "<tool_call></think>"}'
        scripts = [
            f"<think>Hm.</think>\n{text}",
            '<tool_call>{"name": "name", "arguments": {}}</tool_call>',
            "No.",
        ]
        with Scripted("<think> <tool_call> arguments", scripts) as server:
            fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
            self.assertEqual(parsed(server.perform(scripts[0], **fields)), ("Hm.", text, []))
            self.assertEqual(parsed(server.perform(scripts[1], **fields)), ("", "", [("name", {})]))

            fields = {"response_format": {"type": "json_object"}, "logit_bias": {ord("{"): 20, ord("}"): 20}}
            self.assertEqual(server.answer(server.cue("No."), **fields), ("", "{}", [], "stop"))
            schema = {"type": "array", "uniqueItems": True}
            with self.assertRaisesRegex(
                openai.BadRequestError, "response_format can't be enforced.*uniqueItems"
            ):
                server.chat(
                    user("x"),
                    response_format={"type": "json_schema", "json_schema": {"name": "any", "schema": schema}},
                )
