"""How a product is cut into tiles. The sweep behind these choices is in docs/kernels.md."""

from math import ceil, gcd, inf
from typing import NamedTuple

H20_SMS = 78
CACHED_BYTES = 24 * 2**20  # what stays in L2 when SMs on both of its halves read it


class Tiling(NamedTuple):
    rows: int  # of activations: 64 for each consumer warpgroup, or fewer
    columns: int  # rows of weights
    depth: int  # 128-byte steps along K in one stage
    stages: int
    blocks: int = 1  # for each SM
    splits: int = 1  # of K, each with an output of its own
    band: int = 1  # row tiles that pass through the columns together

    @property
    def swapped(self) -> bool:
        """Whether the weights take the MMA's M side, which is always 64, and the few rows its N side."""
        return self.rows < 64

    def items(self, rows: int, n: int) -> int:
        return ceil(rows / self.rows) * ceil(n / self.columns)

    def fit(self, k_bytes: int) -> "Tiling":
        """With stages and splits that divide K."""
        steps = ceil(k_bytes / 128)
        depth = gcd(self.depth, steps)
        splits = gcd(self.splits, steps // depth)
        return self._replace(depth=depth, stages=self.stages * self.depth // depth, splits=splits)


class ExpertTiling(NamedTuple):
    first: Tiling
    second: Tiling  # has the first's rows
    sort: bool = True  # otherwise every pair is a tile of its own

    def fit(self, k_bytes: tuple[int, int]) -> "ExpertTiling":
        return ExpertTiling(self.first.fit(k_bytes[0]), self.second.fit(k_bytes[1]), self.sort)


WIDE = Tiling(128, 256, 1, 4)
# For dense products. Each rung of the ladder gives a block twice the work of the one before.
SKINNY = Tiling(8, 64, 4, 5), Tiling(16, 64, 4, 5)
LADDER = Tiling(64, 32, 4, 4), Tiling(64, 64, 2, 6), Tiling(128, 64, 2, 4), Tiling(128, 128, 1, 5), WIDE
# For experts. With two blocks an SM, the next kernel's can start as soon as either has finished.
NARROW = Tiling(16, 64, 2, 5, blocks=2), Tiling(32, 64, 2, 4, blocks=2)
UNSORTED = ExpertTiling(Tiling(8, 64, 4, 3, blocks=2), Tiling(8, 128, 2, 3, blocks=2), sort=False)
SCANT = UNSORTED._replace(sort=True)
SPLIT = UNSORTED._replace(first=UNSORTED.first._replace(splits=2))
# For MegaMoE, with the most rows that an expert has on average. Its tiles hold all 128 columns that share an FP8 scale.
MEGA = (10, Tiling(16, 256, 1, 6)), (24, Tiling(32, 256, 1, 5)), (52, Tiling(64, 256, 1, 5)), (inf, WIDE)
# For MXFP8 weights, whose rows of activations take twice the shared memory. A warpgroup takes 64 columns of each 128.
MX_WIDE = Tiling(128, 256, 1, 3)
MX_LADDER = (
    Tiling(16, 64, 2, 8),
    Tiling(32, 64, 2, 6),
    Tiling(64, 64, 2, 4),
    Tiling(64, 128, 2, 3),
    Tiling(128, 128, 1, 4),
    MX_WIDE,
)
MX_NARROW = Tiling(16, 64, 2, 4, blocks=2)
# With the most rows that an expert has on average, for each.
MX_EXPERTS = (3, MX_NARROW), (24, Tiling(32, 128, 2, 4)), (62, Tiling(64, 256, 1, 4)), (inf, MX_WIDE)
MX_UNSORTED = ExpertTiling(Tiling(8, 64, 2, 5, blocks=2, splits=2), Tiling(8, 64, 2, 5, blocks=2), sort=False)
# For FP4 weights, whose steps count 128 weights. Each has half the bytes, so four warpgroups share an SM to keep up.
FP4_SCANT = ExpertTiling(Tiling(8, 64, 4, 4, blocks=2), Tiling(8, 128, 2, 5, blocks=2))
FP4_UNSORTED = ExpertTiling(FP4_SCANT.first._replace(splits=2), FP4_SCANT.second, sort=False)
FP4_NARROW = Tiling(16, 128, 2, 4, blocks=2), Tiling(32, 128, 2, 3, blocks=2)
FP4_EXPERTS = (9, FP4_NARROW[0]), (22, FP4_NARROW[1]), (56, Tiling(64, 256, 1, 6)), (inf, Tiling(128, 256, 1, 4))


def tile_dense(rows: int, n: int, k_bytes: int, sms: int, mx: bool = False) -> Tiling:
    """The smallest tile that gives no SM a second one: small products are bound by the time of one tile."""
    tiling = MX_LADDER[rows > 16] if mx else SKINNY[rows > 8]
    # Adding up splits takes a launch, which pays only if K is long and most SMs would be idle.
    steps = ceil(k_bytes / 128) // tiling.fit(k_bytes).depth
    splits = [count for count in range(3, 13) if steps % count == 0 and count * tiling.items(rows, n) <= sms]
    long = k_bytes > (4096 if mx else 8192) or (k_bytes == 8192 and tiling.items(rows, n) <= 8)
    if rows <= 32 and long and splits:
        tiling = tiling._replace(splits=splits[-1])
    elif mx:
        tiling = next((tiling for tiling in MX_LADDER if tiling.items(rows, n) <= sms), MX_WIDE)
    elif rows > 16 and tiling.items(rows, n) > sms // 2:
        *smaller, largest = LADDER[:2] if rows <= 64 else LADDER
        tiling = next((tiling for tiling in smaller if tiling.items(rows, n) <= sms), largest)
    if tiling in (WIDE, MX_WIDE) and n * k_bytes > CACHED_BYTES:
        tiling = tiling._replace(band=8)
    return tiling.fit(k_bytes)


def tile_experts(
    pairs: int, experts: int, width: int, k_bytes: tuple[int, int], sms: int, mx: bool = False
) -> ExpertTiling:
    """For a layer's two products. It sees only mean rows an expert, since a graph must serve any routing."""
    rows = pairs / experts
    # A wide tile multiplies 64 rows however few exist. That hides behind the weights' loads on an H100 or H200, but
    # an H20 has a sixth of their arithmetic. Wide tiles must also be many enough to share evenly among the SMs.
    waves = experts * WIDE.items(1, 2 * width) / sms
    if mx:
        each = next(each for most, each in MX_EXPERTS if rows <= most)
        tiling = ExpertTiling(each, each) if pairs * 16 > experts else MX_UNSORTED
    elif rows > (32 if sms <= H20_SMS else 6) and rows * waves >= 32:
        tiling = ExpertTiling(WIDE, WIDE)
    elif pairs * 4 > experts:
        tiling = ExpertTiling(NARROW[rows > 10], NARROW[rows > 10])
    elif pairs * 16 > experts:
        tiling = SCANT
    else:  # so few pairs seldom share an expert, and sorting them would cost more than it saves
        tiling = SPLIT if pairs * UNSORTED.first.items(1, 2 * width) < 0.75 * sms else UNSORTED
    return tiling.fit(k_bytes)


def tile_fp4_experts(pairs: int, experts: int, ks: tuple[int, int]) -> ExpertTiling:
    """The narrowest tile that seldom leaves an expert a second, which would widen its weights again."""
    if pairs <= 1.5 * experts:
        return (FP4_SCANT if pairs * 16 > experts else FP4_UNSORTED).fit(ks)
    each = next(each for most, each in FP4_EXPERTS if pairs / experts <= most)
    return ExpertTiling(each, each).fit(ks)


def tile_mega(pairs: int, experts: int) -> Tiling:
    """The narrowest tile that seldom leaves an expert a second, which would read its weights again."""
    return next(tiling for most, tiling in MEGA if pairs / experts <= most)
