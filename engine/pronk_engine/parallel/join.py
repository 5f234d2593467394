"""Forms the process group: NCCL on GPUs and gloo on CPUs, within one machine or across several."""

import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from pronk_engine.config import EngineConfig
from pronk_engine.errors import StartupError
from pronk_engine.parallel.group import DistributedGroup, Group

# One node may still be downloading. The parents see a death or a stuck step long before this.
NODE_TIMEOUT = timedelta(days=1)


def join_group(config: EngineConfig, rank: int, rendezvous: str, device: torch.device) -> Group:
    """`rendezvous` is the path of a new file, or with several nodes the address of node 0."""
    backend, size = "nccl" if device.type == "cuda" else "gloo", config.tensor_parallel_size
    if config.nnodes == 1:
        _use_interface(gloo="lo", nccl="lo")
        dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=size)
    else:
        interface = _interface_towards(rendezvous, config.master_port)
        _use_interface(gloo=interface, nccl=f"={interface}")  # the whole name, not a prefix
        store = dist.PrefixStore("group", dist.TCPStore(rendezvous, config.master_port, timeout=NODE_TIMEOUT))
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NODE_TIMEOUT)
    return DistributedGroup(rank, size, device)


def check_alike(config: EngineConfig, address: str, facts: dict[str, str]) -> None:
    """Refuses a fact that another node has stated differently. Waits for none: the later of two finds out."""
    store = dist.TCPStore(address, config.master_port)
    for name, ours in facts.items():
        node, theirs = store.compare_set(f"pronk/{name}", "", f"{config.node_rank} {ours}").decode().split(" ", 1)
        if theirs != ours:
            raise StartupError(
                f"Nodes must agree on {name}, which is {ours} on node {config.node_rank} and {theirs} on node {node}."
            )


def _use_interface(gloo: str, nccl: str) -> None:
    """Left alone, both pick an outward address, or one that the host's name gives and no other machine can reach."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", gloo)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", nccl)


def _interface_towards(address: str, port: int) -> str:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # sends nothing, but has the kernel choose a route
        own = probe.getsockname()[0]
    return next(name for name, entries in psutil.net_if_addrs().items() if own in [entry.address for entry in entries])
