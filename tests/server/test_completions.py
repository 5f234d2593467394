import openai
import pytest

from tests.server.client import COMPLETIONS
from tests.server.scripted import EOS, logprob_of, scripted


@pytest.mark.parametrize(
    ("prompt", "submitted"),
    [("Hello", [[19556]]), ([5, 6], [[5, 6]]), (["Hello", "a"], [[19556], [81]]), ([[5], [6, 7]], [[5], [6, 7]])],
)
def test_a_prompt_is_text_or_ids_or_a_batch_of_either(client, engine, prompt, submitted):
    reply = client.complete(prompt)

    assert [tokens for tokens, _ in engine.submitted] == submitted
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(["Hi there, friend"] * len(submitted))
    )
    assert (reply.object, reply.usage.prompt_tokens) == ("text_completion", sum(map(len, submitted)))


def test_choices_are_numbered_prompt_by_prompt(client, engine):
    fields = {"prompt": ["A:", "B:"], "n": 3, "echo": True, "max_tokens": 2}
    streamed = [""] * 6
    for chunk in client.complete(stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text

    assert [choice.text for choice in client.complete(**fields).choices] == streamed
    assert streamed == ["A:Hi there"] * 3 + ["B:Hi there"] * 3


def test_the_default_limit_is_16_and_gives_way_to_the_context(client, engine):
    client.complete()
    client.complete([5] * 8190)

    assert [sampling.max_tokens for _, sampling in engine.submitted] == [16, None]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_but_the_first(client, engine, encode, max_tokens):
    texts = ["One two three", "<|im_start|>a 🦌 b", "One"]
    prompts = list(map(encode, texts))

    reply = client.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens)

    for choice, text, prompt in zip(reply.choices, texts, prompts, strict=True):
        tokens = prompt + engine.script[:max_tokens]
        logprobs = choice.logprobs
        assert choice.text == text + "Hi" * max_tokens
        assert logprobs.token_logprobs == [None] + [logprob_of(token) for token in tokens[1:]]
        assert logprobs.top_logprobs[0] is None
        for name, logprob, top in list(
            zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
        )[1:]:
            assert (top[name], max(top.values()), len(top)) == (logprob, -0.5, 2)
        for name, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert name.startswith("bytes:") or choice.text.startswith(name, offset)
    assert reply.usage.completion_tokens == 3 * max_tokens


def test_streamed_logprobs_join_to_the_unstreamed_ones(client, engine):
    fields = {"prompt": "One two", "echo": True, "logprobs": 2, "stop": ", fr"}

    whole = client.http.post(COMPLETIONS, json=fields).json()["choices"][0]["logprobs"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in client.chunks(COMPLETIONS, **fields)]

    assert whole["tokens"] == ["One", " two", "Hi", " there", ",", " friend"]
    assert whole == {key: [value for part in parts for value in part[key]] for key in whole}


def test_a_model_without_a_tokenizer_streams_a_chunk_for_each_token(app, client):
    with scripted(app, None) as engine:
        engine.script = [7, 8, 9]
        chunks = client.chunks(COMPLETIONS, prompt=[5, 6], return_token_ids=True)
        scored = client.complete([5, 6], echo=True, logprobs=0, max_tokens=1).choices[0]

    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["text"], choice["token_ids"]) for choice in choices] == [("", [token]) for token in (7, 8, 9, EOS)]
    assert choices[0]["prompt_token_ids"] == [5, 6]
    assert scored.logprobs.tokens == ["token_id:5", "token_id:6", "token_id:7"]


def test_a_model_without_a_tokenizer_refuses_text_and_names_the_flag(app, client):
    with scripted(app, None):
        for call in (client.chat, client.complete, lambda: client.complete([5], stop="x")):
            with pytest.raises(openai.BadRequestError, match="--tokenizer"):
                call()
        for route, body in (("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})):
            response = client.http.post(route, json=body)
            assert (response.status_code, "--tokenizer" in response.text) == (400, True)


def test_ids_that_the_tokenizer_lacks_decode_to_nothing_and_delay_nothing(app, client, tokenizer, encode):
    with scripted(app, tokenizer, vocab_size=154_880) as engine:
        engine.script = [150_000, *encode("Hi"), 60_000, *encode(" there")]
        engine.hold_after = 1
        stream = client.complete([100_000, 5], stream=True)
        first = next(stream)
        engine.hold_after = None

        assert [chunk.choices[0].text for chunk in (first, *stream)] == ["", "Hi", "", " there", ""]
        assert client.http.post("/detokenize", json={"tokens": engine.script}).json() == {"prompt": "Hi there"}
