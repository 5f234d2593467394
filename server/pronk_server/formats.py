"""A model's own formats: of its prompts, of its replies, and of the grammars that hold a reply to a schema."""

import logging
from dataclasses import replace
from typing import Any

from msgspec.json import encode

from pronk_engine import Engine
from pronk_server.chat_schema import MAX_TOOL_BYTES
from pronk_server.errors import ApiError
from pronk_server.markup.expected import Expected
from pronk_server.markup.grammar import SchemaError, reply_grammar
from pronk_server.prompts import Prompter
from pronk_server.schema import GenerationBody
from pronk_server.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def content_schema(body: GenerationBody) -> dict[str, Any] | None:
    if (wanted := body.json_format) is None:
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise ApiError("`response_format.json_schema.schema` is required.", "response_format.json_schema.schema")
    if (size := len(encode(wanted.json_schema))) > MAX_TOOL_BYTES:
        message = f"`response_format` is {size} bytes of JSON, over the limit of {MAX_TOOL_BYTES}."
        raise ApiError(message, "response_format")
    return wanted.json_schema.schema


class Formats:
    def __init__(self, prompter: Prompter, tokenizer: Tokenizer, engine: Engine, eos: tuple[int, ...]) -> None:
        self.prompter, self.syntax = prompter, prompter.syntax
        markers = "\0".join(self.syntax.markers)
        added = {each.content: token for token, each in tokenizer.backend.get_added_tokens_decoder().items()}
        # The parser must see its markers, even those that are special tokens.
        self.printed_ids = tokenizer.ordinary_ids | {token for text, token in added.items() if text in markers}
        self._special: dict[str, int] = {}
        self._obstacle: str | None = None
        try:
            known = [token for token in eos if token in tokenizer.ids]  # a borrowed tokenizer may lack the model's
            special = engine.use_tokenizer(tokenizer.backend.to_str(), known)
            self._special = {text: token for text, token in added.items() if token in special}
        except ValueError as error:
            self._obstacle = f"Replies cannot be constrained, since llguidance cannot use this tokenizer: {error}"
            log.warning(self._obstacle)

    def grammar(self, expected: Expected, *, may_reason: bool = True) -> str | None:
        """Slow for a large schema."""
        if expected.enforced and self._obstacle:
            raise ApiError(self._obstacle, "tools" if expected.content_schema is None else "response_format")
        try:
            return reply_grammar(self.syntax if may_reason else replace(self.syntax, think=()), expected, self._special)
        except SchemaError as error:
            param = "response_format" if error.tool is None else "tools"
            raise ApiError(f"Invalid `{param}`. {error!s:.800}", param) from None
