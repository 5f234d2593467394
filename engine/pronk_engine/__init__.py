"""Batched generation over token ids."""

from pronk_engine.config import EngineConfig
from pronk_engine.engine import Engine
from pronk_engine.errors import ContextLengthExceeded, EngineError, InvalidRequest, StartupError
from pronk_engine.home import provide_home
from pronk_engine.request import MAX_LOGPROBS, Completion, FinishReason, Logprobs, Output, Prefill, SamplingParams
from pronk_engine.stats import Stats
from pronk_engine.step import Capacity

__all__ = [
    "MAX_LOGPROBS",
    "Capacity",
    "Completion",
    "ContextLengthExceeded",
    "Engine",
    "EngineConfig",
    "EngineError",
    "FinishReason",
    "InvalidRequest",
    "Logprobs",
    "Output",
    "Prefill",
    "SamplingParams",
    "StartupError",
    "Stats",
]

provide_home()  # here, since none of the modules above imports torch or the hub client
