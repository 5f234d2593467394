"""Lets a command line written for `vllm serve` start Pronk, or says which of its flags cannot be served."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand

from pronk_engine import StartupError
from pronk_server import speculation

_UNNEEDED = {
    "tool_call_parser": "the syntax of tool calls is chosen from the model",
    "reasoning_parser": "the syntax of reasoning is chosen from the model",
    "enable_auto_tool_choice": "a model may always call the tools that it is given",
    "tokenizer_mode": "the tokenizer and the prompt's format are chosen from the model",
    "enable_chunked_prefill": "long prompts are always read in chunks",
    "enable_prompt_tokens_details": "usage always has cached_tokens",
    "trust_remote_code": "no code from a checkpoint is ever run",
    "headless": "node 0 serves HTTP, and no other does",
}
# Each with the one value that asks for nothing, and what any other asks for.
_UNSUPPORTED = {
    "data_parallel_size": (1, "data parallelism; start a server for each replica"),
    "pipeline_parallel_size": (1, "pipeline parallelism; --tensor-parallel-size splits a model"),
    "kv_transfer_config": (None, "cache transfer between servers"),
}
_TAKE_SEVERAL = ("--api-key", "--served-model-name")

log = logging.getLogger(__name__)


def _flag(name: str) -> str:
    return f"--{_dashed(name)}"


def _dashed(word: str) -> str:
    return word.replace("_", "-")


def _listed(*names: str) -> str:
    return "".join(f"\n  {_flag(name)}" for name in names)


SETTINGS = {"token_normalize_func": _dashed, "allow_extra_args": True}
# A \b keeps its paragraph from being wrapped, which would break flags at their hyphens.
HELP = (
    f"\b\nThese flags of vLLM's are accepted, and not needed:{_listed(*_UNNEEDED)}\n\n"
    "\b\nThese are refused, unless they ask for what Pronk does anyway:"
    f"{_listed(*_UNSUPPORTED, 'block_size')}"
)


class Command(TyperCommand):
    """Takes several values after one flag, as in `MODEL --served-model-name a b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = list(speculation.as_json(args))
        # Unless MODEL has come first, any of those values could be MODEL.
        model_is_first = args and not args[0].startswith("-")
        if super().parse_args(ctx, list(_repeat_flags(args)) if model_is_first else args):
            # Typer's own message would quote the extra words, and one may be a key.
            ctx.fail(
                f"There is more than one MODEL. Only {' and '.join(_TAKE_SEVERAL)} take several values, "
                "and only if MODEL comes first or the flag is repeated."
            )
        return []


def _repeat_flags(args: list[str]) -> Iterator[str]:
    flag = previous = ""
    for word in args:
        if word.startswith("-") and _dashed(previous) not in _TAKE_SEVERAL:
            flag = word
        elif _dashed(flag) in _TAKE_SEVERAL and previous != flag:
            yield flag
        yield (previous := word)


def review(flags: Mapping[str, Any]) -> None:
    """Refuses what Pronk cannot do, and logs what it has no need of."""
    for name, (neutral, feature) in _UNSUPPORTED.items():
        if flags[name] != neutral:
            advice = "cannot be used" if neutral is None else f"must be {neutral}"
            raise StartupError(f"{_flag(name)} {advice}: Pronk has no {feature}.")
    if flags["headless"] and not flags["node_rank"]:
        raise StartupError("--headless needs a --node-rank of 1 or more: node 0 always serves HTTP.")
    for name, reason in _UNNEEDED.items():
        if flags[name] is not None:
            log.info("%s has no effect: %s", _flag(f"no_{name}" if flags[name] is False else name), reason)
