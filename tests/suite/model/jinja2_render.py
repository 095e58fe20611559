"""Renders templates with Jinja2, in the environment that transformers gives a chat template.

Reads {"templates": [...], "variables": {...}} as JSON, and prints a list with each one's text, or null if it fails.
"""

import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class TrainingMarks(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def fail(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def render(source: str, variables: dict[str, Any]) -> str | None:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[TrainingMarks, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": fail, "strftime_now": datetime.now().strftime}
    try:
        return environment.from_string(source).render(variables)
    except Exception:  # noqa: BLE001
        return None


if __name__ == "__main__":
    request = json.load(sys.stdin)
    json.dump([render(source, request["variables"]) for source in request["templates"]], sys.stdout)
