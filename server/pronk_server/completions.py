"""/v1/completions: texts or token ids in, their continuations out."""

from itertools import accumulate
from typing import NamedTuple, cast

from pronk_engine import Logprobs
from pronk_server.choice import Delta
from pronk_server.detokenizer import Detokenizer
from pronk_server.errors import ApiError
from pronk_server.formats import content_schema
from pronk_server.job import Job, Json, unsupported
from pronk_server.logprobs import completion_logprobs
from pronk_server.markup.expected import Expected
from pronk_server.schema import MAX_CHOICES, CompletionBody
from pronk_server.service import Service


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each prompt token in `text`, if log-probabilities were asked for


class CompletionJob(Job):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    prompt_param = "prompt"
    continues_prompt = True
    default_max_tokens = 16

    def __init__(self, service: Service, body: CompletionBody) -> None:
        if body.suffix:
            raise unsupported("Filling in the middle", "suffix")
        if body.best_of not in (None, 1, body.n):
            raise unsupported("Picking the best of several samples", "best_of")
        given = _split_prompts(body)
        special = body.add_special_tokens is not False
        prompts = [
            service.encode_prompt(prompt, "prompt", add_special_tokens=special) if isinstance(prompt, str) else prompt
            for prompt in given
        ]
        prompt_logprobs = body.logprobs if body.echo else None
        grammar = None
        if (schema := content_schema(body)) is not None:
            grammar = service.formats_for("response_format").grammar(Expected(content_schema=schema), may_reason=False)
        super().__init__(
            service, body, prompts, logprobs=body.logprobs, prompt_logprobs=prompt_logprobs, grammar=grammar
        )
        self._scored = body.logprobs is not None
        self._echoes = list(map(self._echo, given, prompts)) if body.echo else None

    def chunk_choice(self, delta: Delta) -> Json:
        return self.reply_choice([delta])

    def reply_choice(self, deltas: list[Delta]) -> Json:
        first = deltas[0]
        echo = self._echoes[first.index // self.n] if self._echoes else None
        text = "".join([delta.text for delta in deltas])
        choice: Json = {
            "index": first.index,
            "text": echo.text + text if echo and first.prefill else text,
            "logprobs": self._logprobs(deltas, echo) if self._scored else None,
            "finish_reason": deltas[-1].finish_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
            if first.prefill:
                choice["prompt_token_ids"] = self.prompts[first.index // self.n]
        return choice

    def _logprobs(self, deltas: list[Delta], echo: _Echo | None) -> Json:
        first = deltas[0]
        positions: list[tuple[int, Logprobs | None, int]] = []
        if echo and first.prefill:
            scores = [None, *(first.prefill.logprobs or ())]
            positions += zip(self.choices[first.index].prompt, scores, echo.offsets, strict=True)
        start = len(echo.text) if echo else 0
        positions += [(each.token, each.logprobs, start + each.offset) for each in deltas if each.token is not None]
        return completion_logprobs(self.service.tokenizer, positions)

    def _echo(self, given: str | list[int], prompt: list[int]) -> _Echo:
        tokenizer = self.service.tokenizer
        if tokenizer is None:
            return _Echo("", [0] * len(prompt))
        text = given if isinstance(given, str) else tokenizer.decode(prompt)
        if not self._scored:
            return _Echo(text, [])
        detokenizer = Detokenizer(tokenizer, printed=tokenizer.ids)
        *starts, end = accumulate((len(detokenizer.step(token)) for token in prompt), initial=0)
        added = max(end - len(text), 0)  # the tokenizer may have put a special token before the client's text
        return _Echo(text, [max(start - added, 0) for start in starts])


def _split_prompts(body: CompletionBody) -> list[str | list[int]]:
    prompts: list[str | list[int]]
    if isinstance(body.prompt, str):
        prompts = [body.prompt]
    elif isinstance(body.prompt[0], int):
        prompts = [cast(list[int], body.prompt)]  # the engine's check refuses any entry that is no id
    elif int not in map(type, body.prompt):
        prompts = cast(list[str | list[int]], body.prompt)
    else:
        raise ApiError("`prompt` must be a string, a list of token ids, or a list of either.", "prompt")
    if (choices := len(prompts) * (body.n or 1)) > MAX_CHOICES:
        raise ApiError(f"The prompts times `n` make {choices} choices, over the limit of {MAX_CHOICES}.", "prompt")
    return prompts
