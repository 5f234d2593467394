"""Tries the server before anything is timed: finds its model, and learns how it counts a prompt."""

from time import perf_counter

import numpy as np

from pronk_server.bench.client import Client, Model
from pronk_server.bench.errors import BenchError
from pronk_server.bench.request import Request, encode_body, fixed_output
from pronk_server.bench.result import Record, Workload
from pronk_server.bench.synthetic import Prompt, TokenIds, Words
from pronk_server.bench.words import WORDS, Ruler

_WITHOUT_IGNORE_EOS = """ To leave that field out, add --extra-body '{"ignore_eos": null}'."""


async def find_model(client: Client, name: str | None) -> Model:
    models = await client.models()
    if name is not None:
        return next((model for model in models if model.id == name), Model(name))
    if not models:
        raise BenchError(f"{client.address.base}/models lists no model. Check the URL, or name one with --model.")
    return models[0]


def check_context(workload: Workload, model: Model) -> None:
    prompt, output = (max(each.tokens for each in mix) for mix in (workload.prompt_tokens, workload.output_tokens))
    longest = workload.shared_prefix + prompt + output + (workload.turns - 1) * (workload.turn_tokens + output)
    if model.max_model_len and longest > model.max_model_len:
        raise BenchError(
            f"The longest prompt and its reply take {longest:,} tokens, and the server's limit is "
            f"{model.max_model_len:,}."
        )


async def probe(client: Client, workload: Workload, model: str) -> Ruler:
    """Sends small requests of the workload's kind. For text, the usage of two gives a word's cost and the overhead."""
    rng, chat = np.random.default_rng(), workload.mode == "chat"

    async def count(prompt: Prompt, *, return_ids: bool = False) -> int | None:
        fields = prompt.fields() | fixed_output(2) | {"return_token_ids": return_ids or None}
        record = Record(conversation=0)
        reply = await client.send(
            Request(chat, encode_body(fields, model, workload.extra_body), record), perf_counter()
        )
        if reply is None:
            status = "" if record.status in (None, 200) else f" with {record.status}"
            advice = _WITHOUT_IGNORE_EOS if "ignore_eos" in (record.error or "") else ""
            raise BenchError(f"A trial request in --mode {workload.mode} failed{status}: {record.error}{advice}")
        if return_ids and not reply.token_ids:
            raise BenchError("--turns in --mode token-ids needs a server that honours return_token_ids.")
        return record.prompt_tokens

    if workload.mode == "token-ids":
        await count(TokenIds(workload.vocab_size).with_turn(rng, 64), return_ids=workload.turns > 1)
        return Ruler()
    # A system message can replace a default one in the template, which changes the overhead.
    system = int(workload.shared_prefix > 0)
    start = Words(Ruler(), chat, (("system", "the"),) * system)
    short = await count(start.with_text("user", "the"))
    long = await count(start.with_text("user", " ".join(["the", *rng.permutation(WORDS)])))
    if short is None or long is None or long <= short:
        return Ruler()
    return Ruler(overhead=max(short - 1 - system, 0), per_word=(long - short) / len(WORDS))
