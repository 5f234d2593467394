"""What a chat template is given."""

import json
from collections.abc import Callable
from typing import Any

Turn = dict[str, Any]  # a message in transformers' form: `content` is a string, and a call's `arguments` an object
Variables = dict[str, Any]  # `tools`, `add_generation_prompt` and the template's own
Template = Callable[[list[Turn], Variables], str]  # raises ApiError if it refuses


def to_json(value: object) -> str:
    """As templates' `tojson` writes it, which is what models were trained on."""
    return json.dumps(value, ensure_ascii=False)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
