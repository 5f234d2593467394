"""MegaMoE: a block FP8 expert layer across ranks, each with tokens and experts of its own.

A small kernel quantises a rank's tokens into its mailbox, and lists each pair with the rank that holds the expert. One
persistent kernel does the rest. Two warps of each block *dispatch*: they pull the listed rows into tiles. The others
run both products as `gemm/pipeline` does, on each tile as soon as it is whole, and write the results to the tokens'
own ranks. At the end each rank sums what it was sent.

Ordering. Every arrow is a release that an acquire reads, with barriers between a block's threads on either side.
Causality order is transitive, so each write happens before all that lies further down the chain.

  1. Rows, weights and lists -> (kernel's end) counts -> `published`, system scope -> dispatch and the drawing warp.
  2. A tile's rows, scales and targets -> `arrived`, GPU scope -> the rows' loader -> (mbarrier) consumers.
  3. The first product's codes and scales -> `activated`, GPU scope -> the rows' loader.
  4. Results, and dispatch's reads -> `ended`, a chain of acq_rel additions -> `finished`, system scope -> the sum.

In 2 and 3 threads write what TMA reads, so the loader puts a proxy fence between its acquire and its copies. The
drawing warp's reads of the counts join 4 through the mbarrier by which it names an item.

One mailbox serves every call, and flags hold the call's number. A rank ends a call only after all have `finished`,
which by 4 is after their last read of its rows and of the lists and counts that it wrote. So its next call may
overwrite those. Others overwrite its results only after it has `published` again, which is after its sum. A rank that
has given up a wait sends no more counts or flags, so the others give up too and trust nothing of its.

Progress. With a block for each SM all are resident, items are drawn in order, and an item waits only for earlier ones
and for dispatch, which waits for no item.
"""

from pronk_kernels.moe.mega.launch import can_fuse, mega_experts
from pronk_kernels.moe.mega.mailbox import Mailbox

__all__ = ["Mailbox", "can_fuse", "mega_experts"]
