"""Reads --speculative-config, in each of the ways that vLLM lets it be written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from pronk_engine import StartupError
from pronk_server.flag_values import json_value

FLAG, SHORT_FLAG = "--speculative-config", "-sc"
EXAMPLE = """'{"method": "mtp", "num_speculative_tokens": 3}'"""
_FLAGS_OF_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}


class _Keys(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: int = 1
    backoff: bool = True


def as_json(args: list[str]) -> Iterator[str]:
    """Rewrites each flag that sets one key, such as `-sc.method mtp` or `--spec-tokens=3`, as one with an object."""
    words = iter(args)
    for word in words:
        name, equals, text = word.partition("=")
        flag, _, key = name.replace("_", "-").partition(".")
        if not (key := key if flag in (FLAG, SHORT_FLAG) else _FLAGS_OF_KEYS.get(flag, "")):
            yield word
            continue
        value: object = text if equals else next(words, "")
        with suppress(ValueError, RecursionError):  # a string needs no quotes
            value = json.loads(str(value))
        yield f"{FLAG}={json.dumps({key: value})}"


def read(objects: list[str] | None, model: str) -> tuple[int, bool]:
    """The engine's `num_speculative_tokens` and `speculative_backoff`. A later object's keys override an earlier's."""
    if not objects:
        return 0, True
    given: dict[str, Any] = {}
    for text in objects:
        keys = json_value(FLAG, text, dict[str, Any], f"object, as in {EXAMPLE}")
        given |= {key.replace("-", "_"): value for key, value in keys.items()}
    try:
        keys = msgspec.convert(given, _Keys)
    except msgspec.ValidationError as error:
        raise StartupError(f"{FLAG} has a value of the wrong type: {error}.") from error
    if keys.method is None:
        raise StartupError(f'{FLAG} needs a "method", as in {EXAMPLE}.')
    # vLLM also has an older name for each model's draft layer, such as glm5_next_mtp.
    if not f"_{keys.method}".endswith("_mtp"):
        raise StartupError(
            f'{FLAG} must have the "method" "mtp", not {json.dumps(keys.method)}: '
            "Pronk drafts only with a model's own draft layer."
        )
    if keys.model not in (None, model):
        raise StartupError(f'{FLAG} cannot name a separate draft model. Leave out "model" to use MODEL\'s draft layer.')
    if unknown := sorted(given.keys() - _Keys.__struct_fields__):
        raise StartupError(f"{FLAG} has no key {unknown[0]!r}. It takes method, num_speculative_tokens and backoff.")
    if keys.num_speculative_tokens < 1:
        raise StartupError(f"{FLAG} must have a num_speculative_tokens of 1 or more. Leave it out to draft nothing.")
    return keys.num_speculative_tokens, keys.backoff
