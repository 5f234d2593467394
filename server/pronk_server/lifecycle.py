"""The server's life: answer 503, load, serve, stop."""

import gc
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from pronk_engine import Capacity, EngineConfig, EngineError
from pronk_server.app import App
from pronk_server.loading import load_service
from pronk_server.options import GRACE_SECONDS, ServerOptions

FAILED_SECONDS = 2  # for which a server whose engine has failed says so, before it exits
UNREAD_SECONDS = 60  # after which the kernel drops a connection that takes nothing of what is sent to it

log = logging.getLogger(__name__)


def run(
    config: EngineConfig,
    options: ServerOptions,
    listener: socket.socket,
    visit: Callable[[Capacity], None] | None = None,
) -> None:
    """Serves until SIGINT or SIGTERM, or for the length of a `visit`.

    Raises StartupError, or EngineError if the engine fails later.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    app = App(options)
    with (
        suppress(KeyboardInterrupt),
        ExitStack() as stack,
        serve_http(app, listener, stack.close, options.shutdown_timeout),
    ):
        log.info("Loading %s; %s/health answers 503 until it is ready", config.model, url)
        started = time.monotonic()
        service = load_service(config, options, stack)
        # A full collection of all that the imports left would stall every stream for a tenth of a second.
        gc.freeze()
        app.service = service
        limits = service.engine.capacity
        log.info(
            "Running on %s: max_model_len=%d max_num_seqs=%d max_num_batched_tokens=%d max_step_ms=%d cache_tokens=%d",
            limits.device,
            limits.max_model_len,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.max_step_ms,
            limits.pages * limits.page_size,
        )
        if limits.drafts:
            log.info("Drafting up to %d tokens a step for each request", limits.drafts)
        log.info("Ready in %.1f s: serving %s at %s/v1", time.monotonic() - started, service.name, url)
        if visit:
            visit(limits)
        else:
            while service.engine.failure is None:
                time.sleep(0.1)
            time.sleep(FAILED_SECONDS)
    if app.service and app.service.engine.failure is not None:  # perhaps only during the drain
        raise EngineError(f"The engine failed: {app.service.engine.failure}")


@contextmanager
def serve_http(
    app: App, listener: socket.socket, close_engine: Callable[[], None], grace: int = GRACE_SECONDS
) -> Iterator[None]:
    """Answers requests from a thread, which leaves the main one free to load the model and take signals.

    On leaving, new requests get a 503, and open ones `grace` seconds to finish. Closing the engine then gives the rest
    an error to send.
    """
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)  # connections inherit it
    config = uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # httptools, if installed, has no limit on headers, and drops the body of an offer to upgrade
        ws="none",
        log_config=None,
        access_log=False,
        # Longer than clients and load balancers keep idle connections, so that they never reuse a closing one.
        timeout_keep_alive=75,
    )
    server = uvicorn.Server(config)
    stopped = threading.Event()  # a `join` that Ctrl-C has interrupted cannot be repeated

    def serve() -> None:
        server.run([listener])
        stopped.set()

    def drain() -> None:
        deadline = time.monotonic() + grace
        if app.busy:
            log.info("Stopping: open requests have %d s to finish, unless Ctrl-C ends them now", grace)
        while time.monotonic() < deadline and not (app.service and app.service.engine.failure):
            server.should_exit = server.should_exit or not app.busy  # it then sends what is left of the last replies
            if stopped.wait(0.05):
                return

    threading.Thread(target=serve, name="http", daemon=True).start()
    try:
        yield
    finally:
        app.draining = True
        with suppress(KeyboardInterrupt):
            drain()
        server.should_exit = True
        close_engine()
        stopped.wait(2)  # a client that has stopped reading must not keep the process alive
