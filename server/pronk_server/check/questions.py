"""Asks a running server questions whose answers are known."""

import json
import random
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from pronk_engine.check.finding import Finding

QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the largest planet in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
}
REPLY_TOKENS = 2048  # the large models think first
NEEDLE = "The secret number of the lighthouse is 48213."
PLACES = ("harbour", "market", "bridge", "orchard", "station", "library", "meadow", "quarry")
STATES = ("quiet", "busy", "closed", "foggy", "sunny", "flooded", "empty", "windy")
GPU_LOG_TOKENS, CPU_LOG_TOKENS, LINE_TOKENS = 65_536, 1024, 14  # at most, in the log that hides it and in a line
WEATHER = {
    "name": "get_weather",
    "description": "Gives the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class RefusedError(Exception):
    """The server answered with an error."""


class Examiner:
    def __init__(self, address: tuple[str, int], key: str | None, on_gpu: bool) -> None:
        self.address, self.headers = address, {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        context = self._call("/v1/models")["data"][0]["max_model_len"]
        self.reply_tokens = min(REPLY_TOKENS, context // 4)
        self.lines = min(GPU_LOG_TOKENS if on_gpu else CPU_LOG_TOKENS, context // 2) // LINE_TOKENS

    def questions(self, reuses_prefixes: bool) -> Iterator[Finding]:
        for question, answer in QUESTIONS.items():
            yield self._ask(question, question, answer)
        rng = random.Random(0)
        log = [f"On day {day} the {rng.choice(PLACES)} was {rng.choice(STATES)}." for day in range(self.lines)]
        log.insert(len(log) // 3, NEEDLE)
        recall = "\n".join([*log, "", "What is the secret number of the lighthouse?"])
        yield self._ask("A number hidden in a long log", recall, "48213")
        if reuses_prefixes:
            yield self._ask("The same from the prefix cache", recall, "48213", cached=True)
        tools, weather = [{"type": "function", "function": WEATHER}], "What is the weather in Oslo now?"
        yield self._ask("A required tool call", weather, "Oslo", tools=tools, tool_choice="required")
        text, called = self._ask("An optional tool call", weather, "Oslo", tools=tools)
        yield Finding(text, called or None)  # a model may decline

    def random_weights(self) -> Iterator[Finding]:
        try:
            self._call("/v1/completions", {"prompt": [1] * self.lines, "max_tokens": 8, "ignore_eos": True})
        except RefusedError as error:  # as it is if the logits are not finite
            yield Finding(str(error), False)
        else:
            yield Finding("Random weights know no answers, but they give tokens", True)

    def _ask(self, title: str, prompt: str, answer: str, cached: bool = False, **more: object) -> Finding:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": self.reply_tokens}
        try:
            reply = self._call("/v1/chat/completions", body | more)
        except RefusedError as error:
            return Finding(f"{title}: {error}", False)
        message, usage = reply["choices"][0]["message"], reply["usage"]
        calls = "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
        said = calls or message["content"] or ""
        reused = usage["prompt_tokens_details"]["cached_tokens"]
        tokens = f"{usage['prompt_tokens']} tokens, {reused} cached"
        text = f"{title} ({tokens}, TTFT {reply['timings']['ttft_ms']:.0f} ms): {said[:80]!r}"
        return Finding(text, answer in (calls if more else said) and (reused > 0 or not cached))

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection(*self.address)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, self.headers)
            reply = json.load(connection.getresponse())
        if "error" in reply:
            raise RefusedError(reply["error"]["message"])
        return reply
