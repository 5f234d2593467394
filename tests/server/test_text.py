"""Incremental detokenizing and stop strings, against their whole-text equivalents."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import TokenizersBackend

from pronk_server.detokenizer import Detokenizer
from pronk_server.stops import StopScanner
from pronk_server.tokenizer import Tokenizer


def streamed(tokenizer, tokens, after=()):
    detokenizer = Detokenizer(tokenizer, after)
    return "".join(map(detokenizer.step, tokens)) + detokenizer.flush()


def of(backend, decoder):
    backend.decoder = decoder
    return Tokenizer(TokenizersBackend(tokenizer_object=backend))


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's kind: a space is part of the next word, and rare characters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = Backend(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return of(backend, decoders.Sequence(steps))


def test_any_tokens_stream_to_what_they_decode_to(tokenizer):
    rng = random.Random(0)
    partial = [token for token in range(400) if "\ufffd" in tokenizer.decode([token])]
    pools = partial, partial, range(400), range(49152), range(49000, 50000)
    for _ in range(200):
        tokens = [token for _ in range(4) for token in rng.choices(rng.choice(pools), k=rng.randrange(80))]

        assert streamed(tokenizer, tokens) == tokenizer.backend.decode(tokens, skip_special_tokens=True)


def test_characters_that_always_straddle_tokens_survive():
    # In a byte-level vocabulary, "Ã" and "©" are the two bytes of "é".
    tokenizer = of(Backend(models.BPE({"a": 0, "Ã": 1, "©Ã": 2, "©": 3}, [])), decoders.ByteLevel())

    assert streamed(tokenizer, [1, *[2] * 200, 3]) == "é" * 201


def test_a_run_of_broken_bytes_is_never_held_for_long(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    lead_byte = tokenizer.backend.token_to_id("â")

    released = sum(len(detokenizer.step(lead_byte)) for _ in range(1000))

    assert 1000 - released == len(detokenizer.flush()) <= 32


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    tokens = sentencepiece.encode("a é🦌 a", add_special_tokens=False)

    assert streamed(sentencepiece, tokens) == "a é🦌 a"
    assert streamed(sentencepiece, tokens, after=tokens) == " a é🦌 a"
    assert b"".join(map(sentencepiece.token_bytes, tokens)).decode() == " a é🦌 a"


@pytest.mark.parametrize("prompt", ["世界", "🦌\n"])
def test_a_continuation_keeps_its_leading_space_after_a_run_of_bytes(sentencepiece, prompt):
    after, tokens = (sentencepiece.encode(text, add_special_tokens=False) for text in (prompt, "a"))

    assert streamed(sentencepiece, tokens, after) == " a"


def test_a_stray_byte_after_a_character_does_not_break_the_stream(sentencepiece):
    letter = sentencepiece.backend.token_to_id("a")

    assert streamed(sentencepiece, [*"é".encode(), 0xFF, letter, letter]) == "é\ufffdaa"


def test_stop_strings_are_found_wherever_the_text_is_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops = [word(6) for _ in range(rng.randint(1, 3))]
        scanner, seen, sent = StopScanner(stops), "", ""
        for piece in (word(3) for _ in range(12)):
            text, stopped = scanner.scan(piece)
            seen, sent = seen + piece, sent + text
            assert stopped == any(stop in seen for stop in stops)
            if stopped:
                assert sent == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
                break
            assert sent + scanner.held == seen
            assert any(stop.startswith(scanner.held) for stop in stops)
