"""The life of a node that serves no HTTP."""

import signal
from contextlib import suppress

from pronk_engine import EngineConfig
from pronk_engine.nodes.follower import follow
from pronk_server.progress import show_progress

LEEWAY_SECONDS = 3  # node 0 may get its signal later


def run_headless(config: EngineConfig, shutdown_timeout: int) -> None:
    """Runs ranks until node 0 stops, or until SIGINT or SIGTERM. Raises StartupError or EngineError."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), show_progress() as show:
        follow(config, show, shutdown_timeout + LEEWAY_SECONDS)
