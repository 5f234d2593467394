"""The machine's GPUs, the links between them, its memory, and whether a model fits."""

import shutil
from collections.abc import Iterator
from itertools import permutations
from time import perf_counter

import psutil
import torch
import triton

from pronk_engine.check.finding import Finding
from pronk_engine.config import EngineConfig, model_ranks, own_ranks
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import LINK_BYTES_PER_SECOND, Group
from pronk_engine.runner.device import GIB, HOPPER, Device, claim_device, shares_gpu
from pronk_engine.runner.loading import size_up

COPY_BYTES, COPIES = 256 << 20, 4


def describe(config: EngineConfig) -> list[Finding]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    memory, shared = psutil.virtual_memory().available, shutil.disk_usage("/dev/shm").free
    return [
        Finding(f"torch {torch.__version__}, Triton {triton.__version__}"),
        Finding(
            f"{psutil.cpu_count()} cores; {memory / GIB:.1f} GiB of memory and {shared / GIB:.1f} of /dev/shm free"
        ),
        *(
            Finding(f"GPU {index}: {gpu.name}, {gpu.total_memory / GIB:.0f} GiB{_unless_hopper(gpu.major, gpu.minor)}")
            for index, gpu in enumerate(gpus)
        ),
        *([] if gpus else [Finding("torch sees no GPU")]),
    ]


def fit(config: EngineConfig) -> list[Finding]:
    """Judges from the config alone, so that nothing large is downloaded in vain. A StartupError says no."""
    release, devices = Release.find(config.model, config.revision, config.download_dir), claim_devices(config)
    device = min(devices, key=lambda device: device.allowance)
    weights = size_up(config, release, release.dummy(), Group(0, model_ranks(config)), device).size
    room = f"A rank's weights take {weights / GIB:.1f} of its {device.allowance / GIB:.1f} GiB, on {device}"
    linked = device.is_gpu and len(devices) > 1 and not shares_gpu()
    return [Finding(f"{room}, and the cache fits beside them", True), *(_links(devices) if linked else [])]


def claim_devices(config: EngineConfig) -> list[Device]:
    """Those of all this machine's ranks. The last becomes the current one."""
    threads = torch.get_num_threads()
    devices = [claim_device(config, rank) for rank in own_ranks(config)]
    torch.set_num_threads(threads)  # each claim takes a share of them
    return devices


def copy_rate(source: torch.device, target: torch.device) -> float:
    """Bytes a second from one GPU to another."""
    sent = torch.empty(COPY_BYTES, dtype=torch.uint8, device=source)
    received = sent.to(target, copy=True)
    torch.cuda.synchronize(target)
    start = perf_counter()
    for _ in range(COPIES):
        received.copy_(sent)
    torch.cuda.synchronize(target)
    return COPIES * COPY_BYTES / (perf_counter() - start)


def _links(devices: list[Device]) -> Iterator[Finding]:
    pairs = list(permutations((device.place for device in devices), 2))
    if apart := [f"{a.index} to {b.index}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]:
        yield Finding(f"No peer access from GPU {', '.join(apart)}: traffic goes through the host", False)
    rates = {(a.index, b.index): copy_rate(a, b) / 1e9 for a, b in pairs}
    slowest = min(rates, key=rates.__getitem__)
    yield Finding(
        f"Copies between GPUs run at {rates[slowest]:.0f} ({slowest[0]} to {slowest[1]}) to {max(rates.values()):.0f} "
        f"GB/s. Pronk's modelled link times assume {LINK_BYTES_PER_SECOND / 1e9:.0f}"
    )


def _unless_hopper(*capability: int) -> str:
    return "" if capability == HOPPER else ", which is no Hopper and is left unused"
