"""How nodes find each other.

Node 0 keeps torch's TCPStore on the master port, and posts its terms there. A node that agrees with them calls the port
that they name: once for itself, and once for each of its ranks. Those connections then serve as channels, as socket
pairs do within a node. The ranks form their process group in the same store.
"""

import hashlib
import json
import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import timedelta
from importlib.metadata import version
from importlib.resources import files
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from pronk_engine.config import EngineConfig, own_ranks
from pronk_engine.errors import StartupError

logger = logging.getLogger(__name__)

JOIN_SECONDS = 1800  # a cluster may take that long to find the next node and pull its image
SILENCE_SECONDS = 10  # after which a machine that answers nothing has gone
_REMIND_SECONDS = 30
_TERMS = "pronk/terms"
_HELLO = struct.Struct("<16si")  # the terms' token, and a rank or a negated node rank
# Options that only node 0 reads, that are each machine's own, or whose outcome the ranks compare.
_MAY_DIFFER = {"seed", "scheduling_policy", "max_step_ms", "step_timeout", "gpu_memory_utilization", "download_dir"}
_MAY_DIFFER |= {"node_rank", "master_addr", "master_port", "model", "revision", "device", "dtype", "block_size"}
_MAY_DIFFER |= {"speculative_backoff"}


class Host:
    """Node 0's side. It listens on the master address alone."""

    def __init__(self, config: EngineConfig) -> None:
        # One node need not wait for this. Not the submodule: that can deadlock with a thread that imports torch.
        import torch

        self._config, self._wait = config, _Wait()
        self._token = secrets.token_bytes(16)
        self._places = {*range(1 - config.nnodes, 0), *range(own_ranks(config).stop, config.tensor_parallel_size)}
        self._links: dict[int, socket.socket] = {}
        door = _listen(config.master_addr, config.master_port)
        self.address: str = door.getsockname()[0]
        self._store = torch.distributed.TCPStore(
            self.address, config.master_port, is_master=True, master_listen_fd=door.detach()
        )
        self._listener = _listen(self.address, 0)
        self._listener.settimeout(0.1)
        terms = {"token": self._token.hex(), "port": self._listener.getsockname()[1], "shared": _shared(config)}
        self._store.set(_TERMS, json.dumps(terms))

    @property
    def missing(self) -> list[int]:
        """The nodes that have yet to join."""
        return sorted({-place if place < 0 else place // len(own_ranks(self._config)) for place in self._places})

    @property
    def links(self) -> list[socket.socket]:
        """To the other nodes' ranks, in order."""
        return [self._links[rank] for rank in sorted(self._links)]

    def admit(self, add_node: Callable[[int, socket.socket], object]) -> None:
        """Waits a moment for one call. A node's own goes to `add_node`, and a stranger's is dropped."""
        local = ", which only this machine can reach" if ip_address(self.address).is_loopback else ""
        nodes = " and ".join(f"node {node}" for node in self.missing)
        self._wait.remind(f"{nodes} to join at {self.address} port {self._config.master_port}{local}")
        with suppress(OSError, struct.error), ExitStack() as stranger:
            connection = stranger.enter_context(self._listener.accept()[0])
            connection.settimeout(2)
            token, place = _HELLO.unpack(connection.recv(_HELLO.size, socket.MSG_WAITALL))
            if token == self._token and place in self._places:
                _tune(connection, place)
                stranger.pop_all()
                self._places.remove(place)
                if place < 0:
                    add_node(-place, connection)
                else:
                    self._links[place] = connection
        if not self._places:
            self._listener.close()

    def close(self) -> None:
        for connection in self._listener, *self._links.values():
            connection.close()
        del self._store  # the one way to free its port


class Joined(NamedTuple):
    address: str  # node 0's
    connection: socket.socket  # to node 0's first process
    links: list[socket.socket]  # to its scheduler, for each of this node's ranks


def join(config: EngineConfig) -> Joined:
    """Another node's side. Waits for node 0 to listen. A node that is refused leaves it waiting, and unharmed."""
    from torch.distributed import DistError

    address, outcome = _find(config.master_addr, config.master_port), Future[Joined]()

    def attempt() -> None:
        try:
            outcome.set_result(_call(config, address))
        except Exception as error:
            outcome.set_exception(error)

    # If some other service has the port and says nothing, the store's handshake waits for ever, deaf to signals.
    threading.Thread(target=attempt, name="join", daemon=True).start()
    try:
        return outcome.result(2 * SILENCE_SECONDS)
    except (DistError, OSError) as error:
        cause = str(error).partition("\n")[0] or "no answer"
        raise StartupError(
            f"Cannot join node 0 at {address} port {config.master_port}: {cause}. "
            "Check --master-addr and --master-port, and that all TCP ports are open between the nodes."
        ) from error


def _call(config: EngineConfig, address: str) -> Joined:
    from torch.distributed import TCPStore

    store, node = TCPStore(address, config.master_port, timeout=timedelta(seconds=SILENCE_SECONDS)), config.node_rank
    terms = json.loads(store.get(_TERMS))
    for name, ours in _shared(config).items():
        if (theirs := terms["shared"].get(name)) != ours:
            raise StartupError(f"Nodes must agree on {name}, which is {ours} here and {theirs} on node 0.")
    claim, places = f"pronk/node/{node}", [-node, *own_ranks(config)]
    taken = StartupError(f"Node {node} has joined already. Give each node its own --node-rank.")
    if store.check([claim]):  # by now node 0 may take no more calls
        raise taken
    with ExitStack() as unused:
        door = address, terms["port"]
        calls = [unused.enter_context(socket.create_connection(door, SILENCE_SECONDS)) for _ in places]
        if store.add(claim, 1) > 1:  # only now, so that a node which a firewall has stopped can try again
            raise taken
        for call, place in zip(calls, places, strict=True):
            _tune(call, place)
            call.sendall(_HELLO.pack(bytes.fromhex(terms["token"]), place))
        unused.pop_all()
    return Joined(address, calls[0], calls[1:])


class _Wait:
    def __init__(self) -> None:
        self._started = self._remind_at = time.monotonic()

    def remind(self, what: str) -> None:
        """Says now and then what is awaited, and in the end gives up."""
        if (now := time.monotonic()) - self._started > JOIN_SECONDS:
            raise StartupError(f"Waited {JOIN_SECONDS} s for {what}.")
        if now >= self._remind_at:
            self._remind_at = now + _REMIND_SECONDS
            logger.info("Waiting for %s", what)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if ip_address(address[0]).is_unspecified:
            raise StartupError(f"--master-addr must be the address at which the others reach node 0, not {host}.")
        return socket.create_server(address, family=family)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {host} port {port}: {error}. --master-addr must be an address of node 0, "
            "and --master-port free there."
        ) from error


def _find(host: str, port: int) -> str:
    """The address that answers. Torch would wait too, but with a stack trace in the log for each try."""
    wait = _Wait()
    while True:
        try:
            with socket.create_connection((host, port), SILENCE_SECONDS) as probe:
                return str(probe.getpeername()[0])
        except OSError as error:  # a cluster's name for node 0 may not exist yet either
            wait.remind(f"node 0 at {host} port {port} ({error})")
            time.sleep(0.2)


def _tune(connection: socket.socket, place: int) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A machine that loses power closes nothing, so the kernel probes. That also keeps an idle link open in a firewall.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    if place < 0:  # not a rank's link, since this timeout also ends one whose reader is merely slow
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)


def _shared(config: EngineConfig) -> dict[str, object]:
    """What every node must have alike. Ranks that differ would hang in a collective, or sum to nonsense."""
    sources = (sorted(Path(str(files(package))).rglob("*.py")) for package in ("pronk_engine", "pronk_kernels"))
    code = hashlib.sha256(b"".join(path.read_bytes() for paths in sources for path in paths))
    options = {name: value for name, value in asdict(config).items() if name not in _MAY_DIFFER}
    options["spec_tokens"] = options.pop("num_speculative_tokens")
    return {
        "the hash of Pronk's code": code.hexdigest()[:12],
        **{f"{package}'s version": version(package) for package in ("torch", "triton", "transformers")},
        **{f"--{name.replace('_', '-')}": value for name, value in options.items()},
    }
