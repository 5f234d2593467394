"""Made-up conversations: fixed or mixed lengths, shared prefixes, and turns that hold the earlier replies."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pronk_server.bench import draws
from pronk_server.bench.draws import Stream
from pronk_server.bench.request import Reply, Request, encode_body, fixed_output
from pronk_server.bench.result import Record, Workload
from pronk_server.bench.words import Ruler


@dataclass(frozen=True)
class TokenIds:
    vocab_size: int
    ids: tuple[NDArray[np.int32], ...] = ()

    def with_prefix(self, rng: np.random.Generator, tokens: int) -> Self:
        return self.with_turn(rng, tokens)

    def with_turn(self, rng: np.random.Generator, tokens: int) -> Self:
        # Many vocabularies begin with their special tokens.
        ids = rng.integers(self.vocab_size // 32, self.vocab_size, tokens, dtype=np.int32)
        return type(self)(self.vocab_size, (*self.ids, ids))

    def with_reply(self, reply: Reply) -> Self:
        return type(self)(self.vocab_size, (*self.ids, np.array(reply.token_ids, dtype=np.int32)))

    def fields(self) -> dict[str, Any]:
        return {"prompt": np.concatenate(self.ids).tolist()}


@dataclass(frozen=True)
class Words:
    """Messages for chat, which are joined for completions."""

    ruler: Ruler
    chat: bool
    messages: tuple[tuple[str, str], ...] = ()

    def with_prefix(self, rng: np.random.Generator, tokens: int) -> Self:
        return self.with_text("system", self.ruler.text(rng, tokens))

    def with_turn(self, rng: np.random.Generator, tokens: int) -> Self:
        first = all(role == "system" for role, _ in self.messages)
        return self.with_text("user", self.ruler.text(rng, tokens - (self.ruler.overhead if first else 0)))

    def with_reply(self, reply: Reply) -> Self:
        return self.with_text("assistant", reply.text)

    def with_text(self, role: str, text: str) -> Self:
        spaced = f" {text}" if role == "user" and self.messages and not self.chat else text
        return type(self)(self.ruler, self.chat, (*self.messages, (role, spaced)))

    def fields(self) -> dict[str, Any]:
        if self.chat:
            return {"messages": [{"role": role, "content": text} for role, text in self.messages]}
        return {"prompt": "".join(text for _, text in self.messages)}


Prompt = TokenIds | Words


class Synthetic:
    def __init__(self, workload: Workload, model: str, ruler: Ruler) -> None:
        self._workload = workload
        self._model = model
        self._chat = workload.mode == "chat"
        self._empty = TokenIds(workload.vocab_size) if workload.mode == "token-ids" else Words(ruler, self._chat)
        self._content = np.random.default_rng(workload.prompt_seed)

    def conversations(self, count: int | None) -> Iterator[Request]:
        """The first request of each. Every call gives the same lengths and new contents."""
        work = self._workload
        [content] = self._content.spawn(1)
        prefixes: dict[int, Prompt] = {}
        picks = draws.generator(work.seed, Stream.PREFIXES)
        prompts = draws.lengths(draws.generator(work.seed, Stream.PROMPT_LENGTHS), work.prompt_tokens, count)
        outputs = draws.lengths(draws.generator(work.seed, Stream.OUTPUT_LENGTHS), work.output_tokens, count)
        for number in itertools.islice(itertools.count(), count):
            [rng] = content.spawn(1)  # its own, since conversations take their turns in no fixed order
            pick, tokens = int(picks.integers(work.prefixes)), next(prompts)
            record = Record(
                conversation=number,
                length_class=tokens,
                asked_prompt_tokens=work.shared_prefix + tokens,
                asked_output_tokens=next(outputs),
                reusable_tokens=work.shared_prefix if pick in prefixes else 0,
            )
            if work.shared_prefix and pick not in prefixes:
                prefixes[pick] = self._empty.with_prefix(rng, work.shared_prefix)
            yield self._request(prefixes.get(pick, self._empty).with_turn(rng, tokens), rng, record)

    def _request(self, prompt: Prompt, rng: np.random.Generator, record: Record) -> Request:
        assert record.asked_output_tokens
        fields = prompt.fields() | fixed_output(record.asked_output_tokens)
        last = record.turn + 1 == self._workload.turns
        if isinstance(prompt, TokenIds) and not last:
            fields["return_token_ids"] = True  # only if needed, as the whole prompt comes back with the first token
        body = encode_body(fields, self._model, self._workload.extra_body)
        return Request(self._chat, body, record, None if last else partial(self._follow, prompt, rng, record))

    def _follow(self, prompt: Prompt, rng: np.random.Generator, before: Record, reply: Reply) -> Request:
        history = (before.prompt_tokens or before.asked_prompt_tokens or 0) + before.output_tokens
        tokens = self._workload.turn_tokens
        record = Record(
            conversation=before.conversation,
            turn=before.turn + 1,
            length_class=before.length_class,
            asked_prompt_tokens=history + tokens if isinstance(prompt, TokenIds) else None,
            asked_output_tokens=before.asked_output_tokens,
            reusable_tokens=max(history - 1, 0),  # a reply's last token never went through the model
        )
        return self._request(prompt.with_reply(reply).with_turn(rng, tokens), rng, record)
