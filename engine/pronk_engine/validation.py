"""Checks a caller's config and requests, so that nothing it passes can crash a child process."""

import re
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from pronk_engine.config import CacheDType, Device, DType, EngineConfig, LoadFormat, SchedulingPolicy
from pronk_engine.errors import ContextLengthExceeded, InvalidRequest, StartupError
from pronk_engine.presets import is_preset
from pronk_engine.request import MAX_DRAFTS, MAX_LOGPROBS, SamplingParams
from pronk_engine.step import Capacity

_INT64_MAX = 2**63 - 1
# Logits are scaled in float32. These bounds on the scales keep them finite.
_MIN_SCALE, _MAX_SCALE = 1e-5, 1e5
_HOST = r"(?a)[\w-]{1,63}(\.[\w-]{1,63})*\.?|[\da-fA-F]{0,4}(:[\da-fA-F]{0,4}){2,7}"

_OPTIONAL_LIMITS = (
    "simulate_tp",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "num_gpu_blocks_override",
    "block_size",
    "max_step_ms",
)
_KEYS_OF_FLAGS = {
    "num_speculative_tokens": "--speculative-config's num_speculative_tokens",
    "speculative_backoff": "--speculative-config's backoff",
}


def check_config(config: EngineConfig) -> None:
    """Raises StartupError, naming the flag, for a config that no model or device could serve."""

    def require(field: str, holds: bool, expected: str) -> None:
        if not holds:
            value = reprlib.repr(getattr(config, field))
            flag = _KEYS_OF_FLAGS.get(field, f"--{field.replace('_', '-')}")
            raise StartupError(f"{flag} must be {expected}, not {value}.")

    if not isinstance(config.model, str) or not config.model:
        raise StartupError(f"The model must be a string naming a hub id, a folder or a preset, not {config.model!r}.")
    kinds = {"device": Device, "dtype": DType, "kv_cache_dtype": CacheDType, "load_format": LoadFormat}
    for field, choices in (kinds | {"scheduling_policy": SchedulingPolicy}).items():
        require(field, getattr(config, field) in get_args(choices), f"one of {', '.join(get_args(choices))}")
    given_limits = (name for name in _OPTIONAL_LIMITS if getattr(config, name) is not None)
    for field in ("tensor_parallel_size", "nnodes", "step_timeout", *given_limits):
        value = getattr(config, field)
        require(field, type(value) is int and 0 < value < 2**31, "a positive integer below 2**31")
    for field in ("enable_prefix_caching", "enforce_eager", "enable_expert_parallel", "disable_custom_all_reduce"):
        require(field, type(getattr(config, field)) is bool, "True or False")
    drafts = config.num_speculative_tokens
    require("num_speculative_tokens", type(drafts) is int and 0 <= drafts <= MAX_DRAFTS, f"a count up to {MAX_DRAFTS}")
    require("speculative_backoff", type(config.speculative_backoff) is bool, "True or False")
    for field in ("revision", "download_dir"):
        value = getattr(config, field)
        require(field, value is None or (type(value) is str and value != ""), "a string with something in it")
    nodes, node, port = config.nnodes, config.node_rank, config.master_port
    require("tensor_parallel_size", config.tensor_parallel_size % nodes == 0, f"a multiple of --nnodes {nodes}")
    require("node_rank", type(node) is int and 0 <= node < nodes, f"from 0 to {nodes - 1} under --nnodes {nodes}")
    require("master_port", type(port) is int and 0 < port < 2**16, "from 1 to 65535")
    named = type(config.master_addr) is str and re.fullmatch(_HOST, config.master_addr) is not None
    require("master_addr", named, "a host name or an IP address, without a port")
    seed = config.seed
    require("seed", seed is None or (type(seed) is int and 0 <= seed <= _INT64_MAX), "an integer from 0 to 2**63 - 1")
    share = config.gpu_memory_utilization
    require("gpu_memory_utilization", type(share) in (int, float) and 0 < share <= 1, "above 0 and at most 1")
    if is_preset(config.model):
        require("load_format", config.load_format == "dummy", "dummy for a preset, which has sizes but no weights")
    if config.simulate_tp is not None:
        require("load_format", config.load_format == "dummy", "dummy under --simulate-tp")
        require("tensor_parallel_size", config.tensor_parallel_size == 1, "1 under --simulate-tp")


def checked_request(
    prompt: Sequence[int], sampling: SamplingParams, capacity: Capacity
) -> "tuple[array[int], SamplingParams]":
    """A packed copy of the prompt and one of the sampling parameters in plain Python numbers, or InvalidRequest."""
    if not isinstance(prompt, Sized) or len(prompt) == 0:
        raise InvalidRequest("The prompt must be a sequence of at least one token id.", "prompt")
    if not isinstance(sampling, SamplingParams):
        raise TypeError(f"sampling must be a SamplingParams, not {type(sampling).__name__}")
    sampling = _sampling(sampling, capacity.vocab_size)
    _check_length(len(prompt), sampling, capacity.max_model_len)
    return _token_ids("prompt", prompt, capacity.vocab_size), sampling


def checked_urgency(priority: int, deadline: float | None) -> tuple[int, float | None]:
    """The same in plain Python numbers, or InvalidRequest."""
    if not (_is(priority, Integral) and -_INT64_MAX - 1 <= priority <= _INT64_MAX):
        raise InvalidRequest("priority must be a 64-bit integer.", "priority")
    return int(priority), None if deadline is None else _number("deadline", deadline, 0, 1e18)


def _check_length(prompt_length: int, sampling: SamplingParams, context: int) -> None:
    preamble = f"This model's maximum context length is {context} tokens, but the prompt has {prompt_length} tokens"
    room = context - prompt_length
    if room < 0:
        raise ContextLengthExceeded(f"{preamble}.", "prompt")
    if room == 0 and sampling.max_tokens != 0:
        raise ContextLengthExceeded(f"{preamble}, which leaves no room for a reply.", "prompt")
    for param, asked in (("max_tokens", sampling.max_tokens), ("min_tokens", sampling.min_tokens)):
        if asked is not None and asked > room:
            raise ContextLengthExceeded(
                f"{preamble} and {param} asks for {asked} more, {prompt_length + asked} in all.", param
            )


def _sampling(given: SamplingParams, vocab_size: int) -> SamplingParams:
    def optional(param: str, high: int) -> int | None:
        value = getattr(given, param)
        return None if value is None else _integer(param, value, 0, high)

    max_tokens = optional("max_tokens", _INT64_MAX)
    min_tokens = _integer("min_tokens", given.min_tokens, 0, _INT64_MAX)
    if max_tokens is not None and min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens ({min_tokens}) must not exceed max_tokens ({max_tokens}).", "min_tokens")
    if given.seed is not None and not _is(given.seed, Integral):
        raise InvalidRequest("seed must be an integer.", "seed")
    if not isinstance(given.ignore_eos, bool):
        raise InvalidRequest("ignore_eos must be true or false.", "ignore_eos")
    if not isinstance(given.logit_bias, Mapping):
        raise InvalidRequest("logit_bias must map token ids to numbers.", "logit_bias")
    if given.grammar is not None:
        if not isinstance(given.grammar, str):
            raise InvalidRequest("grammar must be a string.", "grammar")
        for param in ("min_tokens", "ignore_eos"):
            if getattr(given, param):
                raise InvalidRequest(
                    f"{param} cannot apply to a constrained reply, which ends with its grammar.", param
                )
    biased = _token_ids("logit_bias", given.logit_bias, vocab_size)
    biases = [_number("logit_bias", bias, -100, 100) for bias in given.logit_bias.values()]
    temperature = _number("temperature", given.temperature, 0, _MAX_SCALE)
    top_p = _number("top_p", given.top_p, 0, 1)
    top_k = _integer("top_k", given.top_k, -1, _INT64_MAX)
    greedy = temperature < _MIN_SCALE or top_p < _MIN_SCALE
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        temperature=0.0 if greedy else temperature,
        top_p=1.0 if greedy else top_p,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        min_p=_number("min_p", given.min_p, 0, 1),
        seed=None if given.seed is None else int(given.seed) % 2**63,
        presence_penalty=_number("presence_penalty", given.presence_penalty, -2, 2),
        frequency_penalty=_number("frequency_penalty", given.frequency_penalty, -2, 2),
        repetition_penalty=_number("repetition_penalty", given.repetition_penalty, _MIN_SCALE, _MAX_SCALE),
        logit_bias=dict(zip(biased, biases, strict=True)),
        stop_token_ids=tuple(_token_ids("stop_token_ids", given.stop_token_ids, vocab_size)),
        ignore_eos=given.ignore_eos,
        logprobs=optional("logprobs", min(MAX_LOGPROBS, vocab_size)),
        prompt_logprobs=optional("prompt_logprobs", min(MAX_LOGPROBS, vocab_size)),
        grammar=given.grammar,
    )


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _integer(param: str, value: Any, low: int, high: int) -> int:
    if not (_is(value, Integral) and low <= value <= high):
        bound = "2**63 - 1" if high == _INT64_MAX else high
        raise InvalidRequest(f"{param} must be an integer from {low} to {bound}.", param)
    return int(value)


def _number(param: str, value: Any, low: float, high: float) -> float:
    if not (_is(value, Real) and low <= value <= high):  # NaN fails every comparison
        raise InvalidRequest(f"{param} takes numbers from {low:g} to {high:g}.", param)
    return float(value)


def _token_ids(param: str, values: Iterable[int], vocab_size: int) -> "array[int]":
    message = f"{param} takes token ids, which for this model are integers from 0 to {vocab_size - 1}."
    try:
        # `array` would take bytes for its own contents, not for a sequence of ids.
        ids = array("I", values if isinstance(values, list | array) else list(values))
    except (TypeError, OverflowError):
        raise InvalidRequest(message, param) from None
    if ids and np.frombuffer(ids, np.uint32).max() >= vocab_size:
        raise InvalidRequest(message, param)
    return ids
