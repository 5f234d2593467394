"""Our products under each tiling in turn, to judge the heuristic that chooses among them."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from kernel_bench.case import Contender
from pronk_kernels.gemm.tiling import (
    LADDER,
    MEGA,
    MX_EXPERTS,
    MX_LADDER,
    MX_UNSORTED,
    NARROW,
    SKINNY,
    SPLIT,
    UNSORTED,
    WIDE,
    ExpertTiling,
    Tiling,
)


def of_dense(ours: Contender, rows: int, mx: bool = False) -> dict[str, Contender]:
    def force(tiling: Tiling) -> Contender:
        return partial(_forced, ours, "gemm.dense.tile_dense", lambda *sizes: tiling.fit(sizes[2]))

    ladder = MX_LADDER if mx else (*SKINNY, *LADDER)
    # A tiling far too small for the rows would only waste time.
    return {_name(tiling): force(tiling) for tiling in ladder if rows <= 8 * tiling.rows or tiling.rows > 64}


def of_experts(ours: Contender, pairs: int, experts: int, mx: bool = False) -> dict[str, Contender]:
    def force(tiling: ExpertTiling) -> Contender:
        return partial(_forced, ours, "moe.experts.tile_experts", lambda *sizes: tiling.fit(sizes[3]))

    unsorted = {"unsorted": MX_UNSORTED} if mx else {"unsorted": UNSORTED, "split": SPLIT}
    tilings = unsorted if pairs <= experts else {}
    ladder = [each for _, each in MX_EXPERTS] if mx else [*NARROW, WIDE]
    tilings |= {_name(each): ExpertTiling(each, each) for each in ladder}
    return {name: force(tiling) for name, tiling in tilings.items()}


def of_mega(ours: Contender) -> dict[str, Contender]:
    def force(tiling: Tiling) -> Contender:
        return partial(_forced, ours, "moe.mega.launch.tile_mega", lambda *sizes: tiling)

    return {_name(tiling): force(tiling) for _, tiling in MEGA}


def _name(tiling: Tiling) -> str:
    return f"{tiling.rows}x{tiling.columns}"


def _forced(ours: Contender, heuristic: str, choose: Callable[..., Any], *inputs: Any) -> Tensor:
    with patch(f"pronk_kernels.{heuristic}", choose):
        return ours(*inputs)
