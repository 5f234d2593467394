import pytest
import torch

from pronk_engine import EngineConfig
from pronk_engine.cache import Cache
from pronk_engine.models.release import Release
from pronk_engine.runner import device
from pronk_engine.runner.capacity import fit_capacity, wanted_capacity
from pronk_engine.runner.device import GIB, Device, claim_device


def fit(room, **limits):
    """For a cache with the sizes of a GLM-5.3-Flash TP4 rank."""
    cache, config = Cache(128, torch.uint8, torch.device("meta")), EngineConfig("glm-5.3-flash", **limits)
    cache.paged(11_968)
    cache.slot(35 * 2**20)
    wanted = wanted_capacity(config, Release.find(config.model), Device(torch.device("cuda"), torch.bfloat16, 0))
    capacity = fit_capacity(wanted, config, cache, room)
    used = (1 + capacity.pages) * cache.page_bytes + (1 + capacity.max_num_seqs + capacity.snapshots) * cache.slot_bytes
    assert room - cache.page_bytes < used <= room
    assert capacity.pages * 128 >= capacity.max_model_len
    return capacity


def test_default_limits_hold_when_memory_is_plentiful():
    capacity = fit(45 * GIB)

    assert (capacity.max_model_len, capacity.max_num_seqs) == (2**20, 256)
    assert capacity.snapshots > 0


@pytest.mark.parametrize(
    ("kept", "value", "shrunk"), [("max_model_len", 2**20, "max_num_seqs"), ("max_num_seqs", 256, "max_model_len")]
)
def test_a_default_limit_gives_way_to_one_that_the_user_set(kept, value, shrunk):
    scarce, plentiful = fit(14 * GIB, **{kept: value}), fit(45 * GIB, **{kept: value})

    assert getattr(scarce, kept) == value
    assert getattr(scarce, shrunk) < getattr(plentiful, shrunk)


def test_cpu_ranks_share_a_containers_memory_limit(tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("1000000\n")
    monkeypatch.setattr(device, "CONTAINER_LIMITS", [tmp_path / name for name in ("unlimited", "limited", "absent")])

    assert claim_device(EngineConfig("", device="cpu", tensor_parallel_size=2), 0).allowance == 500_000
