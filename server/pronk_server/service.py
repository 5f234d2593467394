"""The loaded model, as the routes see it."""

import time
from collections.abc import Sequence

from pronk_engine import Engine, EngineConfig
from pronk_server.errors import ApiError
from pronk_server.formats import Formats
from pronk_server.metrics import Metrics
from pronk_server.prompts import Prompter
from pronk_server.relay import Relay
from pronk_server.sampling import SamplingDefaults
from pronk_server.schema import B, parse
from pronk_server.tokenizer import Tokenizer


class Service:
    def __init__(
        self,
        name: str,
        config: EngineConfig,
        engine: Engine,
        tokenizer: Tokenizer | None,
        defaults: SamplingDefaults,
        prompter: Prompter | None,
        aliases: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.names = tuple(dict.fromkeys((name, *aliases)))
        self.config = config
        self.engine = engine
        self.tokenizer = tokenizer
        self.defaults = defaults
        # A fine-tune's end of turn is often named by its tokenizer alone, and the engine reads only the configs.
        eos, capacity = tokenizer.eos_token_id if tokenizer else None, engine.capacity
        self.further_eos = () if eos is None or eos in capacity.eos_token_ids or eos >= capacity.vocab_size else (eos,)
        self.eos = (*capacity.eos_token_ids, *self.further_eos)
        self._formats = Formats(prompter, tokenizer, engine, self.eos) if tokenizer and prompter else None
        self.created = int(time.time())
        self.metrics = Metrics(name, engine)
        self.relay = Relay()

    def parse(self, raw: bytes, kind: type[B]) -> B:
        """Reads a request's body, which must be meant for this model."""
        body = parse(raw, kind)
        if body.model and body.model not in self.names:
            message = f"The model `{body.model:.200}` does not exist. This server has `{self.name}`."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return body

    def tokenizer_for(self, param: str) -> Tokenizer:
        """The tokenizer, without which the field `param` cannot be served."""
        if self.tokenizer is None:
            raise ApiError(
                f"This model has no tokenizer, so it cannot handle text for `{param}`. "
                "Send token ids to /v1/completions, or start the server with --tokenizer.",
                param,
            )
        return self.tokenizer

    def formats_for(self, param: str) -> Formats:
        self.tokenizer_for(param)
        assert self._formats
        return self._formats

    def encode_prompt(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        """Refuses a text that cannot possibly fit before spending seconds on it."""
        tokenizer = self.tokenizer_for(param)
        limit = self.engine.capacity.max_model_len
        if (fewest := len(text) // tokenizer.longest_token) > limit:
            message = f"This model's maximum context length is {limit} tokens, but the prompt has at least {fewest}."
            raise ApiError(message, param, code="context_length_exceeded")
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
