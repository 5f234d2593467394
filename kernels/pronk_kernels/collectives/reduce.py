"""A one-shot all-reduce, as the first step of the kernel that takes its result.

Each thread writes its values to every rank's inbox, and polls its own for theirs. So a sum costs one trip over the
links and no launch, but a rank sends 2 x (ranks - 1) times its values' bytes. It is for few tokens.

Ordering. A word holds a bf16 value and the low bits of its *turn*, which counts the calls that have used this place.
It is written and read by relaxed accesses at system scope, which never tear 32 bits. Nothing else is inferred from it,
so no fence is needed. Turns alternate between two inboxes, and a word of turn n - 2 never passes for one of turn n.

Can turn n + 2 overwrite a word that rank A has yet to read? Its writer has read A's word of turn n + 1, which A sent
only once its loop of turn n had ended. Short of giving up, that loop ends on reading turn n, and by coherence none of
its earlier polls saw a later turn. So the read would have to depend on itself, which the model forbids (no thin air).
A rank that gives up takes NaN for the sum.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.collectives.peers import Connect
from pronk_kernels.op import jit

MOST_TOKENS = tl.constexpr(64)


class Exchange(NamedTuple):
    """Given one, a kernel takes this rank's term of a sum in place of the sum."""

    inbox: Tensor  # [2, ranks, MOST_TOKENS, width] int32
    outboxes: Tensor  # [ranks] int64: from `inbox` to this rank's part of each rank's, in 16-byte vectors
    turns: Tensor  # [MOST_TOKENS, width / 4] int32
    patience: Tensor

    @classmethod
    def open(cls, connect: Connect, ranks: int, width: int) -> "Exchange":
        part = MOST_TOKENS.value * width * 4
        peers = connect(2 * ranks * part)
        inbox = peers.buffers[peers.rank].view(torch.int32).view(2, ranks, -1, width)
        return cls(
            inbox, peers.apart(peers.rank * part), inbox.new_zeros(MOST_TOKENS.value, width // 4), peers.patience
        )


def count_terms(x: Tensor, exchange: Exchange | None) -> int:
    """RANKS for `summed`, or 0 without an exchange."""
    if exchange is None:
        return 0
    _, ranks, tokens, width = exchange.inbox.shape
    if x.dtype != torch.bfloat16 or len(x) > tokens or x.shape[1] != width or width % 4 or not x.is_contiguous():
        raise ValueError(f"this exchange takes up to {tokens} contiguous bf16 rows of {width}, not {x.dtype} {x.shape}")
    return ranks


@jit()
def summed(
    x: tl.tensor, quad: tl.tensor, live: tl.tensor, exchange: Exchange, RANKS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """x[4 * `quad` + (0 to 3)] end to end, summed over ranks in their order and rounded to bf16. 0 where not `live`."""
    PART: tl.constexpr = MOST_TOKENS * WIDTH // 4
    quad = tl.max_contiguous(tl.where(live, quad, 0), 1)  # one for each thread in turn, so a warp writes whole lines
    bits = tl.load(x.to(tl.pointer_type(tl.int64)) + quad, live, 0)
    turn = tl.load(exchange.turns + quad, live, 0) + 1
    low, high, mark = bits.to(tl.int32), (bits >> 32).to(tl.int32), turn & 0xFFFF
    place = exchange.inbox + (turn % 2 * RANKS * PART + quad) * 4
    words = [low << 16 | mark, low & -0x10000 | mark, high << 16 | mark, high & -0x10000 | mark]
    for rank in tl.static_range(RANKS):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p st.relaxed.sys.global.v4.b32 [$1], {$3, $4, $5, $6}; }",
            "=r,l,r,r,r,r,r",
            [place + tl.load(exchange.outboxes + rank) * 4, live.to(tl.int32), words[0], words[1], words[2], words[3]],
            *(tl.int32, False, 1),
        )
    zeros = tl.zeros(quad.shape, tl.float32)
    a, b, c, d, late = zeros, zeros, zeros, zeros, live
    start, waiting = tl.extra.cuda.globaltimer(), tl.full((), 1, tl.int1)
    while waiting:
        limit = tl.load(exchange.patience, volatile=True)
        a, b, c, d, odd = zeros, zeros, zeros, zeros, tl.zeros(quad.shape, tl.int32)
        for rank in tl.static_range(RANKS):
            u, v, w, z = tl.inline_asm_elementwise(
                "ld.relaxed.sys.global.v4.b32 {$0, $1, $2, $3}, [$4];",
                "=r,=r,=r,=r,l",
                [place + rank * PART * 4],
                *((tl.int32, tl.int32, tl.int32, tl.int32), False, 1),
            )
            u, v, w, z = u ^ mark, v ^ mark, w ^ mark, z ^ mark  # which leaves a float32, if the turn is right
            odd |= u | v | w | z
            a, b, c, d = a + _float(u), b + _float(v), c + _float(w), d + _float(z)
        late = live & (odd & 0xFFFF != 0)
        # The clock goes through the reduction, so that the whole block leaves together.
        waiting = tl.max((late & (tl.maximum(tl.extra.cuda.globaltimer() - start, 0) < limit)).to(tl.int32)) > 0
    tl.atomic_and(exchange.patience + quad * 0, 0, late, sem="relaxed")
    tl.store(exchange.turns + quad, turn & 0xFFFF, live)
    total = tl.where(live[:, None, None], tl.join(tl.join(a, c), tl.join(b, d)), 0.0)
    total = tl.where(late[:, None, None], float("nan"), total)
    return total.reshape(quad.shape[0] * 4).to(tl.bfloat16)


@jit()
def _float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)
