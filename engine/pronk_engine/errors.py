"""The errors that the engine raises on purpose."""


class StartupError(Exception):
    """The model cannot be served as configured. The message is complete, and meant for the user."""


class EngineError(Exception):
    """The engine has failed or was closed, and takes no more requests."""


class InvalidRequest(ValueError):
    """The request cannot be run. `param` is the `SamplingParams` field at fault, or "prompt"."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthExceeded(InvalidRequest):
    """The prompt, or the prompt and `max_tokens` together, are longer than the model's context."""
