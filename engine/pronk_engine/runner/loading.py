"""Builds a rank's model. Whatever can be refused is refused before the download, or failing that before the read."""

import hashlib
import logging
from typing import NamedTuple

import torch
from msgspec.structs import replace

from pronk_engine.cache import Cache
from pronk_engine.config import EngineConfig, model_ranks
from pronk_engine.errors import StartupError
from pronk_engine.hub import OnProgress, fetch_weights
from pronk_engine.messages import Note
from pronk_engine.models.model import Model
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.join import check_alike, join_group
from pronk_engine.runner.capacity import cache_room, fit_capacity, wanted_capacity
from pronk_engine.runner.device import GIB, Device
from pronk_engine.weights.checkpoint import Checkpoint
from pronk_engine.weights.reader import Tally, Weights
from pronk_engine.weights.source import Source


class Loaded(NamedTuple):
    model: Model
    cache: Cache  # declared, but not allocated
    group: Group
    weight_bytes: int
    notes: list[Note]


def load_model(
    config: EngineConfig, release: Release, device: Device, rank: int, rendezvous: str, progress: OnProgress
) -> Loaded:
    if config.block_size not in (None, device.page_size):
        raise StartupError(
            f"--block-size {config.block_size} is not supported: a page holds {device.page_size} tokens on "
            f"the {'GPU' if device.is_gpu else 'CPU'}. Leave the flag out."
        )
    group = Group(rank, model_ranks(config))
    source: Source = release.dummy()
    size, notes = size_up(config, release, source, group, device).size, []
    if config.load_format != "dummy":
        source = Checkpoint(fetch_weights(config.model, progress, config.revision, config.download_dir))
        if "mtp.0.main_proj.weight" in source.names:
            level = logging.WARNING if config.num_speculative_tokens else logging.INFO
            notes.append((level, "Drafting is off: this release's draft layers are DSpark's, which Pronk skips."))
            config = replace(config, num_speculative_tokens=0)
        size = size_up(config, release, source, group, device).size
    if config.nnodes > 1:
        check_alike(config, rendezvous, _facts(release, source, device))
        progress("Waiting for the other nodes' ranks", 0, 0)
    if config.tensor_parallel_size > 1:
        group = join_group(config, rank, rendezvous, device.place)
    tally = Tally(lambda done: progress("Loading weights (MiB)", done >> 20, size >> 20))
    weights, cache = materials(config, source, group, device, device.place, tally)
    return Loaded(release.architecture(release.config, weights, cache), cache, group, size, notes)


def materials(
    config: EngineConfig, source: Source, group: Group, device: Device, place: torch.device, tally: Tally
) -> tuple[Weights, Cache]:
    """What a model's constructor takes: in the formats of `device`, but on `place`."""
    fp8, whole_experts = config.kv_cache_dtype == "fp8", config.enable_expert_parallel
    return (
        Weights(source, group, place, device.dtype, device.is_gpu, tally, expert_parallel=whole_experts),
        Cache(device.page_size, device.dtype, place, fp8, config.num_speculative_tokens),
    )


def size_up(config: EngineConfig, release: Release, source: Source, group: Group, device: Device) -> Tally:
    """Builds the model from headers alone, and checks that it uses every tensor and can fit, with its cache."""
    weights, cache = materials(config, source, group, device, torch.device("meta"), Tally())
    model = release.architecture(release.config, weights, cache)
    if cache.drafts and model.draft is None:
        raise StartupError(
            f"{config.model} has no draft (MTP) weights: of the models that Pronk serves, GLM-5.3-Flash and "
            "DeepSeek-V4 do. Leave out --speculative-config."
        )
    weights.check_all_read(model.skipped)
    if weights.tally.size > device.allowance:
        advice = "Use more GPUs, or raise --gpu-memory-utilization." if device.is_gpu else "No Hopper GPU is in use."
        raise StartupError(
            f"The weights do not fit: a rank needs {weights.tally.size / GIB:.1f} GiB for them, and has "
            f"{device.allowance / GIB:.1f} GiB on the {'GPU' if device.is_gpu else 'CPU'}. {advice}"
        )
    wanted = wanted_capacity(config, release, device)
    sampler_bytes = 8 * wanted.vocab_size * wanted.max_num_seqs  # a bias and a count for each token and slot
    fit_capacity(wanted, config, cache, cache_room(device, weights.tally.size + sampler_bytes))
    return weights.tally


def _facts(release: Release, source: Source, device: Device) -> dict[str, str]:
    """What the same flags may still leave different on another machine."""
    return {
        "the device": str(device),
        "the hash of config.json": hashlib.sha256(release.config.to_json_string().encode()).hexdigest()[:12],
        "the hash of the weights": source.sample_hash() if isinstance(source, Checkpoint) else "dummy",
    }
