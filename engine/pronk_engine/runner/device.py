"""Chooses a rank's device and number format, and says how much memory it may take there."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from pronk_engine.config import EngineConfig, own_ranks
from pronk_engine.errors import StartupError

HOPPER = (9, 0)
GIB = 2**30
# NCCL keeps a pool of some 30 MiB in /dev/shm for each rank, and buffers beside it. Its manual asks for 1 GiB in all.
SHARED_BYTES_A_RANK = 64 * 2**20
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # v2, v1


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype
    allowance: int  # bytes for this rank: weights, activations and cache

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def __str__(self) -> str:
        return f"{self.place.type} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def page_size(self) -> int:
        # Kernels want whole tiles in a page. The CPU gathers whole pages, and so wants little slack in the last.
        return 128 if self.is_gpu else 16


def shares_gpu() -> bool:
    """Whether all ranks use one card, to test tensor parallelism."""
    return bool(os.environ.get("PRONK_SHARE_GPU"))


def claim_device(config: EngineConfig, rank: int) -> Device:
    """Makes this process use its share of the cores, and its GPU if it has one."""
    ranks = len(own_ranks(config))
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability(0) == HOPPER
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    if config.device == "cpu" or (config.device == "auto" and not hopper):
        dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
        return Device(torch.device("cpu"), dtype, _host_memory() // ranks)

    if not hopper:
        raise StartupError("--device cuda needs a Hopper GPU, such as an H100 or H200, and torch sees none.")
    if config.dtype == "float32":
        raise StartupError("The GPU kernels take bfloat16. For --dtype float32, pass --device cpu.")
    index, sharers = rank % ranks, 1
    if shares_gpu():
        # NCCL allows that only if the ranks seem to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        index, sharers = 0, config.tensor_parallel_size
    elif ranks > torch.cuda.device_count():
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} needs {ranks} GPUs on this machine; "
            f"torch sees {torch.cuda.device_count()}."
        )
    if ranks > 1 and not shares_gpu():
        _check_shared_memory(ranks)
    os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # which no kernel here uses
    torch.cuda.set_device(index)
    free, total = torch.cuda.mem_get_info()
    allowance = min(free, int(total * config.gpu_memory_utilization)) // sharers
    return Device(torch.device("cuda", index), torch.bfloat16, allowance)


def _check_shared_memory(ranks: int) -> None:
    """NCCL would find out in its first collective, after the weights have loaded, and report only a system error."""
    if (free := shutil.disk_usage("/dev/shm").free) < ranks * SHARED_BYTES_A_RANK:
        raise StartupError(
            f"/dev/shm has {free >> 20} MiB free, which is too little for NCCL with {ranks} ranks. Give it 1 GiB: "
            "--shm-size 1g in Docker, or an emptyDir with `medium: Memory` in Kubernetes."
        )


def _host_memory() -> int:
    """Free bytes, within a container's limit: there the kernel's own figure is the whole machine's."""
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])
