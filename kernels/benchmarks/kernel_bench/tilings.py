"""Our products under each tiling in turn, to judge the heuristic that chooses among them."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from kernel_bench.case import Contender
from pronk_kernels.gemm.tiling import (
    FP4_EXPERTS,
    FP4_SCANT,
    FP4_UNSORTED,
    LADDER,
    MEGA,
    MX_EXPERTS,
    MX_LADDER,
    MX_UNSORTED,
    NARROW,
    SCANT,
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

    few = {"unsorted": MX_UNSORTED} if mx else {"unsorted": UNSORTED, "split": SPLIT, "scant": SCANT}
    tilings = few if pairs <= experts else {}
    ladder = [each for _, each in MX_EXPERTS] if mx else [*NARROW, WIDE]
    tilings |= {_name(each): ExpertTiling(each, each) for each in ladder}
    return {name: force(tiling) for name, tiling in tilings.items()}


def of_fp4_experts(ours: Contender, pairs: int, experts: int) -> dict[str, Contender]:
    """Those near the size. An unsorted one's name ends in the first product's splits."""

    def force(tiling: ExpertTiling) -> Contender:
        return partial(_forced, ours, "moe.experts.tile_fp4_experts", lambda *sizes: tiling.fit(sizes[2]))

    rows, ladder = pairs / experts, [each for _, each in FP4_EXPERTS]
    near = [each for each in ladder if min(rows / 2, 64) <= each.rows <= max(16, 8 * rows)]
    tilings = {_name(each): ExpertTiling(each, each) for each in near}
    if rows <= 8:
        tilings["scant"] = FP4_SCANT
    if rows <= 1 / 4:
        for splits in (1, 2, 4):
            tilings[f"unsorted-s{splits}"] = FP4_UNSORTED._replace(first=FP4_UNSORTED.first._replace(splits=splits))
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
