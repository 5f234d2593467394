"""Speculative decoding through the `openai` SDK: a real server with drafts answers as one without."""

import json

import pytest

from tests.engine.checkpoints import tiny_glm, write_checkpoint, write_drafting_twin
from tests.engine.test_grammar import EOS, tokenizer  # noqa: F401
from tests.server.process import pronk_serve

DRAFTS = json.dumps({"method": "mtp", "num_speculative_tokens": 3, "backoff": False})
PAIR = {"type": "array", "items": {"type": "integer", "minimum": 1000, "maximum": 9999}, "minItems": 2, "maxItems": 2}
# A token is a byte, and the model counts: a greedy reply goes on through the alphabet.
ALPHABET = [{"role": "user", "content": "Say the letters that come after the letter a"}]


def ask(server):
    """Returns the replies' texts, reasons and lengths, and all their log-probabilities."""
    asked, replies, entries = {"logprobs": True, "top_logprobs": 2, "max_tokens": 20}, [], []
    schema = {"type": "json_schema", "json_schema": {"name": "pair", "schema": PAIR}}
    for fields in (
        *({"temperature": 0, "stop": stop} for stop in ("de", "ghi", "lm")),
        {"temperature": 0.6, "seed": 1},
        {"temperature": 0.6, "seed": 2, "response_format": schema, "max_tokens": 60},
    ):
        *chunks, last = server.chat(ALPHABET, stream=True, stream_options={"include_usage": True}, **asked | fields)
        choices = [chunk.choices[0] for chunk in chunks]
        text = "".join(choice.delta.content or "" for choice in choices)
        replies.append((text, choices[-1].finish_reason, last.usage.completion_tokens))
        entries += [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    whole = server.chat(ALPHABET, temperature=0, stop="ghi", **asked)
    [choice] = whole.choices
    replies.append((choice.message.content, choice.finish_reason, whole.usage.completion_tokens))
    entries += choice.logprobs.content
    return replies, [each.logprob for entry in entries for each in (entry, *entry.top_logprobs)]


def test_replies_are_the_same_with_drafts_and_the_acceptance_is_reported(tokenizer, tmp_path):  # noqa: F811
    plain = write_checkpoint(tmp_path / "plain", tiny_glm(layers=4, eos_token_id=[EOS]))
    folder = write_drafting_twin(plain, tmp_path / "drafting", "some")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))

    with pronk_serve(plain, folder) as undrafted, pronk_serve(folder, folder, "--speculative-config", DRAFTS) as server:
        (want, want_logprobs), (got, logprobs) = (ask(each.wait_until_ready()) for each in (undrafted, server))
        samples = server.samples()

    def counts(name):
        return [sample.value for sample in samples if sample.name == f"vllm:spec_decode_num_{name}_total"]

    [checks], [drafted], [accepted] = map(counts, ("drafts", "draft_tokens", "accepted_tokens"))
    by_position = counts("accepted_tokens_per_pos")
    assert got == want and logprobs == pytest.approx(want_logprobs, abs=1e-4)
    assert got[:3] == [("bc", "stop", 4), ("bcdef", "stop", 8), ("bcdefghijk", "stop", 12)] and got[-1] == got[1]
    assert [1000 <= number <= 9999 for number in json.loads(got[4][0])] == [True, True]
    assert len(logprobs) > 3 * 40
    assert checks > by_position[0] > by_position[2] > 0
    assert sum(by_position) == accepted < drafted <= 3 * checks
