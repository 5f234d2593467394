"""The errors that the engine raises on purpose."""


class StartupError(Exception):
    """The model cannot be served as configured. The message is complete, and meant for the user."""


class EngineError(Exception):
    """The engine has failed or was closed, and takes no more requests."""
