"""Reads the values of flags that are more than a number or a word."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec
import typer

from pronk_engine import StartupError
from pronk_engine.config import CacheDType, DType

CacheSpelling = Literal["auto", "bfloat16", "fp8", "fp8_e4m3"]

_KEY_VARIABLES = ("PRONK_API_KEY", "VLLM_API_KEY")
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def token_count(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,10}(?:\.\d+)?)([kKmM]?)", text):
        count = Decimal(match[1]) * _UNITS[match[2]]
        if count >= 1 and count == int(count):
            return int(count)
    raise typer.BadParameter(f"{text!r} is not a count above 0, such as 32000, 32k or 32K.")


def context_length(text: str) -> int | None:
    """vLLM has two words for the longest context that fits, which is Pronk's default."""
    return None if text in ("auto", "-1") else token_count(text)


def number_formats(dtype: DType, cache: CacheSpelling) -> tuple[DType, CacheDType]:
    """The engine's `dtype` and `kv_cache_dtype`. Its cache is either fp8, in e4m3, or in the model's own format."""
    if cache != "bfloat16":
        return dtype, "auto" if cache == "auto" else "fp8"
    if dtype == "float32":
        raise StartupError("--kv-cache-dtype bfloat16 needs --dtype bfloat16, not float32.")
    return "bfloat16", "auto"


def api_keys(given: list[str] | None) -> tuple[str, ...]:
    """No message may quote a key."""
    source = "--api-key"
    if not given:
        source = next((name for name in _KEY_VARIABLES if name in os.environ), "")
        given = [os.environ[source]] if source else []
    keys = tuple(key.strip() for key in given)  # a secret made from a file often ends in a newline
    if not all(keys):
        # It is most likely a secret that failed to arrive, and the server must not then start open to all.
        raise StartupError(f"{source} is empty. Give it a key, or leave it unset to serve without one.")
    if not all(key.isprintable() for key in keys):
        raise StartupError(f"{source} has a line break or another unprintable character, which no client could send.")
    return keys


def origins(text: str) -> tuple[str, ...]:
    given: list[str] = json_value("--allowed-origins", text, list[str], """list, as in '["https://example.com"]'""")
    for origin in given:
        # Browsers send exactly this form, so anything else would silently match nothing.
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin.lower()):
            raise StartupError(
                f'--allowed-origins takes "*", or a scheme and a host with no path or final slash, not {origin!r}.'
            )
    return tuple(origin.lower() for origin in given)


def template_kwargs(text: str) -> dict[str, Any]:
    example = """object, as in '{"enable_thinking": false}'"""
    return dict(json_value("--default-chat-template-kwargs", text, dict[str, Any], example))


def chat_template(given: str) -> str:
    """The template's text, without the byte-order mark and carriage returns that an editor may have added."""
    text = given
    if os.path.exists(path := os.path.expanduser(given)):  # unlike Path's, this takes text too long to be a name
        try:
            text = Path(path).read_text("utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"--chat-template {given} cannot be read as UTF-8 text: {error}.") from error
    if "{{" not in text and "{%" not in text:
        raise StartupError(f"--chat-template {given!r:.200} is neither a Jinja template nor a file that holds one.")
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")


def json_value(flag: str, text: str, kind: object, expected: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StartupError(f"{flag} must be a JSON {expected}: {error}.") from error
