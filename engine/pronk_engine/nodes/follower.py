"""The life of a node other than node 0: it runs its ranks for as long as node 0 does."""

import logging
from collections.abc import Callable

from pronk_engine.config import EngineConfig
from pronk_engine.messages import Progress, Ready, Stop
from pronk_engine.nodes.rendezvous import join
from pronk_engine.processes import Processes

logger = logging.getLogger(__name__)


def follow(config: EngineConfig, progress: Callable[[str, int, int], None], grace: float) -> None:
    """Returns when node 0 stops in good order. Raises StartupError or EngineError when any node fails.

    A cluster signals all nodes at once, and node 0's open requests still need these ranks. So the first
    KeyboardInterrupt leaves node 0 `grace` seconds to stop.
    """
    processes, failure = Processes(), "It got SIGINT or SIGTERM."
    joined = join(config)
    try:
        leader = processes.add_node(0, joined.connection)
        processes.start_ranks(config, joined.links, joined.address)
        unready = len(joined.links)
        while unready:
            match processes.receive():
                case Progress(stage, done, total):
                    progress(stage, done, total)
                case Ready():
                    unready -= 1
                case Stop():
                    return
        leader.send(Ready(None))
        try:
            logger.info("Ready: node %d runs its ranks for node 0, at %s", config.node_rank, joined.address)
            processes.receive()  # from here on, all that can come is a Stop or a failure
        except KeyboardInterrupt:
            logger.info("Stopping: node 0 has %d s to end its requests, unless Ctrl-C ends them now", grace)
            processes.receive(grace)
    except Exception as error:
        failure = str(error)
        raise
    finally:
        logger.info("Node %d stops", config.node_rank)
        processes.kill(failure)
        processes.close()
