#!/usr/bin/env python3
"""Renders some conversations with each of the given Jinja files in `transformers`, for the suite's ignored test.

    scripts/chat_reference.py cases.json templates/*.jinja
    SUITE_CHAT=cases.json cargo test --features chat --test suite published_templates -- --ignored

A conversation that a template refuses has a null for its text, and one on which Python fails is left out.
llama.cpp's `models/templates` has many published ones.
"""

import json
import sys
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
CITY = {"type": "string", "description": "A town's <name>, such as Zürich"}
DAYS = {"type": "integer", "description": "How far ahead", "minimum": 0}
PARAMETERS = {"type": "object", "properties": {"town": CITY, "days": DAYS}, "required": ["town"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Sun & rain", "parameters": PARAMETERS}}
ARGUMENTS = {"town": "Zürich", "days": 2}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def said(role: str, content: str, **more: object) -> dict[str, object]:
    return {"role": role, "content": content, **more}


TURNS = [said("user", ' Say "hi" 😀\n'), said("assistant", "<think>\nEasy.\n</think>\n\nHi. "), said("user", "Again")]
USED = [
    said("user", "Will it rain?"),
    said("assistant", "", tool_calls=[CALL]),
    said("tool", "No", name="weather", tool_call_id="call00001"),
]
CONVERSATIONS: dict[str, tuple[list[dict[str, object]], dict[str, Any]]] = {
    "one": (TURNS[:1], {}),
    "turns": (TURNS, {"enable_thinking": False}),
    "system": ([said("system", "Be brief."), *TURNS], {}),
    "finished": (TURNS[:2], {"add_generation_prompt": False}),
    "repeated": ([TURNS[0], TURNS[2]], {}),
    "tools": (USED, {"tools": [TOOL]}),
}


def main() -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL)
    cases = []
    for path in map(Path, sys.argv[2:]):
        template = path.read_text()
        for name, (messages, given) in CONVERSATIONS.items():
            variables = {"add_generation_prompt": True, **given}
            try:
                text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)
            except TypeError as error:
                print(f"{path.stem}, {name}, left out: {error}")
                continue
            except TemplateError as error:
                print(f"{path.stem}, {name}: {error}")
                text = None
            case = {"template": template, "messages": messages, "variables": SPECIAL | variables, "text": text}
            cases.append({"name": f"{path.stem}, {name}", **case})
    Path(sys.argv[1]).write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
