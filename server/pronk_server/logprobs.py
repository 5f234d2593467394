"""Log-probabilities, in the two shapes that OpenAI's API has for them."""

from collections.abc import Iterable

from pronk_engine import Logprobs
from pronk_server.job import Json
from pronk_server.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


def chat_logprobs(tokenizer: Tokenizer | None, positions: Iterable[tuple[int, Logprobs]]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        name, raw = _spell(tokenizer, token)
        return {"token": name, "logprob": max(_FLOOR, logprob), "bytes": list(raw)}

    content = [
        entry(token, scores.logprob) | {"top_logprobs": [entry(*rival) for rival in scores.top]}
        for token, scores in positions
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer | None, positions: list[tuple[int, Logprobs | None, int]]) -> Json:
    """A position is (token, scores, offset in the text). A prompt's first token has no scores."""

    def top(token: int, scores: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for rival, logprob in (*scores.top, (token, scores.logprob)):
            named.setdefault(_spell(tokenizer, rival)[0], max(_FLOOR, logprob))
        return named

    return {
        "tokens": [_spell(tokenizer, token)[0] for token, _, _ in positions],
        "token_logprobs": [max(_FLOOR, scores.logprob) if scores else None for _, scores, _ in positions],
        "top_logprobs": [top(token, scores) if scores else None for token, scores, _ in positions],
        "text_offset": [offset for _, _, offset in positions],
    }


def _spell(tokenizer: Tokenizer | None, token: int) -> tuple[str, bytes]:
    """A token's name and its bytes. Tokens that have no text of their own still get names that differ."""
    if tokenizer is None or token not in tokenizer.ids:
        return f"token_id:{token}", b""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode(), raw
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw
