"""Settles the limits that the user left open, and divides free memory among slots, snapshots and pages."""

from msgspec.structs import replace

from pronk_engine.cache import Cache
from pronk_engine.config import EngineConfig
from pronk_engine.errors import StartupError
from pronk_engine.models.release import Release
from pronk_engine.runner.device import GIB, Device
from pronk_engine.step import Capacity

SNAPSHOT_SHARE = 0.25  # of the memory that running requests' slots leave
CPU_SHARE = 0.25  # of the memory that was free at the start; the machine has other work too


def wanted_capacity(config: EngineConfig, release: Release, device: Device) -> Capacity:
    """The limits before memory is known, with no pages or snapshots yet."""
    longest = release.config.max_position_embeddings
    if config.max_model_len and config.max_model_len > longest:
        raise StartupError(f"--max-model-len {config.max_model_len} is more than the model's {longest} positions.")
    return Capacity(
        max_model_len=config.max_model_len or longest,
        max_num_seqs=config.max_num_seqs or (256 if device.is_gpu else 64),
        max_num_batched_tokens=config.max_num_batched_tokens or (16_384 if device.is_gpu else 512),
        max_step_ms=config.max_step_ms or (100 if device.is_gpu else 500),
        step_timeout=config.step_timeout,
        page_size=device.page_size,
        pages=0,
        stateful=False,
        snapshots=0,
        # A CPU step leaves no core to plan beside it, and planning ahead would only make arrivals wait longer.
        steps_in_flight=2 if device.is_gpu else 1,
        vocab_size=release.config.vocab_size,
        eos_token_ids=release.eos_token_ids,
        device=str(device),
        drafts=config.num_speculative_tokens,
    )


def cache_room(device: Device, taken: int) -> int:
    """The bytes for a rank's cache, when all else takes `taken`."""
    return min(device.allowance - taken, device.allowance if device.is_gpu else int(device.allowance * CPU_SHARE))


def fit_capacity(wanted: Capacity, config: EngineConfig, cache: Cache, room: int) -> Capacity:
    """Fits the cache into `room` bytes. A default limit shrinks if it must; one that the user set does not."""
    seqs, snapshots = wanted.max_num_seqs, 0
    if cache.slot_bytes:
        asked_pages = config.num_gpu_blocks_override or -(-(config.max_model_len or 1) // cache.page_size)
        spare_slots = (room - (1 + asked_pages) * cache.page_bytes) // cache.slot_bytes - 1
        seqs = config.max_num_seqs or max(1, min(seqs, spare_slots // 2))
        if config.enable_prefix_caching:
            snapshots = max(0, min(4 * seqs, int((spare_slots - seqs) * SNAPSHOT_SHARE)))
        room -= (1 + seqs + snapshots) * cache.slot_bytes
    pages = config.num_gpu_blocks_override or min(room // max(cache.page_bytes, 1), 2**31 // cache.page_size) - 1
    tokens = pages * cache.page_size
    if pages * cache.page_bytes > room or tokens < (config.max_model_len or 1):
        raise StartupError(
            f"The cache does not fit. After the weights, activations and {seqs} slots, {max(room, 0) / GIB:.1f} GiB "
            f"are left, and a page of {cache.page_size} tokens takes {cache.page_bytes / 2**20:.1f} MiB; "
            f"{max(pages, 0)} pages must hold one context. Lower --max-model-len, --max-num-seqs or "
            "--max-num-batched-tokens, or raise --gpu-memory-utilization."
        )
    return replace(
        wanted,
        max_model_len=min(wanted.max_model_len, tokens),
        max_num_seqs=seqs,
        pages=pages,
        stateful=bool(cache.slot_bytes),
        snapshots=snapshots,
    )
