"""What ranks share, and the kernel that fills it in."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.collectives.peers import Connect
from pronk_kernels.gemm.fp8 import BLOCK, FP8, GROUPS, quantize_part
from pronk_kernels.moe.grouping import APART
from pronk_kernels.moe.routing import Routes
from pronk_kernels.op import follow, jit

PAIRS = tl.constexpr(256)  # for each listing program


class Mailbox(NamedTuple):
    """One rank's. Layers of one shape can share it. It has room for every token to choose any one expert."""

    # Written by each rank, in its own part:
    published: Tensor  # [ranks] int32: the last call whose pairs it has listed
    finished: Tensor  # [ranks] int32: the last call whose results it has sent
    counts: Tensor  # [ranks, held] int32
    lists: Tensor  # [ranks, held, tokens] int32: its pairs for each of this rank's experts
    results: Tensor  # [tokens, choices, hidden] bf16
    # Read by all:
    codes: Tensor  # [tokens, hidden] FP8
    scales: Tensor  # [tokens, hidden / 128] float32
    weights: Tensor  # [tokens, choices] float32
    # This rank's alone:
    listed: Tensor  # [ranks, held, APART] int32: pairs listed so far with each rank
    call: Tensor  # [1] int32
    rank: Tensor  # [1] int32
    apart: Tensor  # [ranks] int64, from `Peers.apart`
    patience: Tensor

    @classmethod
    def open(cls, connect: Connect, ranks: int, held: int, tokens: int, choices: int, hidden: int) -> "Mailbox":
        """For up to `tokens` and exactly `held` experts on each rank."""
        parts = [
            *((shape, torch.int32) for shape in [(ranks,), (ranks,), (ranks, held), (ranks, held, tokens)]),
            ((tokens, choices, hidden), torch.bfloat16),
            ((tokens, hidden), FP8),
            ((tokens, hidden // BLOCK), torch.float32),
            ((tokens, choices), torch.float32),
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
        *starts, total = accumulate((size + -size % 128 for size in sizes), initial=0)
        peers = connect(total)
        own = peers.buffers[peers.rank]
        shared = [
            own[start : start + size].view(dtype).view(shape)
            for (shape, dtype), start, size in zip(parts, starts, sizes, strict=True)
        ]
        listed, call = shared[0].new_zeros(ranks, held, APART.value), shared[0].new_zeros(1)
        return cls._make([*shared, listed, call, call + peers.rank, peers.apart(), peers.patience])


def publish(x: Tensor, routes: Routes, mailbox: Mailbox, shared: bool, counters: Tensor) -> None:
    """Starts a call: quantises `x`, lists the pairs, and zeroes the next kernel's `counters`."""
    (tokens, choices), (ranks, held, room) = routes.experts.shape, mailbox.lists.shape
    listers = max(1, triton.cdiv(tokens * choices, PAIRS.value))
    _publish[(listers + triton.cdiv(x.numel(), GROUPS * BLOCK),)](
        *(x, routes, mailbox, counters, len(counters), listers, tokens, x.stride(0), room),
        *(ranks, held, int(shared), choices, x.shape[1], GROUPS),
        launch_pdl=True,
    )


@jit("counter_count", "listers", "tokens", "room")
def _publish(
    x: tl.tensor,
    routes: Routes,
    box: Mailbox,
    counters: tl.tensor,
    counter_count: tl.tensor,
    listers: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    room: tl.tensor,
    RANKS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
    CHOICES: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    ROUTED: tl.constexpr = HELD - SHARED
    follow()
    if tl.program_id(0) >= listers:
        quantize_part(tl.program_id(0) - listers, x, box.codes, box.scales, tokens, stride, HIDDEN, GROUPS, True)
        return
    pair, me = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), tl.load(box.rank)
    expert = tl.load(routes.experts + pair, pair < tokens * CHOICES, -1)
    weight = tl.load(routes.weights + pair, pair < tokens * CHOICES)
    live, at_home = expert >= 0, expert >= RANKS * ROUTED
    holder, expert = tl.where(at_home, me, expert // ROUTED), tl.where(at_home, HELD - 1, expert % ROUTED)
    apart = tl.load(box.apart + holder, live, 0)
    place = tl.atomic_add(box.listed + (holder * HELD + expert) * APART, 1, live, sem="relaxed")
    tl.store(box.lists + apart * 4 + (me * HELD + expert) * room + place, pair, live & (place < room))
    tl.store(box.weights + pair, weight, live)
    for first in range(0, counter_count, listers * PAIRS):
        tl.store(counters + first + pair, 0, first + pair < counter_count)
    if tl.program_id(0) == 0:
        tl.atomic_add(box.call, 1, sem="relaxed")
