"""A buffer on every rank that all can address, and bounded waits for what the others write there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit


class Peers(NamedTuple):
    """One rank's view. All ranks make the same calls on their buffers, in the same order.

    A wait that outlasts `patience` sets it to 0, which ends that rank's later waits at once. What lacks a peer's part
    comes out as NaN, on any rank. The buffers are then of no more use, but accesses stay in bounds and the GPU is free.
    """

    buffers: Sequence[Tensor]  # each rank's bytes, 16-byte aligned, all zero before the first call
    rank: int
    patience: Tensor  # [1] int64, nanoseconds

    def apart(self, more: int = 0) -> Tensor:
        """[ranks] int64: from this rank's buffer to `more` bytes into each rank's, in 16-byte vectors."""
        own = self.buffers[self.rank]
        return torch.tensor(
            [(each.data_ptr() + more - own.data_ptr()) // 16 for each in self.buffers], device=own.device
        )


Connect = Callable[[int], Peers]  # from a buffer's size in bytes


@jit()
def wait_for(counters: tl.tensor, wanted: tl.tensor, patience: tl.tensor, SCOPE: tl.constexpr) -> None:
    """Each thread acquires its int32 counter until that has reached `wanted`, modulo 2^32. This is no barrier.

    A warp leaves as one. After a branch that its threads might take apart, ptxas uses no uniform registers.
    """
    ASM: tl.constexpr = (
        """{
        .reg .pred soon;
        .reg .b64 start, waited, limit;
        mov.u64 start, %globaltimer;
        AGAIN:
        ld.relaxed.gpu.global.b64 limit, [$3];
        ld.acquire."""
        + SCOPE
        + """.global.b32 $0, [$1];
        sub.s32 $0, $0, $2;
        setp.ge.s32 soon, $0, 0;
        vote.sync.all.pred soon, soon, -1;
        @soon bra.uni DONE;
        mov.u64 waited, %globaltimer;
        sub.s64 waited, waited, start;
        max.s64 waited, waited, 0;
        setp.lt.s64 soon, waited, limit;
        vote.sync.all.pred soon, soon, -1;
        @soon bra.uni AGAIN;
        st.relaxed.gpu.global.b64 [$3], 0;
        DONE:
        }"""
    )
    tl.inline_asm_elementwise(
        ASM, "=&r,l,r,l", [counters.to(tl.int64), wanted, patience.to(tl.int64)], tl.int32, False, 1
    )


@jit()
def patient(patience: tl.tensor) -> tl.tensor:
    """False after any wait that gave up and happens before this."""
    return tl.load(patience, volatile=True) != 0


@jit()
def announce(counters: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    """Releases `value` to other ranks' int32 counters. A store, since not every link carries atomics."""
    ASM: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b32 [$1], $2; }"
    tl.inline_asm_elementwise(ASM, "=r,l,r,r", [counters.to(tl.int64), value, live.to(tl.int32)], tl.int32, False, 1)
