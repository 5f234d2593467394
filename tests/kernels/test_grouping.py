import pytest
import torch

from pronk_kernels.gemm.fp8 import Matrix, quantize
from pronk_kernels.gemm.tiling import Tiling
from pronk_kernels.moe.grouping import group
from tests.kernels.cases import DEVICE, error, randn, real


@pytest.mark.parametrize("hot", [0, 2])
@pytest.mark.parametrize(
    ("tokens", "experts", "choices", "tile_rows"),
    [
        *((1, 5, 2, 8), (4, 289, 9, 16), (32, 5, 2, 8), (64, 1, 1, 16)),  # few enough to compare
        *((65, 3, 1, 8), (70, 11, 3, 16), (400, 33, 3, 128), (1100, 3, 1, 32), real(13312, 289, 9, 128)),
    ],
)
def test_every_pair_is_in_one_tile_of_its_expert(tokens, experts, choices, tile_rows, hot):
    merit = torch.rand(tokens, experts, device=DEVICE) + (torch.arange(experts, device=DEVICE) < hot)
    chosen = merit.topk(choices).indices.int()
    chosen[tokens - tokens // 9 :] = -1
    x, tiling = randn(tokens, 384), Tiling(tile_rows, 128, 1, 4)

    rows, groups, places, tickets = group(Matrix(x), chosen, experts, tiling, quantize=True)

    used, pairs = groups.used.item(), torch.where(chosen.flatten() >= 0)[0]
    tile, row = places[pairs] // tile_rows, places[pairs] % tile_rows
    assert torch.equal(groups.pairs[places[pairs]], pairs.int())
    assert torch.equal(groups.experts[tile], chosen.flatten()[pairs])
    assert torch.equal(groups.counts[:used], tile.bincount().int())
    assert (row < groups.counts[tile]).all()
    assert (groups.experts[:used].diff() >= 0).all()
    assert used == (chosen[chosen >= 0].bincount() / tile_rows).ceil().sum()
    assert not tickets.any()
    want = quantize.reference(x)
    assert error(rows.values, want.values) < 4e-3
    assert (
        error(rows.scales[pairs // choices if tiling.swapped else places[pairs]], want.scales[pairs // choices]) < 1e-6
    )
