"""The options of the HTTP process. `EngineConfig` has the engine's."""

from dataclasses import dataclass, field
from typing import Any

GRACE_SECONDS = 10
QUEUED_TOKENS = 2**25


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    names: tuple[str, ...] = ()  # replies use the first; with none, the model goes by the name it was loaded by
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # with none, anyone may call
    allowed_origins: tuple[str, ...] = ()
    shutdown_timeout: int = GRACE_SECONDS  # what open requests get to finish in, once the server is told to stop
    max_num_queued_reqs: int | None = None  # by default, from the engine's `max_num_seqs`
    max_num_queued_tokens: int = QUEUED_TOKENS
    ttft_slo_ms: int | None = None
    tokenizer: str | None = None  # a hub id or a folder
    chat_template: str | None = None  # its text
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"  # or vllm, or a folder
